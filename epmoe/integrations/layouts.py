"""How a server holds a layer's experts once it has loaded them, and the way to epmoe's order.

The server's own parameters are rewritten in place, a few experts at a time. So no second copy
stays, captured graphs survive a reload, and an expert is still a slice that EPLB can move.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from epmoe import packing
from epmoe.errors import ConfigError, InputError
from epmoe.experts.problem import Weights
from epmoe.formats import MXFP4, WeightFormat

_MATRICES = "w13", "w2"  # both servers' names for gate_up and down
_BYTES_AT_ONCE = 1 << 26  # bounds the temporaries


@dataclass(frozen=True)
class Layout:
    """`values`, `scales` and `bias` are the parameters' names, after "w13_" or "w2_"."""

    format: WeightFormat
    values: str = "weight"
    scales: str = "weight_scale"
    bias: str | None = "bias"
    interleaved: bool = False  # gate and up rows alternate, as in gpt-oss
    transposed: bool = False  # values and scales are [L, columns, rows]

    def names(self) -> list[str]:
        """In the order of `Weights`."""
        endings = self.values, self.bias, self.scales
        return [f"{matrix}_{ending}" for ending in endings for matrix in _MATRICES]

    def weights(self, layer: nn.Module) -> Weights:
        return Weights._make(getattr(layer, name, None) for name in self.names())

    def padded(self, size: int) -> int:
        return -(-size // self.format.size_multiple) * self.format.size_multiple


def gpt_oss_slice(intermediate: int, ranks: int, rank: int) -> int:
    """Its loaders deal out whole groups, so the last ranks get fewer columns."""
    share = -(-intermediate // (ranks * packing.GROUP)) * packing.GROUP
    return max(0, min(share, intermediate - rank * share))


def repack(layer: nn.Module, layout: Layout, loaded: int, prefix: str) -> None:
    """After each load. The first `loaded` columns of I are the checkpoint's, the rest padding."""
    weights = layout.weights(layer)
    if weights.down.dtype == packing.PACKED:
        return  # nothing was loaded since the last time
    for values, scales in _quantized(weights, layout):
        if layout.transposed:
            _transpose(values, scales)
        values.data = values.data.view(torch.uint8)
        if layout.format is MXFP4:
            scales.data = scales.data.view(torch.uint8)
    if layout.interleaved:
        _regroup_rows(weights, (-1, 2))
    _clear_padding(weights, layout, loaded)
    for matrix, (values, scales) in zip(_MATRICES, _quantized(weights, layout), strict=False):
        try:
            for codes, factors in zip(*_batches(values, scales), strict=True):
                packed, reordered = packing.pack_4bit(codes, factors)
                codes.copy_(packed.view(torch.uint8))
                factors.copy_(reordered)
        except InputError as error:
            raise ConfigError(f"{prefix}.{matrix}_{layout.scales}: {error}") from None
        values.data = values.data.view(packing.PACKED)


def restore(layer: nn.Module, layout: Layout, dtypes: Mapping[str, torch.dtype]) -> None:
    """Undoes `repack` of 4-bit weights, so that a loader may write any of them again."""
    weights = layout.weights(layer)
    if weights.down.dtype != packing.PACKED:
        return
    for values, scales in _quantized(weights, layout):
        for packed, factors in zip(*_batches(values, scales), strict=True):
            codes = packing.unpack_codes(packed, layout.format.name.lower())
            packed.copy_(codes.view(packing.PACKED))
            factors.copy_(packing.unpack_scales(factors).clone())
    for name, tensor in zip(layout.names(), weights, strict=True):
        if tensor is not None:
            tensor.data = tensor.data.view(dtypes[name])
    if layout.interleaved:
        _regroup_rows(weights, (2, -1))
    if layout.transposed:
        _transpose(*(tensor for pair in _quantized(weights, layout) for tensor in pair))


def _quantized(weights: Weights, layout: Layout) -> Iterator[tuple[Tensor, Tensor]]:
    """Each 4-bit matrix with its scales."""
    if layout.format.packed > 1:
        assert weights.gate_up_scales is not None and weights.down_scales is not None
        yield weights.gate_up, weights.gate_up_scales
        yield weights.down, weights.down_scales


def _batches(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    experts = max(1, _BYTES_AT_ONCE // tensors[0][0].nbytes)
    return [tensor.data.split(experts) for tensor in tensors]


def _permute(tensor: Tensor, view: Callable[[Tensor], Tensor]) -> None:
    """Stores each expert's elements in the order in which `view` shows them."""
    for batch in _batches(tensor)[0]:
        batch.copy_(view(batch).clone(memory_format=torch.contiguous_format).view(batch.shape))


def _transpose(*tensors: Tensor) -> None:
    for tensor in tensors:
        _permute(tensor, lambda batch: batch.mT)
        tensor.data = tensor.data.view(tensor.mT.shape)


def _regroup_rows(weights: Weights, grid: tuple[int, int]) -> None:
    for tensor in (weights.gate_up, weights.gate_up_bias, weights.gate_up_scales):
        if tensor is not None:
            _permute(tensor, lambda batch: batch.unflatten(1, grid).transpose(1, 2))


def _clear_padding(weights: Weights, layout: Layout, loaded: int) -> None:
    """A reload may leave anything there. INT4's code 0 is -8, so its scales make the zeros."""
    per_element = 2 if layout.format.packed > 1 else 1
    padded = weights.down.shape[2] * per_element
    if loaded >= padded:
        return
    for tensor in (weights.gate_up, weights.gate_up_bias, weights.gate_up_scales):
        if tensor is not None:
            tensor.data.unflatten(1, (-1, padded))[:, :, loaded:].zero_()
    weights.down.data[:, :, loaded // per_element :].zero_()
    for _, scales in list(_quantized(weights, layout))[1:]:
        scales.data[:, :, loaded // packing.GROUP :].zero_()
