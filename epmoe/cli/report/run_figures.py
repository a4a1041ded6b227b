"""The figures of `epmoe run`."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from epmoe.cli.report.drawing import COLOURS, GREY, SHARED, WIDTH, fit, latency_axes, number
from epmoe.cli.report.fields import LAYER_STAGES, WHOLE_LAYER, Record
from epmoe.cli.report.results import Source

_LABELLED_RANKS = 8


def imbalance(rows: Sequence[float] | None) -> float | None:
    """The busiest rank's rows over the mean."""
    return max(rows) * len(rows) / sum(rows) if rows and sum(rows) else None


def _caption(figure: Figure, runs: Sequence[Source]) -> None:
    text = fit(", ".join(dict.fromkeys(source.hardware for source in runs)), 70)
    if any(source.run["shared_gpu"] for source in runs):
        text += f"; * {SHARED}"
    figure.suptitle(text, size=9, color=GREY)


def stage_figure(runs: Sequence[Source]) -> Figure | None:
    if not (timed := [source for source in runs if source.run["stages_us"]]):
        return None
    figure = Figure((WIDTH, 1.3 + 0.36 * len(timed)))
    axes = figure.subplots()
    rows, start = np.arange(len(timed)), np.zeros(len(timed))
    for stage, colour in zip(LAYER_STAGES, COLOURS, strict=False):
        times = [source.run["stages_us"][stage] for source in timed]
        axes.barh(rows, times, 0.62, left=start, color=colour, label=stage)
        start = start + times
    whole = [source.run["stages_us"][WHOLE_LAYER] for source in timed]
    axes.plot(whole, rows, "D", color="black", markersize=5, label="whole layer, timed apart")
    ends = np.maximum(start, whole)
    for row, source in enumerate(timed):
        text = f"   {number(whole[row])}{'*' if source.run['shared_gpu'] else ''}"
        axes.text(ends[row], row, text, va="center")
    axes.set_yticks(rows, [fit(source.label, 44, 2) for source in timed])
    axes.set(xlabel="µs", xlim=(0, 1.15 * ends.max()), ylim=(len(timed) - 0.5, -0.5))
    axes.grid(axis="x")
    figure.legend(loc="outside lower center", ncols=5)
    _caption(figure, timed)
    return figure


def latency_figure(runs: Sequence[Source]) -> Figure | None:
    """A line through the runs that differ only in their tokens."""
    families = defaultdict(list)
    for source in sorted(runs, key=lambda source: source.run["tokens"]):
        if (run := source.run)["stages_us"]:
            rest = " ".join(part for part in source.overrides if not part.startswith("tokens="))
            label = (rest or run["model"]) + ("*" if run["shared_gpu"] else "")
            families[label, source.sweep, source.hardware, run["model"], run["ranks"]].append(
                source
            )
    lines = [
        (label, own)
        for (label, *_), own in families.items()
        if own[0].run["tokens"] != own[-1].run["tokens"]
    ]
    if not lines:
        return None
    figure = Figure((WIDTH, max(3.4, 0.6 + 0.36 * len(lines))))
    axes = figure.subplots()
    for index, (label, own) in enumerate(lines):
        numbers = ", ".join(str(source.number) for source in own)
        axes.plot(
            [source.run["tokens"] for source in own],
            [source.run["stages_us"][WHOLE_LAYER] for source in own],
            "os^D"[index // len(COLOURS) % 4] + "-",
            color=COLOURS[index % len(COLOURS)],
            label=fit(f"{numbers}: {label}", 44, 2),
        )
    drawn = [source for _, own in lines for source in own]
    latency_axes(axes, (source.run["tokens"] for source in drawn))
    axes.set_ylabel("whole layer, µs")
    figure.legend(loc="outside right center")
    _caption(figure, drawn)
    return figure


def _count_ticks(axes: Axes) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(_LABELLED_RANKS, integer=True, min_n_ticks=1))


