# Sourced by the other scripts. `use_venv FOLDER TARGET` makes FOLDER if need be, installs the
# development pin of torch and this checkout (as TARGET) into it, and puts it first on the PATH.
use_venv() {
  if [ ! -x "$1/bin/python" ]; then
    echo "Making $1, which takes a minute." >&2
    "${PYTHON:-python3}" -m venv "$1"
  fi
  unset PYTHONDONTWRITEBYTECODE # Each process would compile torch afresh.
  export PATH="$PWD/$1/bin:$PATH"
  if [ ! "$1/installed" -nt setup.cfg ]; then
    python -m pip install --quiet --disable-pip-version-check --no-compile torch==2.13.0 --editable "$2"
    touch "$1/installed"
  fi
}
