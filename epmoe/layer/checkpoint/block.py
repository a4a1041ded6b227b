"""The stored tensors of one MoE block, under the names and in the forms that models give them."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from epmoe.layer.checkpoint.arithmetic import Arithmetic
from epmoe.layer.checkpoint.families import Family
from epmoe.layer.checkpoint.files import Checkpoint, brief
from epmoe.layer.checkpoint.layouts import FLOATS, LAYOUTS, quantized_layout

_LAYERS = (
    "model.layers",
    "model.language_model.layers",
    "language_model.model.layers",
    "language_model.model.blocks",
    "language_model.layers",
    "thinker.model.layers",
    "thinker.model.language_model.layers",
    "backbone.layers",
    "transformer.blocks",
    "layers",
)
_BLOCKS = ("mlp.", "block_sparse_moe.", "feed_forward.", "mixer.", "moe.", "ffn.", "")

# An MLP's matrices: gate, up and down. Where there are two, the first holds gate and up.
Matrices = tuple[str, ...]
_SPLIT = ("gate_proj.weight", "up_proj.weight", "down_proj.weight")
_LINEARS = ("input_linear.weight", "output_linear.weight")
_MLPS = (
    _SPLIT,
    ("w1.weight", "w3.weight", "w2.weight"),
    ("gate_up_proj.weight", "down_proj.weight"),
    _LINEARS,
)
# DBRX's are each [E * I, H], so its down is transposed.
_FLAT = ("experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2")
# All experts in one tensor, along its first axis.
_STACKS = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("experts.fc1.weight", "experts.fc2.weight"),
    _LINEARS,
    _SPLIT,
    _FLAT,
)
_UNGATED_MLPS = (("up_proj.weight", "down_proj.weight"),)
_UNGATED_STACKS = (("experts.up_proj", "experts.down_proj"),)


class Block:
    """Names are those within the block. Every read checks the tensor's shape."""

    def __init__(
        self, checkpoint: Checkpoint, family: Family, arithmetic: Arithmetic, layer: int
    ) -> None:
        self.checkpoint, self.family, self.arithmetic = checkpoint, family, arithmetic
        self.layout = quantized_layout(checkpoint)
        for layers, block, self.router in product(_LAYERS, _BLOCKS, family.router):
            self._layer, self._prefix = f"{layers}.{layer}.", f"{layers}.{layer}.{block}"
            if self.has(self.router):
                break
        else:
            raise checkpoint.error(
                f"layer {layer} has no router ({family.router[0]}): "
                "it is dense, or past the last layer"
            )
        self.num_experts, self.hidden = self.shape(self.router, 2)
        self._gated = arithmetic.activation != "relu2"
        biases = [(name,) for name in family.selection_bias]
        self.selection_bias = self._likeliest(biases)[0] if biases else None
        self._shared = self._mlp_names(*family.shared) if family.shared_experts else ()
        stacked = self._likeliest(_STACKS if self._gated else _UNGATED_STACKS)
        self._stacked = stacked if family.transposed or any(map(self.has, stacked)) else None

    def path(self, name: str) -> str:
        return self._layer + name[3:] if name.startswith("../") else self._prefix + name

    def has(self, name: str) -> bool:
        return self.path(name) in self.checkpoint

    def _likeliest(self, forms: Sequence[Matrices]) -> Matrices:
        """The form with most of its tensors there, so that an error names the missing one."""
        return max(forms, key=lambda names: sum(map(self.has, names)))

    def _mlp_names(self, *mlps: str) -> Matrices:
        forms = product(mlps, _MLPS if self._gated else _UNGATED_MLPS)
        return self._likeliest([tuple(f"{mlp}.{name}" for name in form) for mlp, form in forms])

    def require_all_used(self) -> None:
        """By names alone, so that all ranks give one answer and none fetches another's shard."""
        family = self.family
        small = self.router, family.logit_bias, self.selection_bias, family.shared_gate
        matrices = self._stacked or [
            name for e in range(self.num_experts) for name in self._mlp_names(f"experts.{e}")
        ]
        suffixes = ["_bias"] if family.expert_bias else [v.scales_suffix for v in LAYOUTS.values()]
        used = {self.path(name) for name in small if name}
        for matrix, suffix in product([*matrices, *self._shared], ["", *suffixes]):
            used.add(self.path(matrix + suffix))
        # A block with no name of its own lies among the layer's attention and norms.
        modules = ["gate.", "experts."] if self._prefix == self._layer else [""]
        owned = tuple(map(self.path, modules + [f"{mlp}." for mlp in family.shared]))
        for tensor in self.checkpoint:
            if tensor.startswith(owned) and tensor not in used:
                raise self.checkpoint.error(
                    f"{brief(tensor)} is not supported: it would be ignored"
                )
        self._require_switched_on()

    def _require_switched_on(self) -> None:
        family, bias = self.family, self.selection_bias
        if bias and self.has(bias) and not self.arithmetic.stored_bias:
            raise self.checkpoint.error(
                f"it has {self.path(bias)}, but {family.uses_selection_bias} is false"
            )
        keys = [key for key in (self.arithmetic.shared_key, family.shared_size) if key]
        for name in () if self.arithmetic.shared_experts else self._shared:
            if self.has(name) and all(self.shape(name, 2)):
                raise self.checkpoint.error(f"it has {self.path(name)}, but no {' or '.join(keys)}")

    def shape(self, name: str, axes: int) -> list[int]:
        shape = list(self.checkpoint.view(self.path(name)).get_shape())
        if len(shape) != axes:
            raise self.checkpoint.error(f"{self.path(name)} must have {axes} axes, got {shape}")
        return shape

    def read(
        self, name: str, shape: Sequence[int], *part: int | slice, dtypes: Sequence[str] = FLOATS
    ) -> Tensor:
        view = self.checkpoint.view(self.path(name))
        if (dtype := view.get_dtype()) not in dtypes:
            raise self.checkpoint.error(
                f"{self.path(name)} is {dtype}; with this config.json it must be one of {dtypes}"
            )
        if (found := self.shape(name, len(shape))) != list(shape):
            raise self.checkpoint.error(f"{self.path(name)} must be {list(shape)}, got {found}")
        return view[part or slice(None)]

    def vector(self, name: str, length: int) -> Tensor:
        """ERNIE stores its bias as a matrix of one row."""
        is_row = list(self.checkpoint.view(self.path(name)).get_shape()) == [1, length]
        return self.read(name, (1, length), 0) if is_row else self.read(name, (length,))

    def _matrix(
        self, name: str, shape: Sequence[int], *part: int | slice
    ) -> tuple[Tensor, Tensor | None]:
        """A part of an expert's weights and, if they are quantised, the scales of its blocks."""
        layout = self.layout
        if layout is None or self.checkpoint.view(self.path(name)).get_dtype() in FLOATS:
            weights = self.read(name, shape, *part)
            for known in LAYOUTS.values():
                if self.has(name + known.scales_suffix):
                    raise self.checkpoint.error(
                        f"{self.path(name)} has scales, but is not {known.format.name}"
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
                            f"{self.path(name)} is for matrices of size {length}, which share "
                            f"blocks of scales: in {format.name} it must be a multiple of {unit}"
                        )
                    scaled[axis] = slice(cut.start // unit, -(-cut.stop // unit))
            grid = [-(-size // unit) for size, unit in zip(shape, units, strict=True)]
            return self.read(name, grid, *scaled, dtypes=dtypes)

        weights = read_in(packed, name, (*FLOATS, layout.dtype))
        scales = read_in(block, name + layout.scales_suffix, layout.scale_dtypes)
        return weights, scales.to(format.scale_dtypes[0])

    def intermediate(self, down: str, axes: int) -> int:
        """I, from the stored shape of `down`."""
        layout, dtype = self.layout, self.checkpoint.view(self.path(down)).get_dtype()
        packed = layout.format.packed if layout and dtype == layout.dtype else 1
        return self.shape(down, axes)[-1] * packed

    def _join(self, owner: str, *matrices: tuple[Tensor, Tensor | None]) -> dict[str, Tensor]:
        """The arguments of `Experts` from any gate, up and down."""
        (*gate_up, down), scales = zip(*matrices, strict=True)
        scales = tuple(of_matrix for of_matrix in scales if of_matrix is not None)
        if 0 < len(scales) < len(matrices):
            raise self.checkpoint.error(
                f"only some of the weights of {self.path(owner)} are quantised"
            )
        weights = {"gate_up": torch.cat(gate_up), "down": down}
        if not scales:
            return weights
        return weights | {"gate_up_scales": torch.cat(scales[:-1]), "down_scales": scales[-1]}

    def expert(self, expert: int) -> dict[str, Tensor]:
        """The arguments of `Experts` for one expert. Ids past the routed ones are shared."""
        if expert >= self.num_experts:
            return self._shared_expert(expert - self.num_experts)
        if not (stacked := self._stacked):
            return self._mlp(f"experts.{expert}", self._mlp_names(f"experts.{expert}"))
        if stacked == _FLAT:
            return self._flat(expert)
        if self._is_transposed(stacked):
            return self._transposed(stacked, expert)
        return self._mlp("experts", stacked, expert)

    def _shared_expert(self, index: int) -> dict[str, Tensor]:
        owner, count = self._shared[0].rsplit(".", 2)[0], self.arithmetic.shared_experts
        tensors = self._mlp(owner, self._shared, index=index, parts=count)
        if (scale := self.arithmetic.shared_scale) != 1:  # a power of two, so nothing is rounded
            name = "down_scales" if "down_scales" in tensors else "down"
            tensors[name] = tensors[name] * scale
        return tensors

    def _mlp(
        self, owner: str, names: Matrices, *expert: int, index: int = 0, parts: int = 1
    ) -> dict[str, Tensor]:
        """One of the equal parts into which an MLP is cut along I. A stack needs its `expert`."""
        *inputs, down = names
        stack = [self.num_experts] * len(expert)
        size = self.intermediate(down, len(stack) + 2)
        if size % parts:
            key = self.arithmetic.shared_key
            raise self.checkpoint.error(
                f"{self.path(down)} does not hold {key}={parts} equal experts"
            )
        first, end = index * size // parts, (index + 1) * size // parts
        starts = (0, size) if self._gated and len(inputs) == 1 else (0,)
        shape = (*stack, len(starts) * size, self.hidden)
        return self._join(
            owner,
            *(
                self._matrix(name, shape, *expert, slice(start + first, start + end))
                for name, start in product(inputs, starts)
            ),
            self._matrix(
                down, (*stack, self.hidden, size), *expert, slice(None), slice(first, end)
            ),
        )

    def _is_transposed(self, names: Matrices) -> bool:
        if self.family.transposed is not None:
            return self.family.transposed
        gate_up, down = self.shape(names[0], 3), self.shape(names[-1], 3)
        if gate_up[2] == down[1] == self.hidden:
            return False
        for name, shape in ((names[0], gate_up), (names[-1], down)):
            if shape[1] == shape[2]:  # transformers would transpose the other one alone
                raise self.checkpoint.error(
                    f"{self.path(name)} is {shape}, which does not show whether it is transposed"
                )
        return True

    def _unquantized(self, name: str, shape: Sequence[int], part: int | slice) -> Tensor:
        if any(self.has(name + known.scales_suffix) for known in LAYOUTS.values()):
            raise self.checkpoint.error(
                f"{self.path(name)} has scales, which transposed experts cannot have"
            )
        return self.read(name, shape, part)

    def _transposed(self, names: Matrices, expert: int) -> dict[str, Tensor]:
        gate_up, down = names[0], names[-1]
        count, hidden, size = self.num_experts, self.hidden, self.shape(down, 3)[1]

        def gate_first(rows: Tensor) -> Tensor:
            return torch.cat([rows[0::2], rows[1::2]]) if self.family.interleaved else rows

        tensors = {
            "gate_up": gate_first(self._unquantized(gate_up, (count, hidden, 2 * size), expert).T),
            "down": self._unquantized(down, (count, size, hidden), expert).T,
        }
        if self.family.expert_bias:
            bias = self.read(f"{gate_up}_bias", (count, 2 * size), expert)
            tensors["gate_up_bias"] = gate_first(bias)
            tensors["down_bias"] = self.read(f"{down}_bias", (count, hidden), expert)
        return tensors

    def _flat(self, expert: int) -> dict[str, Tensor]:
        size = self.shape(_FLAT[-1], 2)[0] // self.num_experts
        shape, rows = (
            (self.num_experts * size, self.hidden),
            slice(expert * size, (expert + 1) * size),
        )
        gate, up, down = (self._unquantized(name, shape, rows) for name in _FLAT)
        return {"gate_up": torch.cat([gate, up]), "down": down.T}
