"""Random tokens and weights, of which any rank can see any other's without communication."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epmoe import Exchange, Experts, MoELayer, Router, SharedExperts
from epmoe.cli.run.plan import Plan
from epmoe.cli.run.staged import OrderedLayer
from epmoe.experts import is_gated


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
        width = 2 * inner if is_gated(model.activation) else inner
        shapes = {
            "gate_up": ((width, hidden), hidden**-0.5),
            "down": ((hidden, inner), inner**-0.5),
        }
        self._experts = {name: self._series(experts + shared, *how) for name, how in shapes.items()}
        if model.expert_bias:
            self._experts["gate_up_bias"] = self._series(experts + shared, (width,), 0.1)
            self._experts["down_bias"] = self._series(experts + shared, (hidden,), 0.1)

    def _draw(self, shape: tuple[int, ...], spread: float) -> Tensor:
        values = torch.randn(shape, generator=self._generator).mul_(spread)
        return values.to(self.config.dtype).to(self.device)

    def _series(self, count: int, shape: tuple[int, ...], spread: float) -> Tensor:
        """`count` tensors for the memory of one: each starts one value later in the same draw."""
        size = torch.Size(shape).numel()
        return self._draw((size + count - 1,), spread).unfold(0, size, 1).unflatten(1, shape)

    def expert(self, expert: int) -> dict[str, Tensor]:
        """Ids past the routed experts are the shared ones."""
        return {name: series[expert] for name, series in self._experts.items()}

    def _stacked(self, experts: Sequence[int]) -> dict[str, Tensor]:
        return {
            name: torch.stack([series[e] for e in experts]) if experts else series[:0].contiguous()
            for name, series in self._experts.items()
        }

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
        experts = Experts(**self._stacked(exchange.local_experts), activation=model.activation)
        if model.shared_experts and not self.config.shared_ranks:
            ids = range(model.num_experts, model.num_experts + model.shared_experts)
            shared = SharedExperts(
                **self._stacked(ids), gate=self.shared_gate, activation=model.activation
            )
        if order := self._plan.settings.tile_order:
            return OrderedLayer(exchange, router, experts, shared=shared, tile_order=order)
        return MoELayer(exchange, router, experts, shared=shared)
