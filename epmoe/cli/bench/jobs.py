"""The benchmark's jobs. All start and compile at once; then each has the machine alone."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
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
from epmoe.cli.processes import EXIT_SECONDS, ranks_per_gpu, start_ranks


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


class RunningJob:
    def __init__(self, job: Job, settings: BenchSettings) -> None:
        self.job, self._ready, self._cleanup = job, False, ExitStack()
        # So that figures compare: ranks on one GPU get equal shares, and others start no daemon.
        variables = dict(job.variables)
        if (sharing := ranks_per_gpu(job.processes, settings)) > 1:
            variables |= mps.equal_share(sharing)
        placed = replace(settings, mps=sharing > 1)
        self.processes = self._cleanup.enter_context(
            start_ranks(
                _work, job, settings, settings=placed, ranks=job.processes, variables=variables
            )
        )

    def wait_until_ready(self, patience: float) -> None:
        if not self._ready:
            self.receive(patience)
            self._ready = True

    def take_turn(self) -> None:
        for pipe in self.processes.pipes:
            with suppress(OSError):  # `receive` tells of a process that is gone
                pipe.send(None)

    def receive(self, patience: float) -> tuple[str, Any]:
        """The next report of rank 0, as (kind, content)."""
        pipes = self.processes.pipes
        if not (ready := wait(pipes, patience)):
            raise Crash(f"failed: no sign of life for {patience:g} s")
        index = next(index for index, pipe in enumerate(pipes) if pipe in ready)
        try:
            kind, content = pipes[index].recv()
        except (EOFError, OSError):
            process = self.processes.ranks[index]
            process.join(EXIT_SECONDS)
            raise Crash(f"failed: its process ended with status {process.exitcode}") from None
        if kind == "crash":
            raise Crash(content)
        return kind, content

    def dismiss(self) -> None:
        """Let idle processes end, without waiting for them."""
        self.processes.close_pipes()

    def stop(self) -> None:
        self._cleanup.close()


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


def _work(pipe: Connection, job: Job, settings: BenchSettings) -> None:
    if settings.on_gpu:
        torch.set_num_threads(1)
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
