"""The router's GEMM in Triton, for the cases in which cuBLAS would not give the same bits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.experts.triton import run_kernel

_LEAST_SPAN = 256  # of H, in a split; a multiple of every BLOCK_K


def tile_for(native: bool, batch_invariant: bool) -> dict[str, Any]:
    """`native` is for 16-bit operands of one dtype. Others are multiplied in fp32.

    Three TF32 products are about as exact as one in fp32, and run on the tensor cores. An invariant
    fp32 K block is unrolled into scalar instructions, so a long one compiles slowly. Without
    split-K, only small tiles spread few tokens over several SMs.
    """
    side, depth = (32, 128 if native else 16) if batch_invariant else (64, 64 if native else 32)
    precision = "ieee" if native or batch_invariant else "tf32x3"
    sizes = {"BLOCK_M": side, "BLOCK_N": side, "BLOCK_K": depth}
    return {**sizes, "NATIVE": native, "PRECISION": precision}


# Triton would otherwise compile a kernel of its own for one, and for multiples of 16.
@triton.jit(do_not_specialize=["tokens", "k_blocks"])
def project_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    tokens: tl.int32,
    k_blocks: tl.int32,
    E: tl.constexpr,
    H: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NATIVE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`sums` is [splits, T, E]. Each split sums its `k_blocks` in one pass."""
    token = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    expert = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    split = tl.program_id(2)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k_block in range(k_blocks):
        k = (split * k_blocks + k_block) * BLOCK_K + tl.arange(0, BLOCK_K)
        along, down = k[None, :], k[:, None]
        rows = tl.load(x + token * H + along, (token < tokens) & (along < H), 0.0)
        columns = tl.load(weight + expert * H + down, (expert < E) & (down < H), 0.0)
        if not NATIVE:
            rows, columns = rows.to(tl.float32), columns.to(tl.float32)
        total = tl.dot(rows, columns, total, input_precision=PRECISION)
    place = (split.to(tl.int64) * tokens + token) * E + expert
    tl.store(sums + place, total, (token < tokens) & (expert < E))


def project_in_order(x: Tensor, weight: Tensor, batch_invariant: bool, sms: int) -> Tensor:
    """fp32 `[T, E]`, on the current device. One compiled kernel serves every T."""
    x, weight = x.contiguous(), weight.contiguous()
    if x.data_ptr() % 16:
        x = x.clone()  # another alignment would be another kernel
    tile = tile_for(x.dtype == weight.dtype != torch.float32, batch_invariant)
    tokens, (experts, hidden) = len(x), weight.shape
    grid = triton.cdiv(tokens, tile["BLOCK_M"]), triton.cdiv(experts, tile["BLOCK_N"])
    wanted = 1 if batch_invariant else triton.cdiv(4 * sms, grid[0] * grid[1])
    span = triton.cdiv(hidden, wanted * _LEAST_SPAN) * _LEAST_SPAN
    splits, k_blocks = triton.cdiv(hidden, span), triton.cdiv(min(span, hidden), tile["BLOCK_K"])
    sums = x.new_empty((splits, tokens, experts), dtype=torch.float32)
    arguments = x, weight, sums, tokens, k_blocks, experts, hidden
    run_kernel(project_kernel, (*grid, splits), *arguments, **tile)
    return sums[0] if splits == 1 else sums.sum(0)
