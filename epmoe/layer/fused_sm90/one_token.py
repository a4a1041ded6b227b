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
from epmoe.routing.few_tokens import FewTokenRouter

_PATH = Path(__file__).with_suffix(".cu")
_Maps = jit.declared_struct(_PATH.with_suffix(".cuh"), "WeightMaps")
_Params = jit.declared_struct(_PATH.with_suffix(".cuh"), "OneToken")
_THREADS = 9 * 32
_TILING = SMALL._replace(block_m=16, consumers=2, k_atoms=2, max_stages=4)


def first_state(top_k: int, intermediate: int, device: torch.device) -> Tensor:
    """What lasts from launch to launch: the counter of claims, then the two sets, unwritten."""
    words = SCHEDULER_WORDS + 2 * top_k * intermediate
    state = torch.full((words,), -1, dtype=torch.int32, device=device)
    state[:SCHEDULER_WORDS].zero_()
    return state


def _smem_bytes(shape: Shape, top_k: int, stages: int) -> int:
    """At least `SharedStorage`, but no more than it takes: the router's CTAs run beside it."""
    operand = max(shape.hidden, shape.intermediate * -(-top_k // 8) * 8) * shape.operand.itemsize
    return stages * 16 * _TILING.k_atoms * 1024 + operand + operand // 16 + 512 * top_k + 4096


def tiled_for_one_token(staged: Shape, top_k: int) -> Shape | None:
    """None where the kernel cannot give the bits of `staged`, or has no room for its rows."""
    whole_atoms = all(
        n * staged.operand.itemsize % 128 == 0 for n in (staged.hidden, staged.intermediate)
    )
    known = staged.format in (PLAIN, BLOCK_FP8) and staged.dtype.itemsize == 2
    fitting = range(1, _TILING.max_stages + 1)
    stages = sum(_smem_bytes(staged, top_k, n) <= SMEM_BYTES for n in fitting)
    if not (whole_atoms and known and staged.splits == (1, 1) and top_k <= 16 and stages >= 2):
        return None
    return staged._replace(tiling=_TILING._replace(max_stages=stages))


def _source(config: MoEConfig, shape: Shape, ctas: int, rule: jit.Constants) -> jit.KernelSource:
    constants = local_constants(config) | shape.constants() | rule | {"CTAS": ctas}
    constants["SMEM_BYTES"] = _smem_bytes(shape, config.top_k, shape.tiling.max_stages)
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
        tiled = tiled_for_one_token(shape, top_k)
        assert tiled is not None
        sources.append(_source(config, tiled, 132, _any_rule(config)))
    return sources if arch == "sm_90a" else []


class OneToken:
    """It holds its weights' addresses, not the tensors. `shape` is from `tiled_for_one_token`."""

    def __init__(
        self, config: MoEConfig, shape: Shape, weights: Weights, router: FewTokenRouter | None
    ) -> None:
        device, tiling = weights.down.device, shape.tiling
        # A CTA sums at most 256 channels, 8 in each lane of a warp.
        ctas = max(jit.sm_count(device), -(-config.hidden // 256))
        rule = _any_rule(config) if router is None else router.constants
        (kernel,) = jit.load_kernels([_source(config, shape, ctas, rule)], device)
        smem = _smem_bytes(shape, config.top_k, tiling.max_stages)
        self._launch = jit.Launch(kernel, ctas, _THREADS, smem)
        self._launch.args.maps = _Maps(*(row_groups_map(w, tiling.k_atoms) for w in weights[:2]))
        extras = {name: jit.address(getattr(weights, name)) for name in Weights._fields[2:]}
        self._launch.args.p = _Params(**extras)
        self._params = self._launch.args.p
        if router is not None:
            self._params.router_bias, self._params.router_scale = router.bias_and_scale

    @labelled
    def fused_experts(
        self, x: Tensor, logits: int, pairs: Struct, call: Struct, state: Tensor, stream: int
    ) -> None:
        """With `logits`, the kernel routes. `state` began as `first_state`."""
        params, args, start = self._params, self._launch.args, state.data_ptr()
        params.claims, params.intermediate = start, start + 4 * SCHEDULER_WORDS
        params.x, params.logits, args.pairs, args.call = x.data_ptr(), logits, pairs, call
        self._launch(stream)
