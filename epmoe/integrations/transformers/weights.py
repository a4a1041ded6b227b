"""An experts module of transformers, as the arguments of `expert_ffn`."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from epmoe.config import FLOAT_DTYPES
from epmoe.errors import ConfigError


@dataclass
class _Known:
    """What is worked out once for a module."""

    activation: str
    copies: dict[str, tuple[object, Tensor]] = field(default_factory=dict)


_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def ffn_arguments(module: Any) -> dict[str, Any]:
    """Weights that `expert_ffn` can read where they lie are not copied."""
    if module not in _known:
        _known[module] = _Known(_activation(module))
        module.register_load_state_dict_post_hook(_drop_copies)
    first = "gate_up_proj" if module.has_gate else "up_proj"
    names = {"gate_up": first, "down": "down_proj"}
    if module.has_bias:
        names |= {"gate_up_bias": f"{first}_bias", "down_bias": "down_proj_bias"}
    weights = {argument: _weight(module, name) for argument, name in names.items()}
    return {"activation": _known[module].activation, **weights}


def _drop_copies(module: Any, incompatible_keys: object) -> None:
    if module in _known:
        _known[module].copies.clear()


def _refusal(module: Any, cause: str) -> ConfigError:
    return ConfigError(
        f"experts_implementation='epmoe' cannot serve {type(module).__name__}: {cause}. "
        "Choose another experts implementation; ep_implementation='epmoe' works with any"
    )


def _weight(module: Any, name: str) -> Tensor:
    source = getattr(module, name)
    if hasattr(source, "device_mesh"):
        raise _refusal(module, f"{name} is split by tensor parallelism")
    if source.dtype not in FLOAT_DTYPES:
        raise _refusal(module, f"{name} is {source.dtype}, not one of {FLOAT_DTYPES}")
    tensor = source.detach()
    if module.is_transposed and tensor.dim() == 3:
        tensor = tensor.mT
    interleaved = name.startswith("gate_up") and not module.is_concatenated
    aligned = not tensor.is_cuda or tensor.data_ptr() % 16 == 0
    if tensor.is_contiguous() and aligned and not interleaved:
        return tensor

    version = None if source.is_inference() else source._version
    state = StorageWeakRef(source.untyped_storage()), source.storage_offset(), version
    copies = _known[module].copies
    if name not in copies or copies[name][0] != state:
        copy = torch.empty_like(tensor, memory_format=torch.contiguous_format)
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
    described = f"its activation ({getattr(module, 'act_fn', None) or 'a gate of its own'})"
    if any(True for child in module.children() for _ in child.parameters()):
        raise _refusal(module, f"{described} or another part of it has weights of its own")
    with torch.autocast("cpu", enabled=False):
        found = function(probe).float()
    floor = 1e-6 * up.abs()  # two ways to write one function differ by this much in its tail
    for name, expected in candidates.items():
        if ((found - expected).abs() <= floor + 1e-5 * expected.abs()).all():
            return name
    raise _refusal(module, f"{described} is none of {', '.join(candidates)}")
