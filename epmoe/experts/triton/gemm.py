"""The grouped GEMMs in Triton: for fp32, and for every GPU other than Hopper."""

import contextlib
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe import jit
from epmoe.experts.problem import TILE_ORDERS, Problem, is_gated


@triton.jit
def locate_tile(index, height, COLUMNS: tl.constexpr, band):  # type: ignore[no-untyped-def]
    """The row tile and column of an expert's tile number `index`, of `height` times `COLUMNS`."""
    full_band = tl.minimum(band, height)
    band_top = index // (full_band * COLUMNS) * full_band
    band_height = tl.minimum(full_band, height - band_top)
    in_band = index - band_top * COLUMNS
    return band_top + in_band % band_height, in_band // band_height


@triton.jit
def lay_out_experts(  # type: ignore[no-untyped-def]
    counts, experts, capacity, EXPERT_SLOTS: tl.constexpr, TILE_ROWS: tl.constexpr
):
    """For each slot: its number, its first and end row, its row tiles and their running sum."""
    slots = tl.arange(0, EXPERT_SLOTS)
    asked = tl.maximum(tl.load(counts + slots, mask=slots < experts, other=0), 0).to(tl.int64)
    asked_ends = tl.cumsum(asked, 0)
    ends = tl.minimum(asked_ends, capacity).to(tl.int32)
    starts = tl.minimum(asked_ends - asked, capacity).to(tl.int32)
    heights = tl.cdiv(ends - starts, TILE_ROWS)
    return slots, starts, ends, heights, tl.cumsum(heights, 0)


