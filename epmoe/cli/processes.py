"""Start and stop the processes of one job's ranks. Every command starts its ranks here.

They are forks of one server that has loaded torch, so they start at once. The command cannot fork
them itself: it may have started CUDA or OpenMP, and neither works in a fork.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from epmoe.cli import mps
from epmoe.cli.failure import STOP_SIGNALS, deferring_signals, stopping_on_signals
from epmoe.cli.settings import LONGEST_WAIT, Common

EXIT_SECONDS = 10
_ORPHAN_SECONDS = 2  # for a rank with no kernel to wait for
_PARENT = os.getppid()
_LONGEST_TEMP_FOLDER = 70  # the server's socket lies in it, and a socket's path has 103 bytes


def ranks_per_gpu(ranks: int, settings: Common) -> int:
    return -(-ranks // torch.cuda.device_count()) if settings.on_gpu else 0


def _grace(settings: Common) -> float:
    """How long a rank that is told to stop may take. The timeout ends a waiting kernel."""
    return EXIT_SECONDS + min(settings.timeout, LONGEST_WAIT) * settings.on_gpu


class Processes:
    """A job's ranks, in order, with this process's end of a pipe to each."""

    def __init__(self) -> None:
        self.ranks: list[BaseProcess] = []
        self.pipes: list[Connection] = []

    def close_pipes(self) -> None:
        for pipe in self.pipes:
            pipe.close()

    def wait_for_exit(self, seconds: float = EXIT_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        for rank in self.ranks:
            rank.join(max(0, deadline - time.monotonic()))

    def stop(self, grace: float) -> None:
        """Politely first: an MPS client killed with a kernel in flight blocks its server."""
        with deferring_signals():
            self.close_pipes()
            for rank in self.ranks:
                if rank.is_alive():
                    rank.terminate()
            self.wait_for_exit(grace)
            for rank in self.ranks:
                rank.kill()
                rank.join()


@contextmanager
def start_ranks(
    function: Callable[..., int | None],
    *arguments: Any,
    settings: Common,
    ranks: int,
    variables: Mapping[str, str] | None = None,
    preload: str | None = None,
) -> Iterator[Processes]:
    """Each rank calls `function(pipe, *arguments)` and exits with its result.

    It finds its place in the variables that torchrun would set. Leaving the context stops the
    ranks, and then their MPS daemon. The server imports `preload`, or else the function's module,
    so that import must not start CUDA.
    """
    call = pickle.dumps((function, arguments))  # multiprocessing's pickler would share tensors
    grace = _grace(settings)
    context = multiprocessing.get_context("forkserver")
    _start_server(preload or function.__module__)
    with ExitStack() as stack:
        # A daemon for each job, as a fault ends all of a daemon's clients.
        clients = stack.enter_context(mps.clients(settings.mps, ranks_per_gpu(ranks, settings)))
        common = {**os.environ, **clients, **_group_variables(ranks), **(variables or {})}
        processes = Processes()
        stack.callback(processes.stop, grace)
        for index in range(ranks):
            ours, theirs = context.Pipe()
            processes.pipes.append(ours)
            rank = context.Process(target=_rank_main, args=(theirs, grace), name=f"rank {index}")
            with theirs:
                rank.start()
            processes.ranks.append(rank)
            with suppress(ConnectionError):  # the caller hears of a rank that is gone
                ours.send((common | {"RANK": str(index), "LOCAL_RANK": str(index)}, call))
        yield processes


def _start_server(module: str) -> None:
    """It outlives signals to the process group, since only it can tell how a rank has ended."""
    forkserver.set_forkserver_preload([__name__, module])
    resource_tracker.ensure_running()  # first, as it unblocks signals
    mask, folder = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS), tempfile.gettempdir()
    try:
        if len(os.fsencode(folder)) > _LONGEST_TEMP_FOLDER:
            tempfile.tempdir = "/tmp"
        forkserver.ensure_running()
    finally:
        tempfile.tempdir = folder
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _group_variables(ranks: int) -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), **sizes}


def _rank_main(pipe: Connection, grace: float) -> None:
    for number in STOP_SIGNALS:  # the command hears a terminal's signals too, and sends SIGTERM
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    threading.Thread(target=_end_with_command, args=(grace,), daemon=True).start()
    with stopping_on_signals():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            environment, call = pipe.recv()
        except (EOFError, OSError):
            return  # the command was stopped while this rank started
        os.environ.clear()
        os.environ.update(environment)
        if "OMP_NUM_THREADS" not in environment:
            torch.set_num_threads(max(1, torch.get_num_threads() // int(environment["WORLD_SIZE"])))
        function, arguments = pickle.loads(call)
        sys.exit(function(pipe, *arguments))


def _end_with_command(grace: float) -> None:
    command = multiprocessing.parent_process()
    assert command is not None
    command.join()
    _stop_orphan(grace)


def end_with_parent(settings: Common) -> None:
    """For a rank of torchrun's."""

    def watch(grace: float) -> None:
        while os.getppid() == _PARENT:
            time.sleep(1)
        _stop_orphan(grace)

    threading.Thread(target=watch, args=(_grace(settings),), daemon=True).start()


def _stop_orphan(grace: float) -> None:
    """A command that was killed cannot stop its ranks, so they stop themselves in the same way."""
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_SECONDS)
    if torch.cuda.is_initialized():
        time.sleep(grace - _ORPHAN_SECONDS)
    os._exit(1)
