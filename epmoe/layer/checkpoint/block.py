"""The stored tensors of one MoE block, under the names and in the forms that models give them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from epmoe.activations import is_gated
from epmoe.formats import MXFP4
from epmoe.layer.checkpoint.arithmetic import Arithmetic
from epmoe.layer.checkpoint.families import Family
from epmoe.layer.checkpoint.files import brief
from epmoe.layer.checkpoint.tensors import Matrix, Tensors

_LAYERS = (
    "model.layers",
    "model.language_model.layers",
    "model.llm.layers",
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
# Inkling2's own, in which gate and up alternate.
_ALTERNATING = ("experts.w13_weight", "experts.w2_weight")
# All experts in one tensor, along its first axis.
_STACKS = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("experts.fc1.weight", "experts.fc2.weight"),
    _LINEARS,
    _SPLIT,
    _FLAT,
    _ALTERNATING,
)
_UNGATED_MLPS = (("up_proj.weight", "down_proj.weight"),)
_UNGATED_STACKS = (("experts.up_proj", "experts.down_proj"),)


class Block:
    def __init__(
        self, tensors: Tensors, family: Family, arithmetic: Arithmetic, layer: int
    ) -> None:
        self.family, self.arithmetic, self.error = family, arithmetic, tensors.checkpoint.error
        for layers, block, self.router in product(_LAYERS, _BLOCKS, family.router):
            if f"{layers}.{layer}.{block}{self.router}" in tensors.checkpoint:
                break
        else:
            raise self.error(
                f"layer {layer} has no router ({family.router[0]}): "
                "it is dense, or past the last layer"
            )
        start = f"{layers}.{layer}."
        self.tensors = tensors = replace(tensors, layer=start, prefix=start + block)
        self.num_experts, self.model_hidden = tensors.shape(self.router, 2)
        self.hidden = arithmetic.latent or self.model_hidden
        self._gated = is_gated(arithmetic.activation)
        biases = [(name,) for name in family.selection_bias]
        self.selection_bias = self._likeliest(biases)[0] if biases else None
        has_shared = family.shared_experts and not arithmetic.latent
        self._shared = self._mlp_names(*family.shared, own=family.shared_form) if has_shared else ()
        stacked = self._likeliest(_STACKS if self._gated else _UNGATED_STACKS)
        is_stacked = family.transposed or any(map(tensors.has_matrix, stacked))
        self._stacked = stacked if is_stacked else None
        self._interleaved = family.interleaved or stacked == _ALTERNATING

    def _likeliest(self, forms: Sequence[Matrices]) -> Matrices:
        """The form with most of its tensors there, so that an error names the missing one."""
        return max(forms, key=lambda names: sum(map(self.tensors.has_matrix, names)))

    def _mlp_names(self, *mlps: str, own: Matrices = ()) -> Matrices:
        forms = product(mlps, filter(None, (own, *(_MLPS if self._gated else _UNGATED_MLPS))))
        return self._likeliest([tuple(f"{mlp}.{name}" for name in form) for mlp, form in forms])

    def require_all_used(self) -> None:
        """By names alone, so that all ranks give one answer and none fetches another's shard."""
        family, tensors = self.family, self.tensors
        hashed = self.arithmetic.hashed
        choosing = family.hash_table if hashed else self.selection_bias
        if hashed and not tensors.has(str(choosing)):
            raise self.error(
                f"there is no tensor {tensors.path(str(choosing))}, but this layer routes by "
                f"hash according to {hashed}"
            )
        matrices = self._stacked or [
            name for e in range(self.num_experts) for name in self._mlp_names(f"experts.{e}")
        ]
        names = [self.router, family.logit_bias, choosing, family.shared_gate]
        names += [f"{matrix}_bias" for matrix in matrices if family.expert_bias]
        for matrix in (*matrices, *self._shared):
            names += tensors.stored_names(matrix)
        used = {tensors.path(name) for name in names if name}
        # A block with no name of its own lies among the layer's attention and norms.
        modules = ["gate.", "experts."] if tensors.prefix == tensors.layer else [""]
        modules += [f"{mlp}." for mlp in family.shared]
        owned = tuple(map(tensors.path, ["experts."] if self.arithmetic.latent else modules))
        for tensor in tensors.checkpoint:
            if tensor.startswith(owned) and tensor not in used:
                raise self.error(f"{brief(tensor)} is not supported: it would be ignored")
        self._require_switched_on()

    def _require_switched_on(self) -> None:
        family, tensors, bias = self.family, self.tensors, self.selection_bias
        if bias and tensors.has(bias) and not self.arithmetic.stored_bias:
            raise self.error(
                f"it has {tensors.path(bias)}, but {family.uses_selection_bias} is false"
            )
        keys = [key for key in (self.arithmetic.shared_key, family.shared_size) if key]
        for name in () if self.arithmetic.shared_experts else self._shared:
            if all(tensors.shape(name, 2)) if tensors.has(name) else tensors.has_matrix(name):
                raise self.error(f"it has {tensors.path(name)}, but no {' or '.join(keys)}")

    def _join(self, owner: str, *matrices: Matrix) -> dict[str, Tensor]:
        """The arguments of `Experts` from any gate, up and down."""
        (*gate_up, down), scales, formats = zip(*matrices, strict=True)
        if len(set(formats)) > 1:
            kinds = " and ".join(dict.fromkeys(format.name for format in formats))
            raise self.error(f"the weights of {self.tensors.path(owner)} mix {kinds}")
        weights = {"gate_up": torch.cat(gate_up), "down": down}
        if formats[0].is_plain:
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
            weights = self._transposed(stacked, expert)
        else:
            weights = self._mlp("experts", stacked, expert)
        if self.family.expert_bias:
            for key, name in (("gate_up", stacked[0]), ("down", stacked[-1])):
                shape = self.num_experts, len(weights[key])
                weights[f"{key}_bias"] = self.tensors.read(f"{name}_bias", shape, expert)
            weights["gate_up_bias"] = self._gate_first(weights["gate_up_bias"])
        return weights

    def _gate_first(self, rows: Tensor) -> Tensor:
        return torch.cat([rows[0::2], rows[1::2]]) if self._interleaved else rows

    def _shared_expert(self, index: int) -> dict[str, Tensor]:
        owner, count = self._shared[0].rsplit(".", 2)[0], self.arithmetic.shared_experts
        weights = self._mlp(owner, self._shared, index=index, parts=count)
        if self.arithmetic.shared_halved:  # nothing is rounded
            values = weights[name := "down_scales" if "down_scales" in weights else "down"]
            is_exponent = values.dtype in MXFP4.scale_dtypes
            weights[name] = values.clamp(min=1) - 1 if is_exponent else values / 2
        return weights

    def _mlp(
        self, owner: str, names: Matrices, *expert: int, index: int = 0, parts: int = 1
    ) -> dict[str, Tensor]:
        """One of the equal parts into which an MLP is cut along I. A stack needs its `expert`."""
        *inputs, down = names
        tensors, stack = self.tensors, [self.num_experts] * len(expert)
        size = tensors.columns(down, len(stack) + 2)
        if size % parts:
            key = self.arithmetic.shared_key
            raise self.error(f"{tensors.path(down)} does not hold {key}={parts} equal experts")
        first, end = index * size // parts, (index + 1) * size // parts
        cuts, whole = [slice(first, end)], slice(0, self.hidden)
        if expert and self._interleaved:
            cuts = [slice(0, 2 * size, 2), slice(1, 2 * size, 2)]
        elif self._gated and len(inputs) == 1:
            cuts.append(slice(size + first, size + end))
        shape = (*stack, len(cuts) * size, self.hidden)
        return self._join(
            owner,
            *(tensors.matrix(name, shape, expert, cut, whole) for name in inputs for cut in cuts),
            tensors.matrix(down, (*stack, self.hidden, size), expert, whole, slice(first, end)),
        )

    def _is_transposed(self, names: Matrices) -> bool:
        tensors = self.tensors
        if any(tensors.has_matrix(name) and not tensors.has(name) for name in names):
            return False  # codes under a name of their own are packed along the inputs
        if self.family.transposed is not None:
            return self.family.transposed
        gate_up, down = tensors.shape(names[0], 3), tensors.shape(names[-1], 3)
        if gate_up[2] == down[1] == self.hidden:
            return False
        for name, shape in ((names[0], gate_up), (names[-1], down)):
            if shape[1] == shape[2]:  # transformers would transpose the other one alone
                raise self.error(
                    f"{tensors.path(name)} is {shape}, which does not show whether it is transposed"
                )
        return True

    def _unquantized(self, name: str, shape: Sequence[int], part: int | slice) -> Tensor:
        if self.tensors.is_quantized(name):
            raise self.error(
                f"{self.tensors.path(name)} has scales, which transposed experts cannot have"
            )
        return self.tensors.read(name, shape, part)

    def _transposed(self, names: Matrices, expert: int) -> dict[str, Tensor]:
        count, hidden, size = self.num_experts, self.hidden, self.tensors.shape(names[-1], 3)[1]
        gate_up = self._unquantized(names[0], (count, hidden, 2 * size), expert)
        down = self._unquantized(names[-1], (count, size, hidden), expert)
        return {"gate_up": self._gate_first(gate_up.T), "down": down.T}

    def _flat(self, expert: int) -> dict[str, Tensor]:
        size = self.tensors.shape(_FLAT[-1], 2)[0] // self.num_experts
        shape, rows = (
            (self.num_experts * size, self.hidden),
            slice(expert * size, (expert + 1) * size),
        )
        gate, up, down = (self._unquantized(name, shape, rows) for name in _FLAT)
        return {"gate_up": torch.cat([gate, up]), "down": down.T}
