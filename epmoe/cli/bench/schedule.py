"""Split the cells among jobs, give each its turn, and carry on after a crash."""

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from epmoe.cli import mps
from epmoe.cli.bench.cells import FFN_STAGES, Cell
from epmoe.cli.bench.contest import OURS, Outcome
from epmoe.cli.bench.jobs import Crash, Job, RunningJob
from epmoe.cli.bench.settings import BenchSettings
from epmoe.cli.processes import ranks_per_gpu
from epmoe.cli.progress import say

_BUILD_SECONDS = 900  # for the peers' compilers, on a machine with few cores
_NO_MPS = "not run: ranks that share a GPU without MPS take turns, so their time means nothing"


@dataclass
class Machine:
    gpu: str | None = None
    rates: dict[str, float] = field(default_factory=dict)


def _jobs(cells: Sequence[Cell], on_gpu: bool, caches: Path) -> list[Job]:
    """In the order of their turns: the most ranks last, when the others have freed their memory."""
    starts = [cell for cell in cells if cell.stage == "compile"]
    rest = [cell for cell in cells if cell.stage != "compile"]
    alone = [cell for cell in rest if cell.processes == 1]
    slow = [cell for cell in alone if cell.stage in (*FFN_STAGES, "layer")]
    jobs = [Job(ahead=[cell]) for cell in sorted(slow, key=lambda c: -c.tokens) if on_gpu]
    jobs.append(Job(alone, [cell for cell in alone if cell not in slow], ceilings=True))
    empty = {
        name: str(caches / name)
        for name in ("EPMOE_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
    }
    jobs += [Job([cell], variables=empty) for cell in starts]  # the first fills them for the next
    for size in sorted({cell.processes for cell in rest} - {1}):
        of_size = sorted((c for c in rest if c.processes == size), key=lambda cell: cell.tokens)
        jobs.append(Job(of_size, of_size, size))
    return jobs


class Schedule:
    """`deliver` gets each cell's outcome as soon as it is known."""

    def __init__(
        self, settings: BenchSettings, deliver: Callable[[Cell, Outcome, Machine], None]
    ) -> None:
        self._settings, self._deliver = settings, deliver
        self._cleanup = ExitStack()
        self.machine = Machine()

    def run(self, cells: Sequence[Cell]) -> None:
        settings, began = self._settings, time.monotonic()
        has_mps = settings.mps is not False and mps.is_available()
        refused = [c for c in cells if ranks_per_gpu(c.processes, settings) > 1 and not has_mps]
        with self._cleanup:
            caches = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="epmoe-"))
            jobs = _jobs([c for c in cells if c not in refused], settings.on_gpu, Path(caches))
            if not settings.on_gpu:  # nothing to compile, and perhaps little memory
                for job in jobs:
                    self._finish(self._start(job))
                return
            started = [self._start(job) for job in jobs]
            ready = [running for running in started if self._gets_ready(running)]
            say(f"Started and compiled in {time.monotonic() - began:.0f} s.")
            for job, running in zip(jobs, started, strict=True):
                if not job.measures:
                    running.processes.wait_for_exit()
                elif running in ready:
                    self._finish(running)
                else:
                    self._finish(self._start(replace(job, restarted=True)))
        for cell in refused:
            self._deliver(cell, Outcome(problems={OURS: _NO_MPS}), self.machine)

    def _start(self, job: Job) -> RunningJob:
        running = RunningJob(job, self._settings)
        self._cleanup.callback(running.stop)
        return running

    def _gets_ready(self, running: RunningJob) -> bool:
        with suppress(Crash):
            running.wait_until_ready(_BUILD_SECONDS)
            if not running.job.measures:
                running.dismiss()
            return True
        running.stop()
        return False

    def _finish(self, running: RunningJob) -> None:
        while rest := self._turn(running):
            running = self._start(rest)

    def _turn(self, running: RunningJob) -> Job | None:
        """Measure a job's cells. After a crash, the job that takes up the rest."""
        job, cells, culprit = running.job, list(running.job.cells), None
        ceilings = job.ceilings
        try:
            running.wait_until_ready(_BUILD_SECONDS)
            running.take_turn()
            while cells or ceilings:
                kind, content = running.receive(5 * max(self._settings.timeout, 10))
                if kind == "turn":
                    culprit = content
                elif kind == "machine":
                    self.machine, ceilings = Machine(*content), False
                else:
                    self._deliver(cells.pop(0), content, self.machine)
            running.dismiss()
            running.processes.wait_for_exit()
            return None
        except Crash as crash:
            ruled_out = dict(job.ruled_out)
            if ceilings:
                say(f"There will be no floors: measuring the machine {crash}")
            elif culprit in (None, OURS):  # epmoe gets another try in the next cell
                self._deliver(cells.pop(0), Outcome(problems={OURS: str(crash)}), self.machine)
            else:
                ruled_out[culprit] = f"{crash} (in {cells[0].stage}, {cells[0].tokens} tokens)"
            rest = replace(job, cells=cells, ceilings=False, restarted=True, ruled_out=ruled_out)
            return rest if cells else None
        finally:
            running.stop()
