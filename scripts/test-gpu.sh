#!/usr/bin/env bash
# Set up if need be, then run the tests that need a GPU. Arguments go to pytest.
# With fewer than eight GPUs the ranks share them, under a private MPS daemon.
# The ranks of tests/test_without_mps.py stay away from it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh" dev
python=$(cd "${VENV:-$root/.venv}" && pwd)/bin/python
cd "$root"

gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
if ((gpus == 0)); then
  echo "torch finds no GPU, so every test would be skipped" >&2
  exit 1
fi
if ((gpus < 8)) && command -v nvidia-cuda-mps-control >/dev/null; then
  folder=$(mktemp -d)
  export CUDA_MPS_PIPE_DIRECTORY=$folder CUDA_MPS_LOG_DIRECTORY=$folder
  trap 'echo quit | nvidia-cuda-mps-control || true; rm -rf "$folder"' EXIT
  nvidia-cuda-mps-control -d
  export EPMOE_TEST_GPUS_WITHOUT_MPS=${CUDA_VISIBLE_DEVICES:-}
  CUDA_VISIBLE_DEVICES=$(seq -s, 0 $((gpus - 1))) # the daemon numbers its GPUs from 0
  export CUDA_VISIBLE_DEVICES
fi
"$python" -m pytest -m gpu "$@"
