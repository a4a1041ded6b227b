"""Start the engines side by side, and time them in turns once all are quiet."""

import importlib.util
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import metadata
from multiprocessing.connection import wait
from pathlib import Path

import torch

from epmoe import ConfigError
from epmoe.cli.bench.cells import Cell
from epmoe.cli.bench.contest import OURS, Outcome
from epmoe.cli.bench.schedule import Machine
from epmoe.cli.bench.serve import plan
from epmoe.cli.bench.serve.engine import PREFILLS_PER_TURN
from epmoe.cli.bench.serve.process import EngineFailure, EngineProcess
from epmoe.cli.bench.serve.tally import Tally
from epmoe.cli.bench.settings import BenchSettings
from epmoe.cli.progress import say

_START_TIMEOUTS, _REQUEST_TIMEOUTS = 6, 2  # how long to wait, in units of `timeout`
_PROFILED_PREFILLS = 3


def check_machine(settings: BenchSettings) -> None:
    lacking = [] if settings.on_gpu else ["a GPU"]
    if importlib.util.find_spec("vllm") is None:
        lacking.append("vLLM (pip install 'vllm==0.35.*')")
    plugins = metadata.entry_points(group="vllm.general_plugins")
    if not any(plugin.module.startswith("epmoe.") for plugin in plugins):
        lacking.append("an installed epmoe, whose entry point gives vLLM the plugin")
    if lacking:
        raise ConfigError(f"the stage serve needs {' and '.join(lacking)}")


class Serving:
    """`deliver` gets each cell's outcome. The engines' logs go to the folder `logs`."""

    def __init__(
        self, settings: BenchSettings, logs: Path, deliver: Callable[[Cell, Outcome, Machine], None]
    ) -> None:
        self._settings, self._logs, self._deliver = settings, logs, deliver
        self._began = time.monotonic()
        self._tallies: dict[Cell, Tally] = {}

    def run(self, cells: Sequence[Cell], machine: Machine, free_bytes: int) -> None:
        self._tallies = {cell: Tally() for cell in cells}
        setups = plan.setups_for(cells, importlib.util.find_spec("flashinfer") is not None)
        waves = plan.waves(setups, free_bytes)
        with ExitStack() as cleanup:

            def launch(setup: plan.Setup) -> EngineProcess:
                engine = EngineProcess(setup, self._settings, self._logs)
                cleanup.callback(engine.stop)
                return engine

            # All import vLLM now, and none takes memory before it is asked to start.
            engines = {setup: launch(setup) for setup in setups}
            rehearsals = [launch(setup) for setup in plan.rehearsals(waves, free_bytes)]
            for engine in rehearsals:
                self._prepare(engine)
            for wave in waves:
                own = [engines[setup] for setup in wave]
                self._start(own)
                self._stop(rehearsals)
                self._time(own)
                self._stop(own)
                if wave[-1] == [s for s in setups if s.variant == wave[0].variant][-1]:
                    for cell in self._cells(own[0]):
                        self._deliver(cell, self._tallies[cell].outcome(), machine)

    def _say(self, text: str) -> None:
        say(f"[{time.monotonic() - self._began:4.0f} s] {text}")

    def _cells(self, engine: EngineProcess) -> list[Cell]:
        return [cell for cell in self._tallies if cell.variant == engine.setup.variant]

    def _deadline(self, timeouts: int) -> float:
        return time.monotonic() + timeouts * max(self._settings.timeout, 10)

    def _prepare(self, engine: EngineProcess) -> list[tuple[str, Cell]]:
        """Ask for all that comes before timing. Returns the requests, in order."""
        cells, is_judge = self._cells(engine), engine.setup.side != OURS
        methods = ("check", "control") if is_judge else ("check",)
        requests = [(method, cell) for cell in cells for method in methods]
        engine.send("start")
        for method, cell in requests:
            engine.send(method, cell.tokens)
        return [("start", cells[0]), *requests]

    def _start(self, engines: Sequence[EngineProcess]) -> None:
        self._say(f"starting {', '.join(engine.setup.name for engine in engines)}")
        deadline = self._deadline(_START_TIMEOUTS)
        pending = {engine: self._prepare(engine) for engine in engines}
        while pending:
            ready = wait([engine.pipe for engine in pending], max(0, deadline - time.monotonic()))
            for engine in [engine for engine in pending if engine.pipe in ready or not ready]:
                self._take(engine, *pending[engine].pop(0), deadline)
                if engine.pipe.closed or not pending[engine]:
                    del pending[engine]
        for cell in self._cells(engines[0]):
            self._tallies[cell].compare()

    def _time(self, engines: Sequence[EngineProcess]) -> None:
        cells = self._cells(engines[0])
        turns = -(-self._settings.samples // PREFILLS_PER_TURN)
        self._say("timing")
        for cell in cells:
            self._take_turns(engines, "wall_times", cell, turns)
        for cell in cells:  # last, as the profiler slows the host for good
            if cell.is_prefill:
                self._take_turns(engines, "busy_times", cell, _PROFILED_PREFILLS)

    def _take_turns(
        self, engines: Sequence[EngineProcess], method: str, cell: Cell, turns: int
    ) -> None:
        """There and back, so that a drift of the clocks slows all alike."""
        for turn in range(turns):
            for engine in engines[:: -1 if turn % 2 else 1]:
                if not (engine.pipe.closed or self._tallies[cell].of[engine.setup].problem):
                    engine.send(method, cell.tokens)
                    self._take(engine, method, cell, self._deadline(_REQUEST_TIMEOUTS))

    def _take(self, engine: EngineProcess, method: str, cell: Cell, deadline: float) -> None:
        """Enter the answer to a request, or its failure."""
        every = {own: self._tallies[own].of[engine.setup] for own in self._cells(engine)}
        try:
            value = engine.receive(deadline)
        except EngineFailure as failure:
            if method == "busy_times" and failure.lost:
                every[cell].busy_problem = str(failure)
            else:
                absent = method == "start" and engine.setup.side != OURS
                problem = f"absent: it did not start, and {failure}" if absent else str(failure)
                # The cells are timed in order, so those before this one are complete.
                first = list(every).index(cell) if method == "wall_times" else 0
                for own in list(every)[first:] if failure.lost else [cell]:
                    every[own].problem = every[own].problem or problem
            self._say(f"{engine.setup.name}: {failure}")
            if failure.lost:
                engine.stop()
                say("\n    ".join([f"The end of {engine.log}:", *engine.log_tail()]))
            return
        if method == "start":
            self._say(f"{engine.setup.name} has started, with {value}")
            for answers in every.values():
                answers.start = value
        else:
            getattr(every[cell], method).extend(value)

    def _stop(self, engines: Sequence[EngineProcess]) -> None:
        for engine in engines:
            engine.dismiss()
        for engine in engines:
            engine.stop()


def measure_serving(
    cells: Sequence[Cell],
    settings: BenchSettings,
    logs: Path,
    deliver: Callable[[Cell, Outcome, Machine], None],
) -> None:
    machine = Machine(torch.cuda.get_device_name(0))
    Serving(settings, logs, deliver).run(cells, machine, torch.cuda.mem_get_info(0)[0])
