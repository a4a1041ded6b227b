"""The sections of the page. All of their text is plain: the template escapes it."""

import base64
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
from matplotlib.figure import Figure
from tqdm import tqdm

from epmoe.cli.report import bench_figures, drawing, run_figures, tables, whole_model
from epmoe.cli.report.results import Results, Source
from epmoe.cli.report.tables import Table

# What a benchmark's figures tell apart by themselves.
_BENCH_AXES = ("model", "ranks", "tokens", "stages")


@dataclass(frozen=True)
class Picture:
    file: str
    description: str
    png: bytes

    @property
    def encoded(self) -> str:
        return base64.b64encode(self.png).decode()


@dataclass
class Section:
    title: str
    text: str = ""
    nested: bool = False
    pictures: list[Picture] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)

    def show(self, name: str, description: str, figure: Figure | None) -> "Section":
        if figure is not None:
            self.pictures.append(Picture(f"{name}.png", description, drawing.png(figure)))
        return self


def _bench_groups(benches: Sequence[Source]) -> Iterator[tuple[str, list[Source]]]:
    """The cells of a sweep share figures, unless they differ in more than their shapes."""
    groups = defaultdict(list)
    for source in benches:
        rest = [o for o in source.overrides if o.partition("=")[0] not in _BENCH_AXES]
        groups[source.sweep or source.number, *rest].append(source)
    for (_, *settings), sources in groups.items():
        numbers = ", ".join(str(source.number) for source in sources)
        yield " ".join([f"Benchmark {numbers}", *map(str, settings)]), sources


def _bench_sections(title: str, sources: Sequence[Source]) -> Iterator[Section]:
    cells = [cell for source in sources for cell in source.records]
    prefix = f"bench-{sources[0].number}"
    speed = bench_figures.speed_figure(cells)
    overview = Section(title, "Times are medians in microseconds, on the slowest rank.")
    yield overview.show(f"{prefix}-speed", "Speed over the best peer in each cell", speed)
    for stage, name in bench_figures.STAGES.items():
        if own := [cell for cell in cells if cell["stage"] == stage]:
            table = tables.served_cells if stage == "serve" else tables.raced_cells
            section = Section(name, nested=True, tables=[table(own)])
            description = f"{name}: latency against tokens, with the peers and the floor"
            yield section.show(f"{prefix}-{stage}", description, bench_figures.latency_figure(own))
    if rest := [cell for cell in cells if cell["stage"] not in bench_figures.STAGES]:
        yield Section("Host time, start and growth", nested=True, tables=[tables.limits(rest)])
    if (problems := tables.problems(cells)).rows:
        yield Section("Not measured", nested=True, tables=[problems])


def _whole_model_sections(runs: Sequence[Source]) -> Iterator[Section]:
    for source in runs:
        if (run := source.run)["whole_model"]:
            own = [whole_model.totals(run), whole_model.layers(run)]
            section = Section(
                f"Every layer of run {source.label}", whole_model.describe(run), tables=own
            )
            description = "Imbalance and time of each layer under three placements"
            yield section.show(f"run-{source.number}-layers", description, whole_model.figure(run))


def _run_sections(runs: Sequence[Source]) -> Iterator[Section]:
    text = (
        "Medians in microseconds, on the slowest rank. Dispatch and combine include the wait for "
        "slower ranks. Imbalance is the busiest rank's rows over the mean."
    )
    stages = Section("Time per stage", text, tables=[tables.runs(runs)])
    yield stages.show("stages", "Time per stage of each run", run_figures.stage_figure(runs))
    if latency := run_figures.latency_figure(runs):
        title = "Latency against tokens"
        yield Section(title).show("latency", f"{title}, for the whole layer", latency)
    text = (
        "A token goes to a rank once, however many of its experts are there. "
        "What is on the diagonal stays on its own rank."
    )
    yield Section("Traffic and load", text)
    for source in runs:
        run, name = source.run, f"run-{source.number}"
        section = Section(f"Run {source.label}", tables.describe_run(run), nested=True)
        description = "Traffic between ranks, and load per expert and per rank"
        section.show(f"{name}-load", description, run_figures.load_figure(run))
        yield section.show(f"{name}-waits", "Waits for each peer", run_figures.wait_figure(source))


def _side_by_side(kind: str, sources: Sequence[Source]) -> Iterator[Section]:
    if len(sources) < 2 or not (table := tables.comparison(*sources[:2])).rows:
        return
    first, second = sources[:2]
    text = "Times are microseconds."
    if len(sources) > 2:
        text += " To compare another pair, name their folders first."
    title = f"{kind} {first.number} and {second.number} side by side"
    yield Section(title, text, tables=[tables.differences(first, second), table])


def _sections(results: Results) -> Iterator[Section]:
    yield Section("Results", tables=[tables.sources(results.sources)])
    if results.unfinished:
        rows = [list(row) for row in results.unfinished]
        yield Section("Failed or unfinished", tables=[Table(["folder", "cause"], rows)])
    if results.runs:
        yield from _side_by_side("Runs", results.runs)
        yield from _whole_model_sections(results.runs)
        yield from _run_sections(results.runs)
    yield from _side_by_side("Benchmarks", results.benches)
    for title, sources in _bench_groups(results.benches):
        yield from _bench_sections(title, sources)


def render(results: Results) -> dict[str, bytes]:
    """The report's files by name. No name comes from the results' own text."""
    with drawing.style():
        progress = tqdm(_sections(results), "drawing", unit=" sections", disable=None, leave=False)
        sections = list(progress)
    template = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    ).from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    shared_gpu = any(cell["shared_gpu"] for source in results.sources for cell in source.records)
    page = template.render(sections=sections, shared_gpu=shared_gpu)
    pictures = {picture.file: picture.png for section in sections for picture in section.pictures}
    return pictures | {"index.html": page.encode(errors="replace")}
