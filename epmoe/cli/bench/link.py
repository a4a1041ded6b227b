"""The stage `layer_link`: rank 0 of a node, with the whole GPU and a link as slow as NVLink.

The peers' windows are in GPU memory, but for one, which is in pinned host memory. PCIe has a
seventh of NVLink's rate and carries a seventh of the traffic, so it is busy for as long.
"""

import random
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe import Experts, MoELayer, Router, expert_ffn, reference, window_bytes
from epmoe.cli.bench.cells import Cell, server_capacity
from epmoe.cli.bench.checking import poison, poisoned_allocations, require, require_close_rows
from epmoe.cli.bench.contest import OURS, Contest
from epmoe.cli.bench.layer_problem import FP8_TOLERANCE, TOLERANCE
from epmoe.cli.bench.round_trip import config_for
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.timing import Call, Replay, Rotation, time_replays
from epmoe.cli.bench.weights import Weights
from epmoe.config import FP8
from epmoe.exchange import StandInExchange
from epmoe.placement import map_experts
from epmoe.quantization import dequantize, quantize

_RATE_BYTES = 64 << 20  # a copy that is long enough to hide its start


class Node:
    """Every rank's tokens, and windows that hold all that a whole round leaves in them.

    All ranks have the same weights for their experts, so that one set stands for the node's.
    """

    def __init__(self, cell: Cell, team: Team, seed: int) -> None:
        model, self.cell, self.team = cell.model, cell, team
        sized = config_for(model, server_capacity(cell.tokens, team.on_gpu))
        self.config = replace(sized, quantize="fp8" if cell.is_fp8 else None)
        placed, generator = map_experts(self.config, cell.ranks), team.generator(seed)
        self._sizes = [len(experts) for experts in placed.experts_of_rank]
        homes = torch.tensor([homes[0] for homes in placed.replicas], device=team.device)
        draw = partial(torch.randn, generator=generator, device=team.device)
        router = F.normalize(draw(model.num_experts, model.hidden)).bfloat16()
        self._router = Router(router, **model.route_options())
        self.x = [draw(cell.tokens, model.hidden).bfloat16() for _ in self._sizes]
        routed = [self._router(x, model.top_k) for x in self.x]
        self._shares = [weights for weights, _ in routed]
        # [source, T, K]: the rank that serves each pair, and which of its experts does.
        self.owners, self.places = homes[torch.stack([ids for _, ids in routed])].unbind(-1)

        weight_bytes = 3 * self._sizes[0] * model.hidden * model.intermediate * (2 - cell.is_fp8)
        self.rotation = Rotation.plan(weight_bytes, team, most_calls=16)
        make = partial(Weights.random, model, self._sizes[0], generator, cell.is_fp8)
        self.weight_sets = [make() for _ in range(self.rotation.sets)]
        size = window_bytes(self.config, cell.ranks)
        self.windows = [torch.zeros(size, dtype=torch.uint8, device=team.device) for _ in self.x]
        for rank in 2 * list(range(cell.ranks)):  # first the tokens arrive, then their results
            self.run(rank)

    def call(self, exchange: StandInExchange, sets: int) -> Call:
        layers, size = [], self._sizes[exchange.rank]
        for weights in self.weight_sets[:sets]:
            own: dict[str, Any] = {
                name: t if t is None else t[:size] for name, t in vars(weights).items()
            }
            layers.append(MoELayer(exchange, self._router, Experts(**own), fused=True))
        return lambda number: layers[number](self.x[exchange.rank], rounds=1)

    def run(self, rank: int) -> Tensor:
        with StandInExchange(self.config, rank, self.windows) as exchange:
            out: Tensor = self.call(exchange, 1)(0)
            exchange.check()
        return out

    def verify(self, rank: int, out: Tensor) -> None:
        rows = self.x[rank].float()
        if self.cell.is_fp8:
            dequantize(*quantize(rows, FP8), rows)
        weights = self.weight_sets[0].values()
        expected = reference.layer(rows, self.places[rank], self._shares[rank], *weights)
        require_close_rows(out, expected, FP8_TOLERANCE if self.cell.is_fp8 else TOLERANCE)

    def experts_alone(self) -> Call:
        """`expert_ffn` on as many rows as each of rank 0's experts gets."""
        cell, counts = self.cell, self.places[self.owners == 0].bincount(minlength=self._sizes[0])
        capacity = cell.tokens * cell.ranks * min(cell.model.top_k, len(counts))
        x, counts, scales = torch.cat(self.x), counts.int(), None
        out = x.new_empty(capacity, x.shape[1])
        if cell.is_fp8:
            x, scales = quantize(x, FP8)
            scales = scales.repeat(cell.model.top_k, 1)[:capacity]
        rows = x.repeat(cell.model.top_k, 1)[:capacity]
        return lambda number: expert_ffn(
            rows, counts, scales=scales, out=out, **vars(self.weight_sets[number])
        )


def _sent_to(exchange: StandInExchange, node: Node, peer: int) -> list[tuple[Tensor, Tensor]]:
    """The parts of a window that rank 0 writes its rows to, each with a mask of the rows."""
    tokens, needed = node.cell.tokens, (node.owners[0] == peer).any(1)
    served = (node.owners[peer] == 0).flatten()
    parts = [(exchange.region(peer, name)[0, :tokens], needed) for name in ("rows", "scales")]
    parts.append((exchange.region(peer, "returns")[: len(served)], served))
    return [(part.view(torch.uint8), mask.to(part.device)) for part, mask in parts if part.numel()]


def _time_on_the_link(node: Node, contest: Contest, seed: int) -> None:
    team, far = node.team, random.Random(seed).randrange(1, node.cell.ranks)
    node.verify(far, node.run(far))
    with StandInExchange(node.config, 0, node.windows) as exchange:
        expected = [part[mask].cpu() for part, mask in _sent_to(exchange, node, far)]
    windows = list(node.windows)
    windows[far] = host = torch.empty(len(windows[0]), dtype=torch.uint8, pin_memory=True)
    copied = node.windows[far][:_RATE_BYTES]
    copy = Replay(lambda _: host[: len(copied)].copy_(copied, True), Rotation(1, 2), team)
    (copying,) = time_replays([copy], team, 3)

    with StandInExchange(node.config, 0, windows) as exchange:

        def check(run: Call) -> None:
            for part, mask in _sent_to(exchange, node, far) + _sent_to(exchange, node, 0):
                part[mask] = 0xFF
            out = run(0)
            exchange.check()
            node.verify(0, out)
            for (part, mask), rows in zip(_sent_to(exchange, node, far), expected, strict=True):
                require(torch.equal(part[mask], rows), "the far peer's rows are wrong")

        call, alone = node.call(exchange, node.rotation.sets), node.experts_alone()
        with poisoned_allocations():
            check(call)
        alone(0)
        ours, ffn = (Replay(each, node.rotation, team) for each in (call, alone))
        timing, ffn_timing = time_replays([ours, ffn], team, contest.samples)

        def replayed(_: int) -> Any:
            poison(ours.outputs[-1:])
            ours()
            return ours.outputs[-1]

        check(replayed)
    contest.enter(OURS, timing, "fused, stand-in link")
    link_bytes = sum(rows.numel() for rows in expected)
    floors = {"ffn_us": ffn_timing.median, "link_us": copying.median * link_bytes / len(copied)}
    contest.outcome.facts |= {**floors, "floor_us": max(floors.values()), "link_bytes": link_bytes}


def measure_link(cell: Cell, contest: Contest, seed: int) -> None:
    contest.attempt(OURS, lambda: _time_on_the_link(Node(cell, contest.team, seed), contest, seed))
