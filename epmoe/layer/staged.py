"""A round as separate calls: dispatch, `expert_ffn` and combine."""

import torch
from torch import Tensor

from epmoe.exchange import Exchange
from epmoe.exchange.port import (
    CpuPort,
    CudaPort,
    LocalPort,
    Routing,
    begin_local_round,
    lend_table,
    local_port,
)
from epmoe.layer.rounds import Given, Parts, Round
from epmoe.routing import group_by_expert
from epmoe.routing.grouping import Grouping


class StagedRound(Round):
    def run(
        self,
        exchange: Exchange,
        parts: Parts,
        x: Tensor,
        given: Given,
        active: Tensor | None,
        out: Tensor,
    ) -> None:
        x, experts, shared = x.detach(), parts["experts"], parts.get("shared")
        ids, weights = self._routing(parts, x, given)
        lend_table(exchange, self.table, experts._parameter("down").shape[0])
        if shared is None:
            got, shared_rows = exchange.dispatch(x, ids, weights, active=active), None
        else:
            travelling = exchange.start_dispatch(x, ids, weights, active=active)
            shared_rows = shared._serve(x, active, self._invariant)
            got = travelling.wait()
        received = got.expand_x, got.scales, got.expert_token_nums
        y = experts._serve_received(*received, x.dtype, self._invariant)
        exchange.combine(y, got, shared=shared_rows, out=out)


class LocalStagedRound(Round):
    """In a world of one."""

    def __init__(self, exchange: Exchange, parts: Parts, batch_invariant: bool) -> None:
        super().__init__(exchange, parts, batch_invariant)
        if isinstance(local_port(exchange), CudaPort):
            Grouping.load(len(parts["experts"].down), exchange.device)  # so that no call compiles

    def run(
        self,
        exchange: Exchange,
        parts: Parts,
        x: Tensor,
        given: Given,
        active: Tensor | None,
        out: Tensor,
    ) -> None:
        port = begin_local_round(exchange, self.table)
        if not len(x):
            return
        x, experts, shared = x.detach(), parts["experts"], parts.get("shared")
        ids, weights = self._routing(parts, x, given)
        shared_rows = None if shared is None else shared._serve(x, active, self._invariant)
        counts, slots = _group(port, ids, weights, active, len(experts.down))
        rows, scales, pair_rows = port.dispatch(x, slots)
        y = experts._serve_received(rows, scales, counts, x.dtype, self._invariant)
        port.combine(y, pair_rows, ids, weights, active, shared_rows, out)


def _group(
    port: LocalPort, ids: Tensor, weights: Tensor, active: Tensor | None, experts: int
) -> tuple[Tensor, Tensor]:
    """The counts and slots of `group_by_expert`, by local expert."""
    if isinstance(port, CpuPort):
        return group_by_expert(port.local_ids(ids, active), experts)[::2]
    assert isinstance(port, CudaPort)
    grouping, pairs = Grouping.load(experts, port.device), ids.numel()
    words = ids.new_empty(grouping.words(pairs), dtype=torch.int32)
    grouping.launch(port.set_routing(Routing.of(ids, weights), len(ids), active), words.data_ptr())
    return words[:experts], words[grouping.first_slot :][:pairs]
