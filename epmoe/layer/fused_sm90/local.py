"""A round in a world of one: `local.cu` and a sum, with no window and no handshake."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import scales_per_row
from epmoe.exchange import Exchange
from epmoe.exchange.port import CudaPort, LocalPairs, begin_local_round, local_port
from epmoe.experts.sm90.launch import STRUCTS, GroupedGemms, aligned, counter_words
from epmoe.experts.sm90.shapes import CACHED_RUNS, SMALL, SORTED_PAIRS, Shape
from epmoe.formats import BLOCK_FP8
from epmoe.labels import labelled
from epmoe.layer.fused_sm90.round import FusedRound
from epmoe.layer.fused_sm90.tilings import gathering
from epmoe.layer.parts import Experts, SharedExperts
from epmoe.routing.grouping import Grouping

_PATH = Path(__file__).with_suffix(".cu")
_Rows = jit.declared_struct(_PATH, "LocalRows")


def _source(shape: Shape, top_k: int, experts: int) -> jit.KernelSource:
    constants = shape.constants() | {"TOP_K": top_k, "LOCAL_EXPERTS": experts}
    return jit.KernelSource(_PATH, "local_experts", constants, (*STRUCTS, LocalPairs, _Rows))


def example_sources(arch: str) -> list[jit.KernelSource]:
    if arch != "sm_90a":
        return []
    shape = Shape(torch.bfloat16, 2048, 768)
    split = Shape(torch.float16, 264, 8, splits=(2, 1), tiling=SMALL)
    return [
        _source(gathering(shape, 1, 1), 8, 128),
        _source(gathering(shape, 512, 1), 8, 128),
        _source(gathering(shape._replace(format=BLOCK_FP8), 1, 1), 8, 128),
        _source(gathering(split, 1, 1), 3, 500),
    ]


@functools.cache
def _kernels(
    shapes: tuple[Shape, ...], top_k: int, experts: int, device: torch.device
) -> dict[Shape, jit.Kernel]:
    kernels = jit.load_kernels([_source(shape, top_k, experts) for shape in shapes], device)
    return dict(zip(shapes, kernels, strict=True))


def _ranges(shape_for: Callable[[int], Shape], low: int, high: int) -> dict[Shape, int]:
    """The most tokens that each shape serves, ascending. Each serves one range, so bisect."""
    first, last = shape_for(low), shape_for(high)
    if first == last or high - low < 2:
        return {first: low} | {last: high}
    middle = (low + high) // 2
    return _ranges(shape_for, low, middle) | _ranges(shape_for, middle, high)


class LocalRound(FusedRound):
    """The call's own T picks the tiling and sizes the scratch memory."""

    def __init__(
        self,
        exchange: Exchange,
        experts: Experts,
        shared: SharedExperts | None,
        batch_invariant: bool,
    ) -> None:
        super().__init__(exchange, experts, shared, batch_invariant)
        config, count, sms = exchange.config, len(experts.down), jit.sm_count(exchange.device)

        def shape_for(tokens: int) -> Shape:
            pairs = tokens * config.top_k
            staged = self._staged_shape(experts, pairs)
            return gathering(staged, pairs / config.num_experts, count / sms)

        self._count, self._most_tokens = count, _ranges(shape_for, 1, config.max_tokens)
        words = [counter_words(s, count, t * config.top_k) for s, t in self._most_tokens.items()]
        self._counters = self._zeros(max(words))
        # All that any batch needs is compiled now, and never while serving.
        _kernels(tuple(self._most_tokens), config.top_k, count, self._device)
        Grouping.load(count, self._device)
        local_port(exchange)

    def _gemms(self, experts: Experts, tokens: int) -> GroupedGemms:
        shape = next(shape for shape, most in self._most_tokens.items() if tokens <= most)
        if (gemms := self._launches.get(shape)) is None:
            form = tuple(self._most_tokens), self._config.top_k, self._count, self._device
            gemms = GroupedGemms(_kernels(*form)[shape], shape, experts._weights)
            self._launches[shape] = gemms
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
        port, config, (tokens, hidden) = begin_local_round(exchange), self._config, x.shape
        assert isinstance(port, CudaPort)
        if not tokens:
            return
        gemms, count, grouping = self._gemms(experts, tokens), tokens * config.top_k, None
        if count > SORTED_PAIRS or self._count > CACHED_RUNS:
            grouping = Grouping.load(self._count, self._device)

        # One allocation, as each costs the host 2 us: the GEMMs' own, results, slots, x, scales.
        results = gemms.scratch_bytes(count)
        words = results + aligned(count * hidden * x.itemsize)
        end = copy = scales = words + (aligned(4 * grouping.words(count)) if grouping else 0)
        if config.quantize:
            scales = copy + aligned(tokens * hidden)
            end = scales + 4 * tokens * scales_per_row(config)
        scratch = torch.empty(end, dtype=torch.uint8, device=self._device)
        start = scratch.data_ptr()

        pairs, rows = port.pairs(ids, active), _Rows(x=x.data_ptr(), results=start + results)
        quantized = shared_rows = gates = None
        if config.quantize:
            rows.x, rows.scales = quantized = start + copy, start + scales
            port.copy_rows(x, tokens, *quantized)
        if shared is not None:
            gates = shared._gates(x, self._invariant)
            shared_rows = self._run_shared(shared, x, quantized)
        if grouping:
            grouping.launch(ids, None if port.are_local(active) else pairs, start + words)
            rows.offsets = start + words + 4 * grouping.first_offset
            rows.slots = start + words + 4 * grouping.first_slot
        self.fused_experts(gemms, count, start, pairs, bytes(rows))
        port.sum(start + results, 0, pairs, weights, shared_rows, gates, out)

    @labelled
    def fused_experts(
        self, gemms: GroupedGemms, capacity: int, scratch: int, pairs: bytes, rows: bytes
    ) -> None:
        gemms.launch(capacity, self._counters.data_ptr(), scratch, pairs, rows)
