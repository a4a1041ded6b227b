"""`epmoe bench`."""

import time
from collections import Counter
from functools import partial

from epmoe import ConfigError
from epmoe.cli import compose, launch
from epmoe.cli.bench import records
from epmoe.cli.bench.cells import (
    RACED_STAGES,
    SEVERAL_FORMATS,
    Cell,
    four_bit_cells,
    gpt_oss_cells,
    scaled_for_cpu,
    select,
    standard_cells,
)
from epmoe.cli.bench.contest import Outcome
from epmoe.cli.bench.round_trip import config_for
from epmoe.cli.bench.schedule import Machine, Schedule
from epmoe.cli.bench.serve import stage as serve
from epmoe.cli.bench.settings import BenchSettings
from epmoe.cli.failure import Ending
from epmoe.cli.folder import RunFolder
from epmoe.cli.four_bit import FOUR_BIT
from epmoe.cli.processes import ranks_per_gpu
from epmoe.cli.progress import progress_bar, say
from epmoe.cli.sweep import Job, run_command
from epmoe.cli.torchrun import torchrun_world_size

_ON_CPU = (
    "On the CPU the cells are scaled down (H and I by 32, large batches by 16) and have no targets."
)
_SHARED = "* The ranks share a GPU under MPS: they talk through its memory, not through NVLink."


def chosen_cells(settings: BenchSettings) -> list[Cell]:
    if model := settings.model:
        config_for(model, 1)  # refuses an impossible shape
        model.check_routing()
        model.expert_activation()
        if model.intermediate < 8 or model.intermediate % 8:
            raise ConfigError(f"intermediate must be a multiple of 8, got {model.intermediate}")
    every = standard_cells(*map(compose.load_model, ("default", "deepseek_v3", "qwen3_30b")))
    every += four_bit_cells(*map(compose.load_model, ("deepseek_v3", "kimi_k2", "gpt_oss_120b")))
    every += gpt_oss_cells(compose.load_model("gpt_oss_20b"))
    if kind := settings.weights:
        every = [
            c for c in every if c.stage not in SEVERAL_FORMATS or kind == (c.variant or "bf16")
        ]
    cells = select(every, settings.stage_list, model, settings.token_list, settings.rank_list)
    cells = [cell for cell in cells if _holds_shape(cell, named=settings.stages is not None)]
    if not cells:
        stages = ", ".join(settings.stage_list)
        cause = "exist, but " if set(settings.stage_list) & set(RACED_STAGES) else "are fixed, and "
        raise ConfigError(
            f"the cells of {stages} {cause}model, tokens, ranks and weights match none"
        )
    if not settings.on_gpu and any(cell.stage == "layer_link" for cell in cells):
        raise ConfigError("the stage layer_link needs a GPU")
    if any(cell.stage == "serve" for cell in cells):
        serve.check_machine(settings)
    return cells if settings.on_gpu else [scaled_for_cpu(cell) for cell in cells]


def _holds_shape(cell: Cell, named: bool) -> bool:
    """Whether the cell's weights can have its shape. A stage that was `named` must be run."""
    try:
        if cell.variant in FOUR_BIT:
            cell.model.check_sizes(FOUR_BIT[cell.variant])
    except ConfigError:
        if named:
            raise
        return False
    return True


class _Report:
    def __init__(self, folder: RunFolder, settings: BenchSettings) -> None:
        self._folder, self._settings = folder, settings
        self.records: list[records.Record] = []
        self._told: set[tuple[str, str]] = set()

    def add(self, cell: Cell, outcome: Outcome, machine: Machine) -> None:
        if not self.records:
            rates = {kind: rate / 1e9 for kind, rate in machine.rates.items()}
            operations = rates.pop("operations", 0) / 1e3
            rates.pop("fp8_operations", None)
            measured = [f"{rate:.0f} GB/s {kind}" for kind, rate in rates.items()]
            measured += [f"{operations:.3g} TFLOP/s in bf16"] * bool(operations)
            heading = ": ".join(filter(None, (machine.gpu or "CPU", ", ".join(measured))))
            say(f"{heading}\n\n{records.HEADER}".rstrip())
        shared = ranks_per_gpu(cell.processes, self._settings) > 1
        record = records.make_record(cell, outcome, machine.rates, machine.gpu, shared)
        self._folder.record(record)
        self.records.append(record)
        lines = [records.table_row(record)]
        for problem in outcome.problems.items():
            if problem not in self._told or record["verdict"] == "error":
                self._told.add(problem)
                lines.append("    {}: {}".format(*problem))
        say("\n".join(lines))


def run(arguments: list[str]) -> int:
    return run_command("bench", BenchSettings, arguments, _prepare)


def _prepare(settings: BenchSettings) -> tuple[BenchSettings, Job]:
    if torchrun_world_size():
        raise ConfigError("bench starts its own ranks: run it without torchrun, and set ranks=")
    launch.check_launch(settings, 1)
    return settings, partial(_measure, settings, chosen_cells(settings))


def _measure(
    settings: BenchSettings, cells: list[Cell], folder: RunFolder, label: str | None
) -> Ending:
    began = time.monotonic()
    if label is not None:
        say(f"\n{label}")
    report = _Report(folder, settings)
    say(f"Cells: {len(cells)}. {'' if settings.on_gpu else _ON_CPU}".strip())
    with progress_bar(len(cells), "cell") as bar:

        def deliver(cell: Cell, outcome: Outcome, machine: Machine) -> None:
            report.add(cell, outcome, machine)
            bar.update()

        if kernels := [cell for cell in cells if cell.stage != "serve"]:
            Schedule(settings, deliver).run(kernels)
        if served := [cell for cell in cells if cell.stage == "serve"]:
            assert folder.path is not None
            serve.measure_serving(served, settings, folder.path.absolute(), deliver)
    say()
    if any(record["shared_gpu"] for record in report.records):
        say(_SHARED)
    verdicts = Counter(record["verdict"] or "without a target" for record in report.records)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    say(f"{tally}, in {time.monotonic() - began:.0f} s: {folder.path}/results.jsonl")
    failed = dict.fromkeys(r["stage"] for r in report.records if r["verdict"] == "error")
    return Ending(1, f"errors in {', '.join(failed)}") if failed else Ending(0)
