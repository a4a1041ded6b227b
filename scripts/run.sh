#!/usr/bin/env bash
# Set up if need be, then `epmoe run` with the arguments given.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "${VENV:-$root/.venv}/bin/epmoe" run "$@"
