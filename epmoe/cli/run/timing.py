"""The time of each stage, and the time that ranks wait for each other."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from epmoe import MoELayer
from epmoe.cli.progress import progress_bar
from epmoe.cli.ranks import Rank
from epmoe.cli.run.staged import run_experts

STAGES = ("route", "dispatch", "experts", "combine", "whole layer")
_STANDS_OUT = 1.5
_SHARE_OF_ROUND = 0.1

# Work that calls its argument with 0, 1, ... at the ends of the intervals to be timed.
Marked = Callable[[Callable[[int], object]], None]


def can_capture(layer: MoELayer) -> bool:
    return layer.exchange.device.type == "cuda" and layer.exchange.transport != "collective"


def _run_stages(layer: MoELayer, x: Tensor, mark: Callable[[int], object]) -> None:
    """Call `mark` before and after each of STAGES."""
    exchange = layer.exchange
    mark(0)
    weights, ids = layer.router(x, exchange.config.top_k)
    mark(1)
    got = exchange.dispatch(x, ids, weights)
    mark(2)
    y = run_experts(layer, got)
    mark(3)
    exchange.combine(y, got)
    del y
    mark(4)
    layer(x, rounds=1)
    mark(5)


def _replayed(run: Marked, intervals: int) -> Callable[[], list[float]]:
    events = [torch.cuda.Event(enable_timing=True, external=True) for _ in range(intervals + 1)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run(lambda index: events[index].record())

    def measure() -> list[float]:
        graph.replay()  # brings the ranks into step for the next one
        graph.replay()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in pairwise(events)]

    return measure


def _eager(rank: Rank, run: Marked) -> Callable[[], list[float]]:
    def measure() -> list[float]:
        clock: list[float] = []

        def mark(index: int) -> None:
            rank.synchronize()
            clock.append(time.perf_counter())

        run(mark)
        return [(end - start) * 1e6 for start, end in pairwise(clock)]

    return measure


def time_stages(
    rank: Rank, layer: MoELayer, x: Tensor, repeats: int, show_progress: bool
) -> dict[str, float]:
    """Microseconds: the median over the repeats, on the slowest rank."""
    run = partial(_run_stages, layer, x)
    measure = _replayed(run, len(STAGES)) if can_capture(layer) else _eager(rank, run)
    rank.barrier()
    samples = []
    with progress_bar(repeats, "round", shown=show_progress and rank.index == 0, delay=2) as bar:
        for _ in range(repeats):
            samples.append(measure())
            bar.update()
    medians = [statistics.median(times) for times in zip(*samples, strict=True)]
    return dict(zip(STAGES, map(max, zip(*rank.gather(medians), strict=True)), strict=True))


def layer_timer(rank: Rank, layer: MoELayer, x: Tensor) -> Callable[[], tuple[float, Tensor]]:
    """Each call runs the layer, and gives this rank's microseconds and the output."""
    latest: list[Tensor] = []

    def run(mark: Callable[[int], object]) -> None:
        mark(0)
        latest[:] = [layer(x, rounds=1)]
        mark(1)

    measure = _replayed(run, 1) if can_capture(layer) else _eager(rank, run)
    return lambda: (measure()[0], latest[0])


def time_waits(rank: Rank, layer: MoELayer, x: Tensor, repeats: int) -> list[list[float]]:
    """Mean microseconds in a round of the whole layer, by waiting rank and awaited rank."""
    run_round: Callable[[], object] = partial(layer, x, rounds=1)
    if can_capture(layer):  # or the host's launches would decide who is late
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_round()
        run_round = graph.replay
    run_round()
    before = layer.exchange.wait_seconds()
    rank.barrier()
    for _ in range(repeats):
        run_round()
    after = layer.exchange.wait_seconds()
    assert before is not None and after is not None
    return rank.gather([(b - a) * 1e6 / repeats for a, b in zip(before, after, strict=True)])


def waited_for(waits: list[list[float]]) -> list[float]:
    """For each rank, how long the others wait for it on average."""
    others = max(1, len(waits) - 1)
    return [(sum(column) - column[n]) / others for n, column in enumerate(zip(*waits, strict=True))]


def straggler(waits: list[list[float]], round_us: float) -> int | None:
    """The rank most waited for, if that wait matters and stands out from the median of the rest."""
    times = waited_for(waits)
    *rest, longest = sorted(times)
    if rest and longest > max(_STANDS_OUT * statistics.median(rest), _SHARE_OF_ROUND * round_us):
        return times.index(longest)
    return None
