"""One call of `expert_ffn`, and the checks of experts' weights."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from epmoe.activations import Activation, as_activation, is_gated
from epmoe.checks import Dtypes, check_tensor
from epmoe.errors import Error
from epmoe.formats import WHOLE_ROW, WeightFormat, format_of, storage_dtypes

MAX_ROWS = 1 << 30
MAX_SPLIT_K = 16

# Within an expert, tiles run down this many M blocks before they move one N block on.
TILE_ORDERS = {"row_major": 1, "column_major": MAX_ROWS, "grouped": 8}


class Weights(NamedTuple):
    """Of a rank's experts, under the names that `expert_ffn` and `Experts` give them."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None

    @property
    def format(self) -> WeightFormat:
        return format_of(self.down, self.down_scales)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """L, H and I."""
        return self.format.sizes(self.down)

    def of_expert(self, expert: int) -> "Weights":
        optional = (None if tensor is None else tensor[expert] for tensor in self[2:])
        return Weights(self.gate_up[expert], self.down[expert], *optional)


@dataclass(slots=True)
class Problem:
    """Contiguous tensors on one device, with shapes and dtypes that agree."""

    x: Tensor
    counts: Tensor
    weights: Weights
    out: Tensor
    activation: str | Activation
    x_scales: Tensor | None = None
    batch_invariant: bool = False
    tile_order: str | None = None
    split_k: int | None = None

    @property
    def format(self) -> WeightFormat:
        return self.weights.format.for_rows(None if self.x_scales is None else "fp8")


def check_weights(
    weights: Weights, activation: str | Activation, dtypes: Dtypes, error: type[Error]
) -> None:
    """That all fit `down`. `dtypes` are those allowed for the tensors of the model's dtype."""
    as_activation(activation, error)
    if isinstance(weights.down, Tensor) and weights.down.dtype in (torch.uint8, torch.int32):
        raise error(f"down is {weights.down.dtype}: 4-bit weights must come from pack_4bit")
    check_tensor("down", weights.down, "L, H, I", None, storage_dtypes(), None, error)
    format = weights.format
    experts, hidden, intermediate = format.sizes(weights.down)
    for name, size in (("H, the middle", hidden), ("I, the last", intermediate)):
        if not size or size % format.size_multiple:
            raise error(
                f"{name} axis of down, must be a positive multiple of {format.size_multiple}, "
                f"got {size}"
            )

    def check(name: str, axes: str, sizes: tuple[int, ...], dtypes: Dtypes) -> None:
        check_tensor(name, getattr(weights, name), axes, (experts, *sizes), dtypes, None, error)

    matrices, axis = (2, "2I") if is_gated(activation) else (1, "I")
    stored = dtypes if format.is_plain else format.storage
    per = f"/{format.packed}" * (format.packed > 1)
    check("down", f"L, H, I{per}", (hidden, intermediate // format.packed), stored)
    sizes = matrices * intermediate, hidden // format.packed
    check("gate_up", f"L, {axis}, H{per}", sizes, stored)
    if weights.gate_up_bias is not None:
        check("gate_up_bias", f"L, {axis}", (matrices * intermediate,), dtypes)
    if weights.down_bias is not None:
        check("down_bias", "L, H", (hidden,), dtypes)
    for name, scales in (("gate_up", weights.gate_up_scales), ("down", weights.down_scales)):
        dtype: torch.dtype = getattr(weights, name).dtype
        if scales is None and format.block is not None:
            raise error(f"{name} is {dtype}, so {name}_scales must be given")
        if scales is not None and format.block is None:
            raise error(f"{name}_scales were given, but {name} is {dtype}, which has no scales")
    if format.block is not None:
        (tall, wide), kinds = format.block, format.scale_dtypes
        kinds = dtypes if format.scales_have_model_dtype else kinds
        height, width = format.scale_grid(intermediate, hidden)  # gate and up each start a block
        axes = f"L, {'2*' * (matrices - 1)}{_blocks('I', tall)}, {_blocks('H', wide)}"
        check("gate_up_scales", axes, (matrices * height, width), kinds)
        axes = f"L, {_blocks('H', tall)}, {_blocks('I', wide)}"
        check("down_scales", axes, format.scale_grid(hidden, intermediate), kinds)


def _blocks(axis: str, size: int) -> str:
    return {1: axis, WHOLE_ROW: "1"}.get(size, f"ceil({axis}/{size})")
