"""The figures' numbers, as rows of text."""

from collections.abc import Sequence
from dataclasses import dataclass

from epmoe.cli.report.bench_figures import peer_name, ratio_of, speed_up
from epmoe.cli.report.drawing import number
from epmoe.cli.report.fields import LAYER_STAGES, WHOLE_LAYER, Record
from epmoe.cli.report.results import Source, differing_keys
from epmoe.cli.report.run_figures import imbalance

_TIMES = (*LAYER_STAGES, WHOLE_LAYER)
_FURTHER = (("memory_bytes", 1e6, "memory, MB"), ("error", 0.01, "error, %"))  # field, unit, title
_CELL = (
    "stage",
    "variant",
    "model",
    "experts",
    "top_k",
    "hidden",
    "intermediate",
    "ranks",
    "tokens",
)


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    numeric: range = range(0)  # the columns that are aligned to the right


def marked_time(value: float | None, record: Record) -> str:
    return number(value) + ("*" if value is not None and record["shared_gpu"] else "")


def _stage_time(run: Record, stage: str) -> float | None:
    return run["stages_us"][stage] if run["stages_us"] else None


def _cell_name(cell: Record) -> str:
    stage = " ".join(filter(None, (cell["stage"], cell["variant"])))
    return f"{stage}, {cell['model']} W={cell['ranks']} T={cell['tokens']}"


def _versions(source: Source) -> dict[str, str]:
    return source.about["versions"] if source.about else {}


def sources(sources: Sequence[Source]) -> Table:
    rows = [
        [
            str(source.number),
            "bench" if source.is_bench else "run",
            source.name,
            " ".join(source.overrides),
            source.hardware,
            source.about["started"][:16].replace("T", " ") if source.about else "",
            ", ".join(f"{n} {v}" for n, v in _versions(source).items() if n in ("epmoe", "torch")),
        ]
        for source in sources
    ]
    return Table(["#", "command", "folder", "settings", "hardware", "started", "versions"], rows)


def describe_run(run: Record) -> str:
    weights = f" and {run['weights']} weights" if run["weights"] else ""
    parts = [
        f"{run['model']} with I={run['intermediate']}{weights}",
        f"{run['ranks']} ranks on {run['hardware']}",
        f"{run['tokens']} tokens",
        f"{run['transport']} transport",
        f"{run['expert_kernel']} expert kernel",
    ]
    if run["workload"]:
        detail = f" ({run['workload_detail']})" if run["workload_detail"] else ""
        parts.append(f"{run['workload']} routing{detail}")
    if run["placement"]:
        spare = f", where the planner has {run['spare_slots']} spare slots"
        parts.append(f"{run['placement']} placement{spare if run['spare_slots'] else ''}")
    straggler = "" if run["straggler"] is None else f" Rank {run['straggler']} is the straggler."
    return f"{', '.join(parts)}.{straggler}"


def runs(runs: Sequence[Source]) -> Table:
    rows = []
    for source in runs:
        run = source.run
        failed = [name for name, check in run["checks"].items() if check.get("failed_ranks")]
        rows.append(
            [
                source.label,
                *(marked_time(_stage_time(run, stage), run) for stage in _TIMES),
                number(imbalance(run["rows_per_rank"])),
                "passed" if run["passed"] else f"FAILED {', '.join(failed)}",
            ]
        )
    return Table(["run", *_TIMES, "imbalance", "checks"], rows, range(1, len(_TIMES) + 2))


def _beside_peers(cell: Record, field: str, unit: float) -> list[str]:
    """epmoe's figure and that of the fastest peer."""
    fastest = min(cell["peers_us"], key=cell["peers_us"].get, default=None)
    figures = (cell[field], (cell[f"peers_{field}"] or {}).get(fastest))
    return [number(None if figure is None else figure / unit) for figure in figures]


