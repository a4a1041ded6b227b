"""A run with `trace_layer=all`: each layer's imbalance and time under three placements."""

import statistics

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from epmoe.cli.report.drawing import COLOURS, GREY, SHARED, WIDTH, fit, number
from epmoe.cli.report.fields import Record
from epmoe.cli.report.run_figures import imbalance
from epmoe.cli.report.tables import Table, marked_time
from epmoe.cli.run.study import TITLES

_LOOKS = {"linear": (GREY, "o"), "one_plan": (COLOURS[1], "s"), "per_layer": (COLOURS[2], "D")}


def _imbalances(layers: list[Record]) -> list[float]:
    return [imbalance(layer["rows_per_rank"]) or 1 for layer in layers]


def _step_us(layers: list[Record]) -> float:
    return float(sum(layer["layer_us"] for layer in layers))


def _measured_on(run: Record) -> str:
    return f"measured on {run['hardware']}" + (f"; * {SHARED}" if run["shared_gpu"] else "")


def describe(run: Record) -> str:
    study = run["whole_model"]
    return (
        f"The placements were planned on the trace's first {study['planned_tokens']:,} tokens, "
        f"with {run['spare_slots'] or 0} spare slots, and measured on the other "
        f"{study['measured_tokens']:,}, in steps of {run['tokens']} tokens on each of "
        f"{run['ranks']} ranks. Imbalance is the busiest rank's rows over the mean: over all of "
        "those tokens, or in one step. The step time is the sum of the MoE layers' times, each "
        f"taken alone and {_measured_on(run)}. Where ranks share a GPU or a CPU's cores, an idle "
        "rank's time goes to the others, so balance changes the step time less than on a real node."
    )


def _draw_layers(axes: Axes, study: Record, values: dict[str, list[float]]) -> None:
    for name, (colour, marker) in _LOOKS.items():
        axes.plot(
            study["layers"],
            values[name],
            label=TITLES[name],
            color=colour,
            marker=marker,
            ms=3.5,
            lw=1.2,
        )
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    axes.set_xlabel("layer")
    axes.grid(axis="y")


def _draw_totals(axes: Axes, totals: list[float], start: float, mark: str = "") -> None:
    colours = [colour for colour, _ in _LOOKS.values()]
    bars = axes.bar(range(len(totals)), np.subtract(totals, start), 0.7, start, color=colours)
    axes.bar_label(bars, [number(total) + mark for total in totals], padding=2)
    axes.set_xticks(range(len(totals)), [fit(title, 10, 2) for title in TITLES.values()])
    axes.margins(y=0.15)


def figure(run: Record) -> Figure:
    study = run["whole_model"]
    result = Figure((WIDTH, 5.6))
    (loads, means), (times, steps) = result.subplots(2, 2, width_ratios=(2.6, 1))
    imbalances = {name: _imbalances(study[name]) for name in TITLES}
    _draw_layers(loads, study, imbalances)
    loads.set(title="Imbalance of each layer, on tokens that the planner has not seen")
    loads.set(ylabel="busiest rank's rows / mean", ylim=(1, None))
    means.sharey(loads)
    _draw_totals(means, [statistics.fmean(own) for own in imbalances.values()], 1)
    means.set_title("Mean imbalance")

    milliseconds = {name: [layer["layer_us"] / 1e3 for layer in study[name]] for name in TITLES}
    _draw_layers(times, study, milliseconds)
    times.set(title="Time of each layer", ylabel="ms", ylim=(0, 1.1 * times.get_ylim()[1]))
    totals = [sum(own) for own in milliseconds.values()]
    _draw_totals(steps, totals, 0, "*" if run["shared_gpu"] else "")
    steps.set(title="Step time: all MoE layers", ylabel="ms")
    result.legend(handles=list(loads.lines), loc="outside lower center", ncols=len(TITLES))
    result.suptitle(fit(f"{run['ranks']} ranks, {_measured_on(run)}", 130), size=9, color=GREY)
    return result


def totals(run: Record) -> Table:
    study, rows = run["whole_model"], []
    for name, title in TITLES.items():
        imbalances, step = _imbalances(study[name]), _step_us(study[name])
        in_a_step = statistics.fmean(layer["step_imbalance"] for layer in study[name])
        rows.append(
            [
                title,
                *map(number, (statistics.fmean(imbalances), max(imbalances), in_a_step)),
                marked_time(step, run),
                f"{step / _step_us(study['linear']) - 1:+.1%}",
            ]
        )
    header = ["placement", "mean imbalance", "worst layer", "in one step", "step, µs", "change"]
    return Table(header, rows, range(1, len(header)))


def layers(run: Record) -> Table:
    study = run["whole_model"]
    columns = {"layer": list(map(str, study["layers"]))}
    for name, title in TITLES.items():
        columns[f"imbalance, {title}"] = list(map(number, _imbalances(study[name])))
    for name, title in TITLES.items():
        columns[f"µs, {title}"] = [marked_time(layer["layer_us"], run) for layer in study[name]]
    return Table(
        list(columns), [list(row) for row in zip(*columns.values(), strict=True)], range(1, 7)
    )
