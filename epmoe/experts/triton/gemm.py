"""The grouped GEMMs in Triton: for fp32, and for every GPU other than Hopper."""

import contextlib
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe import jit, packing
from epmoe.activations import Activation
from epmoe.experts.problem import TILE_ORDERS, Problem
from epmoe.experts.triton import run_kernel
from epmoe.experts.triton.activation import activate, activation_constants
from epmoe.experts.triton.decoding import DECODERS, as_loaded, load_operands


@triton.jit
def locate_tile(index, height, N_BLOCKS: tl.constexpr, group_m):  # type: ignore[no-untyped-def]
    """The M block and N block of an expert's tile number `index`, of `height` times `N_BLOCKS`."""
    full_group = tl.minimum(group_m, height)
    group_top = index // (full_group * N_BLOCKS) * full_group
    group_height = tl.minimum(full_group, height - group_top)
    in_group = index - group_top * N_BLOCKS
    return group_top + in_group % group_height, in_group // group_height


@triton.jit
def lay_out_experts(  # type: ignore[no-untyped-def]
    counts, experts, capacity, EXPERT_SLOTS: tl.constexpr, BLOCK_M: tl.constexpr
):
    """For each slot: its number, its first and end row, its M blocks and their running sum."""
    slots = tl.arange(0, EXPERT_SLOTS)
    asked = tl.maximum(tl.load(counts + slots, mask=slots < experts, other=0), 0).to(tl.int64)
    asked_ends = tl.cumsum(asked, 0)
    ends = tl.minimum(asked_ends, capacity).to(tl.int32)
    starts = tl.minimum(asked_ends - asked, capacity).to(tl.int32)
    heights = tl.cdiv(ends - starts, BLOCK_M)
    return slots, starts, ends, heights, tl.cumsum(heights, 0)


