"""A round among several ranks, in which the experts' kernel, `window.cu`, joins the exchange."""

import functools
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import MoEConfig
from epmoe.exchange import Exchange
from epmoe.exchange.port import CommContext, ExpertPort, port_constants
from epmoe.experts.sm90.launch import STRUCTS, GroupedGemms, counter_words
from epmoe.experts.sm90.shapes import SMALL, Shape
from epmoe.formats import BLOCK_FP8
from epmoe.labels import labelled
from epmoe.layer.fused_sm90.round import FusedRound
from epmoe.layer.fused_sm90.tilings import gathering
from epmoe.layer.parts import Experts, SharedExperts


def _source(config: MoEConfig, world: int, shape: Shape, profile: bool) -> jit.KernelSource:
    constants = port_constants(config, world, shape.threads(), profile) | shape.constants()
    path = Path(__file__).with_suffix(".cu")
    return jit.KernelSource(path, "fused_experts", constants, (*STRUCTS, CommContext))


def example_sources(arch: str) -> list[jit.KernelSource]:
    if arch != "sm_90a":
        return []
    large = MoEConfig(num_experts=256, top_k=8, hidden=7168, max_tokens=4096, dtype=torch.bfloat16)
    small = MoEConfig(num_experts=500, top_k=3, hidden=264, max_tokens=7, dtype=torch.float16)
    shape, narrow = Shape(large.dtype, 7168, 2048), Shape(small.dtype, 264, 8, tiling=SMALL)
    variants = [
        (large, 8, gathering(shape, 200, 0.1)),
        (large, 8, gathering(shape, 1024, 2)),
        (large, 8, gathering(shape, 32, 2)),
        (replace(large, quantize="fp8"), 2, gathering(shape._replace(format=BLOCK_FP8), 8, 1)),
        (small, 3, gathering(narrow, 1, 1)),
        (small, 3, gathering(narrow._replace(splits=(2, 1)), 1, 1)),
    ]
    return [_source(*variant, variant[0] is small) for variant in variants]


@functools.cache
def _kernel(
    config: MoEConfig, world: int, shape: Shape, profile: bool, device: torch.device
) -> jit.Kernel:
    return jit.load_kernels([_source(config, world, shape, profile)], device)[0]


class WindowRound(FusedRound):
    """This rank cannot know how many rows will come, so `max_tokens` picks its one tiling."""

    def __init__(
        self,
        exchange: Exchange,
        experts: Experts,
        shared: SharedExperts | None,
        batch_invariant: bool,
    ) -> None:
        super().__init__(exchange, experts, shared, batch_invariant)
        config, world, count = exchange.config, exchange.world_size, len(experts.down)
        self._capacity = config.max_tokens * world * min(config.top_k, count)
        # Dispatch quantises the rows anyway, so shared experts that want them so take its copy.
        wanted = None if shared is None else shared._weights.format.quantize
        self._keeps_own = wanted is not None and wanted == config.quantize
        if not count:
            return
        self._shape = gathering(
            self._staged_shape(experts, self._capacity),
            config.max_tokens * world * config.top_k / config.num_experts,
            count / jit.sm_count(self._device),
        )
        self._counters = self._zeros(counter_words(self._shape, count, self._capacity))
        self._gemms(exchange, experts)  # in mid-round, compiling would run down peers' timeouts

    def _gemms(self, exchange: Exchange, experts: Experts) -> GroupedGemms:
        if (gemms := self._launches.get(shape := self._shape)) is None:
            profile = ExpertPort(exchange).profile
            kernel = _kernel(self._config, exchange.world_size, shape, profile, self._device)
            gemms = self._launches[shape] = GroupedGemms(kernel, shape, experts._weights)
        return gemms

    def run(
        self,
        exchange: Exchange,
        experts: Experts,
        shared: SharedExperts | None,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        active: Tensor | None,
        out: Tensor,
    ) -> None:
        self._follow_weights(experts, shared)
        gates = None if shared is None else shared._gates(x, self._invariant)
        port, shared_rows = ExpertPort(exchange), None
        port.send(x, ids, weights, active, self._keeps_own)
        if shared is not None and len(x):
            shared_rows = self._run_shared(shared, x, port.own_rows() if self._keeps_own else None)
        if self._capacity:
            self.fused_experts(port, self._gemms(exchange, experts))
        else:
            port.skip_experts()
        port.sum(out, shared_rows, gates)

    @labelled
    def fused_experts(self, port: ExpertPort, gemms: GroupedGemms) -> None:
        size = gemms.scratch_bytes(self._capacity)
        scratch = torch.empty(size, dtype=torch.uint8, device=self._device)
        port.admit_experts()
        gemms.launch(self._capacity, self._counters.data_ptr(), scratch.data_ptr(), port.comm)
