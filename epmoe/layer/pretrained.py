"""One rank's share of one layer of a checkpoint."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from epmoe.config import whole_number
from epmoe.exchange import Exchange
from epmoe.layer.checkpoint import Checkpoint
from epmoe.layer.families import Family, describe
from epmoe.layer.parts import Experts, Router, SharedExperts

_BLOCKS = (
    "model.layers.{}.mlp.",
    "model.layers.{}.block_sparse_moe.",
    "model.language_model.layers.{}.mlp.",
)
# transformers keeps a Granite router under this name, and can be told to save it so.
_RENAMED = {"router.layer.weight": "router.weight"}
_STACKED = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")


class _Block:
    """The stored tensors of one MoE block. Every read checks the tensor's shape."""

    def __init__(self, checkpoint: Checkpoint, family: Family, layer: int) -> None:
        self.checkpoint, self.family = checkpoint, family
        for block in _BLOCKS:
            self.prefix = block.format(layer)
            for self.router in (family.router, _RENAMED.get(family.router, family.router)):
                if self.has(self.router):
                    self.num_experts, self.hidden = self.shape(self.router, 2)
                    return
        raise checkpoint.error(f"layer {layer} has no router: it is dense, or past the last layer")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def shape(self, name: str, axes: int) -> list[int]:
        shape = list(self.checkpoint.view(self.prefix + name).get_shape())
        if len(shape) != axes:
            raise self.checkpoint.error(f"{self.prefix}{name} must have {axes} axes, got {shape}")
        return shape

    def read(self, name: str, shape: Sequence[int], *part: int | slice) -> Tensor:
        if (found := self.shape(name, len(shape))) != list(shape):
            raise self.checkpoint.error(f"{self.prefix}{name} must be {list(shape)}, got {found}")
        return self.checkpoint.view(self.prefix + name)[part or slice(None)]

    def shared_expert(self, index: int) -> dict[str, Tensor]:
        assert self.family.shared is not None
        return self._mlp(self.family.shared, _PROJECTIONS, index, self.family.shared_experts)

    def expert(self, expert: int) -> dict[str, Tensor]:
        """The arguments of `Experts` for one expert. Ids past the routed ones are shared."""
        if expert >= self.num_experts:
            return self.shared_expert(expert - self.num_experts)
        if self.family.transposed_and_interleaved:
            return self._interleaved(expert)
        for gate_up, down in _STACKED:
            if self.has(gate_up):
                count, hidden, inner = self.num_experts, self.hidden, self.shape(down, 3)[2]
                return {
                    "gate_up": self.read(gate_up, (count, 2 * inner, hidden), expert),
                    "down": self.read(down, (count, hidden, inner), expert),
                }
        mlp = f"experts.{expert}"
        return self._mlp(
            mlp, _MIXTRAL_PROJECTIONS if self.has(f"{mlp}.w1.weight") else _PROJECTIONS
        )

    def _mlp(
        self, mlp: str, names: Sequence[str], index: int = 0, parts: int = 1
    ) -> dict[str, Tensor]:
        """One of the equal parts into which an MLP is cut along I."""
        gate, up, down = (f"{mlp}.{name}.weight" for name in names)
        if self.has(bias := f"{mlp}.{names[0]}.bias"):
            raise self.checkpoint.error(f"{self.prefix}{bias} is not supported")
        inner = self.shape(down, 2)[1]
        if inner % parts:
            raise self.checkpoint.error(f"{self.prefix}{down} does not hold {parts} equal experts")
        part = slice(index * inner // parts, (index + 1) * inner // parts)
        return {
            "gate_up": torch.cat([self.read(n, (inner, self.hidden), part) for n in (gate, up)]),
            "down": self.read(down, (self.hidden, inner), slice(None), part),
        }

    def _interleaved(self, expert: int) -> dict[str, Tensor]:
        gate_up, down = _STACKED[0]
        count, hidden, inner = self.num_experts, self.hidden, self.shape(down, 3)[1]
        weight = self.read(gate_up, (count, hidden, 2 * inner), expert).T
        bias = self.read(f"{gate_up}_bias", (count, 2 * inner), expert)
        return {
            "gate_up": torch.cat([weight[0::2], weight[1::2]]),
            "down": self.read(down, (count, inner, hidden), expert).T,
            "gate_up_bias": torch.cat([bias[0::2], bias[1::2]]),
            "down_bias": self.read(f"{down}_bias", (count, hidden), expert),
        }


def _stack(block: _Block, experts: Sequence[int], exchange: Exchange) -> dict[str, Tensor]:
    """The experts on the exchange's device. The host holds one at a time."""
    stacks: dict[str, Tensor] = {}
    for place, expert in enumerate(experts or [0]):  # a rank with none still needs the shapes
        for name, tensor in block.expert(expert).items():
            shape = (len(experts), *tensor.shape)
            if not place:
                stacks[name] = torch.empty(
                    shape, dtype=exchange.config.dtype, device=exchange.device
                )
            if stacks[name].shape != shape:
                raise block.checkpoint.error(f"experts {experts[0]} and {expert} differ in shape")
            if experts:
                stacks[name][place] = tensor
    return stacks


def load_parts(
    location: str | os.PathLike[str], layer: int, exchange: Exchange
) -> tuple[Router, Experts, SharedExperts | None]:
    layer = whole_number("layer", layer, 0, 1 << 16)
    checkpoint, config = Checkpoint(location), exchange.config
    family, activation, top_k = describe(checkpoint)
    block = _Block(checkpoint, family, layer)
    count, hidden = block.num_experts, block.hidden
    needs = {
        "num_experts": count,
        "top_k": top_k,
        "hidden": hidden,
        "shared_experts": family.shared_experts,
    }
    if family.shared_gate:
        needs["shared_ranks"] = 0  # a gated shared expert is local only
    if wrong := [
        f"{name}={value} (not {getattr(config, name)})"
        for name, value in needs.items()
        if getattr(config, name) != value
    ]:
        raise checkpoint.error(f"it needs a MoEConfig with {', '.join(wrong)}")

    def small(name: str, *shape: int) -> Tensor:
        # fp32 stays: the choice of experts is sensitive to rounding.
        tensor = block.read(name, shape)
        keep = len(shape) == 1 or tensor.dtype == torch.float32
        return tensor.to(exchange.device, torch.float32 if keep else config.dtype, copy=True)

    router = Router(
        small(block.router, count, hidden),
        logit_bias=small(family.logit_bias, count) if family.logit_bias else None,
        bias=small(family.selection_bias, count) if family.selection_bias else None,
        **family.route_options,
    )
    experts = Experts(**_stack(block, exchange.local_experts, exchange), activation=activation)
    if config.shared_ranks or not config.shared_experts:
        return router, experts, None
    shared = _stack(block, range(count, count + config.shared_experts), exchange)
    gate = small(family.shared_gate, 1, hidden) if family.shared_gate else None
    return router, experts, SharedExperts(**shared, gate=gate, activation=activation)
