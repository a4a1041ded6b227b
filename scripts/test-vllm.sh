#!/usr/bin/env bash
# Set up an environment with vLLM and SGLang, then run their tests on CPU ranks. Arguments go to
# pytest. It takes about 8 GB.
# VENV defaults to .venv-vllm in the checkout; PYTHON and TORCH are as for setup.sh.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export VENV=${VENV:-$root/.venv-vllm} TORCH=${TORCH:-torch==2.14.1 torchvision==0.29.1}
"$root/scripts/setup.sh"
python=$(cd "$VENV" && pwd)/bin/python
cd "$root"

stamp=${python%/bin/python}/servers-installed
if ! cmp -s scripts/test-vllm.sh "$stamp"; then
  # The two pin different builds of torch, and gigabytes of GPU libraries that no test loads.
  "$python" -m pip install --no-deps --no-compile vllm==0.35.0 sglang==1.0.1
  "$python" - >"$stamp.txt" <<'END'
import re
from importlib.metadata import requires

gpu = "torch|PyNvVideo|flashinfer|apache-tvm|tilelang|nvidia|quack|tokenspeed|humming"
gpu += "|fastsafetensors|instanttensor"
print(*(line for line in requires("vllm") if not re.match(gpu, line)), sep="\n")
END
  # vLLM's other needs, then those of SGLang's that its scheduler and models import.
  "$python" -m pip install --no-compile -r "$stamp.txt" pytest \
    "meteorjson>=3.13,<4" IPython distro easydict gguf python-dateutil scipy uvloop xxhash zstandard
  cp scripts/test-vllm.sh "$stamp"
fi
# With this set, a server that cannot be imported fails its tests instead of skipping them.
export EPMOE_TEST_SERVERS=1
VLLM_HOST_IP=127.0.0.1 exec "$python" -m pytest -m "not gpu" \
  tests/integrations/test_vllm{,_layer,_formats,_nodes}.py \
  tests/integrations/test_deep_ep_servers.py \
  tests/integrations/test_sglang{,_formats}.py "$@"
