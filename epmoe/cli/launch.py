"""Run a function on several ranks: those of the torchrun around us, or of one started here."""

import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from epmoe.cli import mps
from epmoe.cli.failure import Ending, exit_status, stopping_on_signals
from epmoe.cli.ranks import join
from epmoe.cli.settings import Common
from epmoe.config import whole_number
from epmoe.errors import ConfigError

MAX_LOCAL_RANKS = 64
_ERROR = "error"  # beside the job's file
# Python's own handler would answer Ctrl-C with a traceback while a rank is loading torch.
_RANK_PROGRAM = f"""import signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
from {__name__} import rank_main
sys.exit(rank_main(sys.argv[1]))"""


def torchrun_world_size() -> int | None:
    """The number of ranks, if torchrun started this process."""
    return int(os.environ["WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in os.environ else None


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
        return Ending(_be_rank(function, arguments, settings))
    with ExitStack() as stack:
        variables = stack.enter_context(_mps_for(settings, ranks))
        job = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="epmoe-")), "job")
        job.write_bytes(pickle.dumps((variables, function, arguments, settings)))
        stack.enter_context(_process_state(ranks))
        return _torchrun(ranks, job)


@contextmanager
def _mps_for(settings: Common, ranks: int) -> Iterator[dict[str, str]]:
    """The variables that make the ranks clients of MPS, where it is wanted.

    They must stay out of this process's environment. torchrun starts CUDA, which would make it
    a client too, and the daemon does not quit until its clients have.
    """
    ranks_per_gpu = -(-ranks // torch.cuda.device_count()) if settings.on_gpu else 0
    helps = ranks_per_gpu > 1 and mps.is_installed()
    if not (helps if settings.mps is None else settings.mps):
        yield {}
        return
    share = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
    with ExitStack() as stack:
        variables = {} if mps.is_running() else stack.enter_context(mps.private_daemon())
        yield variables | {share: os.environ.get(share, str(100 // ranks_per_gpu))}


def _run_job(job: Path) -> int:
    variables, *call = pickle.loads(job.read_bytes())
    os.environ.update(variables)
    return _be_rank(*call)


def _be_rank(function: Callable[..., int], arguments: tuple[Any, ...], settings: Common) -> int:
    with join(settings) as rank:
        if settings.mps and not rank.under_mps:
            raise ConfigError("mps=true, but MPS is not in use; under torchrun, start it first")
        return function(rank, *arguments)


@contextmanager
def _process_state(ranks: int) -> Iterator[None]:
    """Share the cores among the ranks, and undo what torchrun does to this process."""
    environment = dict(os.environ)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // ranks)))
    logging.disable(logging.ERROR)  # the ranks report their own failures
    try:
        with stopping_on_signals():
            yield
    finally:
        logging.disable(logging.NOTSET)
        os.environ.clear()
        os.environ.update(environment)


def _torchrun(ranks: int, job: Path) -> Ending:
    """torchrun runs in this process, which saves loading torch once more."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--nproc-per-node={ranks} --master-addr=127.0.0.1 --master-port={port}".split()
    command = ["--no-python", sys.executable, "-u", "-c", _RANK_PROGRAM, str(job)]
    try:
        run.run(run.parse_args([*options, f"--log-dir={job.parent}", *command]))
    except SignalException as stop:
        raise SystemExit(128 + stop.sigval) from None
    except ChildFailedError as failed:
        stopped = (-signal.SIGTERM, 128 + signal.SIGTERM)  # by torchrun, after another's failure
        rank, cause = min(failed.failures.items(), key=lambda item: item[1].exitcode in stopped)
        if cause.exitcode < 0:
            killed = f"rank {rank} was killed by {cause.signal_name()}"
            print(f"epmoe: {killed}", file=sys.stderr)
            return Ending(1, killed)
        told = job.with_name(_ERROR)
        error = told.read_text(encoding="utf-8") if told.exists() else None
        return Ending(cause.exitcode, error or f"rank {rank} ended with status {cause.exitcode}")
    return Ending(0)


def rank_main(job: str) -> int:
    return exit_status(lambda: _run_job(Path(job)), Path(job).with_name(_ERROR))
