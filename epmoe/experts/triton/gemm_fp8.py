"""The grouped GEMMs in Triton for FP8 weights and FP8 rows, on any GPU.

A tile is one block of weight scales wide and BLOCK_K is one block deep, so each product takes
one factor for the weights and one for each row; a scale for each channel goes on the sum instead.
The first GEMM's tile is also one group of the second GEMM's rows, which lets its epilogue quantise
them. Tensors are passed as bytes, because Triton has no e4m3 type on Ampere.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe import jit
from epmoe.activations import Activation
from epmoe.config import FP8, FP8_GROUP, fp8_groups
from epmoe.experts.problem import TILE_ORDERS, Problem
from epmoe.experts.triton import run_kernel
from epmoe.experts.triton.activation import activate, activation_constants
from epmoe.experts.triton.gemm import (
    Tiling,
    expert_slots,
    find_tile,
    lay_out_experts,
)
from epmoe.formats import BLOCK_FP8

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
    N: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """The experts' rows only, which are often far fewer than there is room for."""
    N_BLOCKS: tl.constexpr = (N + GROUP - 1) // GROUP
    _, _, ends, _, _ = lay_out_experts(counts, experts, capacity, EXPERT_SLOTS, BLOCK_M)
    end = tl.max(ends)
    tile_index, tiles = tl.program_id(0), tl.cdiv(end, BLOCK_M) * N_BLOCKS
    while tile_index < tiles:
        rows = (tile_index // N_BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        channels = (tile_index % N_BLOCKS * GROUP + tl.arange(0, GROUP))[None, :]
        valid = (rows < end) & (channels < N)
        values = tl.load(source + rows * N + channels, mask=valid, other=0.0)
        codes, scales = _to_e4m3(values.to(tl.float32))
        tl.store(target + rows * N + channels, codes, mask=valid)
        tl.store(target_scales + rows * N_BLOCKS + tile_index % N_BLOCKS, scales, mask=rows < end)
        tile_index += tl.num_programs(0)


@triton.jit(do_not_specialize=["experts", "capacity", "group_m"])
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
    group_m,
    K: tl.constexpr,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr,
    GATED: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    NATIVE: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """target = activation(source @ weights.T + biases), quantised if it has scales."""
    N_BLOCKS: tl.constexpr = (N + GROUP - 1) // GROUP
    K_BLOCKS: tl.constexpr = (K + GROUP - 1) // GROUP
    MATRICES: tl.constexpr = 2 if GATED else 1  # in one expert's weights

    layout = lay_out_experts(counts, experts, capacity, EXPERT_SLOTS, BLOCK_M)
    _, _, _, heights, _ = layout
    tile_index, tiles = tl.program_id(0), tl.sum(heights) * N_BLOCKS
    while tile_index < tiles:
        expert, rows, row_valid, n_block = find_tile(
            tile_index, layout, group_m, N_BLOCKS, 1, BLOCK_M
        )
        channels = (n_block * GROUP + tl.arange(0, GROUP))[None, :]
        channel_valid = channels < N
        weight_rows = expert.to(tl.int64) * (MATRICES * N) + channels
        blocks = weight_scales + (expert.to(tl.int64) * (MATRICES * N_BLOCKS) + n_block) * K_BLOCKS

        gate = tl.zeros((BLOCK_M, GROUP), tl.float32)
        up = tl.zeros((BLOCK_M, GROUP), tl.float32)
        for k_block in range(K_BLOCKS):
            k = k_block * GROUP + tl.arange(0, GROUP)
            left_valid, right_valid = row_valid, channel_valid
            if K_BLOCKS * GROUP > K:
                left_valid &= k[None, :] < K
                right_valid &= k[:, None] < K
            left = tl.load(source + rows * K + k[None, :], mask=left_valid, other=0)
            left = _operand(left, NATIVE)
            row_scales = tl.load(
                source_scales + rows * K_BLOCKS + k_block, mask=row_valid, other=0.0
            )
            right = weights + weight_rows * K + k[:, None]
            product = tl.dot(left, _operand(tl.load(right, mask=right_valid, other=0), NATIVE))
            gate += product * (
                row_scales if PER_CHANNEL else row_scales * tl.load(blocks + k_block)
            )
            if GATED:
                right += N * K
                product = tl.dot(left, _operand(tl.load(right, mask=right_valid, other=0), NATIVE))
                block = blocks + N_BLOCKS * K_BLOCKS + k_block
                up += product * (row_scales if PER_CHANNEL else row_scales * tl.load(block))

        if PER_CHANNEL:
            gate *= tl.load(weight_scales + weight_rows, mask=channel_valid)
            if GATED:
                up *= tl.load(weight_scales + weight_rows + N, mask=channel_valid)
        if biases is not None:
            gate += tl.load(biases + weight_rows, mask=channel_valid).to(tl.float32)
            if GATED:
                up += tl.load(biases + weight_rows + N, mask=channel_valid).to(tl.float32)
        values = activate(gate, up, ACTIVATION, ALPHA, BETA, LIMIT, UP_LIMIT)
        if target_scales is None:
            result = values.to(target.dtype.element_ty)
        else:
            result, scales = _to_e4m3(tl.where(channel_valid, values, 0.0))
            tl.store(target_scales + rows * N_BLOCKS + n_block, scales, mask=row_valid)
        tl.store(target + rows * N + channels, result, mask=row_valid & channel_valid)
        tile_index += tl.num_programs(0)


FEW_ROWS = Tiling(16, block_n=FP8_GROUP, block_k=FP8_GROUP, warps=4, stages=2, ctas_per_sm=2)
MANY_ROWS = Tiling(64, block_n=FP8_GROUP, block_k=FP8_GROUP, warps=8, stages=2, ctas_per_sm=1)
QUANTIZED_AT_ONCE = 16  # rows


def multiplies_fp8(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 9)


def constants(
    k: int,
    width: int,
    activation: str | Activation | None,
    experts: int,
    native: bool,
    tiling: Tiling,
) -> dict[str, float | str]:
    """The GEMM's compile-time arguments but PER_CHANNEL."""
    return activation_constants(activation) | {
        "K": k,
        "N": width,
        "NATIVE": native,
        "EXPERT_SLOTS": expert_slots(experts),
        "BLOCK_M": tiling.block_m,
    }


def _new_rows(like: Tensor, width: int) -> tuple[Tensor, Tensor]:
    codes = like.new_empty((len(like), width), dtype=torch.uint8)
    return codes, like.new_empty((len(like), fp8_groups(width)), dtype=torch.float32)


def quantized_rows(x: Tensor, counts: Tensor, sms: int) -> tuple[Tensor, Tensor]:
    """The codes and scales of the experts' rows."""
    (capacity, hidden), experts = x.shape, len(counts)
    rows = _new_rows(x, hidden)
    sizes = experts, capacity, hidden, expert_slots(experts), QUANTIZED_AT_ONCE
    run_kernel(quantize_rows, (8 * sms,), x, *rows, counts, *sizes)
    return rows


def launch(problem: Problem, sms: int, native: bool) -> None:
    x, counts, capacity = problem.x, problem.counts, len(problem.x)
    w = problem.weights
    experts, _, intermediate = w.sizes
    few = capacity // experts <= 64 and not problem.batch_invariant
    tiling, group_m = FEW_ROWS if few else MANY_ROWS, TILE_ORDERS[problem.tile_order or "grouped"]

    def gemm(
        source: tuple[Tensor, Tensor | None],
        weights: tuple[Tensor, Tensor | None],
        biases: Tensor | None,
        target: tuple[Tensor, Tensor | None],
        activation: str | Activation | None,
    ) -> None:
        k, width = source[0].shape[1], target[0].shape[1]
        run_kernel(
            grouped_gemm,
            (tiling.ctas_per_sm * sms,),
            *(source[0].view(torch.uint8), weights[0].view(torch.uint8), biases, target[0]),
            *(source[1], weights[1], target[1]),
            *(counts, experts, capacity, group_m),
            **constants(k, width, activation, experts, native, tiling),
            PER_CHANNEL=problem.format is not BLOCK_FP8,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    rows = (x, problem.x_scales) if x.dtype == FP8 else quantized_rows(x, counts, sms)
    activated = _new_rows(x, intermediate)
    gemm(rows, (w.gate_up, w.gate_up_scales), w.gate_up_bias, activated, problem.activation)
    gemm(activated, (w.down, w.down_scales), w.down_bias, (problem.out, None), None)


def run(problem: Problem) -> None:
    device = problem.x.device
    with torch.cuda.device(device):
        launch(problem, jit.sm_count(device), multiplies_fp8(device))
