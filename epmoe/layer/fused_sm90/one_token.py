"""The launch of `one_token.cu`, which serves a single token in a world of one."""

from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import MoEConfig
from epmoe.exchange.port import LOCAL_STRUCTS, local_constants
from epmoe.experts.problem import Weights
from epmoe.experts.sm90.shapes import SCHEDULER_WORDS, SMALL, SMEM_BYTES, Shape
from epmoe.experts.sm90.tensor_maps import row_groups_map
from epmoe.formats import BLOCK_FP8, PLAIN
from epmoe.jit.structs import Struct
from epmoe.labels import labelled
from epmoe.routing import selection
from epmoe.routing.few_tokens import FewTokenRouter, RouterParams

_PATH = Path(__file__).with_suffix(".cu")
_Maps = jit.declared_struct(_PATH.with_suffix(".cuh"), "WeightMaps")
_Params = jit.declared_struct(_PATH.with_suffix(".cuh"), "OneToken", {"RouterParams": RouterParams})
_NO_ROUTER = RouterParams()
_THREADS = 9 * 32
_PATIENCE = 24  # polls of the logits, some 15 us
_TILING = SMALL._replace(block_m=16, consumers=2, k_atoms=2, max_stages=4)


def first_state(config: MoEConfig, intermediate: int, device: torch.device) -> Tensor:
    """What lasts from launch to launch: the counter of claims, then the two sets, unwritten."""
    words = SCHEDULER_WORDS + 2 * (config.top_k * intermediate + config.num_experts + 3)
    state = torch.full((words,), -1, dtype=torch.int32, device=device)
    state[:SCHEDULER_WORDS].zero_()
    return state


def _smem_bytes(config: MoEConfig, shape: Shape, stages: int) -> int:
    """At least `SharedStorage`, but no more than it takes: the next launch starts beside it."""
    top_k, logits = config.top_k, 4 * config.num_experts
    operand = max(shape.hidden, shape.intermediate * -(-top_k // 8) * 8) * shape.operand.itemsize
    small = operand // 16 + 512 * top_k + logits + 4096
    return stages * 16 * _TILING.k_atoms * 1024 + operand + small


def tiled_for_one_token(staged: Shape, config: MoEConfig) -> Shape | None:
    """None where the kernel cannot give the bits of `staged`, or has no room for its rows."""
    whole_atoms = all(
        n * staged.operand.itemsize % 128 == 0 for n in (staged.hidden, staged.intermediate)
    )
    known = staged.format in (PLAIN, BLOCK_FP8) and staged.dtype.itemsize == 2
    # More loads in flight delay the polls between the GEMMs, which costs FP8 more than it gains.
    fitting = range(1, _TILING.max_stages + 1 - (staged.format is BLOCK_FP8))
    stages = sum(_smem_bytes(config, staged, n) <= SMEM_BYTES for n in fitting)
    fits = config.top_k <= 16 and stages >= 2
    if not (whole_atoms and known and staged.splits == (1, 1) and fits):
        return None
    return staged._replace(tiling=_TILING._replace(max_stages=stages))


def _source(config: MoEConfig, shape: Shape, ctas: int, rule: jit.Constants) -> jit.KernelSource:
    constants = local_constants(config) | shape.constants() | rule | {"CTAS": ctas}
    constants["PATIENCE"] = _PATIENCE
    constants["SMEM_BYTES"] = _smem_bytes(config, shape, shape.tiling.max_stages)
    return jit.KernelSource(_PATH, "one_token", constants, (_Maps, _Params, *LOCAL_STRUCTS))


def _any_rule(config: MoEConfig) -> jit.Constants:
    """For a layer that never routes in this kernel."""
    return selection.constants_for(config.num_experts, config.top_k, torch.float32, None)


def example_sources(arch: str) -> list[jit.KernelSource]:
    sources = []
    for top_k, shape in (
        (8, Shape(torch.bfloat16, 2048, 768, format=BLOCK_FP8)),
        (10, Shape(torch.float16, 2880, 320, "relu2", True, True)),
    ):
        config = MoEConfig(
            num_experts=128, top_k=top_k, hidden=shape.hidden, max_tokens=1, dtype=shape.dtype
        )
        tiled = tiled_for_one_token(shape, config)
        assert tiled is not None
        sources.append(_source(config, tiled, 132, _any_rule(config)))
    return sources if arch == "sm_90a" else []


class OneToken:
    """It holds its weights' addresses, not the tensors. `shape` is from `tiled_for_one_token`."""

    def __init__(
        self, config: MoEConfig, shape: Shape, weights: Weights, router: FewTokenRouter | None
    ) -> None:
        device, tiling = weights.down.device, shape.tiling
        # A CTA sums at most 256 channels, 8 in each lane of a warp, and computes at most 8 logits.
        ctas = max(jit.sm_count(device), -(-config.hidden // 256), -(-config.num_experts // 8))
        rule = _any_rule(config) if router is None else router.constants
        (kernel,) = jit.load_kernels([_source(config, shape, ctas, rule)], device)
        smem = _smem_bytes(config, shape, tiling.max_stages)
        self._launch = jit.Launch(kernel, ctas, _THREADS, smem)
        self._launch.args.maps = _Maps(*(row_groups_map(w, tiling.k_atoms) for w in weights[:2]))
        extras = {name: jit.address(getattr(weights, name)) for name in Weights._fields[2:]}
        self._launch.args.p = _Params(**extras)
        self._params = self._launch.args.p
        self._router = router and router.params

    @labelled
    def fused_experts(
        self, x: Tensor, routes: bool, pairs: Struct, call: Struct, state: Tensor, stream: int
    ) -> None:
        """`state` began as `first_state`."""
        params, args, start = self._params, self._launch.args, state.data_ptr()
        params.claims, params.sets = start, start + 4 * SCHEDULER_WORDS
        params.router = self._router if routes else _NO_ROUTER
        params.x, args.pairs, args.call = x.data_ptr(), pairs, call
        self._launch(stream)
