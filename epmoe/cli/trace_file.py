"""A trace: the experts that a real model chose for each token, in a safetensors file."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from epmoe import ConfigError
from epmoe.config import MAX_EXPERTS

FORMAT = 1
_KIND = "epmoe-trace"


@dataclass(frozen=True)
class Trace:
    checkpoint: str
    num_experts: int
    layers: list[int]  # the model's numbers of its MoE layers
    ids: Tensor  # [layers, tokens, K]
    prompt_tokens: list[int]  # the prompts' tokens follow each other in `ids`

    def to_bytes(self) -> bytes:
        tensors = {
            "ids": self.ids.to(torch.uint8 if self.num_experts <= 256 else torch.int16),
            "layers": torch.tensor(self.layers, dtype=torch.int32),
            "prompt_tokens": torch.tensor(self.prompt_tokens, dtype=torch.int32),
        }
        about = {"kind": _KIND, "format": str(FORMAT), "checkpoint": self.checkpoint}
        about |= {"num_experts": str(self.num_experts), "ids_sha256": _digest(tensors["ids"])}
        return save({name: tensor.contiguous() for name, tensor in tensors.items()}, about)


def _digest(ids: Tensor) -> str:
    """safetensors has no checksum, and a damaged id is usually another valid one."""
    return hashlib.sha256(ids.numpy().tobytes()).hexdigest()


def read_trace(path: Path) -> Trace:
    try:
        with safe_open(path, "pt") as file:
            about = file.metadata() or {}
            if about.get("kind") != _KIND:
                raise ConfigError(f"{path} is not a trace; `epmoe trace` makes one")
            if about.get("format") != str(FORMAT):
                raise ConfigError(
                    f"{path} has trace format {about.get('format')}, "
                    f"but this epmoe reads format {FORMAT}"
                )
            ids, layers, lengths = map(file.get_tensor, ("ids", "layers", "prompt_tokens"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise ConfigError(f"{path} is damaged, or is not a trace: {error}") from None
    if problem := _damage(about, ids, layers, lengths):
        raise ConfigError(f"{path} is damaged: {problem}")
    name, experts = about.get("checkpoint", ""), int(about["num_experts"])
    return Trace(name, experts, layers.tolist(), ids.int(), lengths.tolist())


def _damage(about: dict[str, str], ids: Tensor, layers: Tensor, lengths: Tensor) -> str | None:
    experts = about.get("num_experts", "")
    if not experts.isdecimal() or not 1 <= int(experts) <= MAX_EXPERTS:
        return f"num_experts must be from 1 to {MAX_EXPERTS}, got {experts!r}"
    if ids.dtype not in (torch.uint8, torch.int16) or ids.dim() != 3 or not ids.numel():
        return f"ids must be uint8 or int16 [layers, tokens, K], got {ids.dtype} {list(ids.shape)}"
    if about.get("ids_sha256") != _digest(ids):
        return "ids do not match their checksum"
    if {layers.dtype, lengths.dtype} != {torch.int32} or layers.unique().numel() < layers.numel():
        return "layers and prompt_tokens must be int32, and no layer may come twice"
    if layers.shape != ids.shape[:1] or lengths.dim() != 1 or int(lengths.sum()) != ids.shape[1]:
        return f"layers and prompt_tokens do not fit ids of shape {list(ids.shape)}"
    if not 0 <= int(ids.min()) <= int(ids.max()) < int(experts):
        return f"ids run from {int(ids.min())} to {int(ids.max())}, with {experts} experts"
    if (ids.sort().values.diff() == 0).any():
        return "a token chooses the same expert twice"
    return None
