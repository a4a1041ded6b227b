"""Checks of a caller's arguments. Most run on every call, so the passing path is short.

A tensor's `axes` name its axes for the message, as in "T, H". Its `shape` has their sizes, with
None where any will do.
"""

import math
import operator
from contextlib import suppress
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from epmoe.errors import ConfigError, Error, InputError

Shape = tuple[int | None, ...]
Dtypes = tuple[torch.dtype, ...]

ID_DTYPES = (torch.int32, torch.int64)


def whole_number(
    name: str, value: Any, low: int, high: int, error: type[Error] = ConfigError
) -> int:
    """`value` as an int, or an error with the value and the limits.

    Use the result: a NumPy integer overflows in its own width.
    """
    with suppress(TypeError):
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    raise error(f"{name} must be an integer from {low} to {high}, got {value!r}")


def real_number(value: Any) -> float:
    """An int or a float of Python or NumPy, as a float. All else is NaN, which fits no limit."""
    with suppress(OverflowError):
        if isinstance(value, Real) and not isinstance(value, bool):
            return float(value)
    return math.nan


def count_argument(name: str, value: Any, high: int) -> int:
    """An int from 1 to `high`, given to a call. Reading a tensor would synchronise."""
    if type(value) is int and 1 <= value <= high:
        return value
    if isinstance(value, Tensor):
        raise InputError(f"{name} must be an integer from 1 to {high}, got {value!r}")
    return whole_number(name, value, 1, high, InputError)


def check_flag(name: str, value: object, error: type[Error] = InputError) -> None:
    if not isinstance(value, bool):
        raise error(f"{name} must be True or False, got {value!r}")


def check_tensor(
    name: str,
    value: Any,
    axes: str,
    shape: Shape | None = None,
    dtypes: Dtypes | None = None,
    device: torch.device | None = None,
    error: type[Error] = InputError,
) -> torch.Size:
    """Returns the tensor's shape. Without `shape` only the number of axes counts, and not even
    that if they start with "..."."""
    if not isinstance(value, Tensor):
        raise error(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided:
        raise error(f"{name} must be dense, got {value.layout}")
    found = value.shape
    if shape is None:
        if len(found) != axes.count(",") + 1 and not axes.startswith("..."):
            raise error(f"{name} must have shape [{axes}], got {list(found)}")
    elif found != shape and (
        len(found) != len(shape)
        or any(size not in (None, got) for size, got in zip(shape, found, strict=True))
    ):
        names = axes.split(", ")
        sizes = (axis if size is None else size for axis, size in zip(names, shape, strict=True))
        wanted = ", ".join(map(str, sizes))
        raise error(f"{name} must have shape [{axes}] = [{wanted}], got {list(found)}")
    if dtypes is not None and value.dtype not in dtypes:
        raise error(f"{name} must be {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if device is not None and value.device != device:
        raise error(f"{name} must be on {device}, got {value.device}")
    return found


def check_computable(name: str, tensor: Tensor) -> None:
    """For the argument whose device decides where a call runs."""
    if not (tensor.is_cuda or tensor.is_cpu):
        raise InputError(
            f"{name} must be on a CPU or CUDA device, got {tensor.dtype} on {tensor.device}"
        )


def is_dense(tensor: Tensor) -> bool:
    """Whether kernels can move the tensor as it lies, 16 bytes at a time."""
    return tensor.is_contiguous() and not tensor.data_ptr() % 16


def check_dense(name: str, tensor: Tensor, alignment: int = 16) -> None:
    """For a tensor that must not be copied: an output, or weights."""
    if not tensor.is_contiguous():
        raise InputError(f"{name} must be contiguous, got strides {list(tensor.stride())}")
    if tensor.data_ptr() % alignment:
        raise InputError(f"{name} must start at a multiple of {alignment} bytes; clone it")


def dense_input(
    name: str, tensor: Tensor, axes: str, shape: Shape, dtypes: Dtypes, device: torch.device
) -> Tensor:
    """The checked tensor, or a dense copy of it."""
    if (
        type(tensor) is Tensor
        and tensor.shape == shape
        and tensor.dtype in dtypes
        and tensor.device == device
        and tensor.is_contiguous()
        and not (tensor.data_ptr() % 16 or tensor.requires_grad)
    ):
        return tensor
    check_tensor(name, tensor, axes, shape, dtypes, device)
    tensor = tensor.detach()
    return tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)
