"""The stages `exchange_rank` and `exchange_expert`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe import Exchange
from epmoe.cli.bench.collectives import AllGather, AllToAll
from epmoe.cli.bench.contest import OURS, Contest
from epmoe.cli.bench.flashinfer import FlashInfer, build_library, tuned_threads
from epmoe.cli.bench.permute import TorchPermuted, VllmPermuted
from epmoe.cli.bench.round_trip import (
    Batch,
    ByExpert,
    ByRank,
    ExchangeProblem,
    RoundTrip,
    config_for,
)
from epmoe.cli.bench.routing import vllm_operators

OURS_EXACT = "epmoe_exact"


class Ours(RoundTrip):
    """`options` go to `Exchange`."""

    def __init__(self, problem: ExchangeProblem, layout: str, combine: str, **options: Any) -> None:
        config = config_for(problem.model, problem.capacity, combine)
        self.exchange, self._layout = (
            Exchange(config, device=problem.team.device, **options),
            layout,
        )

    def dispatch(self, batch: Batch) -> ByRank | ByExpert:
        got = self.exchange.dispatch(batch.x, batch.ids, batch.weights, layout=self._layout)
        self._got = got
        if self._layout == "expert":
            return ByExpert(got.expand_x, got.expert_token_nums.long)
        assert got.weights is not None
        return ByRank(got.x, got.ids, got.weights, got.y)

    def combine(self) -> Tensor:
        got = self._got
        return self.exchange.combine(got.y if self._layout == "rank" else got.expand_x, got)

    def check(self) -> None:
        self.exchange.check()

    def __exit__(self, *error: Any) -> None:
        self.exchange.__exit__(*error)


def tuned_flashinfer(problem: ExchangeProblem, layout: str) -> tuple[RoundTrip, str]:
    """The contender for a layout at its best block sizes, and those in words."""
    build_library(problem.team)
    if layout == "expert":
        vllm_operators(problem.team)  # if it is missing, say so before the search
    trip = FlashInfer(problem, tuned_threads(problem), mark_unused=layout == "expert")
    return trip if layout == "rank" else VllmPermuted(problem, trip), trip.setting


def contenders(
    problem: ExchangeProblem, layout: str, **options: Any
) -> dict[str, Callable[[], tuple[RoundTrip, str | None]]]:
    """By name, what makes each contender and tells its setting."""
    on_gpu = problem.team.on_gpu

    def ours(combine: str) -> tuple[RoundTrip, str]:
        trip = Ours(problem, layout, combine, **options)
        return trip, trip.exchange.transport

    def collective(kind: Callable[[ExchangeProblem], RoundTrip]) -> tuple[RoundTrip, None]:
        permuted = VllmPermuted if on_gpu else TorchPermuted
        return kind(problem) if layout == "rank" else permuted(problem, kind(problem)), None

    makers: dict[str, Callable[[], tuple[RoundTrip, str | None]]] = {OURS: partial(ours, "reduced")}
    if layout == "expert":
        makers[OURS_EXACT] = partial(ours, "exact")
    makers["flashinfer"] = partial(tuned_flashinfer, problem, layout)
    backend = dist.get_backend() if dist.is_initialized() else None
    if backend == ("nccl" if on_gpu else "gloo"):
        makers[f"{backend}_all_to_all"] = partial(collective, AllToAll)
        makers[f"{backend}_all_gather"] = partial(collective, AllGather)
    return makers


def measure_exchange(
    problem: ExchangeProblem, layout: str, contest: Contest, **options: Any
) -> None:
    """The contenders take turns, as the largest cells have memory for only one."""
    outcome = contest.outcome
    outcome.work, outcome.facts["crossing_bytes"] = problem.traffic(layout)
    if layout == "expert":
        outcome.facts["exact_crossing_bytes"] = problem.traffic(layout, "exact")[1]

    def measure(name: str, make: Callable[[], tuple[RoundTrip, str | None]]) -> None:
        trip, setting = make()
        with trip:
            problem.verify(trip)
            contest.enter(name, problem.time(trip, contest.samples), setting)

    for name, make in contenders(problem, layout, **options).items():
        contest.attempt(name, partial(measure, name, make))
        torch.cuda.empty_cache()
