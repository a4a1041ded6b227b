"""A round in a world of one: `one_token.cu`, or `local.cu` and perhaps a sum, with no window."""

import functools
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import MoEConfig, scales_per_row
from epmoe.exchange import Exchange
from epmoe.exchange.port import (
    LOCAL_STRUCTS,
    Routing,
    begin_local_round,
    local_constants,
    local_port,
)
from epmoe.experts.sm90.launch import STRUCTS, GroupedGemms, aligned, counter_words
from epmoe.experts.sm90.shapes import CACHED_RUNS, SMALL, SORTED_PAIRS, Shape
from epmoe.formats import CHANNEL_FP8, MXFP4
from epmoe.jit.structs import Struct
from epmoe.labels import labelled
from epmoe.layer.fused_sm90.one_token import OneToken, first_state, tiled_for_one_token
from epmoe.layer.fused_sm90.round import FusedRound
from epmoe.layer.fused_sm90.tilings import gathering, token_ranges
from epmoe.layer.parts import Experts, SharedExperts
from epmoe.layer.rounds import Parts
from epmoe.routing.few_tokens import NO_ROUTING
from epmoe.routing.grouping import Grouping

_PATH = Path(__file__).with_suffix(".cu")
_Rows = jit.declared_struct(_PATH, "LocalRows")


def _source(config: MoEConfig, shape: Shape, experts: int) -> jit.KernelSource:
    constants = local_constants(config) | shape.constants() | {"LOCAL_EXPERTS": experts}
    return jit.KernelSource(_PATH, "local_experts", constants, (*STRUCTS, *LOCAL_STRUCTS, _Rows))


def example_sources(arch: str) -> list[jit.KernelSource]:
    if arch != "sm_90a":
        return []
    shape = Shape(torch.bfloat16, 2048, 768)
    split = Shape(torch.float16, 264, 8, splits=(2, 1), tiling=SMALL)
    config = MoEConfig(num_experts=128, top_k=8, hidden=2048, max_tokens=1, dtype=shape.dtype)
    odd = MoEConfig(num_experts=500, top_k=3, hidden=264, max_tokens=1, dtype=split.dtype)
    variants = [
        (config, shape, 1),
        (config, shape, 512),
        (config, shape._replace(format=CHANNEL_FP8.for_rows("fp8")), 1),
        (config, shape._replace(format=MXFP4), 1),
        (odd, split, 1),
    ]
    return [_source(c, gathering(s, rows, 1), c.num_experts) for c, s, rows in variants]


@functools.cache
def _kernels(
    config: MoEConfig, shapes: tuple[Shape, ...], experts: int, device: torch.device
) -> dict[Shape, jit.Kernel]:
    kernels = jit.load_kernels([_source(config, shape, experts) for shape in shapes], device)
    return dict(zip(shapes, kernels, strict=True))


class LocalRound(FusedRound):
    """The call's own T picks the tiling and sizes the scratch memory."""

    def __init__(self, exchange: Exchange, parts: Parts, batch_invariant: bool) -> None:
        super().__init__(exchange, parts, batch_invariant)
        experts = parts["experts"]
        config, count, sms = exchange.config, len(experts.down), jit.sm_count(exchange.device)

        def shape_for(tokens: int) -> Shape:
            pairs = tokens * config.top_k
            staged = self._staged_shape(experts, pairs)
            return gathering(staged, pairs / config.num_experts, count / sms)

        self._count, self._most_tokens = count, token_ranges(shape_for, 1, config.max_tokens)
        words = [counter_words(s, count, t * config.top_k) for s, t in self._most_tokens.items()]
        self._counters, self._progress = self._zeros(max(words)), self._zeros(2)
        self._token_state = first_state(config, experts._weights.sizes[2], self._device)
        # All that any batch needs is compiled now, and never while serving.
        _kernels(config, tuple(self._most_tokens), count, self._device)
        Grouping.load(count, self._device)
        local_port(exchange)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_one_token": None}

    def _follow_weights(self, parts: Parts) -> None:
        super()._follow_weights(parts)
        config, experts = self._config, parts["experts"]
        shape = tiled_for_one_token(self._staged_shape(experts, config.top_k), config)
        self._one_token = shape and OneToken(config, shape, experts._weights, self._router)

    def _size_for(self, exchange: Exchange, experts: Experts, tokens: int) -> int:
        config, count = self._config, tokens * self._config.top_k
        x_in_fp8 = (
            tokens * config.hidden * bool(config.quantize),
            4 * tokens * scales_per_row(config),
        )
        self._selects = tokens == 1 and self._one_token is not None
        if self._selects:
            return self._lay_out(0, 0, 0, *x_in_fp8)
        shape = next(shape for shape, most in self._most_tokens.items() if tokens <= most)
        if shape not in self._launches:
            kernels = _kernels(config, tuple(self._most_tokens), self._count, self._device)
            self._launches[shape] = GroupedGemms(kernels[shape], shape, experts._weights)
        self._gemms, self._prepared_for = self._launches[shape], ()
        self._groups = count > SORTED_PAIRS or self._count > CACHED_RUNS
        return self._lay_out(
            self._gemms.scratch_bytes(count),
            count * config.hidden * config.dtype.itemsize,  # the results
            4 * Grouping.load(self._count, self._device).words(count) * self._groups,
            *x_in_fp8,
        )

    def _lay_out(self, *sizes: int) -> int:
        *self._starts, end = itertools.accumulate(map(aligned, sizes))
        return end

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
        port: Any = begin_local_round(exchange)
        if not tokens:
            return
        results, words, copy, scales = self._starts
        pairs = port.set_routing(routing, tokens, active)
        one_token = self._one_token if self._selects else None
        if self._wants_fp8_x and quantized is None and (shared is not None or not one_token):
            quantized = scratch + copy, scratch + scales
            port.copy_rows(x.data_ptr(), tokens, *quantized)
        shared_rows = gates = None
        if shared is not None:
            gates = shared._gates(x, self._invariant)
            shared_rows = self._run_shared(shared, x, quantized)
        call = port.set_output(out.data_ptr(), shared_rows, gates)
        if one_token:
            routes = routing is NO_ROUTING
            return one_token.fused_experts(x, routes, pairs, call, self._token_state, stream)
        rows = self._gemms.launch.args.rows
        rows.x, rows.scales = quantized or (x.data_ptr(), 0)
        if self._groups:
            grouping = Grouping.load(self._count, self._device)
            grouping.launch(pairs, scratch + words)
            rows.offsets = scratch + words + 4 * grouping.first_offset
            rows.slots = scratch + words + 4 * grouping.first_slot
        if scratch != self._prepared_for:
            self._gemms.use_memory(pairs.count, self._counters.data_ptr(), scratch)
            self._prepared_for, rows.results = scratch, scratch + results
            rows.progress = self._progress.data_ptr()
            if not self._groups:
                rows.offsets = None
        call.y, call.pair_rows = scratch + results, None
        self.fused_experts(pairs, call, stream)
        if self._groups:
            port.sum(scratch + results, 0, stream)

    @labelled
    def fused_experts(self, pairs: Struct, call: Struct, stream: int) -> None:
        launch = self._gemms.launch
        launch.args.pairs, launch.args.call = pairs, call
        launch(stream)
