"""Run a function on several ranks: those of the torchrun around us, or ranks started here."""

import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from epmoe import ConfigError
from epmoe.checks import whole_number
from epmoe.cli.failure import Ending, exit_status
from epmoe.cli.processes import Processes, end_with_parent, start_ranks
from epmoe.cli.ranks import join
from epmoe.cli.settings import Common
from epmoe.cli.torchrun import is_torchrun_itself, torchrun_world_size

MAX_LOCAL_RANKS = 64


def check_launch(settings: Common, ranks: int) -> None:
    """Refuse what this machine cannot start."""
    started = torchrun_world_size()
    if started is None:
        whole_number("ranks", ranks, 1, MAX_LOCAL_RANKS)
    elif ranks != started:
        raise ConfigError(f"ranks={ranks}, but torchrun started {started}")
    if settings.on_gpu:
        if settings.transport == "host":
            raise ConfigError("transport=host runs on the CPU; add device=cpu")
        return
    for key, needs_gpu in (
        ("device", settings.device == "cuda"),
        ("backend", settings.backend == "nccl"),
        ("transport", settings.transport in ("nvshmem", "symm_mem")),
        ("mps", settings.mps),
    ):
        if needs_gpu:
            cause = "device=cpu" if settings.device == "cpu" else "torch finds none"
            raise ConfigError(f"{key}={str(getattr(settings, key)).lower()} needs a GPU: {cause}")


def launch(function: Callable[..., int], *arguments: Any, settings: Common, ranks: int) -> int:
    """Call `function(rank, *arguments)` on each rank, and return the job's exit status.

    The function and its arguments must be picklable.
    """
    return launch_job(function, *arguments, settings=settings, ranks=ranks).status


def launch_job(
    function: Callable[..., int], *arguments: Any, settings: Common, ranks: int
) -> Ending:
    """`launch`, with the cause of a failure."""
    check_launch(settings, ranks)
    if torchrun_world_size():
        if is_torchrun_itself():
            end_with_parent(settings)
        return Ending(_be_rank(function, arguments, settings))
    call = function, arguments, settings
    with start_ranks(
        _be_own_rank, *call, settings=settings, ranks=ranks, preload=function.__module__
    ) as processes:
        return _ending(processes)


def _be_rank(function: Callable[..., int], arguments: tuple[Any, ...], settings: Common) -> int:
    with join(settings) as rank:
        if settings.mps and not rank.under_mps:
            raise ConfigError("mps=true, but MPS is not in use; under torchrun, start it first")
        return function(rank, *arguments)


def _be_own_rank(pipe: Connection, *call: Any) -> int:
    def tell(error: str) -> None:
        with suppress(OSError):  # the command has stopped listening
            pipe.send(error)

    return exit_status(lambda: _be_rank(*call), tell)


def _ending(processes: Processes) -> Ending:
    """Wait until all ranks have passed, or one has failed."""
    while True:
        statuses = [rank.exitcode for rank in processes.ranks]
        if failed := {index: status for index, status in enumerate(statuses) if status}:
            break
        running = [r.sentinel for r, s in zip(processes.ranks, statuses, strict=True) if s is None]
        if not running:
            return Ending(0)
        wait(running)
    # A killed rank comes first: its peers fail because of it.
    index, status = min(failed.items(), key=lambda item: item[1] > 0)
    if status < 0:
        names = {number.value: number.name for number in signal.Signals}
        killed = f"rank {index} was killed by {names.get(-status, f'signal {-status}')}"
        print(f"epmoe: {killed}", file=sys.stderr)
        return Ending(1, killed)
    for pipe in (processes.pipes[index], *processes.pipes):
        with suppress(EOFError, OSError):
            if pipe.poll():
                return Ending(status, pipe.recv())
    return Ending(status, f"rank {index} ended with status {status}")
