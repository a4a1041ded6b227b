"""One call of `expert_ffn`, checked."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epmoe.config import FLOAT_DTYPES, MAX_EXPERTS
from epmoe.errors import InputError

ACTIVATIONS = ("swiglu", "geglu", "relu2", "clamped_swiglu")
MAX_ROWS = 1 << 30
MAX_SPLIT_K = 16

# Within an expert, tiles run down a band of this many row tiles before they move one column on.
TILE_ORDERS = {"row_major": 1, "column_major": MAX_ROWS, "grouped": 8}


@dataclass(slots=True)
class Problem:
    """Contiguous tensors on one device, with shapes and dtypes that agree."""

    x: Tensor
    counts: Tensor
    gate_up: Tensor
    down: Tensor
    out: Tensor
    activation: str
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    batch_invariant: bool
    tile_order: str | None
    split_k: int | None


def is_gated(activation: str) -> bool:
    return activation != "relu2"


def check_options(activation: str, tile_order: str | None, split_k: int | None) -> None:
    if activation not in ACTIVATIONS:
        raise InputError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
    if tile_order is not None and tile_order not in tuple(TILE_ORDERS):
        raise InputError(f"tile_order must be one of {tuple(TILE_ORDERS)}, got {tile_order!r}")
    if split_k is not None and (type(split_k) is not int or not 1 <= split_k <= MAX_SPLIT_K):
        raise InputError(f"split_k must be an integer from 1 to {MAX_SPLIT_K}, got {split_k!r}")


def _check_axes(name: str, tensor: Tensor, axes: tuple[str, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dim() != len(axes):
        raise InputError(f"{name} must have shape [{', '.join(axes)}], got {list(tensor.shape)}")


def _check_like_x(
    name: str, tensor: Tensor, axes: tuple[str, ...], shape: tuple[int, ...], x: Tensor
) -> None:
    _check_axes(name, tensor, axes)
    if tensor.shape != shape:
        raise InputError(
            f"{name} must have shape [{', '.join(axes)}] = {list(shape)}, got {list(tensor.shape)}"
        )
    if tensor.dtype != x.dtype:
        raise InputError(f"{name} must have the dtype of x, {x.dtype}, got {tensor.dtype}")
    if tensor.device != x.device:
        raise InputError(f"{name} must be on the device of x, {x.device}, got {tensor.device}")
    if not tensor.is_contiguous():
        raise InputError(f"{name} must be contiguous, got strides {list(tensor.stride())}")
    if tensor.is_cuda and tensor.data_ptr() % 16:
        raise InputError(f"{name} must start at a multiple of 16 bytes; clone it")


def check_inputs(
    x: Tensor,
    counts: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> None:
    _check_axes("x", x, ("A", "H"))
    _check_axes("counts", counts, ("L",))
    _check_axes("down", down, ("L", "H", "I"))
    (rows, hidden), (experts,), inner = x.shape, counts.shape, down.shape[2]
    if x.dtype not in FLOAT_DTYPES:
        raise InputError(f"the dtype of x must be one of {FLOAT_DTYPES}, got {x.dtype}")
    if not (x.is_cuda or x.is_cpu):
        raise InputError(f"x must be on the CPU or a CUDA device, got {x.device}")
    if counts.dtype not in (torch.int32, torch.int64):
        raise InputError(f"counts must be int32 or int64, got {counts.dtype}")
    if counts.device != x.device:
        raise InputError(f"counts must be on the device of x, {x.device}, got {counts.device}")
    if rows > MAX_ROWS:
        raise InputError(f"x may have at most {MAX_ROWS} rows, got {rows}")
    if experts > MAX_EXPERTS:
        raise InputError(f"counts may list at most {MAX_EXPERTS} experts, got {experts}")
    for name, size in (("H, the last axis of x,", hidden), ("I, the last axis of down,", inner)):
        if size == 0 or size % 8:
            raise InputError(f"{name} must be a positive multiple of 8, got {size}")
    axis, width = ("2I", 2 * inner) if is_gated(activation) else ("I", inner)
    _check_like_x("down", down, ("L", "H", "I"), (experts, hidden, inner), x)
    _check_like_x("gate_up", gate_up, ("L", axis, "H"), (experts, width, hidden), x)
    if gate_up_bias is not None:
        _check_like_x("gate_up_bias", gate_up_bias, ("L", axis), (experts, width), x)
    if down_bias is not None:
        _check_like_x("down_bias", down_bias, ("L", "H"), (experts, hidden), x)


def _overlap(first: Tensor, second: Tensor) -> bool:
    a, b = first.data_ptr(), second.data_ptr()
    return max(a, b) < min(a + first.nbytes, b + second.nbytes)


def check_out(out: Tensor, x: Tensor, **others: Tensor | None) -> None:
    """`x` and the `others` are contiguous."""
    _check_like_x("out", out, ("A", "H"), x.shape, x)
    if out.data_ptr() != x.data_ptr() and _overlap(out, x):
        raise InputError("out overlaps a part of x; it must be x itself or lie apart from it")
    for name, tensor in others.items():
        if tensor is not None and _overlap(out, tensor):
            raise InputError(f"out overlaps {name}")
