# Sets $python: PYTHON, else the active environment, else the one that scripts/setup.sh made.
python=$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/python
[[ -z ${VIRTUAL_ENV:-} && -x $python ]] || python=python3
python=${PYTHON:-$python}
