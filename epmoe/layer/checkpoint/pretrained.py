"""One rank's share of one layer of a checkpoint."""

import math
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from epmoe.checks import whole_number
from epmoe.config import FLOAT_DTYPES
from epmoe.errors import ConfigError, InputError
from epmoe.exchange import Exchange
from epmoe.formats import format_of
from epmoe.layer.checkpoint.arithmetic import describe
from epmoe.layer.checkpoint.block import Block
from epmoe.layer.checkpoint.fields import ModelConfig
from epmoe.layer.checkpoint.files import Checkpoint
from epmoe.layer.checkpoint.layouts import Quantization
from epmoe.layer.checkpoint.tensors import Tensors
from epmoe.layer.parts import Experts, Router, SharedExperts
from epmoe.routing import route

_Part = TypeVar("_Part", bound=Experts)


def _allocate(
    block: Block, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        raise block.error(
            f"{device} has no room for {math.prod(shape) * dtype.itemsize} bytes of this rank's "
            f"{shape[0]} experts: use more ranks"
        ) from error


def _stack(block: Block, experts: Sequence[int], exchange: Exchange) -> dict[str, Tensor]:
    """The experts on the exchange's device. The host holds one at a time."""
    stacks: dict[str, Tensor] = {}
    for place, expert in enumerate(experts or [0]):  # a rank with none still needs the shapes
        tensors = block.expert(expert)
        format = format_of(tensors["down"], tensors.get("down_scales"))
        if not place:
            first = format
        elif format is not first:
            raise block.error(
                f"expert {experts[0]} is {first.name}, but expert {expert} is {format.name}"
            )
        for name, tensor in tensors.items():
            shape = (len(experts), *tensor.shape)
            if not place:
                as_stored = tensor.dtype not in FLOAT_DTYPES or name.endswith("_scales")
                dtype = tensor.dtype if as_stored else exchange.config.dtype
                stacks[name] = _allocate(block, shape, dtype, exchange.device)
            if stacks[name].shape != shape:
                raise block.error(f"experts {experts[0]} and {expert} differ in shape")
            narrowed = stacks[name].dtype == torch.float16 != tensor.dtype
            if narrowed and tensor.half().isinf().any():
                raise block.error(f"expert {expert}'s {name} is too large for float16")
            if experts:
                stacks[name][place] = tensor
    return stacks


def _small(block: Block, exchange: Exchange, name: str, *shape: int) -> Tensor:
    """fp32 stays: the choice of experts is sensitive to rounding."""
    tensors = block.tensors
    tensor = tensors.read(name, shape) if len(shape) > 1 else tensors.vector(name, *shape)
    keep = len(shape) == 1 or tensor.dtype == torch.float32
    return tensor.to(exchange.device, torch.float32 if keep else exchange.config.dtype, copy=True)


def _router(model: ModelConfig, block: Block, exchange: Exchange) -> Router:
    family, arithmetic, count = block.family, block.arithmetic, block.num_experts
    try:
        logits = torch.zeros(1, count, dtype=exchange.config.dtype)
        route(logits, arithmetic.top_k, **arithmetic.route_options)
    except InputError as error:
        keys = ["num_experts_per_tok", *(["n_group", "topk_group"] if family.groups else [])]
        keys += [family.scale] if isinstance(family.scale, str) else []
        named = ", ".join(map(model.spelled, keys))
        raise block.error(f"cannot route with its {named}: {error}") from None
    bias = None
    if arithmetic.stored_bias and block.selection_bias:
        bias = _small(block, exchange, block.selection_bias, count)
    elif arithmetic.zero_bias:
        bias = torch.zeros(count, dtype=torch.float32, device=exchange.device)
    return Router(
        _small(block, exchange, block.router, count, block.hidden),
        logit_bias=_small(block, exchange, family.logit_bias, count) if family.logit_bias else None,
        bias=bias,
        **arithmetic.route_options,
    )


def load_parts(
    location: str | os.PathLike[str], layer: int, exchange: Exchange, held: Sequence[int]
) -> tuple[Router | None, Experts, SharedExperts | None]:
    """It waits for no other rank. So one that is refused may mend the cause and call again."""
    layer = whole_number("layer", layer, 0, 1 << 16)
    with torch.device("cpu"):  # safetensors would read to torch's default device
        return _load(Checkpoint(location), layer, exchange, held)


def load_experts(
    location: str | os.PathLike[str], layer: int, exchange: Exchange, ids: Sequence[int]
) -> Experts:
    with torch.device("cpu"):
        return _load(Checkpoint(location), int(layer), exchange, ids, only_routed=True)[1]


def _load(
    checkpoint: Checkpoint,
    layer: int,
    exchange: Exchange,
    held: Sequence[int],
    only_routed: bool = False,
) -> tuple[Router | None, Experts, SharedExperts | None]:
    model, config = ModelConfig(checkpoint, layer), exchange.config
    family, arithmetic = model.family, describe(model)
    tensors = Tensors(checkpoint, Quantization(model), config.dtype, exchange.device, family.shared)
    block = Block(tensors, family, arithmetic, layer)
    count, hidden = block.num_experts, block.hidden
    model.require_sparse(layer)
    model.require_size("hidden_size", block.model_hidden)
    for key in ("num_experts", "num_local_experts", "n_routed_experts"):
        model.require_size(key, count)
    block.require_all_used()
    needs = {
        "num_experts": count,
        "top_k": arithmetic.top_k,
        "hidden": hidden,
        "shared_experts": arithmetic.shared_experts,
    }
    if family.shared_gate:
        needs["shared_ranks"] = 0  # a gated shared expert is local only
    if wrong := [
        f"{name}={value} (not {getattr(config, name)})"
        for name, value in needs.items()
        if getattr(config, name) != value
    ]:
        why = f", for the routed experts in its {family.latent}" if arithmetic.latent else ""
        raise checkpoint.error(f"it needs a MoEConfig with {', '.join(wrong)}{why}")
    is_supplied = arithmetic.hashed or arithmetic.latent
    router = None if is_supplied or only_routed else _router(model, block, exchange)

    def part(cls: type[_Part], ids: Sequence[int], shared: bool, **more: Any) -> _Part:
        key = (shared and family.shared_size) or family.size
        stacks = _stack(block, ids, exchange)
        activation = arithmetic.shared_activation if shared else arithmetic.activation
        counted = arithmetic.shared_key if shared else None
        each = f" for each of {counted}={arithmetic.shared_experts}" if counted else ""
        try:
            built = cls(**stacks, activation=activation, **more)
        except ConfigError as error:
            raise checkpoint.error(
                f"cannot serve its {model.spelled(key)}{each}: {error}"
            ) from None
        model.require_size(key, built._weights.sizes[2], each)
        return built

    experts = part(Experts, held, shared=exchange.rank < config.shared_ranks)
    if only_routed or config.shared_ranks or not config.shared_experts:
        return router, experts, None
    gate = _small(block, exchange, family.shared_gate, 1, hidden) if family.shared_gate else None
    ids = range(count, count + config.shared_experts)
    return router, experts, part(SharedExperts, ids, shared=True, gate=gate)
