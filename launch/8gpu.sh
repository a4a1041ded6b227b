#!/usr/bin/env bash
# 8 ranks on the GPUs of one node. Arguments go to `epmoe run`.
set -euo pipefail
source "$(dirname "$0")/common.sh"
exec "$python" -m epmoe run device=cuda ranks=8 "$@"
