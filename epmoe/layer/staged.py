"""A round as separate calls: dispatch, `expert_ffn` and combine."""

import torch
from torch import Tensor

from epmoe.exchange import Exchange
from epmoe.exchange.port import CpuPort, CudaPort, LocalPort, begin_local_round, local_port
from epmoe.layer.parts import Experts, SharedExperts
from epmoe.routing import group_by_expert
from epmoe.routing.grouping import Grouping


class StagedRound:
    def __init__(self, batch_invariant: bool) -> None:
        self._invariant = batch_invariant

    def run(
        self,
        exchange: Exchange,
        experts: Experts,
        shared: SharedExperts | None,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        active: Tensor | None,
        out: Tensor,
    ) -> None:
        if shared is None:
            got, shared_rows = exchange.dispatch(x, ids, weights, active=active), None
        else:
            travelling = exchange.start_dispatch(x, ids, weights, active=active)
            shared_rows = shared._serve(x, active, self._invariant)
            got = travelling.wait()
        received = got.expand_x, got.scales, got.expert_token_nums
        y = experts._serve_received(*received, x.dtype, self._invariant)
        exchange.combine(y, got, shared=shared_rows, out=out)


class LocalStagedRound(StagedRound):
    """In a world of one."""

    def __init__(self, exchange: Exchange, experts: Experts, batch_invariant: bool) -> None:
        super().__init__(batch_invariant)
        if isinstance(local_port(exchange), CudaPort):
            Grouping.load(len(experts.down), exchange.device)  # so that no call compiles it

    def run(
        self,
        exchange: Exchange,
        experts: Experts,
        shared: SharedExperts | None,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        active: Tensor | None,
        out: Tensor,
    ) -> None:
        port = begin_local_round(exchange)
        if not len(x):
            return
        shared_rows = None if shared is None else shared._serve(x, active, self._invariant)
        counts, slots = _group(port, ids, active, len(experts.down))
        rows, scales, pair_rows = port.dispatch(x, slots)
        y = experts._serve_received(rows, scales, counts, x.dtype, self._invariant)
        port.combine(y, pair_rows, ids, weights, active, shared_rows, out)


def _group(
    port: LocalPort, ids: Tensor, active: Tensor | None, experts: int
) -> tuple[Tensor, Tensor]:
    """The counts and slots of `group_by_expert`, by local expert."""
    if isinstance(port, CpuPort):
        return group_by_expert(port.local_ids(ids, active), experts)[::2]
    assert isinstance(port, CudaPort)
    grouping, pairs = Grouping.load(experts, port.device), ids.numel()
    words = ids.new_empty(grouping.words(pairs), dtype=torch.int32)
    filtered = None if port.are_local(active) else port.pairs(ids, active)
    grouping.launch(ids, filtered, words.data_ptr())
    return words[:experts], words[grouping.first_slot :][:pairs]
