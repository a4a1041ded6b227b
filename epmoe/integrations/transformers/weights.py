"""An experts module of transformers, as the arguments of `Experts`."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.integrations.finegrained_fp8 import FP8Experts

from epmoe.checks import Dtypes
from epmoe.config import FLOAT_DTYPES, FP8, FP8_GROUP
from epmoe.errors import ConfigError

# Each of these converts to fp32 exactly.
_SCALE_DTYPES = (*FLOAT_DTYPES, torch.float8_e8m0fnu)


@dataclass
class _Known:
    """What is worked out once for a module."""

    activation: str
    copies: dict[str, tuple[object, Tensor]] = field(default_factory=dict)


_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def ffn_arguments(module: Any) -> dict[str, Any]:
    """Weights that the kernels can read where they lie are not copied."""
    # transformers ignores the scales of an `FP8Experts` whose weights are wider than a byte.
    fp8 = isinstance(module, FP8Experts) and module.down_proj.element_size() == 1
    if fp8:
        _check_fp8(module)
    if module not in _known:
        _known[module] = _Known(_activation(module))
        module.register_load_state_dict_post_hook(_drop_copies)
    arguments: dict[str, Any] = {"activation": _known[module].activation}
    first = "gate_up_proj" if module.has_gate else "up_proj"
    for argument, name in (("gate_up", first), ("down", "down_proj")):
        arguments[argument] = _weight(module, name, (FP8,) if fp8 else FLOAT_DTYPES)
        if module.has_bias:
            arguments[f"{argument}_bias"] = _weight(module, f"{name}_bias", FLOAT_DTYPES)
        if fp8:
            scales = _weight(module, f"{name}_scale_inv", _SCALE_DTYPES, torch.float32)
            arguments[f"{argument}_scales"] = scales
    return arguments


def _check_fp8(module: Any) -> None:
    if module.down_proj.dtype == torch.int8:
        raise _refusal(module, "its weights are FP4")
    if (scheme := module.activation_scheme) != "dynamic":
        raise _refusal(module, f"its activation_scheme is {scheme!r}, not 'dynamic'")
    if tuple(module.block_size or ()) != (block := (FP8_GROUP, FP8_GROUP)):
        raise _refusal(module, f"its weight_block_size is {module.block_size}, not {block}")
    # transformers lays its blocks over gate and up as one matrix, and epmoe over each apart.
    if module.has_gate and (inner := module.down_proj.shape[-1]) % FP8_GROUP:
        raise _refusal(module, f"its intermediate size, {inner}, is no multiple of {FP8_GROUP}")


def _drop_copies(module: Any, incompatible_keys: object) -> None:
    if module in _known:
        _known[module].copies.clear()


def _refusal(module: Any, cause: str) -> ConfigError:
    return ConfigError(
        f"experts_implementation='epmoe' cannot serve {type(module).__name__}: {cause}. "
        "Choose another experts implementation; ep_implementation='epmoe' works with any"
    )


def _weight(module: Any, name: str, dtypes: Dtypes, read_as: torch.dtype | None = None) -> Tensor:
    source = getattr(module, name)
    if hasattr(source, "device_mesh"):
        raise _refusal(module, f"{name} is split by tensor parallelism")
    if source.dtype not in dtypes:
        raise _refusal(module, f"{name} is {source.dtype}, not one of {dtypes}")
    tensor = source.detach()
    if module.is_transposed and tensor.dim() == 3:
        tensor = tensor.mT
    interleaved = name.startswith("gate_up") and not module.is_concatenated
    aligned = not tensor.is_cuda or tensor.data_ptr() % 16 == 0
    dtype = read_as or tensor.dtype
    if tensor.is_contiguous() and aligned and not interleaved and tensor.dtype == dtype:
        return tensor

    version = None if source.is_inference() else source._version
    state = StorageWeakRef(source.untyped_storage()), source.storage_offset(), version
    copies = _known[module].copies
    if name not in copies or copies[name][0] != state:
        copy = torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
        if interleaved:
            copy.unflatten(1, (2, -1)).copy_(tensor.unflatten(1, (-1, 2)).transpose(1, 2))
        else:
            copy.copy_(tensor)
        copies[name] = state, copy
    return copies[name][1]


def _activation(module: Any) -> str:
    """Found by running it: models override the gate, and its name says nothing of clamps."""
    if getattr(module, "has_post_expert_norm", False):
        raise _refusal(module, "it normalises each expert's output")
    sizes = torch.tensor([0.1, 0.5, 1, 2, 3, 5, 8, 30, 1e3, 1e5], dtype=torch.float32, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    if module.has_gate:
        function = module._apply_gate
        probe = torch.stack([gate, up], 1 if module.is_concatenated else 2).flatten(1)
        low = gate.clamp(max=7)
        candidates = {
            "swiglu": F.silu(gate) * up,
            "geglu": F.gelu(gate, approximate="tanh") * up,
            "clamped_swiglu": low * torch.sigmoid(1.702 * low) * (up.clamp(-7, 7) + 1),
        }
    else:
        function, probe, candidates = module.act_fn, gate.clone(), {"relu2": gate.relu() ** 2}
    described = f"its activation ({_describe_gate(module)})"
    if any(True for child in module.children() for _ in child.parameters()):
        raise _refusal(module, f"{described} or another part of it has weights of its own")
    with torch.autocast("cpu", enabled=False):
        found = function(probe).float()
    floor = 1e-6 * up.abs()  # two ways to write one function differ by this much in its tail
    for name, expected in candidates.items():
        if ((found - expected).abs() <= floor + 1e-5 * expected.abs()).all():
            return name
    raise _refusal(module, f"{described} is none of {', '.join(candidates)}")


def _describe_gate(module: Any) -> str:
    """Its class, and the constants that the module has taken from the model's config."""
    function = getattr(module, "act_fn", None)
    name = "a gate of its own" if function is None else type(function).__name__
    constants = (f"{key}={value}" for key, value in vars(module).items() if type(value) is float)
    return ", ".join([name, *constants])
