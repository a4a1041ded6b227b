"""The layer's stages as separate calls: to time each, and to give the experts a tile order."""

from typing import Any

import torch
from torch import Tensor

from epmoe import Dispatched, Experts, MoELayer, SharedExperts, expert_ffn
from epmoe.formats import format_of
from epmoe.quantization import dequantize


def _run(experts: Experts, rows: Tensor, counts: Tensor, **options: Any) -> Tensor:
    return expert_ffn(
        rows,
        counts,
        experts.gate_up,
        experts.down,
        activation=experts.activation,
        gate_up_bias=experts.gate_up_bias,
        down_bias=experts.down_bias,
        gate_up_scales=experts.gate_up_scales,
        down_scales=experts.down_scales,
        **options,
    )


def run_experts(layer: MoELayer, got: Dispatched) -> Tensor:
    """The routed experts' outputs, written over the received rows unless those are quantised."""
    experts, config, rows, scales = layer.experts, layer.exchange.config, got.expand_x, got.scales
    out = rows if scales is None else torch.empty_like(rows, dtype=config.dtype)
    format = format_of(experts.down, experts.down_scales).for_rows(config.quantize)
    if scales is not None and format.quantize != config.quantize:
        valid = slice(len(rows) if rows.is_cuda else int(got.recv_count))  # a GPU must not wait
        dequantize(rows[valid], scales[valid], out[valid])
        rows, scales = out, None
    order = layer.tile_order if isinstance(layer, OrderedLayer) else None
    return _run(experts, rows, got.expert_token_nums, out=out, scales=scales, tile_order=order)


def _run_shared(shared: SharedExperts, x: Tensor) -> Tensor:
    """`[S, T, H]`, as combine takes it."""
    shape = (len(shared.down), *x.shape)
    counts = torch.full(shape[:1], len(x), dtype=torch.int32, device=x.device)
    y = _run(shared, x.expand(shape).flatten(0, 1), counts).view(shape)
    if shared.gate is not None:
        y.mul_((shared.gate.float() @ x.float().T).sigmoid()[..., None])
    return y


class OrderedLayer(MoELayer):
    """A staged layer with a tile order, which `MoELayer` does not take. It serves one round."""

    def __init__(self, *parts: Any, shared: SharedExperts | None, tile_order: str) -> None:
        super().__init__(*parts, shared=shared, fused=False)
        self.tile_order = tile_order

    def forward(self, x: Tensor, *, rounds: int | None = None, **others: Any) -> Tensor:
        assert not others and rounds in (None, 1)
        exchange = self.exchange
        weights, ids = self.router(x, exchange.config.top_k)
        if self.shared is None:
            got, shared = exchange.dispatch(x, ids, weights), None
        else:
            travelling = exchange.start_dispatch(x, ids, weights)
            shared = _run_shared(self.shared, x)
            got = travelling.wait()
        return exchange.combine(run_experts(self, got), got, shared=shared, out=torch.empty_like(x))
