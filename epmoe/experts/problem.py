"""One call of `expert_ffn`, and the checks of experts' weights."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from epmoe.checks import Dtypes, check_tensor
from epmoe.errors import Error
from epmoe.formats import WeightFormat, format_of, storage_dtypes

ACTIVATIONS = ("swiglu", "geglu", "relu2", "clamped_swiglu")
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
    activation: str
    x_scales: Tensor | None = None
    batch_invariant: bool = False
    tile_order: str | None = None
    split_k: int | None = None


def is_gated(activation: str) -> bool:
    return activation != "relu2"


def check_weights(weights: Weights, activation: str, dtypes: Dtypes, error: type[Error]) -> None:
    """That all fit `down`. `dtypes` are those allowed for biases and for plain weights."""
    if activation not in ACTIVATIONS:
        raise error(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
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
    check("down", "L, H, I", (hidden, intermediate // format.packed), stored)
    check("gate_up", f"L, {axis}, H", (matrices * intermediate, hidden // format.packed), stored)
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
        (tall, wide), kinds = format.block, (format.scale_dtype,)
        height, width = format.scale_grid(intermediate, hidden)  # gate and up each start a block
        axes = f"L, {'2*' * (matrices - 1)}ceil(I/{tall}), ceil(H/{wide})"
        check("gate_up_scales", axes, (matrices * height, width), kinds)
        axes = f"L, ceil(H/{tall}), ceil(I/{wide})"
        check("down_scales", axes, format.scale_grid(hidden, intermediate), kinds)
