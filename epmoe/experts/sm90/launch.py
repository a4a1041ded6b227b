"""Launch the Hopper kernel, `ffn.cu`, and any other that is built on `cta.cuh`."""

import dataclasses
import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import fp8_groups
from epmoe.experts.problem import TILE_ORDERS, Problem, is_gated
from epmoe.experts.sm90.shapes import (
    LARGE_TOKENS_A,
    SCHEDULER_WORDS,
    SMALL,
    SMALL_TOKENS_A,
    SMEM_BYTES,
    Shape,
    choose_shape,
)
from epmoe.experts.sm90.tensor_maps import rows_map, weights_map
from epmoe.formats import BLOCK_FP8

_FOLDER = Path(__file__).parent
_CLEAR = jit.KernelSource(_FOLDER / "clear.cu", "clear_counters", {})
TensorMaps = jit.declared_struct(_FOLDER / "pipeline.cuh", "TensorMaps")
Params = jit.declared_struct(_FOLDER / "pipeline.cuh", "Params")


def source(shape: Shape) -> jit.KernelSource:
    structs = TensorMaps, Params
    return jit.KernelSource(_FOLDER / "ffn.cu", "expert_ffn", shape.constants(), structs)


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
    return [_CLEAR, *map(source, shapes)]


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


def launch(
    kernel: jit.Kernel,
    shape: Shape,
    problem: Problem,
    capacity: int,
    counters: Tensor,
    *extra: int | bytes,
) -> None:
    """Leaves `counters` at zero. With empty `counts`, every expert takes all the rows of x."""
    weights, tiling, split_k = problem.weights, shape.tiling, max(shape.splits)
    experts, sms = weights.down.shape[0], jit.sm_count(counters.device)
    max_m_blocks = _max_m_blocks(shape, experts, capacity)
    intermediate = counters.new_empty((capacity, shape.intermediate), dtype=shape.operand)
    scales = partials = None
    if shape.format.quantize:
        groups = fp8_groups(shape.intermediate)
        scales = counters.new_empty((groups, capacity), dtype=torch.float32)
    if split_k > 1:
        slots = max_m_blocks * shape.n_slices()
        partials = counters.new_empty((slots, split_k, tiling.block_m, 64), dtype=torch.float32)
    maps = TensorMaps(
        x=rows_map(problem.x, shape),
        gate_up=weights_map(weights.gate_up, shape, is_gated(shape.activation)),
        intermediate=rows_map(intermediate, shape),
        down=weights_map(weights.down, shape, False),
    )
    params = Params(
        counts=problem.counts.data_ptr(),
        gate_up=weights.gate_up.data_ptr(),
        gate_up_bias=jit.address(weights.gate_up_bias),
        down_bias=jit.address(weights.down_bias),
        x_scales=jit.address(problem.x_scales),
        gate_up_scales=jit.address(weights.gate_up_scales),
        down_scales=jit.address(weights.down_scales),
        intermediate=intermediate.data_ptr(),
        intermediate_scales=jit.address(scales),
        out=problem.out.data_ptr(),
        counters=counters.data_ptr(),
        partials=jit.address(partials),
        experts=experts,
        capacity=capacity,
        max_m_blocks=max_m_blocks,
        group_m=_group_m(shape, sms, problem.tile_order),
    )
    kernel.launch(
        max(1, sms // tiling.cluster) * tiling.cluster,
        shape.threads(),
        bytes(maps),
        bytes(params),
        *extra,
        shared=SMEM_BYTES,
        pdl=True,
        cluster=tiling.cluster,
    )


def run(problem: Problem) -> None:
    x, capacity = problem.x, problem.x.shape[0]
    shape = choose_shape(problem, capacity)
    clear, kernel = load(shape, x.device)
    if x.dtype != shape.operand:
        from epmoe.experts.triton.gemm_fp8 import quantized_rows  # imports Triton

        with torch.cuda.device(x.device):
            x, scales = quantized_rows(x, problem.counts, jit.sm_count(x.device))
        problem = dataclasses.replace(problem, x=x, x_scales=scales)
    counters = problem.counts.new_empty(counter_words(shape, problem.counts.shape[0], capacity))
    clear.launch(1, 256, counters.data_ptr(), counters.shape[0], pdl=True)
    launch(kernel, shape, problem, capacity, counters)
