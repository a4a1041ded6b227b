"""A peer layer: a router, an all-to-all if there are several ranks, and experts in between."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe import reference
from epmoe.cli.bench.chain_experts import ChainExperts
from epmoe.cli.bench.collectives import AllGather
from epmoe.cli.bench.entrant import Entrant
from epmoe.cli.bench.flashinfer import FlashInfer, tuned_threads
from epmoe.cli.bench.layer_problem import LayerProblem
from epmoe.cli.bench.round_trip import Batch, ByRank, ExchangeProblem, RoundTrip
from epmoe.cli.bench.routing import vllm_router


def peer_router(problem: LayerProblem) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """From x to weights and ids. The logits are bf16, which is the faster form."""
    model, bias = problem.model, problem.bias

    def plain(logits: Tensor) -> tuple[Tensor, Tensor]:
        return reference.route(logits, model.top_k, bias=bias, **model.route_options())

    select = vllm_router(model, bias, problem.team) if problem.team.on_gpu else plain

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        return select(F.linear(x, problem.router_weight))

    route(problem.x[0])  # its libraries load now, while no rank waits on the device
    return route


class Chain:
    """What all settings of a peer's experts share. Its workspace lasts until `cleanup` closes."""

    def __init__(self, problem: LayerProblem, cleanup: ExitStack) -> None:
        self._problem, self._route = problem, peer_router(problem)
        self._trip: RoundTrip | None = None
        self._workspace_bytes, self.setting = 0, ""
        if problem.team.size == 1:
            return
        exchanged = ExchangeProblem(
            problem.model, problem.tokens, problem.team, capacity=problem.config.max_tokens
        )
        if not problem.team.on_gpu:
            self._trip, self.setting = AllGather(exchanged), "gloo_all_gather"
            return
        trip = FlashInfer(exchanged, tuned_threads(exchanged), mark_unused=True)
        self._trip = cleanup.enter_context(trip)
        self._workspace_bytes, self.setting = trip.workspace_bytes(problem.tokens), trip.setting

    def entrant(self, experts: ChainExperts) -> Entrant:
        problem, trip = self._problem, self._trip
        experts.warm_up(problem.weights(0))
        staging: list[Tensor] = []

        def call(number: int) -> Tensor:
            x = problem.x[number]
            weights, ids = self._route(x)
            if trip is None:
                out = torch.empty_like(x)
                experts(ByRank(x, ids, weights, out), problem.weights(number))
                return out
            got = trip.dispatch(Batch(x, ids, weights))
            assert isinstance(got, ByRank)
            staging[:] = got.x, got.y
            experts(got, problem.weights(number))
            return trip.combine()

        held = self._workspace_bytes + sum(buffer.nbytes for buffer in experts.buffers)
        return Entrant(call, held, lambda: experts.buffers + staging)