def raced_cells(cells: Sequence[Record]) -> Table:
    peers = sorted({peer for cell in cells for peer in cell["peers_us"]})
    ours = {"epmoe": "epmoe_us"}
    if any(cell["epmoe_exact_us"] for cell in cells):
        ours = {"epmoe, reduced": "epmoe_us", "exact": "epmoe_exact_us"}
    if any(cell["epmoe_staged_us"] for cell in cells):
        ours["staged"] = "epmoe_staged_us"
    further = [kind for kind in _FURTHER if any(cell[kind[0]] for cell in cells)]
    names = [peer_name(cells[0]["stage"], peer) for peer in peers]
    header = ["model", "W", "T", *ours, *names, "floor", "ratio", "target"]
    header += [text for *_, title in further for text in (title, "best peer's")]
    header += ["verdict", "ran with"]
    rows = [
        [
            " ".join(filter(None, (cell["model"], cell["variant"]))),
            *(str(cell[name]) for name in ("ranks", "tokens")),
            *(marked_time(cell[name], cell) for name in ours.values()),
            *(marked_time(cell["peers_us"].get(peer), cell) for peer in peers),
            *map(number, (cell["floor_us"], speed_up(cell), cell["target"])),
            *(text for field, unit, _ in further for text in _beside_peers(cell, field, unit)),
            cell["verdict"] or "",
            cell["settings"].get("epmoe", ""),
        ]
        for cell in cells
    ]
    return Table(header, rows, range(1, len(header) - 2))


def served_cells(cells: Sequence[Record]) -> Table:
    """A row for each cell's wall time, and another for the GPU's busy time where it has one."""
    header = ["model", "T", "time", "epmoe", "vLLM", "ratio", "target", "verdict"]
    rows = []
    for cell in cells:
        for kind, ours, peers in (
            ("wall", cell["epmoe_us"], cell["peers_us"]),
            ("GPU busy", cell["epmoe_busy_us"], cell["peers_busy_us"] or {}),
        ):
            stock, is_wall = min(peers.values(), default=None), kind == "wall"
            if not (is_wall or ours or stock):
                continue
            ratio = ratio_of(stock, ours) if stock and ours else None
            notes = [
                cell["verdict"] or "",
                *(cell["settings"].get(n, "") for n in ("epmoe", "vllm")),
            ]
            rows.append(
                [
                    " ".join(filter(None, (cell["model"], cell["variant"]))),
                    str(cell["tokens"]),
                    kind,
                    *map(number, (ours, stock, ratio, cell["target"])),
                    *(note * is_wall for note in notes),
                ]
            )
    return Table([*header, "epmoe ran with", "vLLM ran with"], rows, range(1, 7))


def limits(cells: Sequence[Record]) -> Table:
    rows = []
    for cell in cells:
        measured, limit = marked_time(cell["epmoe_us"], cell), number(cell["target"])
        if cell["stage"] == "growth":
            time, memory = marked_time(cell["time_growth"], cell), number(cell["memory_growth"])
            measured, limit = f"time ×{time}, memory ×{memory}", f"×{limit}"
        rows.append([_cell_name(cell), measured, limit, cell["verdict"] or ""])
    return Table(["cell", "measured", "limit", "verdict"], rows, range(1, 3))


def problems(cells: Sequence[Record]) -> Table:
    rows = [[_cell_name(cell), *problem] for cell in cells for problem in cell["problems"].items()]
    return Table(["cell", "contender", "cause"], rows)


def differences(first: Source, second: Source) -> Table:
    pair = (first, second)
    rows = [["folder", first.name, second.name], ["hardware", first.hardware, second.hardware]]
    rows += [[key, *(s.settings.get(key, "") for s in pair)] for key in differing_keys(pair)]
    ours, theirs = map(_versions, pair)
    rows += [
        [name, own, theirs[name]] for name, own in ours.items() if theirs.get(name, own) != own
    ]
    return Table(["", str(first.number), str(second.number)], rows)


def comparison(first: Source, second: Source) -> Table:
    """The stages of two runs, or the cells that two benchmarks share."""

    def times(source: Source) -> dict[object, tuple[str, float | None, Record]]:
        if source.is_bench:
            return {
                tuple(cell[name] for name in _CELL): (_cell_name(cell), cell["epmoe_us"], cell)
                for cell in source.records
            }
        return {stage: (stage, _stage_time(source.run, stage), source.run) for stage in _TIMES}

    rows, others = [], times(second)
    for key, (name, before, record) in times(first).items():
        if key in others:
            _, after, other = others[key]
            change = f"{after / before - 1:+.1%}" if before and after else "–"
            rows.append([name, marked_time(before, record), marked_time(after, other), change])
    return Table(["time", str(first.number), str(second.number), "change"], rows, range(1, 4))
