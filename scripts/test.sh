#!/usr/bin/env bash
# Set up if need be, then run the tests that need no GPU. Arguments go to pytest.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh" dev
venv=$(cd "${VENV:-$root/.venv}" && pwd)
cd "$root"
exec "$venv/bin/python" -m pytest -m "not gpu" "$@"
