"""A private MPS daemon, under which ranks that share a GPU run at the same time."""

import os
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path

from epmoe import ConfigError

CONTROL = "nvidia-cuda-mps-control"
PIPES = "CUDA_MPS_PIPE_DIRECTORY"
_SHARE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_PATIENCE = 30  # seconds
# A shell keeps the daemon until its own input ends, which happens however the command ends.
# The control's output goes to a file, because the daemon would hold a pipe open.
_KEEPER = f"""
log="${PIPES}/control.out"
{CONTROL} -d </dev/null >>"$log" 2>&1
(echo $?)
read line
echo quit | {CONTROL} >>"$log" 2>&1
rm -rf "${PIPES}"
"""


def is_installed() -> bool:
    return shutil.which(CONTROL) is not None


def is_running() -> bool:
    """Whether this process's environment leads to a daemon."""
    if not Path(os.environ.get(PIPES, "/tmp/nvidia-mps"), "control").exists():
        return False
    if not is_installed():  # a container may be given the pipes alone
        return True
    # A daemon that was killed leaves its pipes behind.
    request = b"get_default_active_thread_percentage\n"
    try:
        answer = subprocess.run([CONTROL], input=request, capture_output=True, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        raise ConfigError(
            f"the MPS daemon gave no answer in {_PATIENCE} s; restart it, or change {PIPES}"
        ) from None
    return answer.stdout[:1].isdigit()


def is_available() -> bool:
    return is_installed() or is_running()


def equal_share(ranks_per_gpu: int) -> dict[str, str]:
    return {_SHARE: str(100 // ranks_per_gpu)}


def _renumbered_gpus() -> dict[str, str]:
    """The GPUs that a daemon sees are numbered from 0 for its clients."""
    visible = os.environ.get(_VISIBLE)
    return {_VISIBLE: ",".join(map(str, range(visible.count(",") + 1)))} if visible else {}


@contextmanager
def private_daemon() -> Iterator[dict[str, str]]:
    """Start a daemon, give the environment of its clients, and stop it whatever happens."""
    if not is_installed():
        raise ConfigError(f"mps=true needs {CONTROL}, which is not on PATH")
    with tempfile.TemporaryDirectory(prefix="epmoe-mps-", ignore_cleanup_errors=True) as folder:
        variables = {PIPES: folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        keeper = subprocess.Popen(
            _KEEPER,
            shell=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | variables,
            start_new_session=True,  # to be spared Ctrl-C
        )
        assert keeper.stdout is not None
        try:
            if not wait([keeper.stdout.fileno()], _PATIENCE) or keeper.stdout.readline() != b"0\n":
                cause = Path(folder, "control.out").read_text(errors="replace").strip()
                raise ConfigError(f"the MPS daemon did not start ({cause}); try mps=false")
            yield variables | _renumbered_gpus()
        finally:
            try:
                keeper.communicate(timeout=_PATIENCE)
            except subprocess.TimeoutExpired:
                warnings.warn("the MPS daemon will quit when its last client has", stacklevel=1)


@contextmanager
def clients(wanted: bool | None, ranks_per_gpu: int) -> Iterator[dict[str, str]]:
    """The variables that put ranks under MPS. None wants it where they share a GPU.

    They must stay out of the command's environment: starting CUDA would make it a client too, and
    the daemon does not quit until its clients have.
    """
    if not (ranks_per_gpu > 1 and is_available() if wanted is None else wanted):
        yield {}
        return
    share = {} if _SHARE in os.environ else equal_share(ranks_per_gpu)
    if is_running():
        yield share
        return
    with private_daemon() as variables:
        yield variables | share
