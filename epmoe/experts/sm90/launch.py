"""Launch the Hopper kernel, `ffn.cu`, and any other that is built on `cta.cuh`."""

import functools
import math
from pathlib import Path

import torch

from epmoe import jit
from epmoe.activations import is_gated
from epmoe.config import fp8_groups
from epmoe.experts.problem import TILE_ORDERS, Problem, Weights
from epmoe.experts.sm90.shapes import (
    DECODING_FEW,
    DECODING_MANY,
    LARGE_TOKENS_A,
    SCHEDULER_WORDS,
    SMALL,
    SMALL_TOKENS_A,
    SMEM_BYTES,
    Shape,
    choose_shape,
    decoding_tiling,
)
from epmoe.experts.sm90.tensor_maps import rows_map, weights_map
from epmoe.formats import BLOCK_FP8, CHANNEL_FP8, INT4, MXFP4

_FOLDER = Path(__file__).parent
_CLEAR = jit.KernelSource(_FOLDER / "clear.cu", "clear_counters", {})
TensorMaps = jit.declared_struct(_FOLDER / "pipeline.cuh", "TensorMaps")
Params = jit.declared_struct(_FOLDER / "pipeline.cuh", "Params")
STRUCTS = TensorMaps, Params
_ALL_M_BLOCKS = 2**32 - 1


def source(shape: Shape) -> jit.KernelSource:
    return jit.KernelSource(_FOLDER / "ffn.cu", "expert_ffn", shape.constants(), STRUCTS)


def example_sources(arch: str) -> list[jit.KernelSource]:
    if arch != "sm_90a":
        return [_CLEAR]
    gpt_oss = (torch.float16, 2880, 2880, "clamped_swiglu", True, True)
    shapes = (
        Shape(torch.bfloat16, 7168, 2048),
        Shape(*gpt_oss, splits=(2, 3)),
        Shape(torch.bfloat16, 72, 8, "relu2", tiling=SMALL),
        Shape(*gpt_oss, tiling=LARGE_TOKENS_A, format=BLOCK_FP8),
        Shape(torch.float32, 80, 16, "relu2", tiling=SMALL_TOKENS_A, format=BLOCK_FP8),
    )
    decoded = (
        (Shape(torch.bfloat16, 7168, 2048, format=INT4), DECODING_MANY),
        (Shape(torch.bfloat16, 7168, 2048, format=INT4), DECODING_FEW),
        (Shape(*gpt_oss, format=MXFP4), DECODING_FEW),
        (Shape(torch.bfloat16, 80, 16, "situ", format=CHANNEL_FP8), DECODING_FEW),
    )
    fitted = (shape._replace(tiling=decoding_tiling(shape, tiling)) for shape, tiling in decoded)
    return [_CLEAR, *map(source, (*shapes, *fitted))]


@functools.cache
def load(shape: Shape, device: torch.device) -> list[jit.Kernel]:
    """The kernel that zeroes the counters, and the FFN."""
    return jit.load_kernels([_CLEAR, source(shape)], device)


