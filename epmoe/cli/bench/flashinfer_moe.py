"""FlashInfer's expert kernels for Hopper: how they are imported, and its CUTLASS MoE in FP8."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epmoe.cli.bench.contest import Unavailable, import_peer
from epmoe.cli.bench.team import Team
from epmoe.cli.bench.weights import Weights
from epmoe.cli.settings import Model
from epmoe.config import FP8, FP8_GROUP

CUTLASS_MOE = "cutlass_moe"
_OLDEST = (0, 7, 8)


def import_flashinfer(module: str, team: Team, cute_dsl: bool = False) -> Any:
    version = import_peer("flashinfer.version", team).__version__
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < _OLDEST:
        wanted = ".".join(map(str, _OLDEST))
        raise Unavailable(f"not installed: flashinfer {wanted} or later (found {version})")
    if torch.cuda.get_device_capability(team.device)[0] != 9:
        raise Unavailable("needs a GPU of the Hopper generation")
    if cute_dsl:
        import_peer("cutlass", team)
    return import_peer(f"flashinfer.{module}", team)


def require_multiples(model: Model, hidden: int, intermediate: int) -> None:
    if model.hidden % hidden or model.intermediate % intermediate:
        raise Unavailable(f"needs H to be a multiple of {hidden}, and I of {intermediate}")


def _up_first(weights: Weights) -> Weights:
    def swapped(halves: Tensor) -> Tensor:
        return halves.roll(halves.shape[1] // 2, 1)

    assert weights.gate_up_scales is not None
    values = swapped(weights.gate_up.view(torch.uint8)).view(FP8)
    return Weights(values, weights.down, swapped(weights.gate_up_scales), weights.down_scales)


class CutlassMoe:
    """From bf16 tokens to their weighted sums: it sorts, copies and quantises the rows itself.

    With block scales its autotuner has nothing to choose, as the number of tokens picks the tiles.
    """

    def __init__(self, model: Model, weight_sets: Sequence[Weights], team: Team) -> None:
        self._library = import_flashinfer("fused_moe.core", team)
        require_multiples(model, FP8_GROUP, FP8_GROUP)
        # A runner sizes its launches for the most rows that it has seen, in any cell.
        self._library.get_cutlass_fused_moe_module("90").MoERunner.runner_dict.clear()
        self._weight_sets = [_up_first(weights) for weights in weight_sets]

    def __call__(self, x: Tensor, ids: Tensor, factors: Tensor, number: int, pdl: bool) -> Tensor:
        weights, out = self._weight_sets[number % len(self._weight_sets)], torch.empty_like(x)
        self._library.cutlass_fused_moe(
            *(x, ids, factors, weights.gate_up, weights.down, x.dtype),
            quant_scales=[weights.gate_up_scales, weights.down_scales],
            output=out,
            use_deepseek_fp8_block_scale=True,
            use_fused_finalize=True,  # its default, but not while allocations are poisoned
            enable_pdl=pdl,
        )
        return out
