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
from epmoe.layer.checkpoint.arithmetic import describe
from epmoe.layer.checkpoint.block import Block
from epmoe.layer.checkpoint.fields import ModelConfig
from epmoe.layer.checkpoint.files import Checkpoint
from epmoe.layer.parts import Experts, Router, SharedExperts
from epmoe.routing import route

_Part = TypeVar("_Part", bound=Experts)


def _allocate(
    block: Block, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        raise block.checkpoint.error(
            f"{device} has no room for {math.prod(shape) * dtype.itemsize} bytes of this rank's "
            f"{shape[0]} experts: use more ranks"
        ) from error


def _stack(block: Block, experts: Sequence[int], exchange: Exchange) -> dict[str, Tensor]:
    """The experts on the exchange's device. The host holds one at a time."""
    stacks: dict[str, Tensor] = {}
    for place, expert in enumerate(experts or [0]):  # a rank with none still needs the shapes
        tensors = block.expert(expert)
        if place and tensors.keys() != stacks.keys():
            raise block.checkpoint.error(
                f"only one of experts {experts[0]} and {expert} is quantised"
            )
        for name, tensor in tensors.items():
            shape = (len(experts), *tensor.shape)
            if not place:
                as_stored = tensor.dtype not in FLOAT_DTYPES or name.endswith("_scales")
                dtype = tensor.dtype if as_stored else exchange.config.dtype
                stacks[name] = _allocate(block, shape, dtype, exchange.device)
            if stacks[name].shape != shape:
                raise block.checkpoint.error(f"experts {experts[0]} and {expert} differ in shape")
            narrowed = stacks[name].dtype == torch.float16 != tensor.dtype
            if narrowed and tensor.half().isinf().any():
                raise block.checkpoint.error(f"expert {expert}'s {name} is too large for float16")
            if experts:
                stacks[name][place] = tensor
    return stacks


def load_parts(
    location: str | os.PathLike[str], layer: int, exchange: Exchange
) -> tuple[Router, Experts, SharedExperts | None]:
    """It waits for no other rank. So one that is refused may mend the cause and call again."""
    if not isinstance(exchange, Exchange):
        raise ConfigError(f"exchange must be an epmoe.Exchange, got {type(exchange).__name__}")
    layer = whole_number("layer", layer, 0, 1 << 16)
    with torch.device("cpu"):  # safetensors would read to torch's default device
        return _load(Checkpoint(location), layer, exchange)


def _load(
    checkpoint: Checkpoint, layer: int, exchange: Exchange
) -> tuple[Router, Experts, SharedExperts | None]:
    model, config = ModelConfig(checkpoint, layer), exchange.config
    family, arithmetic = model.family, describe(model)
    block = Block(checkpoint, family, arithmetic, layer)
    count, hidden = block.num_experts, block.hidden
    model.require_sparse(layer)
    model.require_size("hidden_size", hidden)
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
        raise checkpoint.error(f"it needs a MoEConfig with {', '.join(wrong)}")

    try:
        route(torch.zeros(1, count, dtype=config.dtype), config.top_k, **arithmetic.route_options)
    except InputError as error:
        keys = ["num_experts_per_tok", *(["n_group", "topk_group"] if family.groups else [])]
        keys += [family.scale] if isinstance(family.scale, str) else []
        named = ", ".join(map(model.spelled, keys))
        raise checkpoint.error(f"cannot route with its {named}: {error}") from None

    def small(name: str, *shape: int) -> Tensor:
        # fp32 stays: the choice of experts is sensitive to rounding.
        tensor = block.read(name, shape) if len(shape) > 1 else block.vector(name, *shape)
        keep = len(shape) == 1 or tensor.dtype == torch.float32
        return tensor.to(exchange.device, torch.float32 if keep else config.dtype, copy=True)

    bias = None
    if arithmetic.stored_bias and block.selection_bias:
        bias = small(block.selection_bias, count)
    elif arithmetic.zero_bias:
        bias = torch.zeros(count, dtype=torch.float32, device=exchange.device)
    router = Router(
        small(block.router, count, hidden),
        logit_bias=small(family.logit_bias, count) if family.logit_bias else None,
        bias=bias,
        **arithmetic.route_options,
    )

    def part(cls: type[_Part], ids: Sequence[int], shared: bool, **more: Any) -> _Part:
        key = (shared and family.shared_size) or family.size
        stacks = _stack(block, ids, exchange)
        counted = arithmetic.shared_key if shared else None
        each = f" for each of {counted}={arithmetic.shared_experts}" if counted else ""
        try:
            built = cls(**stacks, activation=arithmetic.activation, **more)
        except ConfigError as error:
            raise checkpoint.error(
                f"cannot serve its {model.spelled(key)}{each}: {error}"
            ) from None
        model.require_size(key, built._weights.sizes[2], each)
        return built

    experts = part(Experts, exchange.local_experts, shared=exchange.rank < config.shared_ranks)
    if config.shared_ranks or not config.shared_experts:
        return router, experts, None
    gate = small(family.shared_gate, 1, hidden) if family.shared_gate else None
    ids = range(count, count + config.shared_experts)
    return router, experts, part(SharedExperts, ids, shared=True, gate=gate)
