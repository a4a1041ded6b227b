"""One call of `expert_ffn`, checked."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epmoe.config import FLOAT_DTYPES, FP8, MAX_EXPERTS, fp8_groups
from epmoe.errors import InputError

ACTIVATIONS = ("swiglu", "geglu", "relu2", "clamped_swiglu")
MAX_ROWS = 1 << 30
MAX_SPLIT_K = 16

# Within an expert, tiles run down a band of this many row tiles before they move one column on.
TILE_ORDERS = {"row_major": 1, "column_major": MAX_ROWS, "grouped": 8}


class Scales(NamedTuple):
    """Of the tensors that are FP8."""

    x: Tensor | None = None
    gate_up: Tensor | None = None
    down: Tensor | None = None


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
    scales: Scales = Scales()


def size_multiple(weights: torch.dtype) -> int:
    """Of H and I, so that every row starts at a multiple of 16 bytes."""
    return 16 if weights == FP8 else 8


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


def _check_tensor(
    name: str,
    tensor: Any,
    axes: tuple[str, ...],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    x: Tensor,
    alignment: int = 16,
) -> None:
    _check_axes(name, tensor, axes)
    if tensor.shape != shape:
        raise InputError(
            f"{name} must have shape [{', '.join(axes)}] = {list(shape)}, got {list(tensor.shape)}"
        )
    if tensor.dtype != dtype:
        wanted = f"the dtype of x, {dtype}" if dtype == x.dtype else f"the dtype {dtype}"
        raise InputError(f"{name} must have {wanted}, got {tensor.dtype}")
    if tensor.device != x.device:
        raise InputError(f"{name} must be on the device of x, {x.device}, got {tensor.device}")
    if not tensor.is_contiguous():
        raise InputError(f"{name} must be contiguous, got strides {list(tensor.stride())}")
    if tensor.is_cuda and tensor.data_ptr() % alignment:
        raise InputError(f"{name} must start at a multiple of {alignment} bytes; clone it")


def result_dtype(x: Tensor, out: Tensor | None) -> torch.dtype:
    """That of `x`. FP8 rows give that of `out`, or else bf16."""
    _check_axes("x", x, ("A", "H"))
    if x.dtype in FLOAT_DTYPES:
        return x.dtype
    if x.dtype != FP8:
        raise InputError(f"the dtype of x must be one of {(*FLOAT_DTYPES, FP8)}, got {x.dtype}")
    if not isinstance(out, Tensor):
        return torch.bfloat16
    if out.dtype not in FLOAT_DTYPES:
        raise InputError(f"the dtype of out must be one of {FLOAT_DTYPES}, got {out.dtype}")
    return out.dtype


def check_inputs(
    x: Tensor,
    counts: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    result: torch.dtype,
) -> None:
    _check_axes("counts", counts, ("L",))
    _check_axes("down", down, ("L", "H", "I"))
    (rows, hidden), (experts,), inner = x.shape, counts.shape, down.shape[2]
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
    stored = FP8 if down.dtype == FP8 else x.dtype
    multiple = size_multiple(stored)
    for name, size in (("H, the last axis of x,", hidden), ("I, the last axis of down,", inner)):
        if size == 0 or size % multiple:
            raise InputError(f"{name} must be a positive multiple of {multiple}, got {size}")
    axis, width = ("2I", 2 * inner) if is_gated(activation) else ("I", inner)
    _check_tensor("down", down, ("L", "H", "I"), (experts, hidden, inner), stored, x)
    _check_tensor("gate_up", gate_up, ("L", axis, "H"), (experts, width, hidden), stored, x)
    if gate_up_bias is not None:
        _check_tensor("gate_up_bias", gate_up_bias, ("L", axis), (experts, width), result, x)
    if down_bias is not None:
        _check_tensor("down_bias", down_bias, ("L", "H"), (experts, hidden), result, x)


def scale_axes(down: Tensor, activation: str) -> tuple[dict[str, int], dict[str, int]]:
    """The axes of `gate_up_scales` and `down_scales`. Gate and up each start a block."""
    experts, hidden, inner = len(down), fp8_groups(down.shape[1]), fp8_groups(down.shape[2])
    height = {"2*ceil(I/128)": 2 * inner} if is_gated(activation) else {"ceil(I/128)": inner}
    return (
        {"L": experts, **height, "ceil(H/128)": hidden},
        {"L": experts, "ceil(H/128)": hidden, "ceil(I/128)": inner},
    )


def check_scales(x: Tensor, down: Tensor, activation: str, given: Scales) -> None:
    """Each FP8 tensor has its scales, and no other has any."""
    rows = {"A": len(x), "ceil(H/128)": fp8_groups(x.shape[1])}
    for name, owner, dtype, scales, axes in zip(
        ("scales", "gate_up_scales", "down_scales"),
        ("x", "gate_up", "down"),
        (x.dtype, down.dtype, down.dtype),
        given,
        (rows, *scale_axes(down, activation)),
        strict=True,
    ):
        if scales is None:
            if dtype == FP8:
                raise InputError(f"{owner} is {FP8}, so {name} must be given")
        elif dtype != FP8:
            raise InputError(f"{name} were given, but {owner} is {dtype}, not {FP8}")
        else:
            _check_tensor(name, scales, (*axes,), (*axes.values(),), torch.float32, x, alignment=4)


def _overlap(first: Tensor, second: Tensor) -> bool:
    a, b = first.data_ptr(), second.data_ptr()
    return max(a, b) < min(a + first.nbytes, b + second.nbytes)


def check_out(out: Tensor, x: Tensor, result: torch.dtype, **others: Tensor | None) -> None:
    """`x` and the `others` are contiguous."""
    _check_tensor("out", out, ("A", "H"), x.shape, result, x)
    if (out.data_ptr() != x.data_ptr() or result != x.dtype) and _overlap(out, x):
        raise InputError("out overlaps a part of x; it must be x itself or lie apart from it")
    for name, tensor in others.items():
        if tensor is not None and _overlap(out, tensor):
            raise InputError(f"out overlaps {name}")