@triton.jit
def find_tile(  # type: ignore[no-untyped-def]
    ticket, layout, band, COLUMNS: tl.constexpr, PARTS: tl.constexpr, TILE_ROWS: tl.constexpr
):
    """The expert, the rows, which of them are its own, and the column. A tile has PARTS tickets."""
    slots, starts, ends, heights, height_ends = layout
    expert = tl.sum((height_ends <= ticket // (COLUMNS * PARTS)).to(tl.int32))
    chosen = slots == expert
    height = tl.sum(tl.where(chosen, heights, 0))
    index = ticket // PARTS - (tl.sum(tl.where(chosen, height_ends, 0)) - height) * COLUMNS
    row_tile, column = locate_tile(index, height, COLUMNS, band)
    rows = tl.sum(tl.where(chosen, starts, 0)) + row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    row_valid = (rows < tl.sum(tl.where(chosen, ends, 0)))[:, None]
    return expert, rows.to(tl.int64)[:, None], row_valid, column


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


@triton.jit(do_not_specialize=["experts", "capacity", "band"])
def grouped_gemm(  # type: ignore[no-untyped-def]
    source,
    weights,
    biases,
    target,
    partials,
    counts,
    experts,
    capacity,
    band,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SPLITS: tl.constexpr,
    JOIN: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    STEP: tl.constexpr,
):
    """target = activation(source @ weights.T + biases), expert by expert.

    With split-K it runs twice: first to leave each split's sums in `partials`, then with JOIN to
    add them in order and finish.
    """
    COLUMNS: tl.constexpr = (WIDTH + TILE_WIDTH - 1) // TILE_WIDTH
    STEPS: tl.constexpr = (DEPTH + STEP * SPLITS - 1) // (STEP * SPLITS)  # in each split
    HEIGHT: tl.constexpr = 2 * WIDTH if GATED else WIDTH  # of one expert's weights
    PARTS: tl.constexpr = 1 if JOIN else SPLITS

    layout = lay_out_experts(counts, experts, capacity, EXPERT_SLOTS, TILE_ROWS)
    _, _, _, heights, _ = layout
    ticket, tickets = tl.program_id(0), tl.sum(heights) * COLUMNS * PARTS
    while ticket < tickets:
        expert, rows, row_valid, column = find_tile(ticket, layout, band, COLUMNS, PARTS, TILE_ROWS)
        channels = (column * TILE_WIDTH + tl.arange(0, TILE_WIDTH))[None, :]
        channel_valid = channels < WIDTH
        valid = row_valid & channel_valid
        weight_rows = expert.to(tl.int64) * HEIGHT + channels
        split = ticket % PARTS

        gate = tl.zeros((TILE_ROWS, TILE_WIDTH), tl.float32)
        up = tl.zeros((TILE_ROWS, TILE_WIDTH), tl.float32)
        if JOIN:
            for part in range(SPLITS):
                sums = partials + (rows * SPLITS + part) * HEIGHT + channels
                gate += tl.load(sums, mask=valid, other=0.0)
                if GATED:
                    up += tl.load(sums + WIDTH, mask=valid, other=0.0)
        else:
            for step in range(STEPS):
                k = (split * STEPS + step) * STEP + tl.arange(0, STEP)
                left_valid, right_valid = row_valid, channel_valid
                if DEPTH % (STEP * SPLITS):
                    left_valid &= k[None, :] < DEPTH
                    right_valid &= k[:, None] < DEPTH
                left = tl.load(source + rows * DEPTH + k[None, :], mask=left_valid, other=0.0)
                right = weights + weight_rows * DEPTH + k[:, None]
                gate_weights = tl.load(right, mask=right_valid, other=0.0)
                gate = tl.dot(left, gate_weights, gate, input_precision="ieee")
                if GATED:
                    up_weights = tl.load(right + WIDTH * DEPTH, mask=right_valid, other=0.0)
                    up = tl.dot(left, up_weights, up, input_precision="ieee")

        if PARTS > 1:
            sums = partials + (rows * SPLITS + split) * HEIGHT + channels
            tl.store(sums, gate, mask=valid)
            if GATED:
                tl.store(sums + WIDTH, up, mask=valid)
        else:
            if biases is not None:
                gate += tl.load(biases + weight_rows, mask=channel_valid).to(tl.float32)
                if GATED:
                    up += tl.load(biases + weight_rows + WIDTH, mask=channel_valid).to(tl.float32)
            result = activate(gate, up, ACTIVATION).to(target.dtype.element_ty)
            tl.store(target + rows * WIDTH + channels, result, mask=valid)
        ticket += tl.num_programs(0)


class Tiling(NamedTuple):
    """Each fits the 99 KiB of shared memory that the smallest supported GPUs give a block."""

    rows: int
    weight_rows: int
    step: int
    warps: int
    stages: int
    blocks_per_sm: int


FP32 = Tiling(rows=32, weight_rows=64, step=32, warps=4, stages=2, blocks_per_sm=4)
FEW_ROWS = Tiling(rows=16, weight_rows=64, step=128, warps=4, stages=4, blocks_per_sm=3)
SOME_ROWS = Tiling(rows=64, weight_rows=128, step=64, warps=4, stages=4, blocks_per_sm=2)
MANY_ROWS = Tiling(rows=128, weight_rows=128, step=64, warps=8, stages=3, blocks_per_sm=2)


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
    depth: int, width: int, activation: str, experts: int, split_k: int, tiling: Tiling
) -> dict[str, int | str]:
    """The kernel's compile-time arguments but JOIN. The second GEMM's activation is "none"."""
    gated = activation != "none" and is_gated(activation)
    return {
        "DEPTH": depth,
        "WIDTH": width,
        "ACTIVATION": activation,
        "GATED": gated,
        "SPLITS": min(split_k, -(-depth // tiling.step)),
        "EXPERT_SLOTS": expert_slots(experts),
        "TILE_ROWS": tiling.rows,
        "TILE_WIDTH": tiling.weight_rows // (2 if gated else 1),
        "STEP": tiling.step,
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
    experts, height, depth = weights.shape
    fixed = constants(depth, width, activation, experts, problem.split_k or 1, tiling)
    splits = int(fixed["SPLITS"])
    partials = None
    if splits > 1:
        partials = source.new_empty((capacity, splits, height), dtype=torch.float32)
    # Without a GPU this is Triton's interpreter, which the tests use.
    blocks = tiling.blocks_per_sm * (jit.sm_count(source.device) if source.is_cuda else 1)
    for join in (False, True) if splits > 1 else (False,):
        grouped_gemm[(blocks,)](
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
    x = problem.x
    inner = x.new_empty((x.shape[0], problem.down.shape[2]))
    with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
        _gemm(problem, x, problem.gate_up, problem.gate_up_bias, inner, problem.activation)
        _gemm(problem, inner, problem.down, problem.down_bias, problem.out, "none")
