#!/usr/bin/env bash
# Run this on every node, for the collective transport. Arguments go to `epmoe run`.
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/multinode.sh model=deepseek_v3
# RANKS_PER_NODE defaults to the number of GPUs, and MASTER_PORT to 29500.
# MAX_RESTARTS is how often the job starts again after a rank has failed.
set -euo pipefail
source "$(dirname "$0")/common.sh"
exec "$python" -m torch.distributed.run \
  --nnodes="${NODES:?the number of nodes}" \
  --node-rank="${NODE_RANK:?the number of this node, from 0}" \
  --master-addr="${MASTER_ADDR:?the address of node 0}" \
  --master-port="${MASTER_PORT:-29500}" \
  --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
  --max-restarts="${MAX_RESTARTS:-${PET_MAX_RESTARTS:-0}}" \
  -m epmoe run "$@"
