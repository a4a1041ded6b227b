"""The grouped GEMMs in Triton for FP8 weights, on any GPU.

A tile is one block of weight scales wide and a step is one block deep, so a step's product takes
one factor for the weights and one for each row. The first GEMM's tile is also one group of the
second GEMM's rows, which lets its epilogue quantise them. Tensors are passed as bytes, because
Triton has no e4m3 type on Ampere.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe import jit
from epmoe.config import FP8, FP8_GROUP, fp8_groups
from epmoe.experts.problem import TILE_ORDERS, Problem, is_gated
from epmoe.experts.triton.gemm import Tiling, activate, expert_slots, find_tile, lay_out_experts

GROUP = tl.constexpr(FP8_GROUP)


@triton.jit
def _to_e4m3(values):  # type: ignore[no-untyped-def]
    """The codes of rows of one group each, and their scales: the same bits as dispatch gives."""
    # Magnitudes compare as integers, which keeps a NaN where a maximum of floats would drop it.
    peaks = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    peaks = peaks.to(tl.float32, bitcast=True)
    peaks = tl.where(peaks < 1e-10, 1e-10, peaks)
    limits = tl.full(peaks.shape, 448.0, tl.float32)
    scaled = values * tl.div_rn(limits, peaks)
    magnitudes = tl.minimum(tl.abs(scaled), 448.0)
    bits = magnitudes.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # Floats from 2^14 on lie 2^-9 apart, as e4m3's subnormals do, so the sum rounds to a code.
    subnormal = (magnitudes + 16384.0).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(magnitudes < 0.015625, subnormal, normal)
    codes |= scaled.to(tl.int32, bitcast=True) >> 24 & 0x80
    return tl.where(scaled == scaled, codes, 0x7F).to(tl.uint8), tl.div_rn(peaks, limits)


@triton.jit
def _operand(codes, NATIVE: tl.constexpr):  # type: ignore[no-untyped-def]
    """e4m3 codes in a type that this GPU's tensor cores take. fp16 holds every value exactly."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True)
    else:
        wide = codes.to(tl.uint16)
        bits = tl.where(wide & 0x7F == 0x7F, 0x7E00, (wide & 0x80) << 8 | (wide & 0x7F) << 7)
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0  # the exponents' biases
    return values


