"""A round among several ranks, in which the experts' kernel, `window.cu`, joins the exchange."""

import functools
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import MoEConfig
from epmoe.exchange import Exchange
from epmoe.exchange.port import (
    CommContext,
    ExpertPort,
    Routing,
    begin_round,
    end_round,
    is_profiled,
    port_constants,
    skip_experts,
)
from epmoe.experts.sm90.launch import STRUCTS, GroupedGemms, counter_words
from epmoe.experts.sm90.shapes import SMALL, Shape
from epmoe.formats import BLOCK_FP8
from epmoe.labels import labelled
from epmoe.layer.fused_sm90.round import FusedRound
from epmoe.layer.fused_sm90.tilings import gathering
from epmoe.layer.parts import Experts, SharedExperts
from epmoe.layer.rounds import Parts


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

    def __init__(self, exchange: Exchange, parts: Parts, batch_invariant: bool) -> None:
        super().__init__(exchange, parts, batch_invariant)
        experts, shared = parts["experts"], parts.get("shared")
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
        # Now: in mid-round, compiling would count against the peers' timeout.
        self._size_for(exchange, experts, 0)

    def _size_for(self, exchange: Exchange, experts: Experts, tokens: int) -> int:
        if not self._capacity:
            return 0
        if (shape := self._shape) not in self._launches:
            form = exchange.world_size, shape, is_profiled(exchange), self._device
            gemms = GroupedGemms(_kernel(self._config, *form), shape, experts._weights)
            self._gemms = self._launches[shape] = gemms
            self._prepared_for = ()
        return self._gemms.scratch_bytes(self._capacity)

    def _launch(
        self,
        exchange: Exchange,
        shared: SharedExperts | None,
        x: Tensor,
        quantized: tuple[int, int] | None,
        tokens: int,
        routing: Routing,
        active: Tensor | None,
        out: Tensor,
        scratch: int,
        stream: int,
    ) -> None:
        gates = None if shared is None else shared._gates(x, self._invariant)
        port, shared_rows = begin_round(exchange), None
        port.send(x.data_ptr(), tokens, routing, active, self._keeps_own, stream)
        if shared is not None and tokens:
            shared_rows = self._run_shared(shared, x, port.own_rows if self._keeps_own else None)
        if self._capacity:
            self.fused_experts(port, scratch, stream)
        else:
            skip_experts(exchange)
        port.sum(out.data_ptr(), tokens, shared_rows, gates, stream)
        end_round(exchange)

    @labelled
    def fused_experts(self, port: ExpertPort, scratch: int, stream: int) -> None:
        gemms = self._gemms
        if (scratch, port.comm) != self._prepared_for:
            gemms.use_memory(self._capacity, self._counters.data_ptr(), scratch)
            gemms.launch.args.comm, self._prepared_for = port.comm, (scratch, port.comm)
        port.admit_experts()
        gemms.launch(stream)
