"""The grouped GEMMs in Triton: for fp32, and for every GPU other than Hopper."""

import contextlib
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe import jit
from epmoe.activations import is_gated
from epmoe.experts.problem import TILE_ORDERS, Problem
from epmoe.experts.triton import run_kernel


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


@triton.jit
def activate(gate, up, ACTIVATION: tl.constexpr):  # type: ignore[no-untyped-def]
    # Clamps are comparisons, which let a NaN through as PyTorch does.
    if ACTIVATION == "swiglu":
        gate = gate * tl.sigmoid(gate) * up
    elif ACTIVATION == "geglu":
        gate = gate * tl.sigmoid(gate * (1.5957691216 + 0.0713548163 * gate * gate)) * up
    elif ACTIVATION == "clamped_swiglu":
        gate = tl.where(gate > 7.0, 7.0, gate)
        up = tl.where(up > 7.0, 7.0, tl.where(up < -7.0, -7.0, up))
        gate = gate * tl.sigmoid(1.702 * gate) * (up + 1.0)
    elif ACTIVATION == "relu2":
        gate = tl.where(gate < 0.0, 0.0, gate * gate)
    return gate


@triton.jit(do_not_specialize=["experts", "capacity", "group_m"])
def grouped_gemm(  # type: ignore[no-untyped-def]
    source,
    weights,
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
    GATED: tl.constexpr,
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
    N_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    K_BLOCKS: tl.constexpr = (K + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)  # in each split
    HEIGHT: tl.constexpr = 2 * N if GATED else N  # of one expert's weights
    PARTS: tl.constexpr = 1 if JOIN else SPLITS

    layout = lay_out_experts(counts, experts, capacity, EXPERT_SLOTS, BLOCK_M)
    _, _, _, heights, _ = layout
    tile_index, tiles = tl.program_id(0), tl.sum(heights) * N_BLOCKS * PARTS
    while tile_index < tiles:
        expert, rows, row_valid, n_block = find_tile(
            tile_index, layout, group_m, N_BLOCKS, PARTS, BLOCK_M
        )
        channels = (n_block * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
        channel_valid = channels < N
        valid = row_valid & channel_valid
        weight_rows = expert.to(tl.int64) * HEIGHT + channels
        split = tile_index % PARTS

        gate = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if JOIN:
            for part in range(SPLITS):
                partial = partials + (rows * SPLITS + part) * HEIGHT + channels
                gate += tl.load(partial, mask=valid, other=0.0)
                if GATED:
                    up += tl.load(partial + N, mask=valid, other=0.0)
        else:
            for k_block in range(K_BLOCKS):
                k = (split * K_BLOCKS + k_block) * BLOCK_K + tl.arange(0, BLOCK_K)
                left_valid, right_valid = row_valid, channel_valid
                if K % (BLOCK_K * SPLITS):
                    left_valid &= k[None, :] < K
                    right_valid &= k[:, None] < K
                left = tl.load(source + rows * K + k[None, :], mask=left_valid, other=0.0)
                right = weights + weight_rows * K + k[:, None]
                gate_weights = tl.load(right, mask=right_valid, other=0.0)
                gate = tl.dot(left, gate_weights, gate, input_precision="ieee")
                if GATED:
                    up_weights = tl.load(right + N * K, mask=right_valid, other=0.0)
                    up = tl.dot(left, up_weights, up, input_precision="ieee")

        if PARTS > 1:
            partial = partials + (rows * SPLITS + split) * HEIGHT + channels
            tl.store(partial, gate, mask=valid)
            if GATED:
                tl.store(partial + N, up, mask=valid)
        else:
            if biases is not None:
                gate += tl.load(biases + weight_rows, mask=channel_valid).to(tl.float32)
                if GATED:
                    up += tl.load(biases + weight_rows + N, mask=channel_valid).to(tl.float32)
            result = activate(gate, up, ACTIVATION).to(target.dtype.element_ty)
            tl.store(target + rows * N + channels, result, mask=valid)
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
FEW_ROWS = Tiling(block_m=16, block_n=64, block_k=128, warps=4, stages=4, ctas_per_sm=3)
SOME_ROWS = Tiling(block_m=64, block_n=128, block_k=64, warps=4, stages=4, ctas_per_sm=2)
MANY_ROWS = Tiling(block_m=128, block_n=128, block_k=64, warps=8, stages=3, ctas_per_sm=2)


def choose_tiling(problem: Problem) -> Tiling:
    if problem.x.dtype == torch.float32:
        return FP32
    if problem.batch_invariant:
        return SOME_ROWS
    # The host knows only the room for rows, which is often several times their number.
    room = problem.x.shape[0] // problem.counts.shape[0]
    return FEW_ROWS if room <= 64 else SOME_ROWS if room <= 512 else MANY_ROWS


def expert_slots(experts: int) -> int:
    return max(32, 1 << (experts - 1).bit_length())


def constants(
    k: int, width: int, activation: str, experts: int, split_k: int, tiling: Tiling
) -> dict[str, int | str]:
    """The kernel's compile-time arguments but JOIN. The second GEMM's activation is "none"."""
    gated = activation != "none" and is_gated(activation)
    return {
        "K": k,
        "N": width,
        "ACTIVATION": activation,
        "GATED": gated,
        "SPLITS": min(split_k, -(-k // tiling.block_k)),
        "EXPERT_SLOTS": expert_slots(experts),
        "BLOCK_M": tiling.block_m,
        "BLOCK_N": tiling.block_n // (2 if gated else 1),
        "BLOCK_K": tiling.block_k,
    }


def _gemm(
    problem: Problem,
    source: Tensor,
    weights: Tensor,
    biases: Tensor | None,
    target: Tensor,
    activation: str,
) -> None:
    tiling = choose_tiling(problem)
    capacity, width = target.shape
    experts, height, k = weights.shape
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
            weights,
            biases,
            target,
            partials,
            problem.counts,
            experts,
            capacity,
            TILE_ORDERS[problem.tile_order or "grouped"],
            JOIN=join,
            **fixed,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def run(problem: Problem) -> None:
    x, w = problem.x, problem.weights
    intermediate = x.new_empty((x.shape[0], w.down.shape[2]))
    with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
        _gemm(problem, x, w.gate_up, w.gate_up_bias, intermediate, problem.activation)
        _gemm(problem, intermediate, w.down, w.down_bias, problem.out, "none")