@triton.jit(do_not_specialize=["experts", "capacity"])
def quantize_rows(  # type: ignore[no-untyped-def]
    source,
    target,
    target_scales,
    counts,
    experts,
    capacity,
    WIDTH: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    """The experts' rows only, which are often far fewer than there is room for."""
    COLUMNS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    _, _, ends, _, _ = lay_out_experts(counts, experts, capacity, EXPERT_SLOTS, TILE_ROWS)
    end = tl.max(ends)
    ticket, tickets = tl.program_id(0), tl.cdiv(end, TILE_ROWS) * COLUMNS
    while ticket < tickets:
        rows = (ticket // COLUMNS * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        channels = (ticket % COLUMNS * GROUP + tl.arange(0, GROUP))[None, :]
        valid = (rows < end) & (channels < WIDTH)
        values = tl.load(source + rows * WIDTH + channels, mask=valid, other=0.0)
        codes, scales = _to_e4m3(values.to(tl.float32))
        tl.store(target + rows * WIDTH + channels, codes, mask=valid)
        tl.store(target_scales + rows * COLUMNS + ticket % COLUMNS, scales, mask=rows < end)
        ticket += tl.num_programs(0)


@triton.jit(do_not_specialize=["experts", "capacity", "band"])
def grouped_gemm(  # type: ignore[no-untyped-def]
    source,
    weights,
    biases,
    target,
    source_scales,
    weight_scales,
    target_scales,
    counts,
    experts,
    capacity,
    band,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    NATIVE: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    """target = activation(source @ weights.T + biases), quantised if it has scales."""
    COLUMNS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    STEPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    MATRICES: tl.constexpr = 2 if GATED else 1  # in one expert's weights

    layout = lay_out_experts(counts, experts, capacity, EXPERT_SLOTS, TILE_ROWS)
    _, _, _, heights, _ = layout
    ticket, tickets = tl.program_id(0), tl.sum(heights) * COLUMNS
    while ticket < tickets:
        expert, rows, row_valid, column = find_tile(ticket, layout, band, COLUMNS, 1, TILE_ROWS)
        channels = (column * GROUP + tl.arange(0, GROUP))[None, :]
        channel_valid = channels < WIDTH
        weight_rows = expert.to(tl.int64) * (MATRICES * WIDTH) + channels
        blocks = weight_scales + (expert.to(tl.int64) * (MATRICES * COLUMNS) + column) * STEPS

        gate = tl.zeros((TILE_ROWS, GROUP), tl.float32)
        up = tl.zeros((TILE_ROWS, GROUP), tl.float32)
        for step in range(STEPS):
            k = step * GROUP + tl.arange(0, GROUP)
            left_valid, right_valid = row_valid, channel_valid
            if STEPS * GROUP > DEPTH:
                left_valid &= k[None, :] < DEPTH
                right_valid &= k[:, None] < DEPTH
            left = tl.load(source + rows * DEPTH + k[None, :], mask=left_valid, other=0)
            left = _operand(left, NATIVE)
            row_scales = tl.load(source_scales + rows * STEPS + step, mask=row_valid, other=0.0)
            right = weights + weight_rows * DEPTH + k[:, None]
            product = tl.dot(left, _operand(tl.load(right, mask=right_valid, other=0), NATIVE))
            gate += product * (row_scales * tl.load(blocks + step))
            if GATED:
                right += WIDTH * DEPTH
                product = tl.dot(left, _operand(tl.load(right, mask=right_valid, other=0), NATIVE))
                up += product * (row_scales * tl.load(blocks + COLUMNS * STEPS + step))

        if biases is not None:
            gate += tl.load(biases + weight_rows, mask=channel_valid).to(tl.float32)
            if GATED:
                up += tl.load(biases + weight_rows + WIDTH, mask=channel_valid).to(tl.float32)
        values = activate(gate, up, ACTIVATION)
        if target_scales is None:
            result = values.to(target.dtype.element_ty)
        else:
            result, scales = _to_e4m3(tl.where(channel_valid, values, 0.0))
            tl.store(target_scales + rows * COLUMNS + column, scales, mask=row_valid)
        tl.store(target + rows * WIDTH + channels, result, mask=row_valid & channel_valid)
        ticket += tl.num_programs(0)


FEW_ROWS = Tiling(16, weight_rows=FP8_GROUP, step=FP8_GROUP, warps=4, stages=2, blocks_per_sm=2)
MANY_ROWS = Tiling(64, weight_rows=FP8_GROUP, step=FP8_GROUP, warps=8, stages=2, blocks_per_sm=1)
QUANTIZED_AT_ONCE = 16  # rows


def multiplies_fp8(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 9)


def constants(
    depth: int, width: int, activation: str, experts: int, native: bool, tiling: Tiling
) -> dict[str, int | str]:
    """The GEMM's compile-time arguments. The second GEMM's activation is "none"."""
    return {
        "DEPTH": depth,
        "WIDTH": width,
        "ACTIVATION": activation,
        "GATED": activation != "none" and is_gated(activation),
        "NATIVE": native,
        "EXPERT_SLOTS": expert_slots(experts),
        "TILE_ROWS": tiling.rows,
    }


def _new_rows(like: Tensor, width: int) -> tuple[Tensor, Tensor]:
    codes = like.new_empty((len(like), width), dtype=torch.uint8)
    return codes, like.new_empty((len(like), fp8_groups(width)), dtype=torch.float32)


def quantized_rows(x: Tensor, counts: Tensor, sms: int) -> tuple[Tensor, Tensor]:
    """The codes and scales of the experts' rows."""
    (capacity, hidden), experts = x.shape, len(counts)
    rows = _new_rows(x, hidden)
    quantize_rows[(8 * sms,)](
        x, *rows, counts, experts, capacity, hidden, expert_slots(experts), QUANTIZED_AT_ONCE
    )
    return rows


def launch(problem: Problem, sms: int, native: bool) -> None:
    x, counts, capacity = problem.x, problem.counts, len(problem.x)
    experts, _, inner = problem.down.shape
    few = capacity // experts <= 64 and not problem.batch_invariant
    tiling, band = FEW_ROWS if few else MANY_ROWS, TILE_ORDERS[problem.tile_order or "grouped"]

    def gemm(
        source: tuple[Tensor, Tensor | None],
        weights: tuple[Tensor, Tensor | None],
        biases: Tensor | None,
        target: tuple[Tensor, Tensor | None],
        activation: str,
    ) -> None:
        depth, width = source[0].shape[1], target[0].shape[1]
        grouped_gemm[(tiling.blocks_per_sm * sms,)](
            *(source[0].view(torch.uint8), weights[0].view(torch.uint8), biases, target[0]),
            *(source[1], weights[1], target[1]),
            *(counts, experts, capacity, band),
            **constants(depth, width, activation, experts, native, tiling),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    rows = (x, problem.scales.x) if x.dtype == FP8 else quantized_rows(x, counts, sms)
    activated = _new_rows(x, inner)
    first, second = (problem.gate_up, problem.scales.gate_up), (problem.down, problem.scales.down)
    gemm(rows, first, problem.gate_up_bias, activated, problem.activation)
    gemm(activated, second, problem.down_bias, (problem.out, None), "none")


def run(problem: Problem) -> None:
    device = problem.x.device
    with torch.cuda.device(device):
        launch(problem, jit.sm_count(device), multiplies_fp8(device))
