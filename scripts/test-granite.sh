#!/usr/bin/env bash
# A real checkpoint through transformers on 4 CPU ranks, in an environment of its own.
# It downloads 2.7 GB and needs about 15 GB of memory. Arguments go to pytest, and VENV, PYTHON
# and TORCH are those of setup.sh.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export VENV=${VENV:-$root/.venv-granite}
"$root/scripts/setup.sh" dev
python=$(cd "$VENV" && pwd)/bin/python
"$python" -m pip install -q "transformers>=5.25"
cd "$root"
exec "$python" -m pytest -s tests/integrations/granite.py "$@"