def _max_m_blocks(shape: Shape, experts: int, capacity: int) -> int:
    return min(capacity, experts + capacity // shape.tiling.block_m)


def _group_m(shape: Shape, sms: int, order: str | None) -> int:
    """Grouped, the tiles that run at one time cover a square, and so read the fewest bytes."""
    if order not in (None, "grouped"):
        return TILE_ORDERS[order]
    return max(1, round(math.sqrt(sms * shape.tiling.block_n / shape.tiling.block_m)))


def counter_words(shape: Shape, experts: int, capacity: int) -> int:
    """The int32 zeros that a launch needs."""
    arrivals = shape.n_slices() if max(shape.splits) > 1 else 0
    return SCHEDULER_WORDS + _max_m_blocks(shape, experts, capacity) * (1 + arrivals)


def aligned(size: int) -> int:
    return -(-size // 256) * 256


class GroupedGemms:
    """A launch of one kernel on one set of weights. It holds their addresses, not the tensors."""

    def __init__(
        self, kernel: jit.Kernel, shape: Shape, weights: Weights, tile_order: str | None = None
    ) -> None:
        device, tiling = weights.down.device, shape.tiling
        self._shape, self._device = shape, device.index
        self._experts, sms = weights.down.shape[0], jit.sm_count(device)
        ctas = max(1, sms // tiling.cluster) * tiling.cluster
        self.launch = jit.Launch(kernel, ctas, shape.threads(), SMEM_BYTES, tiling.cluster)
        self._maps, self._params = self.launch.args.maps, self.launch.args.p
        self._row_bytes = shape.intermediate * shape.operand.itemsize
        self._scale_bytes = 4 * fp8_groups(shape.intermediate) if shape.format.quantize else 0
        split_k = max(shape.splits)
        self._partial_bytes = (split_k > 1) * shape.n_slices() * split_k * tiling.block_m * 64 * 4
        gated, atom_bytes = is_gated(shape.activation), shape.weight_atom_bytes
        # x until `read_rows`: a kernel that gathers only prefetches this descriptor.
        self._maps.x = self._maps.down = weights_map(weights.down, shape, False, atom_bytes)
        self._maps.gate_up = weights_map(weights.gate_up, shape, gated, atom_bytes)
        if atom_bytes := shape.scale_atom_bytes:
            first, second = weights.gate_up_scales, weights.down_scales
            assert first is not None and second is not None
            self._maps.gate_up_scales = weights_map(first, shape, gated, atom_bytes)
            self._maps.down_scales = weights_map(second, shape, False, atom_bytes)
        self.launch.args.p = Params(
            gate_up=weights.gate_up.data_ptr(),
            gate_up_bias=jit.address(weights.gate_up_bias),
            down_bias=jit.address(weights.down_bias),
            gate_up_scales=jit.address(weights.gate_up_scales),
            down_scales=jit.address(weights.down_scales),
            experts=self._experts,
            group_m=(group_m := _group_m(shape, sms, tile_order)),
            lead=_ALL_M_BLOCKS,
        )
        # A group of M blocks, and the tiles that are running: GEMM 2 then seldom waits.
        self._short_lead = group_m + -(-sms // shape.n_blocks()[0])

    def interleave(self, wanted: bool) -> None:
        """In a kernel that gathers: whether GEMM 2's stores spread over the whole launch."""
        self._params.lead = self._short_lead if wanted else _ALL_M_BLOCKS

    def read_rows(self, x: int, rows: int, scales: int, counts: int, out: int) -> None:
        """For `ffn.cu`, by address. Without `counts`, every expert takes all the rows of x."""
        shape, params = self._shape, self._params
        row_bytes = shape.hidden * shape.operand.itemsize
        self._maps.x = rows_map(self._device, x, rows, row_bytes, shape.tiling.box_m)
        params.x_scales, params.counts, params.out = scales, counts, out

    def scratch_bytes(self, capacity: int) -> int:
        """For the intermediate rows, then their scales or split-K's partial accumulators."""
        size = aligned(capacity * self._row_bytes) + aligned(capacity * self._scale_bytes)
        if self._partial_bytes:
            size += _max_m_blocks(self._shape, self._experts, capacity) * self._partial_bytes
        return size

    def use_memory(self, capacity: int, counters: int, scratch: int) -> None:
        """A launch finds the `counter_words` at `counters` zero, and leaves them so."""
        params, tiling, row_bytes = self._params, self._shape.tiling, self._row_bytes
        self._maps.intermediate = rows_map(self._device, scratch, capacity, row_bytes, tiling.box_m)
        params.intermediate, params.counters, params.capacity = scratch, counters, capacity
        params.intermediate_scales = scales = scratch + aligned(capacity * row_bytes)
        params.partials = scales + aligned(capacity * self._scale_bytes)
        params.max_m_blocks = _max_m_blocks(self._shape, self._experts, capacity)


def run(problem: Problem) -> None:
    x, scales, counts, weights = problem.x, problem.x_scales, problem.counts, problem.weights
    capacity, options = x.shape[0], (problem.batch_invariant, problem.split_k)
    form = problem.format, problem.out.dtype, problem.activation
    shape = choose_shape(weights, *form, capacity, *options)
    clear, kernel = load(shape, x.device)
    if x.dtype != shape.operand:
        from epmoe.experts.triton.gemm_fp8 import quantized_rows  # imports Triton

        with torch.cuda.device(x.device):
            x, scales = quantized_rows(x, counts, jit.sm_count(x.device))
    gemms = GroupedGemms(kernel, shape, weights, problem.tile_order)
    addresses = jit.address(scales), counts.data_ptr(), problem.out.data_ptr()
    gemms.read_rows(x.data_ptr(), capacity, *addresses)
    size, words = gemms.scratch_bytes(capacity), counter_words(shape, counts.shape[0], capacity)
    scratch = x.new_empty(size + 4 * words, dtype=torch.uint8)
    counters = scratch.data_ptr() + size
    clear.launch(1, 256, counters, words)
    gemms.use_memory(capacity, counters, scratch.data_ptr())
    gemms.launch()
