"""Checks of a caller's tensors. They run on every call, so the passing path is short."""

import torch
from torch import Tensor

from epmoe.errors import InputError


def require(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.shape != shape:
        raise InputError(f"{name} must have the shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise InputError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.device != device:
        raise InputError(f"{name} must be on the exchange's device, {device}, got {tensor.device}")


def is_dense(tensor: Tensor) -> bool:
    """Whether kernels can move the tensor as it lies, 16 bytes at a time."""
    return tensor.is_contiguous() and not tensor.data_ptr() % 16


def dense_input(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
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
    require(name, tensor, shape, dtypes, device)
    tensor = tensor.detach()
    return tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def leading_size(name: str, tensor: Tensor, axes: int, shape: str) -> int:
    if isinstance(tensor, Tensor) and len(sizes := tensor.shape) == axes:
        return sizes[0]
    got = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
    raise InputError(f"{name} must be a tensor of the shape {shape}, got {got}")
