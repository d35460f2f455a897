#!/usr/bin/env bash
# Runs the tests on other versions of torch and Python. It needs uv, and about 5 GB for each torch.
# Usage: scripts/versions.sh [PYTHON:TORCH ...], as in 3.10:2.6.0 or 3.13:newest.
set -uo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- 3.10:2.6.0 3.13:2.6.0 3.10:2.13.0 3.13:2.13.0 3.13:newest

# Without bytecode, jobs spend their timeouts compiling torch. Unlike pip, uv must be asked for it.
unset PYTHONDONTWRITEBYTECODE
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
status=0
for pair in "$@"; do
  torch="torch==${pair#*:}"
  python="$folder/env/bin/python"
  if uv venv --quiet --clear --python "${pair%:*}" "$folder/env" &&
    uv pip install --quiet --compile-bytecode --python "$python" \
      "${torch%==newest}" pip --editable ".[test]"; then
    "$python" -c 'import platform, torch; print(f"Python {platform.python_version()}, torch {torch.__version__}")'
    "$python" -m pytest --quiet --numprocesses 4 --dist loadgroup || status=1
  else
    status=1
  fi
done
exit $status
