#!/usr/bin/env bash
# Lints, type-checks and tests. Arguments go to pytest.
# With LIBRARIES=1 it also installs, and tests under, Triton and the frameworks of the recipes,
# which are large.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
if [ -n "${LIBRARIES:-}" ]; then
  use_venv .venv-libraries ".[dev,libraries]"
else
  use_venv .venv-test ".[dev]"
fi

ruff check .
ruff format --check .
lint-imports --no-cache
# While mypy takes one core, the other compiles what each worker would otherwise compile for itself.
pytest --collect-only >/dev/null &
compiling=$!
mypy
# The workers would otherwise come to a stop, one by one, while one of them builds this.
python -c "from tests import stand_in; stand_in.reason_not_to_build() or stand_in.load()" &
wait "$compiling" || true # What fails there fails below, where it is shown.
# Many tests wait for a timeout, so there are more workers than two cores could keep busy.
pytest --numprocesses 9 --dist loadgroup "$@"
