"""Launch the Hopper kernel, `ffn.cu`, and any other that is built on `block.cuh`."""

import dataclasses
import functools
import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import FP8, fp8_groups
from epmoe.experts.problem import TILE_ORDERS, Problem, is_gated
from epmoe.experts.sm90.shapes import (
    LARGE_FP8,
    SHARED_BYTES,
    SMALL,
    SMALL_FP8,
    TICKET_WORDS,
    Shape,
    choose_shape,
)
from epmoe.experts.sm90.tensor_maps import rows_map, weights_map

_FOLDER = Path(__file__).parent
_CLEAR = jit.KernelSource(_FOLDER / "clear.cu", "clear_counters", {}, ("P", "I"))
_ARGUMENTS = struct.Struct("12P4I")
PARAMETERS = ("512s", f"{_ARGUMENTS.size}s")  # `Maps` and `Arguments`


def source(shape: Shape) -> jit.KernelSource:
    return jit.KernelSource(_FOLDER / "ffn.cu", "expert_ffn", shape.constants(), PARAMETERS)


def example_sources(arch: str) -> list[jit.KernelSource]:
    if arch != "sm_90a":
        return [_CLEAR]
    gpt_oss = (torch.float16, 2880, 2880, "clamped_swiglu", True, True)
    shapes = (
        Shape(torch.bfloat16, 7168, 2048),
        Shape(*gpt_oss, splits=(2, 3)),
        Shape(torch.bfloat16, 72, 8, "relu2", tiling=SMALL),
        Shape(*gpt_oss, tiling=LARGE_FP8, fp8=True),
        Shape(torch.float32, 80, 16, "relu2", tiling=SMALL_FP8, fp8=True),
    )
    return [_CLEAR, *map(source, shapes)]


@functools.cache
def load(shape: Shape, device: torch.device) -> list[jit.Kernel]:
    """The kernel that zeroes the counters, and the FFN."""
    return jit.load_kernels([_CLEAR, source(shape)], device)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _most_row_tiles(shape: Shape, experts: int, capacity: int) -> int:
    return min(capacity, experts + capacity // shape.tiling.tile_rows)


def _band(shape: Shape, sms: int, order: str | None) -> int:
    """Grouped, the tiles that run at one time cover a square, and so read the fewest bytes."""
    if order not in (None, "grouped"):
        return TILE_ORDERS[order]
    return max(1, round(math.sqrt(sms * shape.weight_rows() / shape.tiling.tile_rows)))


def counter_words(shape: Shape, experts: int, capacity: int) -> int:
    """The int32 zeros that a launch needs."""
    arrivals = shape.strips() if max(shape.splits) > 1 else 0
    return TICKET_WORDS + _most_row_tiles(shape, experts, capacity) * (1 + arrivals)


def launch(
    kernel: jit.Kernel,
    shape: Shape,
    problem: Problem,
    capacity: int,
    counters: Tensor,
    *extra: int | bytes,
) -> None:
    """Leaves `counters` at zero. With empty `counts`, every expert takes all the rows of x."""
    down, tiling, split_k = problem.down, shape.tiling, max(shape.splits)
    experts, sms = down.shape[0], jit.sm_count(down.device)
    max_row_tiles = _most_row_tiles(shape, experts, capacity)
    inner = down.new_empty((capacity, shape.inner))
    inner_scales = partials = None
    if shape.fp8:
        inner_scales = down.new_empty((fp8_groups(shape.inner), capacity), dtype=torch.float32)
    if split_k > 1:
        slots = max_row_tiles * shape.strips()
        partials = down.new_empty((slots, split_k, tiling.tile_rows, 64), dtype=torch.float32)
    maps = (
        rows_map(problem.x, tiling.box_rows)
        + weights_map(problem.gate_up, is_gated(shape.activation), shape.weight_rows())
        + rows_map(inner, tiling.box_rows)
        + weights_map(down, False, shape.weight_rows())
    )
    inputs = problem.counts, problem.gate_up, problem.gate_up_bias, problem.down_bias
    outputs = inner, inner_scales, problem.out, counters, partials
    arguments = _ARGUMENTS.pack(
        *map(_address, (*inputs, *problem.scales, *outputs)),
        experts,
        capacity,
        max_row_tiles,
        _band(shape, sms, problem.tile_order),
    )
    kernel.launch(
        max(1, sms // tiling.cluster) * tiling.cluster,
        shape.threads(),
        maps,
        arguments,
        *extra,
        shared=SHARED_BYTES,
        overlap=True,
        cluster=tiling.cluster,
    )


def run(problem: Problem) -> None:
    x, capacity = problem.x, problem.x.shape[0]
    shape = choose_shape(problem, capacity)
    clear, kernel = load(shape, x.device)
    if shape.fp8 and x.dtype != FP8:
        from epmoe.experts.triton.gemm_fp8 import quantized_rows  # imports Triton

        with torch.cuda.device(x.device):
            x, scales = quantized_rows(x, problem.counts, jit.sm_count(x.device))
        problem = dataclasses.replace(problem, x=x, scales=problem.scales._replace(x=scales))
    counters = problem.counts.new_empty(counter_words(shape, problem.counts.shape[0], capacity))
    clear.launch(1, 256, counters.data_ptr(), counters.shape[0], overlap=True)
    launch(kernel, shape, problem, capacity, counters)
