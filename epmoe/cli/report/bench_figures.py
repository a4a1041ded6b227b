"""The figures of `epmoe bench`."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from epmoe.cli.report.drawing import COLOURS, GREY, SHARED, WIDTH, fit, latency_axes
from epmoe.cli.report.fields import Record
from epmoe.cli.report.results import hardware_of

STAGES = {
    "route": "Route",
    "group": "Group by expert",
    "ffn": "Expert FFN, one rank's share",
    "ffn_fp8": "Expert FFN in FP8, one rank's share",
    "ffn_w4": "4-bit expert FFN, one rank's share",
    "exchange_rank": "Dispatch and combine, rank layout",
    "exchange_expert": "Dispatch and combine, expert layout",
    "layer": "Whole layer",
    "layer_link": "Whole layer, one rank of a node on a stand-in link; targets are in floors",
    "serve": "A whole vLLM step",
}
_PEERS = {
    "vllm": "vLLM",
    "vllm_triton": "vLLM Triton",
    "deep_gemm": "DeepGEMM",
    "flashinfer": "FlashInfer",
    "humming": "Humming",
    "mega_moe": "Mega MoE",
    "cute_dsl": "FlashInfer CuTe DSL",
    "cutlass_moe": "FlashInfer CUTLASS",
    "moe_ep": "FlashInfer moe_ep",
}
_COLUMNS = 3


def peer_name(stage: str, peer: str) -> str:
    if (stage, peer) == ("exchange_expert", "flashinfer"):
        return "FlashInfer + vLLM"
    chain = stage == "layer" and peer in ("vllm_triton", "deep_gemm")
    return _PEERS.get(peer, peer) + " chain" * chain


def best_peer(cell: Record) -> tuple[str, float] | None:
    if not cell["peers_us"]:
        return None
    peer, time = min(cell["peers_us"].items(), key=lambda item: item[1])
    return peer_name(cell["stage"], peer), time


def ratio_of(peer_time: float, own_time: float) -> float:
    """Rounded down, so that a miss never reads as its target."""
    return math.floor(100 * peer_time / own_time + 1e-9) / 100


def speed_up(cell: Record) -> float | None:
    if not (cell["epmoe_us"] and (best := best_peer(cell))):
        return None
    return ratio_of(best[1], cell["epmoe_us"])


def _shape(cell: Record) -> str:
    ranks = f"W={cell['ranks']}" if cell["ranks"] > 1 else ""
    return " ".join(filter(None, (fit(cell["model"], 16), fit(cell["variant"] or "", 8), ranks)))


def _draw_column(axes: Axes, stages: Sequence[list[Record]], rows: float, widest: float) -> None:
    row, ticks = 0.0, {}
    for cells in stages:
        heading = STAGES[cells[0]["stage"]]
        axes.text(0, row, heading, weight="bold", va="center", size=10)
        if any(cell["shared_gpu"] for cell in cells):
            row += 0.85
            axes.text(0, row, SHARED, va="center", color="#9a4a00")
        top = row + 0.55
        for cell in cells:
            row += 1
            ratio, best = speed_up(cell), best_peer(cell)
            assert ratio is not None and best is not None
            axes.barh(row, ratio, 0.72, color=COLOURS[cell["shared_gpu"]])
            note = f"{ratio:.2f}× {fit(best[0], 20)}"
            note += ", a miss" if cell["verdict"] == "miss" else ""
            note += ", a peer has no time" if cell["verdict"] == "unknown" else ""
            axes.text(max(ratio, 1) + widest / 50, row, note, va="center", in_layout=False)
            ticks[row] = f"{_shape(cell)} T={cell['tokens']}"
        axes.plot([1, 1], [top, row + 0.45], color="black", linewidth=0.9)
        row += 1.5
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set(xlim=(0, 1.5 * widest), ylim=(rows, -0.7), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def speed_figure(cells: Sequence[Record]) -> Figure | None:
    """Each cell's speed over its best peer's, in two columns of stages."""
    raced = [cell for cell in cells if speed_up(cell) is not None]
    raced.sort(
        key=lambda c: (c["variant"] or "", c["experts"], c["model"], c["ranks"], c["tokens"])
    )
    stages = [own for stage in STAGES if (own := [c for c in raced if c["stage"] == stage])]
    if not stages:
        return None

    def height(part: Sequence[list[Record]]) -> float:
        return sum(len(own) + 1.5 + 0.85 * any(c["shared_gpu"] for c in own) for own in part)

    splits = ((stages[:cut], stages[cut:]) for cut in range(1, len(stages) + 1))
    columns = [part for part in min(splits, key=lambda two: max(map(height, two))) if part]
    rows = max(map(height, columns)) - 1
    figure = Figure((WIDTH, 0.8 + 0.19 * rows))
    widest = max(3.0, *(speed_up(cell) or 0 for own in stages for cell in own))
    for axes, part in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True):
        _draw_column(axes, part, rows, widest)
    hardware = fit(", ".join(dict.fromkeys(map(hardware_of, raced))), 40)
    figure.suptitle(f"epmoe's speed over the best peer's, on {hardware}", size=13, weight="bold")
    key = "The black line is the peer, and longer is faster. W: ranks. T: tokens on each rank."
    if any(cell["stage"] == "serve" for cell in raced):
        key += " In an engine's decode step, T is its sequences."
    if any(cell["stage"] == "exchange_expert" for cell in raced):
        key += " The expert layout uses the reduced combine."
    figure.supxlabel(textwrap.fill(key, 140), size=9, color=GREY)
    return figure


def _draw_panel(axes: Axes, cells: list[Record], peers: list[str]) -> None:
    def line(label: str, times: list[float | None], colour: str, shape: str) -> None:
        points = [(cell["tokens"], time) for cell, time in zip(cells, times, strict=True) if time]
        if points:
            x, y = zip(*points, strict=True)
            axes.plot(x, y, shape, color=colour, label=label, markersize=4.5, linewidth=1.4)

    for index, peer in enumerate(peers):
        times = [cell["peers_us"].get(peer) for cell in cells]
        colour = COLOURS[1 + index % (len(COLOURS) - 1)]
        line(fit(peer_name(cells[0]["stage"], peer), 24), times, colour, "s^Dv"[index % 4] + "-")
    line("epmoe, exact combine", [cell["epmoe_exact_us"] for cell in cells], COLOURS[4], "o--")
    line("epmoe, staged", [cell["epmoe_staged_us"] for cell in cells], COLOURS[4], "o--")
    line("epmoe", [cell["epmoe_us"] for cell in cells], COLOURS[0], "o-")
    line("floor", [cell["floor_us"] for cell in cells], GREY, "x:")
    for cell in cells:
        if spread := cell["spread_us"].get("epmoe"):
            axes.plot([cell["tokens"]] * 2, spread, color=COLOURS[0])
    latency_axes(axes, (cell["tokens"] for cell in cells))


def latency_figure(cells: Sequence[Record]) -> Figure | None:
    """One stage's time against tokens, with a panel for each shape."""
    panels = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: (cell["ranks"], cell["experts"], cell["tokens"])):
        if cell["epmoe_us"] or cell["peers_us"]:
            sizes = (cell[name] for name in ("experts", "top_k", "hidden", "intermediate"))
            panels[_shape(cell), hardware_of(cell), cell["shared_gpu"], *sizes].append(cell)
    if not panels:
        return None
    columns = len(panels) if len(panels) <= _COLUMNS + 1 else _COLUMNS
    rows = -(-len(panels) // columns)
    figure = Figure((WIDTH, 0.5 + 2.6 * rows))
    peers = sorted({peer for cell in cells for peer in cell["peers_us"]})
    legend = {}
    for index, ((shape, hardware, shared, *_), own) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        _draw_panel(axes, own, peers)
        axes.set_title(
            f"{shape}\n{fit(hardware, 22)}" + ("\nranks shared one GPU" if shared else "")
        )
        legend.update(
            {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        )
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=min(6, len(legend)))
    return figure
