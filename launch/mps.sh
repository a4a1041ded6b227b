#!/usr/bin/env bash
# Several ranks (8, or ranks=N) on the first visible GPU. Arguments go to `epmoe run`, which
# starts a private MPS daemon and stops it however the run ends.
set -euo pipefail
source "$(dirname "$0")/common.sh"
visible=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES=${visible%%,*}
exec "$python" -m epmoe run device=cuda mps=true ranks=8 "$@"
