"""A whole layer: its weights and inputs, its least work, and the check of its output."""

import copy
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe import Exchange, Experts, MoELayer, Router, reference
from epmoe.cli.bench.cells import server_capacity
from epmoe.cli.bench.checking import require, require_close_rows
from epmoe.cli.bench.near_ties import clearly_routed
from epmoe.cli.bench.round_trip import config_for
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.timing import Call, Rotation
from epmoe.cli.bench.weights import Weights
from epmoe.cli.settings import Model
from epmoe.config import FP8
from epmoe.placement import map_experts
from epmoe.quantization import dequantize, quantize

_SKETCH = 64  # rows are compared along so many random directions, which Gloo can carry for all
# Roundings give up to 0.015 in bf16 and 0.05 in FP8; a lost pair gives about 0.3.
TOLERANCE, FP8_TOLERANCE = 0.03, 0.08
_BIAS_DEVIATION = 0.002  # a larger one would skew the routing
_FEW_BYTES = 2e9  # a call that reads less ends within half a millisecond


def local_experts(model: Model, team: Team) -> range:
    own = map_experts(config_for(model, 1), team.size).experts_of_rank[team.index]
    return range(own[0], own[-1] + 1)


class LayerProblem:
    """All ranks make theirs together. After that, `verify` needs no other rank.

    Each call of a sample has its own `x`. Set 0, which is checked, has no token near a tie of the
    router, so every contender must choose the reference's experts.
    """

    def __init__(
        self, model: Model, tokens: int, team: Team, seed: int = 0, fp8: bool = False
    ) -> None:
        self.model, self.tokens, self.team, self.fp8 = model, tokens, team, fp8
        sized = config_for(model, server_capacity(tokens, team.on_gpu))
        self.config = replace(sized, quantize="fp8" if fp8 else None)
        self.local = local_experts(model, team)
        self._seed = seed
        self._expert_bytes = 3 * model.hidden * model.intermediate * (1 if fp8 else 2)

        common = torch.Generator().manual_seed(seed + 2)  # not the numbers of a rank
        router = torch.randn(model.num_experts, model.hidden, generator=common)
        self.router_weight = F.normalize(router).bfloat16().to(team.device)
        bias = _BIAS_DEVIATION * torch.randn(model.num_experts, generator=common)
        self.bias = bias.to(team.device) if model.selection_bias else None
        self._directions = torch.randn(model.hidden, _SKETCH, generator=common).to(team.device)

        weight_sets, self.rotation = self._plan()
        generator = team.generator(seed + 1)
        self.weight_sets = [
            Weights.random(model, len(self.local), generator, fp8) for _ in range(weight_sets)
        ]
        self._kept = kept = self._choose_clear_tokens()
        self.x = [self._clear_tokens(team.index, kept)]
        self.x += [self._draw(tokens, generator) for _ in range(self.rotation.sets - 1)]
        routed = [self._route(x) for x in self.x]
        self._expected = self._expected_sketch(kept, *routed[0])
        self.work, self.crossing_bytes = self._traffic(torch.stack([ids for _, ids in routed]))

    def weights(self, number: int) -> Weights:
        return self.weight_sets[number % len(self.weight_sets)]

    def with_weights(self, weight_sets: list[Weights]) -> "LayerProblem":
        """The same tokens and routing. All ranks call it together."""
        other = copy.copy(self)
        other.weight_sets = weight_sets
        other._expected = other._expected_sketch(self._kept, *self._route(self.x[0]))
        return other

    def layers(self, exchange: Exchange, **options: Any) -> list[MoELayer]:
        """One for each set of weights. `options` go to `MoELayer`."""
        router = Router(self.router_weight, bias=self.bias, **self.model.route_options())
        return [MoELayer(exchange, router, Experts(**vars(w)), **options) for w in self.weight_sets]

    def call(self, layers: list[MoELayer]) -> Call:
        return lambda number: layers[number % len(layers)](self.x[number], rounds=1)

    def ours(self, exchange: Exchange, **options: Any) -> Call:
        return self.call(self.layers(exchange, **options))

    def verify(self, out: Tensor) -> None:
        """Every row of this rank's output for set 0."""
        require(out.shape == self.x[0].shape, f"the shape is {tuple(out.shape)}")
        tolerance = FP8_TOLERANCE if self.fp8 else TOLERANCE
        require_close_rows(out.float() @ self._directions, self._expected, tolerance)

    def _plan(self) -> tuple[int, Rotation]:
        """The sets of weights, and the rotation of inputs: the same on every rank."""
        model, team = self.model, self.team
        idle = (1 - model.top_k / model.num_experts) ** (team.size * self.tokens)
        likely_bytes = (1 - idle) * model.num_experts / team.size * self._expert_bytes
        plan = Rotation.plan(likely_bytes, team, most_calls=16)
        short = team.on_gpu and likely_bytes * team.ranks_per_device < _FEW_BYTES
        calls = max(plan.calls, 16 * short)  # so that ranks that start apart matter less
        return plan.sets, Rotation(calls, calls)

    def _draw(self, tokens: int, generator: torch.Generator) -> Tensor:
        x = torch.empty(tokens, self.model.hidden, dtype=torch.bfloat16, device=self.team.device)
        return x.normal_(generator=generator)

    def _logits(self, x: Tensor) -> Tensor:
        return F.linear(x.float(), self.router_weight.float())

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        options = self.model.route_options()
        return reference.route(self._logits(x), self.model.top_k, bias=self.bias, **options)

    def _choose_clear_tokens(self) -> list[Tensor]:
        """The rows to keep of each draw of this rank's candidates for set 0."""
        generator, kept, missing = self.team.generator(self._seed), [], self.tokens
        while missing:
            logits = self._logits(self._draw(max(self.tokens, 256), generator))
            kept.append(clearly_routed(logits, self.model, self.bias).nonzero()[:missing, 0].cpu())
            missing -= len(kept[-1])
        return kept

    def _clear_tokens(self, rank: int, kept: list[Tensor]) -> Tensor:
        """Any rank's set 0. Drawing it again is much faster than sending it."""
        generator = replace(self.team, index=rank).generator(self._seed)
        return torch.cat([self._draw(max(self.tokens, 256), generator)[rows] for rows in kept])

    def _expected_sketch(self, kept: list[Tensor], weights: Tensor, ids: Tensor) -> Tensor:
        """In fp32, with each rank adding its own experts' part for the tokens of all."""
        team = self.team
        all_kept, *routes = zip(*team.gather((kept, weights.cpu(), ids.cpu())), strict=True)
        x = torch.cat([self._clear_tokens(rank, rows) for rank, rows in enumerate(all_kept)])
        weights, ids = (torch.cat(parts).to(team.device) for parts in routes)
        part = self._directions.new_zeros(len(x), _SKETCH)
        for place, expert in enumerate(self.local):
            token, k = (ids == expert).nonzero().unbind(1)
            if not len(token):
                continue
            rows = x[token].float()
            if self.fp8:
                dequantize(*quantize(rows, FP8), rows)
            gate_up, down = self.weight_sets[0].of_expert(place, torch.float32)
            activated = reference.activate(F.linear(rows, gate_up), "swiglu")
            part[token] += activated @ (down.T @ self._directions) * weights[token, k, None]
        own = slice(team.index * self.tokens, (team.index + 1) * self.tokens)
        return torch.stack([p[own] for p in team.gather(part.cpu())]).sum(0).to(team.device)

    def _traffic(self, own_ids: Tensor) -> tuple[dict[str, float], int]:
        """The least work of the busiest device, and the row bytes that cross between all ranks.

        Both are means over the sets, of which `own_ids` `[sets, T, K]` are this rank's.
        """
        model, team, sets = self.model, self.team, len(own_ids)
        homes = map_experts(self.config, team.size).replicas
        owners = torch.tensor([replicas[0][0] for replicas in homes])
        own_ids = own_ids.cpu().long()
        own_loads = [ids.flatten().bincount(minlength=model.num_experts) for ids in own_ids]
        own_sent = F.one_hot(owners[own_ids], team.size).any(2).sum((0, 1))
        gathered = team.gather((torch.stack(own_loads), own_sent))
        loads, sent = (torch.stack(parts).double() for parts in zip(*gathered, strict=True))
        holds = F.one_hot(owners, team.size).double()
        # [source, destination]
        tokens, pairs = sent / sets, loads.mean(1) @ holds
        gpus = torch.cuda.device_count() if team.on_gpu else 1
        seats = torch.eye(gpus, dtype=torch.float64)[torch.arange(team.size) % gpus]
        busy = (loads.sum(0) > 0).double().mean(0) @ holds
        row_bytes, sent_bytes = 2 * model.hidden, model.hidden * (1 if self.fp8 else 2)
        # The router's weights and x are read once, and the output is written once.
        read = busy * self._expert_bytes + (model.num_experts + 2 * self.tokens) * row_bytes
        products = 3 * model.intermediate * pairs.sum(0) + model.num_experts * self.tokens
        between_gpus = (seats.T @ tokens @ seats).fill_diagonal_(0)
        linked = row_bytes * between_gpus.sum(0) + sent_bytes * between_gpus.sum(1)
        rate = "fp8_operations" if self.fp8 else "operations"
        work = {
            "read": float((read @ seats).max()),
            rate: 2 * model.hidden * float((products @ seats).max()),
            "linked": float(linked.max()),
        }
        crossing = (sent_bytes * tokens + row_bytes * pairs).fill_diagonal_(0)
        return work, round(float(crossing.sum()))
