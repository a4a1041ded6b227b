"""A round among several ranks, in which the experts' kernel, `window.cu`, joins the exchange."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import MoEConfig, pairs_per_token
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
    timeout_of,
)
from epmoe.experts.sm90.launch import STRUCTS, GroupedGemms, aligned, counter_words
from epmoe.experts.sm90.shapes import SMALL, Shape
from epmoe.formats import BLOCK_FP8
from epmoe.labels import labelled
from epmoe.layer.fused_sm90.round import FusedRound
from epmoe.layer.fused_sm90.tilings import gathering, token_ranges
from epmoe.layer.parts import Experts, SharedExperts
from epmoe.layer.rounds import Parts


def _source(
    config: MoEConfig, world: int, shape: Shape, profile: bool, timeout: float = 60
) -> jit.KernelSource:
    constants = port_constants(config, world, shape.threads(), profile) | shape.constants()
    # Rounded up to a power of two, so that most timeouts share their kernels.
    constants["SPIN_LIMIT"] = 1 << int(timeout + 60).bit_length()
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
        (replace(small, combine="reduced"), 3, gathering(narrow, 1, 1)),
        (small, 3, gathering(narrow._replace(splits=(2, 1)), 1, 1)),
    ]
    return [_source(*variant, variant[0] is small) for variant in variants]


@functools.cache
def _kernels(
    config: MoEConfig,
    world: int,
    shapes: tuple[Shape, ...],
    profile: bool,
    timeout: float,
    device: torch.device,
) -> dict[Shape, jit.Kernel]:
    sources = [_source(config, world, shape, profile, timeout) for shape in shapes]
    return dict(zip(shapes, jit.load_kernels(sources, device), strict=True))


class WindowRound(FusedRound):
    """Any tiling serves any round, but this rank must pick one before it knows what will come.

    Servers replay graphs of one size on all ranks, so a captured round takes the tiling for peers
    with as many tokens as it has. An eager one may meet a prefill, and takes that for max_tokens.
    """

    def __init__(self, exchange: Exchange, parts: Parts, batch_invariant: bool) -> None:
        super().__init__(exchange, parts, batch_invariant)
        experts, shared = parts["experts"], parts.get("shared")
        config, world, count = exchange.config, exchange.world_size, len(experts.down)
        self._capacity = config.max_tokens * world * min(config.top_k, count)
        # Dispatch quantises the rows anyway, so shared experts that want them so take its copy.
        wanted = None if shared is None else shared._weights.format.quantize
        self._keeps_own = wanted is not None and wanted == config.quantize
        # For a reduced combine the results stay here, at the start of the scratch memory.
        pairs = config.max_tokens * world * pairs_per_token(config)
        stay = bool(count) and config.combine == "reduced"
        self._result_bytes = aligned(stay * pairs * config.hidden * config.dtype.itemsize)
        if not count:
            return
        staged, sms = self._staged_shape(experts, self._capacity), jit.sm_count(self._device)

        self._rows_per_token = world * config.top_k / config.num_experts  # of an expert

        def shape_for(tokens: int) -> Shape:
            return gathering(staged, tokens * self._rows_per_token, count / sms)

        self._most_tokens = token_ranges(shape_for, 1, config.max_tokens)
        words = (counter_words(shape, count, self._capacity) for shape in self._most_tokens)
        self._counters = self._zeros(max(words))
        # Now: in mid-round, compiling would count against the peers' timeout.
        self._size_for(exchange, experts, 0)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_eager": None, "_captured": None}

    def _size_for(self, exchange: Exchange, experts: Experts, tokens: int) -> int:
        if not self._capacity:
            return 0
        shapes = tuple(self._most_tokens)
        if not self._launches:
            form = is_profiled(exchange), timeout_of(exchange), self._device
            for shape, kernel in _kernels(self._config, exchange.world_size, shapes, *form).items():
                self._launches[shape] = GroupedGemms(kernel, shape, experts._weights)
        fitting = next(shape for shape, most in self._most_tokens.items() if tokens <= most)
        self._captured, self._eager = self._launches[fitting], self._launches[shapes[-1]]
        for gemms in self._captured, self._eager:
            # From 4 rows in the mean, 98% of the experts get one.
            gemms.launch.args.p.one_block_each = 4 <= tokens * self._rows_per_token <= 56
        self._prepared_for = ()
        needs = (gemms.scratch_bytes(self._capacity) for gemms in (self._captured, self._eager))
        return self._result_bytes + max(needs)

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
        in_waves = port.send(
            x.data_ptr(), tokens, routing, self.table, active, self._keeps_own, stream
        )
        own_rows = port.own_rows if self._keeps_own else None
        if shared is not None and tokens and not in_waves:
            shared_rows = self._run_shared(shared, x, own_rows)
        if self._capacity:
            self.fused_experts(port, in_waves, scratch, stream)
        else:
            skip_experts(exchange)
        if shared is not None and in_waves:
            shared_rows = self._run_shared(shared, x, own_rows)
        results = scratch if self._result_bytes else 0
        port.sum(results, out.data_ptr(), tokens, shared_rows, gates, stream)
        end_round(exchange)

    @labelled
    def fused_experts(self, port: ExpertPort, in_waves: bool, scratch: int, stream: int) -> None:
        gemms = self._eager
        if gemms is not self._captured and torch.cuda.is_current_stream_capturing():
            gemms = self._captured
        if (wanted := (gemms, in_waves, scratch, port.comm)) != self._prepared_for:
            rest, gemms.launch.args.p.out = scratch + self._result_bytes, scratch
            gemms.use_memory(self._capacity, self._counters.data_ptr(), rest)
            gemms.interleave(in_waves)  # so that the results cross the link all the while
            gemms.launch.args.comm, gemms.launch.args.beside_waves = port.comm, in_waves
            self._prepared_for = wanted
        port.admit_experts()
        gemms.launch(stream)
