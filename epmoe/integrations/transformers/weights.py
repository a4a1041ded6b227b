"""An experts module of transformers, as the arguments of `Experts`."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.integrations.finegrained_fp8 import FP8Experts

from epmoe.activations import Activation
from epmoe.checks import Dtypes
from epmoe.config import FLOAT_DTYPES, FP8, FP8_GROUP
from epmoe.errors import InputError
from epmoe.integrations.transformers.gates import activation_of, refusal
from epmoe.packing import pack_4bit

_E8M0 = torch.float8_e8m0fnu
_SCALE_DTYPES = (*FLOAT_DTYPES, _E8M0)  # each converts to fp32 exactly


@dataclass
class _Known:
    """What is worked out once for a module."""

    activation: str | Activation
    copies: dict[str, tuple[object, Any]] = field(default_factory=dict)


_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def ffn_arguments(module: Any) -> dict[str, Any]:
    """Weights that the kernels can read where they lie are not copied."""
    # transformers ignores the scales of an `FP8Experts` whose weights are wider than a byte.
    fp8 = isinstance(module, FP8Experts) and module.down_proj.element_size() == 1
    fp4 = fp8 and module.down_proj.dtype == torch.int8
    if fp8:
        _check_fp8(module, fp4)
    if module not in _known:
        _known[module] = _Known(activation_of(module))
        module.register_load_state_dict_post_hook(_drop_copies)
    arguments: dict[str, Any] = {"activation": _known[module].activation}
    first = "gate_up_proj" if module.has_gate else "up_proj"
    for argument, name in (("gate_up", first), ("down", "down_proj")):
        if fp4:
            arguments[argument], arguments[f"{argument}_scales"] = _packed(module, name)
            continue
        arguments[argument] = _weight(module, name, (FP8,) if fp8 else FLOAT_DTYPES)
        if module.has_bias:
            arguments[f"{argument}_bias"] = _weight(module, f"{name}_bias", FLOAT_DTYPES)
        if fp8:
            scales = _weight(module, f"{name}_scale_inv", _SCALE_DTYPES, torch.float32)
            arguments[f"{argument}_scales"] = scales
    return arguments


def _check_fp8(module: Any, fp4: bool) -> None:
    if (scheme := module.activation_scheme) != "dynamic":
        raise refusal(module, f"its activation_scheme is {scheme!r}, not 'dynamic'")
    if fp4:
        return
    if tuple(module.block_size or ()) != (block := (FP8_GROUP, FP8_GROUP)):
        raise refusal(module, f"its weight_block_size is {module.block_size}, not {block}")
    # transformers lays its blocks over gate and up as one matrix, and epmoe over each apart.
    if module.has_gate and (inner := module.down_proj.shape[-1]) % FP8_GROUP:
        raise refusal(module, f"its intermediate size, {inner}, is no multiple of {FP8_GROUP}")


def _drop_copies(module: Any, incompatible_keys: object) -> None:
    if module in _known:
        _known[module].copies.clear()


def _source(module: Any, name: str, dtypes: Dtypes) -> Tensor:
    source = getattr(module, name)
    if hasattr(source, "device_mesh"):
        raise refusal(module, f"{name} is split by tensor parallelism")
    if source.dtype not in dtypes:
        raise refusal(module, f"{name} is {source.dtype}, not one of {dtypes}")
    return source


def _state(source: Tensor) -> object:
    """Differs if a copy is out of date."""
    version = None if source.is_inference() else source._version
    return StorageWeakRef(source.untyped_storage()), source.storage_offset(), version


def _packed(module: Any, name: str) -> tuple[Tensor, Tensor]:
    """FP4 weights and their scales, copied into the order that the kernels read."""
    codes = _source(module, name, (torch.int8,))
    scales = _source(module, f"{name}_scale_inv", (_E8M0, torch.float32))
    state, copies = (_state(codes), _state(scales)), _known[module].copies
    if name not in copies or copies[name][0] != state:
        copies.pop(name, None)  # before its successor takes as much memory again
        exponents = scales.detach().to(_E8M0)
        if scales.dtype != _E8M0 and not exponents.float().equal(scales):
            raise refusal(module, f"{name}_scale_inv has a scale that is no power of two")
        try:
            copies[name] = state, pack_4bit(codes.detach().view(torch.uint8), exponents)
        except InputError as error:
            raise refusal(module, f"of its FP4 {name}, {error}") from None
    return copies[name][1]


def _weight(module: Any, name: str, dtypes: Dtypes, read_as: torch.dtype | None = None) -> Tensor:
    source = _source(module, name, dtypes)
    tensor = source.detach()
    if module.is_transposed and tensor.dim() == 3:
        tensor = tensor.mT
    interleaved = name.startswith("gate_up") and not module.is_concatenated
    aligned = not tensor.is_cuda or tensor.data_ptr() % 16 == 0
    dtype = read_as or tensor.dtype
    if tensor.is_contiguous() and aligned and not interleaved and tensor.dtype == dtype:
        return tensor

    state, copies = _state(source), _known[module].copies
    if name not in copies or copies[name][0] != state:
        copy = torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
        if interleaved:
            copy.unflatten(1, (2, -1)).copy_(tensor.unflatten(1, (-1, 2)).transpose(1, 2))
        else:
            copy.copy_(tensor)
        copies[name] = state, copy
    return copies[name][1]
