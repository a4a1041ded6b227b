#!/usr/bin/env bash
# Submit this from the checkout, for the collective transport. Arguments go to `epmoe run`.
#   sbatch --nodes=4 launch/slurm.sbatch model=deepseek_v3
#SBATCH --job-name=epmoe
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=00:15:00
set -euo pipefail
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NODES=$SLURM_JOB_NUM_NODES MASTER_ADDR=${nodes%%$'\n'*}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
srun --kill-on-bad-exit=1 \
  bash -c 'NODE_RANK=$SLURM_NODEID exec launch/multinode.sh "$@"' epmoe "$@"
