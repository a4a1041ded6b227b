"""Random tokens and weights, of which any rank can see any other's without communication."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from epmoe import Exchange, Experts, MoELayer, Router, SharedExperts, pack_4bit
from epmoe.cli.four_bit import FOUR_BIT, random_four_bit
from epmoe.cli.run.plan import Plan
from epmoe.cli.run.staged import OrderedLayer
from epmoe.cli.run.study import Placement
from epmoe.config import FP8
from epmoe.experts import is_gated

_FP8_DEVIATION = 110.0  # the largest of a block's values is then about FP8's largest


def _shifted(values: Tensor, count: int, shape: Sequence[int]) -> Tensor:
    """`count` tensors for the memory of one: each starts one value later in `values`."""
    return values.flatten().unfold(0, math.prod(shape), 1)[:count].unflatten(1, shape)


class ScriptedRouter(Router):
    """Does a router's work, and then gives its weights to the workload's experts, if it has any."""

    script: Tensor | None = None

    def forward(self, x: Tensor, top_k: int, **options: Any) -> tuple[Tensor, Tensor]:
        weights, ids = super().forward(x, top_k, **options)
        return weights, ids if self.script is None else self.script


class Workload:
    """Values are drawn on the CPU, because a GPU's draws depend on its number of SMs."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.model, self.config, self.device = plan.model, plan.config, device
        self.format, self.activation = plan.format, plan.model.expert_activation()
        self._plan = plan
        self._generator = torch.Generator().manual_seed(plan.settings.seed)
        model, hidden, inner = plan.model, plan.model.hidden, plan.model.intermediate
        experts, shared = model.num_experts, model.shared_experts

        batches = self._series(plan.ranks, (plan.config.max_tokens, hidden), 1.0)
        self.tokens = [x[:n] for x, n in zip(batches, plan.routes.tokens_per_rank, strict=True)]
        self.router = self._draw((experts, hidden), hidden**-0.5)
        self.logit_bias = self._draw((experts,), 0.1).float() if model.router_bias else None
        self.selection_bias = self._draw((experts,), 0.01).float() if model.selection_bias else None
        self.shared_gate = self._draw((shared, hidden), hidden**-0.5) if model.shared_gate else None
        halves = 2 if is_gated(self.activation) else 1
        width = halves * inner
        self._experts = self._matrices("gate_up", experts + shared, halves, inner, hidden)
        self._experts |= self._matrices("down", experts + shared, 1, hidden, inner)
        if model.expert_bias:
            self._experts["gate_up_bias"] = self._series(experts + shared, (width,), 0.1)
            self._experts["down_bias"] = self._series(experts + shared, (hidden,), 0.1)

    def _draw(self, shape: tuple[int, ...], spread: float) -> Tensor:
        values = torch.randn(shape, generator=self._generator).mul_(spread)
        return values.to(self.config.dtype).to(self.device)

    def _series(self, count: int, shape: tuple[int, ...], spread: float) -> Tensor:
        return _shifted(self._draw((math.prod(shape) + count - 1,), spread), count, shape)

    def _matrices(
        self, name: str, count: int, halves: int, rows: int, columns: int
    ) -> dict[str, Tensor]:
        """A series, and any scales as a checkpoint holds them. Rows have a norm of about 1."""
        shape, kind, generator = (
            (halves * rows, columns),
            self._plan.settings.weights,
            self._generator,
        )
        if kind is None:
            return {name: self._series(count, shape, columns**-0.5)}
        scale_rows, scale_columns = self.format.scale_grid(rows, columns)
        grid, drawn = (halves * scale_rows, scale_columns), (shape[0] + count, columns)
        if kind in FOUR_BIT:
            codes, scales = random_four_bit(kind, drawn, self.config.dtype, generator)
        else:
            codes, largest = torch.randn(drawn, generator=generator), torch.finfo(FP8).max
            codes = codes.mul_(_FP8_DEVIATION).clamp_(-largest, largest).to(FP8)
            scales = torch.rand(math.prod(grid) + count, generator=generator).add_(0.5)
            scales *= columns**-0.5 / _FP8_DEVIATION
        return {
            name: _shifted(codes.to(self.device), count, (shape[0], codes.shape[1])),
            f"{name}_scales": _shifted(scales.to(self.device), count, grid),
        }

    def _packed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in ("gate_up", "down") if self._plan.settings.weights in FOUR_BIT else ():
            scales = f"{name}_scales"
            tensors[name], tensors[scales] = pack_4bit(tensors[name], tensors[scales])
        return tensors

    def expert(self, expert: int) -> dict[str, Tensor]:
        """Ids past the routed experts are the shared ones."""
        return self._packed({name: series[expert] for name, series in self._experts.items()})

    def _stacked(self, experts: Sequence[int]) -> dict[str, Tensor]:
        stacks = {
            name: torch.stack([series[e] for e in experts]) if experts else series[:0].contiguous()
            for name, series in self._experts.items()
        }
        return self._packed(stacks)

    def placed(self, placement: Placement) -> "Workload":
        """The same tokens and weights, under another placement."""
        twin = copy.copy(self)
        twin.config = dataclasses.replace(self.config, placement=placement)
        return twin

    @contextmanager
    def open_layer(self) -> Iterator[MoELayer]:
        """The layer with the placement of `config`, on an exchange of its own."""
        settings = self._plan.settings
        with Exchange(
            self.config,
            device=self.device,
            transport=settings.transport,
            timeout=settings.timeout,
            profile=settings.profile,
        ) as exchange:
            yield self.layer(exchange)
            exchange.check()

    def layer(self, exchange: Exchange) -> MoELayer:
        model, shared = self.model, None
        router = ScriptedRouter(
            self.router,
            logit_bias=self.logit_bias,
            bias=self.selection_bias,
            **model.route_options(),
        )
        if (script := self._plan.routes.ids(exchange.rank)) is not None:
            router.script = script.to(self.device)
        experts = Experts(**self._stacked(exchange.local_experts), activation=self.activation)
        if model.shared_experts and not self.config.shared_ranks:
            ids = range(model.num_experts, model.num_experts + model.shared_experts)
            shared = SharedExperts(
                **self._stacked(ids), gate=self.shared_gate, activation=self.activation
            )
        if order := self._plan.settings.tile_order:
            return OrderedLayer(exchange, router, experts, shared=shared, tile_order=order)
        return MoELayer(exchange, router, experts, shared=shared)
