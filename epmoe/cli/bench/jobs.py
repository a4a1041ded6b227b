"""The benchmark's processes. All start and compile at once; then each job has the machine alone."""

import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from epmoe.cli import mps, ranks
from epmoe.cli.bench import stages
from epmoe.cli.bench.ceilings import measure_ceilings
from epmoe.cli.bench.cells import Cell
from epmoe.cli.bench.contest import Contest, describe
from epmoe.cli.bench.settings import BenchSettings
from epmoe.cli.bench.team import Team

_EXIT_SECONDS = 10  # beyond the timeout, which ends any kernel that waits


@dataclass(frozen=True)
class Job:
    """Processes that compile for the cells `ahead`, wait for their turn, and measure `cells`."""

    cells: Sequence[Cell] = ()
    ahead: Sequence[Cell] = ()
    processes: int = 1
    ceilings: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    restarted: bool = False
    ruled_out: Mapping[str, str] = field(default_factory=dict)

    @property
    def measures(self) -> bool:
        return self.ceilings or bool(self.cells)


class Crash(Exception):
    """A job's process has ended early, or has been silent for too long."""


def ranks_per_gpu(processes: int, settings: BenchSettings) -> int:
    return -(-processes // torch.cuda.device_count()) if settings.on_gpu else 0


class RunningJob:
    def __init__(self, job: Job, settings: BenchSettings) -> None:
        self.job, self._settings = job, settings
        self._cleanup = ExitStack()
        self._processes: dict[Connection, Any] = {}
        self._ready = False

    def start(self) -> None:
        # Forks of one server that has loaded torch start at once, and none has touched CUDA.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        variables = {**os.environ, **self.job.variables, **self._group_variables()}
        self._cleanup.callback(self._end_processes)
        for index in range(self.job.processes):
            if self.job.processes > 1:
                variables |= {"RANK": str(index), "LOCAL_RANK": str(index)}
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_work, args=(self.job, self._settings, variables, theirs)
            )
            process.start()
            theirs.close()
            self._processes[ours] = process

    def _group_variables(self) -> dict[str, str]:
        if self.job.processes == 1:
            return {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        variables["WORLD_SIZE"] = variables["LOCAL_WORLD_SIZE"] = str(self.job.processes)
        if (sharing := ranks_per_gpu(self.job.processes, self._settings)) > 1:
            if not mps.is_running():  # one for each job, as a fault ends all of a daemon's clients
                variables |= self._cleanup.enter_context(mps.private_daemon())
            variables["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(100 // sharing)
        return variables

    def wait_until_ready(self, patience: float) -> None:
        if not self._ready:
            self.receive(patience)
            self._ready = True

    def take_turn(self) -> None:
        for pipe in self._processes:
            with suppress(OSError):  # `receive` tells of a process that is gone
                pipe.send(None)

    def receive(self, patience: float) -> tuple[str, Any]:
        """The next report of rank 0, as (kind, content)."""
        pipes: list[Any] = wait(list(self._processes), patience)
        if not pipes:
            raise Crash(f"failed: no sign of life for {patience:g} s")
        pipe = min(pipes, key=list(self._processes).index)
        try:
            kind, content = pipe.recv()
        except (EOFError, OSError):
            process = self._processes[pipe]
            process.join(_EXIT_SECONDS)
            raise Crash(f"failed: its process ended with status {process.exitcode}") from None
        if kind == "crash":
            raise Crash(content)
        return kind, content

    def dismiss(self) -> None:
        """Let idle processes end, without waiting for them."""
        for pipe in self._processes:
            pipe.close()

    def wait_for_exit(self, seconds: float = _EXIT_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        for process in self._processes.values():
            process.join(max(0, deadline - time.monotonic()))

    def stop(self) -> None:
        self._cleanup.close()

    def _end_processes(self) -> None:
        """Politely first: an MPS client killed with a kernel in flight blocks its server."""
        self.dismiss()
        for process in self._processes.values():
            process.terminate()
        self.wait_for_exit(_EXIT_SECONDS + self._settings.timeout * self._settings.on_gpu)
        for process in self._processes.values():
            process.kill()
            process.join()


@contextmanager
def _join(processes: int, settings: BenchSettings) -> Iterator[Team]:
    if processes > 1:
        with ranks.join(settings) as rank:
            yield Team.of(rank)
        return
    team = Team(torch.device(f"cuda:{torch.cuda.current_device()}" if settings.on_gpu else "cpu"))
    try:
        yield team
    finally:
        team.synchronize()


def _leave(*signalled: Any) -> None:
    raise SystemExit(1)


def _work(job: Job, settings: BenchSettings, variables: dict[str, str], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends its jobs
    signal.signal(signal.SIGTERM, _leave)
    os.environ.update(variables)
    torch.set_num_threads(
        1 if settings.on_gpu else max(1, torch.get_num_threads() // job.processes)
    )
    with suppress(EOFError, ConnectionError), _join(job.processes, settings) as team:
        try:
            _serve(job, settings, team, pipe)
        except (EOFError, ConnectionError):
            pass  # dismissed
        except Exception as error:
            pipe.send(("crash", describe(error)))
            with suppress(Exception):
                team.synchronize()
            os._exit(1)  # leaving the group would wait for the other ranks


def _serve(job: Job, settings: BenchSettings, team: Team, pipe: Connection) -> None:
    def report(kind: str, content: Any = None) -> None:
        if team.index == 0:
            pipe.send((kind, content))

    if team.on_gpu and not job.restarted:  # a crash here would have no culprit to rule out
        stages.load_peers(job.cells, team)
        stages.compile_ahead(job.ahead, team, settings)
    team.barrier()
    report("ready")
    pipe.recv()
    if job.ceilings:
        gpu = torch.cuda.get_device_name(team.device) if team.on_gpu else None
        report("machine", (gpu, measure_ceilings(team)))
    for cell in job.cells:
        torch.cuda.empty_cache()
        contest = Contest(team, settings.samples, lambda name: report("turn", name), job.ruled_out)
        stages.measure(cell, contest, settings)
        report("outcome", contest.outcome)
    pipe.recv()  # a process that ended now would look like a crash
