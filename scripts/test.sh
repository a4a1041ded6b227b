#!/usr/bin/env bash
# Set up if need be, then run the tests that need no GPU. Arguments go to pytest:
# `-n 2` runs two tests at a time.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh" dev
venv=$(cd "${VENV:-$root/.venv}" && pwd)
cd "$root"

# The tests start many processes that load torch, and more at a time than there are cores.
export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$root/tests/harness/startup
export OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-passive}
# Page faults are dear in a virtual machine: ask for huge pages, and reuse blocks of up to 32 MiB.
malloc=glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=$((32 << 20))
malloc+=:glibc.malloc.trim_threshold=$((128 << 20))
export GLIBC_TUNABLES=$malloc${GLIBC_TUNABLES:+:$GLIBC_TUNABLES}
exec "$venv/bin/python" -m pytest -m "not gpu" --dist loadgroup "$@"
