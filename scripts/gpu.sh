#!/usr/bin/env bash
# Runs every GPU test and benchmark on this machine's own torch, with no network, and ends with a
# table. Status 0 if all passed, 1 if not, and 2 if there is no GPU. See --help for the arguments.
#   PYTHON  the interpreter that has torch (default: python3)
#   WHEELS  a folder with wheels of structlog, wrapt and xxhash, if that interpreter lacks them
set -euo pipefail
python="${PYTHON:-python3}"
wheels="${WHEELS:+$(realpath "$WHEELS")}"
cd "$(dirname "$0")/.."

if [ -n "$wheels" ]; then
  site="$(mktemp -d)"
  trap 'rm -rf "$site"' EXIT
  "$python" -m pip install --quiet --disable-pip-version-check --no-index --no-deps \
    --root-user-action ignore --target "$site" "$wheels"/*.whl || exit 2
  export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}"
fi
"$python" -m tests.gpu "$@"
