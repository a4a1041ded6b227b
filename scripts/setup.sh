#!/usr/bin/env bash
# Make a virtual environment with an editable epmoe in it. Quick when there is nothing to do.
#   scripts/setup.sh [dev]
# VENV    the environment's folder (default: .venv in the checkout)
# PYTHON  the interpreter to make it from, 3.11 or later (default: python3)
# TORCH   pip's arguments for a particular build of torch, such as
#         "torch --index-url https://download.pytorch.org/whl/cpu"
# USE_UV  if set, uv installs all but TORCH: quicker, but it does not read pip's settings
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=${VENV:-$root/.venv}
extra=${1:-}
if [[ $# -gt 1 || ${extra:-dev} != dev ]]; then
  echo "usage: $0 [dev]" >&2
  exit 2
fi

stamp=$venv/epmoe-installed${extra:+-$extra}
state=$(echo "$root ${TORCH:-}" && cat "$root/pyproject.toml")
[[ -f $stamp && $(<"$stamp") == "$state" ]] && exit 0

if [[ ! -x $venv/bin/pip ]]; then
  python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.version_info >= (3, 11) or sys.exit(
    f"epmoe needs Python 3.11 or later, not {sys.version.split()[0]}: set PYTHON")'
  "$python" -m venv "$venv"
fi
install() { "$venv/bin/python" -m pip install "$@"; }
if [[ -n ${TORCH:-} ]]; then
  read -ra torch <<<"$TORCH"
  install "${torch[@]}"
fi
if [[ -n ${USE_UV:-} ]]; then
  install uv
  install() { "$venv/bin/uv" pip install --python "$venv/bin/python" "$@"; }
fi
install -e "$root"
# Extras come second, so that they follow the CUDA version of the torch that was chosen.
nvshmem=$("$venv/bin/python" -c 'import torch
if torch.version.cuda and torch.cuda.device_count(): print("cu" + torch.version.cuda.split(".")[0])')
extras=$extra${extra:+${nvshmem:+,}}$nvshmem
[[ -z $extras ]] || install -e "${root}[$extras]"
echo "$state" >"$stamp"
