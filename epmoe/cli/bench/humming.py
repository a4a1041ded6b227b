"""Humming's two grouped GEMMs on 4-bit weights, with its own activation pass between them."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe import Activation
from epmoe.cli.bench.contest import import_peer
from epmoe.cli.bench.ffn import RankRows
from epmoe.cli.bench.timing import Call
from epmoe.cli.bench.weights import Published
from epmoe.cli.four_bit import GROUP

HUMMING = "humming"
# Its `gemm_type`, and whether the kernels use dependent launch.
HUMMING_SETTINGS = list(product(("grouped_contiguous", "indexed"), (False, True)))
_DTYPES = {"mxfp4": ("float4e2m1", "float8e8m0"), "int4": ("uint4", "bfloat16")}
_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}  # as in vLLM
_LOCKS = 4096  # for stream-K, which needs a few for each CTA


def _expression(activation: Activation) -> str:
    """In CUDA C++, of the gate `a` and of `b`. Humming compiles it without fast math."""
    gate, up, alpha = "a", "b", 1.0
    if (limit := activation.limit) is not None:
        gate, alpha = f"fminf(a, {limit}f)", activation.alpha or 0.0
        up = f"(fmaxf(fminf(b, {limit}f), -{limit}f) + {activation.beta}f)"
    return f"__fdividef({gate}, 1.f + __expf({-alpha}f * {gate})) * {up}"


class HummingExperts:
    """The weights are repacked, and each setting's kernels compiled, when it is made."""

    def __init__(
        self,
        problem: RankRows,
        kind: str,
        published: Sequence[tuple[Published, Published]],
        activation: Activation,
    ) -> None:
        self._problem, self._expression = problem, _expression(activation)
        self._module = lambda name: import_peer(f"{HUMMING}.{name}", problem.team)
        repacked = [[self._repack(kind, matrix) for matrix in pair] for pair in published]
        self._configs = [config for config, _ in repacked[0]]
        self._tensors = [[tensors for _, tensors in pair] for pair in repacked]
        prepare = partial(
            self._module("kernel.humming").HummingKernel.prepare_kernels, device=problem.team.device
        )
        # Each compilation is a process. One that fails is repeated, and raises, in its call.
        with ThreadPoolExecutor() as pool:
            for config, setting in product(self._configs, HUMMING_SETTINGS):
                pool.submit(prepare, config.to_str(), **self._choose(config, *setting))

    def _repack(self, kind: str, matrix: Published) -> tuple[Any, dict[str, Tensor]]:
        codes, scales, bias = matrix
        tensors = {
            "weight": codes.view(torch.int32),
            "weight_scale": scales.view(torch.float8_e8m0fnu) if kind == "mxfp4" else scales,
        }
        schema = self._module("schema").HummingWeightSchema(
            b_dtype=_DTYPES[kind][0], bs_dtype=_DTYPES[kind][1], weight_scale_group_size=GROUP
        )
        config, tensors = self._module("transform").prepare_and_transform_humming_tensors(
            tensors if bias is None else tensors | {"bias": bias},
            shape_n=codes.shape[1],
            shape_k=2 * codes.shape[2],
            weight_schema=schema,
            num_experts=len(codes),
            has_bias=bias is not None,
            torch_dtype=torch.bfloat16,
            device=self._problem.team.device,
            **_PADDING,
        )
        return config, tensors

    def _choose(self, config: Any, layout: str, overlap: bool) -> dict[str, Any]:
        """Its heuristic's kernel for these rows. Unasked, it compiles those of all batch sizes."""
        tuning = self._module("tune").get_heuristics_config(
            config, shape_m=self._problem.rows, gemm_type=layout, device=self._problem.team.device
        )
        return {
            "compute_config": json.dumps({"gemm_type": layout}),
            "tuning_config": json.dumps(tuning | {"use_pdl": overlap}),
        }

    def _gemm(self, config: Any, layout: str, overlap: bool) -> Callable[..., Tensor]:
        counts, options = self._problem.counts, self._choose(config, layout, overlap)
        if layout == "indexed":
            tile_rows = json.loads(options["tuning_config"])["block_shape"][0]
            tables = self._problem.blocks(tile_rows)
            options |= zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True)
        else:
            options["expert_layout"] = F.pad(counts.cumsum(0), (1, 0))
        forward = self._module("forward").humming_forward
        return partial(forward, config, locks=counts.new_zeros(_LOCKS), **options)

    def call(self, inputs: Sequence[Tensor], layout: str, overlap: bool) -> Call:
        first, second = (self._gemm(config, layout, overlap) for config in self._configs)
        activate = partial(
            self._module("ops").process_input,
            activation_type="binary_split",
            activation_impl=self._expression,
            use_pdl=overlap,
        )

        def call(number: int) -> Tensor:
            gate_up, down = self._tensors[number]
            return second(activate(first(inputs[number], **gate_up))[0], **down)

        return call