@triton.jit
def find_tile(  # type: ignore[no-untyped-def]
    tile_index, layout, group_m, N_BLOCKS: tl.constexpr, PARTS: tl.constexpr, BLOCK_M: tl.constexpr
):
    """The expert, the rows, which of them are its own, and the N block. PARTS is its splits."""
    slots, starts, ends, heights, height_ends = layout
    expert = tl.sum((height_ends <= tile_index // (N_BLOCKS * PARTS)).to(tl.int32))
    chosen = slots == expert
    height = tl.sum(tl.where(chosen, heights, 0))
    index = tile_index // PARTS - (tl.sum(tl.where(chosen, height_ends, 0)) - height) * N_BLOCKS
    m_block, n_block = locate_tile(index, height, N_BLOCKS, group_m)
    rows = tl.sum(tl.where(chosen, starts, 0)) + m_block * BLOCK_M + tl.arange(0, BLOCK_M)
    row_valid = (rows < tl.sum(tl.where(chosen, ends, 0)))[:, None]
    return expert, rows.to(tl.int64)[:, None], row_valid, n_block


@triton.jit(do_not_specialize=["experts", "capacity", "group_m"])
def grouped_gemm(  # type: ignore[no-untyped-def]
    source,
    weights,
    scales,
    biases,
    target,
    partials,
    counts,
    experts,
    capacity,
    group_m,
    K: tl.constexpr,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr,
    GATED: tl.constexpr,
    DECODER: tl.constexpr,
    SPLITS: tl.constexpr,
    JOIN: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """target = activation(source @ weights.T + biases), expert by expert.

    With split-K it runs twice: first to leave each split's accumulator in `partials`, then with
    JOIN to add them in order and finish.
    """
    MATRICES: tl.constexpr = 2 if GATED else 1  # in one expert's weights
    HEIGHT: tl.constexpr = MATRICES * N
    N_BLOCKS: tl.constexpr = (HEIGHT + BLOCK_N - 1) // BLOCK_N
    K_BLOCKS: tl.constexpr = (K + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)  # in each split
    PARTS: tl.constexpr = 1 if JOIN else SPLITS
    RAGGED: tl.constexpr = K % (BLOCK_K * SPLITS) != 0

    layout = lay_out_experts(counts, experts, capacity, EXPERT_SLOTS, BLOCK_M)
    _, _, _, heights, _ = layout
    tile_index, tiles = tl.program_id(0), tl.sum(heights) * N_BLOCKS * PARTS
    while tile_index < tiles:
        expert, rows, row_valid, n_block = find_tile(
            tile_index, layout, group_m, N_BLOCKS, PARTS, BLOCK_M
        )
        # A channel's gate and up are adjacent columns of the sums, so one thread has both.
        columns = (n_block * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
        column_valid = columns < HEIGHT
        weight_rows = expert.to(tl.int64) * HEIGHT + (columns % MATRICES * N + columns // MATRICES)
        split = tile_index % PARTS

        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if JOIN:
            for part in range(SPLITS):
                partial = partials + (rows * SPLITS + part) * HEIGHT + columns
                sums += tl.load(partial, mask=row_valid & column_valid, other=0.0)
        else:
            for k_block in range(K_BLOCKS):
                left, right = load_operands(
                    source,
                    rows,
                    row_valid,
                    weights,
                    scales,
                    weight_rows,
                    column_valid,
                    split * K_BLOCKS + k_block,
                    K,
                    BLOCK_K,
                    RAGGED,
                    DECODER,
                )
                sums = tl.dot(left, right, sums, input_precision="ieee")

        if PARTS > 1:
            partial = partials + (rows * SPLITS + split) * HEIGHT + columns
            tl.store(partial, sums, mask=row_valid & column_valid)
        else:
            if DECODER == "e4m3":
                sums *= tl.load(scales + weight_rows, mask=column_valid)
            if biases is not None:
                sums += tl.load(biases + weight_rows, mask=column_valid).to(tl.float32)
            gate, up = sums.reshape(BLOCK_M, BLOCK_N // 2, 2).split() if GATED else (sums, sums)
            result = activate(gate, up, ACTIVATION, ALPHA, BETA, LIMIT, UP_LIMIT)
            channels = (n_block * (BLOCK_N // MATRICES) + tl.arange(0, BLOCK_N // MATRICES))[
                None, :
            ]
            result = result.to(target.dtype.element_ty)
            tl.store(target + rows * N + channels, result, mask=row_valid & (channels < N))
        tile_index += tl.num_programs(0)


class Tiling(NamedTuple):
    """Each fits the 99 KiB of shared memory that the smallest supported GPUs give a block."""

    block_m: int
    block_n: int  # weight rows, gate and up together
    block_k: int
    warps: int
    stages: int
    ctas_per_sm: int


FP32 = Tiling(block_m=32, block_n=64, block_k=32, warps=4, stages=2, ctas_per_sm=4)
# The scales of 4-bit weights lie in twos, so a step takes at least two groups.
FP32_4BIT = Tiling(16, block_n=32, block_k=2 * packing.GROUP, warps=4, stages=2, ctas_per_sm=2)
FEW_ROWS = Tiling(block_m=16, block_n=64, block_k=128, warps=4, stages=4, ctas_per_sm=3)
SOME_ROWS = Tiling(block_m=64, block_n=128, block_k=64, warps=4, stages=4, ctas_per_sm=2)
MANY_ROWS = Tiling(block_m=128, block_n=128, block_k=64, warps=8, stages=3, ctas_per_sm=2)


def choose_tiling(problem: Problem) -> Tiling:
    if problem.x.dtype == torch.float32:
        return FP32_4BIT if problem.format.packed > 1 else FP32
    if problem.batch_invariant:
        return SOME_ROWS
    # The host knows only the room for rows, which is often several times their number.
    room = problem.x.shape[0] // problem.counts.shape[0]
    return FEW_ROWS if room <= 64 else SOME_ROWS if room <= 512 else MANY_ROWS


def expert_slots(experts: int) -> int:
    return max(32, 1 << (experts - 1).bit_length())


def constants(
    k: int,
    width: int,
    activation: str | Activation | None,
    experts: int,
    split_k: int,
    tiling: Tiling,
) -> dict[str, float | str]:
    """The kernel's compile-time arguments but DECODER and JOIN."""
    return activation_constants(activation) | {
        "K": k,
        "N": width,
        "SPLITS": min(split_k, -(-k // tiling.block_k)),
        "EXPERT_SLOTS": expert_slots(experts),
        "BLOCK_M": tiling.block_m,
        "BLOCK_N": tiling.block_n,
        "BLOCK_K": tiling.block_k,
    }


def _gemm(
    problem: Problem,
    source: Tensor,
    weights: Tensor,
    scales: Tensor | None,
    biases: Tensor | None,
    target: Tensor,
    activation: str | Activation | None,
) -> None:
    tiling = choose_tiling(problem)
    capacity, width = target.shape
    (experts, height, _), k = weights.shape, source.shape[1]
    decoder = DECODERS[problem.format]
    fixed = constants(k, width, activation, experts, problem.split_k or 1, tiling)
    splits = int(fixed["SPLITS"])
    partials = None
    if splits > 1:
        partials = source.new_empty((capacity, splits, height), dtype=torch.float32)
    # Without a GPU this is Triton's interpreter, which the tests use.
    blocks = tiling.ctas_per_sm * (jit.sm_count(source.device) if source.is_cuda else 1)
    for join in (False, True) if splits > 1 else (False,):
        run_kernel(
            grouped_gemm,
            (blocks,),
            source,
            as_loaded(weights, decoder),
            as_loaded(scales, decoder),
            biases,
            target,
            partials,
            problem.counts,
            experts,
            capacity,
            TILE_ORDERS[problem.tile_order or "grouped"],
            DECODER=decoder,
            JOIN=join,
            **fixed,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def run(problem: Problem) -> None:
    x, w = problem.x, problem.weights
    activated = x.new_empty((x.shape[0], w.sizes[2]))
    with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
        _gemm(
            problem, x, w.gate_up, w.gate_up_scales, w.gate_up_bias, activated, problem.activation
        )
        _gemm(problem, activated, w.down, w.down_scales, w.down_bias, problem.out, None)