def _heat_map(axes: Axes, matrix: list[list[float]], colours: str) -> None:
    values = np.array(matrix, dtype=float)
    image = axes.imshow(values, cmap=colours, vmin=0, vmax=values.max() or 1, aspect="auto")
    _count_ticks(axes)
    if len(values) > _LABELLED_RANKS:
        axes.figure.colorbar(image, ax=axes)
        return
    for (row, column), value in np.ndenumerate(values):
        colour = "white" if value > 0.6 * values.max() else "black"
        text = f"{value:.{1 if value % 1 and value < 10 else 0}f}"
        size = 9 if len(values) <= 4 else 7.5
        axes.text(column, row, text, ha="center", va="center", color=colour, size=size)


def _draw_traffic(axes: Axes, run: Record) -> None:
    _heat_map(axes, run["traffic_tokens"], "Blues")
    size = f", {run['row_bytes']:,} bytes each" if run["row_bytes"] else ""
    axes.set(title=f"Tokens sent{size}", xlabel="to rank", ylabel="from rank")


def _draw_pairs(axes: Axes, run: Record) -> None:
    _heat_map(axes, run["traffic_pairs"], "Greens")
    axes.set(title="(Token, expert) pairs sent", xlabel="to rank", ylabel="from rank")


def _draw_experts(axes: Axes, run: Record) -> None:
    rows = run["rows_per_expert"]
    axes.stairs(rows, np.arange(len(rows) + 1) - 0.5, fill=True, color=COLOURS[0], linewidth=0)
    axes.axhline(sum(rows) / len(rows), color="black", linestyle=":", linewidth=1)
    axes.set(title="Load per expert, and its mean", xlabel="expert", ylabel="rows")
    _count_ticks(axes)


def _draw_ranks(axes: Axes, run: Record) -> None:
    loads = {"before": run["rows_per_rank_linear"], "after": run["rows_per_rank_planned"]}
    title = "Load per rank and the planner"
    if not all(loads.values()):
        loads, title = {"as run": run["rows_per_rank"]}, "Load per rank"
    width = 0.8 / len(loads)
    for index, (name, rows) in enumerate(loads.items()):
        places = np.arange(len(rows)) - 0.4 + width * (index + 0.5)
        label = f"{name}: busiest {number(imbalance(rows))}× the mean"
        axes.bar(places, rows, width, color=(GREY, COLOURS[2])[index], label=label)
    axes.set(title=title, xlabel="rank", ylabel="rows")
    axes.set_ylim(0, 1.35 * max(1, *map(max, loads.values())))
    axes.legend(loc="upper left", fontsize=8, handlelength=1)
    _count_ticks(axes)


def load_figure(run: Record) -> Figure:
    """Results of earlier releases lack the fields of some panels."""
    panels = (
        ("traffic_tokens", _draw_traffic),
        ("traffic_pairs", _draw_pairs),
        ("rows_per_expert", _draw_experts),
        ("rows_per_rank", _draw_ranks),
    )
    known = [draw for name, draw in panels if run[name]]
    rows = -(-len(known) // 2)
    figure = Figure((WIDTH, 2.5 * rows))
    for index, draw in enumerate(known, 1):
        draw(figure.add_subplot(rows, min(2, len(known)), index), run)
    return figure


def wait_figure(source: Source) -> Figure | None:
    if not (waits := source.run["wait_us"]):
        return None
    figure = Figure((WIDTH, 3))
    pairs, peers = figure.subplots(1, 2)
    _heat_map(pairs, waits, "Oranges")
    pairs.set(title="Wait in a round, µs", xlabel="for rank", ylabel="waiting rank")
    peers.bar(range(len(waits)), np.sum(waits, 0), color=COLOURS[5])
    peers.set(title="Waits for each rank, summed", xlabel="rank", ylabel="µs")
    _count_ticks(peers)
    _caption(figure, [source])
    return figure
