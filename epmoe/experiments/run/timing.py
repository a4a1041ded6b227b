"""The time of each stage."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from epmoe.experiments.ranks import Rank
from epmoe.layer import MoELayer
from epmoe.layer.moe import received_rows

STAGES = ("route", "dispatch", "experts", "combine", "whole layer")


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
    rows = received_rows(got, x.dtype)
    layer.experts._run(rows, got.expert_token_nums, rows, batch_invariant=False)
    mark(3)
    exchange.combine(rows, got)
    del rows
    mark(4)
    layer(x, rounds=1)
    mark(5)


def _replayed(layer: MoELayer, x: Tensor) -> Callable[[], list[float]]:
    events = [torch.cuda.Event(enable_timing=True, external=True) for _ in range(len(STAGES) + 1)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _run_stages(layer, x, lambda index: events[index].record())

    def measure() -> list[float]:
        graph.replay()  # brings the ranks into step for the next one
        graph.replay()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in pairwise(events)]

    return measure


def _eager(rank: Rank, layer: MoELayer, x: Tensor) -> Callable[[], list[float]]:
    def measure() -> list[float]:
        clock: list[float] = []

        def mark(index: int) -> None:
            rank.synchronize()
            clock.append(time.perf_counter())

        _run_stages(layer, x, mark)
        return [(end - start) * 1e6 for start, end in pairwise(clock)]

    return measure


def time_stages(rank: Rank, layer: MoELayer, x: Tensor, repeats: int) -> dict[str, float]:
    """Microseconds: the median over the repeats, on the slowest rank."""
    measure = _replayed(layer, x) if can_capture(layer) else _eager(rank, layer, x)
    rank.barrier()
    samples = [measure() for _ in range(repeats)]
    medians = [statistics.median(times) for times in zip(*samples, strict=True)]
    return dict(zip(STAGES, map(max, zip(*rank.gather(medians), strict=True)), strict=True))
