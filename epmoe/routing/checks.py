"""Argument checks that `route` and `group_by_expert` share."""

import operator
from typing import Any

import torch
from torch import Tensor

from epmoe.errors import InputError

MAX_PAIRS = (1 << 31) - 1  # results number the (token, k) pairs in int32


def checked_integer(name: str, value: Any, high: int) -> int:
    """`value` as an int from 1 to `high`. A tensor is refused: reading it would synchronise."""
    if type(value) is int and 1 <= value <= high:
        return value
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool | Tensor)
    if not is_integer or not 1 <= value <= high:
        raise InputError(f"{name} must be an integer from 1 to {high}, got {value!r}")
    return operator.index(value)


def check_tensor(name: str, value: Any, dims: int, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dim() != dims:
        raise InputError(f"{name} must be {dims}-dimensional, got shape {list(value.shape)}")
    if value.dtype not in dtypes:
        raise InputError(f"{name} must have one of the dtypes {dtypes}, got {value.dtype}")
    if not (value.is_cuda or value.is_cpu) or value.layout is not torch.strided:
        raise InputError(
            f"{name} must be dense and on a CPU or CUDA device, "
            f"got {value.layout} on {value.device}"
        )


def check_pairs(tokens: int, top_k: int) -> None:
    if tokens * top_k > MAX_PAIRS:
        raise InputError(f"tokens * top_k must be at most {MAX_PAIRS}, got {tokens} * {top_k}")
