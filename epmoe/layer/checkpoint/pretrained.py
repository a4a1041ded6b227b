"""One rank's share of one layer of a checkpoint."""

import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from epmoe.checks import whole_number
from epmoe.config import FLOAT_DTYPES
from epmoe.errors import ConfigError, InputError
from epmoe.exchange import Exchange
from epmoe.layer.checkpoint.families import Family, ModelConfig, describe
from epmoe.layer.checkpoint.files import Checkpoint, brief
from epmoe.layer.checkpoint.layouts import FLOATS, LAYOUTS, quantized_layout
from epmoe.layer.parts import Experts, Router, SharedExperts
from epmoe.routing import route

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


def _weights_of(mlp: str, projections: Sequence[str] = _PROJECTIONS) -> list[str]:
    return [f"{mlp}.{name}.weight" for name in projections]


class _Block:
    """The stored tensors of one MoE block. Every read checks the tensor's shape."""

    def __init__(self, checkpoint: Checkpoint, family: Family, layer: int) -> None:
        self.checkpoint, self.family = checkpoint, family
        self.layout = quantized_layout(checkpoint)
        for block in _BLOCKS:
            self.prefix = block.format(layer)
            for self.router in (family.router, _RENAMED.get(family.router, family.router)):
                if self.has(self.router):
                    self.num_experts, self.hidden = self.shape(self.router, 2)
                    return
        raise checkpoint.error(
            f"layer {layer} has no router ({family.router}): it is dense, or past the last layer"
        )

    def require_all_used(self) -> None:
        """By names alone, so that all ranks give one answer and none fetches another's shard."""
        family = self.family
        used = {self.router, family.logit_bias, family.selection_bias, family.shared_gate}
        matrices = list(self._stacked() or ()) or [
            name for expert in range(self.num_experts) for name in self._of_expert(expert)
        ]
        shared = _weights_of(family.shared) if family.shared else []
        suffixes = [known.scales_suffix for known in LAYOUTS.values()]
        for suffix in ["", "_bias"] if family.transposed_and_interleaved else ["", *suffixes]:
            used.update(matrix + suffix for matrix in matrices + shared)
        for tensor in self.checkpoint:
            if tensor.startswith(self.prefix) and tensor.removeprefix(self.prefix) not in used:
                raise self.checkpoint.error(
                    f"{brief(tensor)} is not supported: it would be ignored"
                )
        for name in () if family.shared_experts else shared:
            if self.has(name) and all(self.shape(name, 2)):
                raise self.checkpoint.error(f"it has {self.prefix}{name}, but no n_shared_experts")

    def _stacked(self) -> tuple[str, str] | None:
        if self.family.transposed_and_interleaved:
            return _STACKED[0]
        return next((names for names in _STACKED if any(map(self.has, names))), None)

    def _of_expert(self, expert: int) -> list[str]:
        mixtral = _weights_of(f"experts.{expert}", _MIXTRAL_PROJECTIONS)
        return mixtral if any(map(self.has, mixtral)) else _weights_of(f"experts.{expert}")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def shape(self, name: str, axes: int) -> list[int]:
        shape = list(self.checkpoint.view(self.prefix + name).get_shape())
        if len(shape) != axes:
            raise self.checkpoint.error(f"{self.prefix}{name} must have {axes} axes, got {shape}")
        return shape

    def read(
        self, name: str, shape: Sequence[int], *part: int | slice, dtypes: Sequence[str] = FLOATS
    ) -> Tensor:
        view = self.checkpoint.view(self.prefix + name)
        if (dtype := view.get_dtype()) not in dtypes:
            raise self.checkpoint.error(
                f"{self.prefix}{name} is {dtype}; with this config.json it must be one of {dtypes}"
            )
        if (found := self.shape(name, len(shape))) != list(shape):
            raise self.checkpoint.error(f"{self.prefix}{name} must be {list(shape)}, got {found}")
        return view[part or slice(None)]

    def _matrix(
        self, name: str, shape: Sequence[int], *part: int | slice
    ) -> tuple[Tensor, Tensor | None]:
        """A part of an expert's weights and, if they are quantised, the scales of its blocks."""
        layout = self.layout
        if layout is None or self.checkpoint.view(self.prefix + name).get_dtype() in FLOATS:
            weights = self.read(name, shape, *part)
            for known in LAYOUTS.values():
                if self.has(name + known.scales_suffix):
                    raise self.checkpoint.error(
                        f"{self.prefix}{name} has scales, but is not {known.format.name}"
                    )
            return weights, None
        format, axes = layout.format, len(shape)
        assert format.block is not None
        cuts = [*part, *[slice(None)] * (axes - len(part))]
        packed = (*[1] * (axes - 1), format.packed)
        block = (*[1] * (axes - 2), *format.block)

        def read_in(units: Sequence[int], name: str, dtypes: Sequence[str]) -> Tensor:
            """The part, from a tensor with an element for every `units` weights of each axis."""
            scaled = list(cuts)
            for axis, (cut, size, unit) in enumerate(zip(cuts, shape, units, strict=True)):
                if isinstance(cut, slice) and cut.start is not None:
                    if (length := cut.stop - cut.start) < size and length % unit:
                        raise self.checkpoint.error(
                            f"{self.prefix}{name} is for matrices of size {length}, which share "
                            f"blocks of scales: in {format.name} it must be a multiple of {unit}"
                        )
                    scaled[axis] = slice(cut.start // unit, -(-cut.stop // unit))
            grid = [-(-size // unit) for size, unit in zip(shape, units, strict=True)]
            return self.read(name, grid, *scaled, dtypes=dtypes)

        weights = read_in(packed, name, (*FLOATS, layout.dtype))
        scales = read_in(block, name + layout.scales_suffix, layout.scale_dtypes)
        return weights, scales.to(format.scale_dtype)

    def intermediate(self, down: str, axes: int) -> int:
        """I, from the stored shape of `down`."""
        layout, dtype = self.layout, self.checkpoint.view(self.prefix + down).get_dtype()
        packed = layout.format.packed if layout and dtype == layout.dtype else 1
        return self.shape(down, axes)[-1] * packed

    def _join(self, owner: str, *matrices: tuple[Tensor, Tensor | None]) -> dict[str, Tensor]:
        """The arguments of `Experts` from gate, up and down."""
        (gate, up, down), scales = zip(*matrices, strict=True)
        scales = tuple(of_matrix for of_matrix in scales if of_matrix is not None)
        if 0 < len(scales) < len(matrices):
            raise self.checkpoint.error(
                f"only some of the weights of {self.prefix}{owner} are quantised"
            )
        weights = {"gate_up": torch.cat([gate, up]), "down": down}
        if not scales:
            return weights
        return weights | {"gate_up_scales": torch.cat(scales[:2]), "down_scales": scales[2]}

    def shared_expert(self, index: int) -> dict[str, Tensor]:
        mlp = self.family.shared
        assert mlp is not None
        return self._mlp(mlp, _weights_of(mlp), index, self.family.shared_experts)

    def expert(self, expert: int) -> dict[str, Tensor]:
        """The arguments of `Experts` for one expert. Ids past the routed ones are shared."""
        if expert >= self.num_experts:
            return self.shared_expert(expert - self.num_experts)
        if self.family.transposed_and_interleaved:
            return self._interleaved(expert)
        if not (stacked := self._stacked()):
            return self._mlp(f"experts.{expert}", self._of_expert(expert))
        gate_up, down = stacked
        count, hidden, size = self.num_experts, self.hidden, self.intermediate(down, 3)
        halves = slice(0, size), slice(size, 2 * size)
        return self._join(
            "experts",
            *(self._matrix(gate_up, (count, 2 * size, hidden), expert, h) for h in halves),
            self._matrix(down, (count, hidden, size), expert),
        )

    def _mlp(
        self, mlp: str, names: Sequence[str], index: int = 0, parts: int = 1
    ) -> dict[str, Tensor]:
        """One of the equal parts into which an MLP is cut along I."""
        gate, up, down = names
        size = self.intermediate(down, 2)
        if size % parts:
            raise self.checkpoint.error(f"{self.prefix}{down} does not hold {parts} equal experts")
        part = slice(index * size // parts, (index + 1) * size // parts)
        return self._join(
            mlp,
            *(self._matrix(name, (size, self.hidden), part) for name in (gate, up)),
            self._matrix(down, (self.hidden, size), slice(None), part),
        )

    def _interleaved(self, expert: int) -> dict[str, Tensor]:
        gate_up, down = _STACKED[0]
        count, hidden, size = self.num_experts, self.hidden, self.shape(down, 3)[1]
        weight = self.read(gate_up, (count, hidden, 2 * size), expert).T
        bias = self.read(f"{gate_up}_bias", (count, 2 * size), expert)
        return {
            "gate_up": torch.cat([weight[0::2], weight[1::2]]),
            "down": self.read(down, (count, size, hidden), expert).T,
            "gate_up_bias": torch.cat([bias[0::2], bias[1::2]]),
            "down_bias": self.read(f"{down}_bias", (count, hidden), expert),
        }


def _allocate(
    block: _Block, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        raise block.checkpoint.error(
            f"{device} has no room for {math.prod(shape) * dtype.itemsize} bytes of this rank's "
            f"{shape[0]} experts: use more ranks"
        ) from error


def _stack(block: _Block, experts: Sequence[int], exchange: Exchange) -> dict[str, Tensor]:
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
    model, config = ModelConfig(checkpoint), exchange.config
    family, activation, top_k = describe(checkpoint)
    block = _Block(checkpoint, family, layer)
    count, hidden = block.num_experts, block.hidden
    model.require_sparse(layer)
    model.require_size("hidden_size", hidden)
    for key in ("num_experts", "num_local_experts", "n_routed_experts"):
        model.require_size(key, count)
    block.require_all_used()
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

    try:
        route(torch.zeros(1, count, dtype=config.dtype), top_k, **family.route_options)
    except InputError as error:
        keys = "num_experts_per_tok, n_group, topk_group and routed_scaling_factor"
        raise checkpoint.error(f"{keys} cannot route: {error}") from None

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
    on_shared_rank = exchange.rank < config.shared_ranks
    size_key = family.shared_size_key if on_shared_rank else family.size_key
    model.require_size(size_key, experts._weights.sizes[2])
    if config.shared_ranks or not config.shared_experts:
        return router, experts, None
    stacks = _stack(block, range(count, count + config.shared_experts), exchange)
    gate = small(family.shared_gate, 1, hidden) if family.shared_gate else None
    shared = SharedExperts(**stacks, gate=gate, activation=activation)
    model.require_size(family.shared_size_key, shared._weights.sizes[2])
    return router, experts, shared
