"""The batch-invariant router GEMM on a GPU: one tile shape, each sum in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def tile_for(dtype: torch.dtype) -> dict[str, int]:
    """An fp32 K block is unrolled into scalar instructions, so a long one compiles slowly."""
    return {"BLOCK_M": 32, "BLOCK_N": 32, "BLOCK_K": 16 if dtype == torch.float32 else 128}


# Triton would otherwise compile a kernel of its own for one token, and for multiples of 16.
@triton.jit(do_not_specialize=["tokens"])
def project_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    tokens: tl.int32,
    E: tl.constexpr,
    H: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    expert = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, H, BLOCK_K):
        along = (start + tl.arange(0, BLOCK_K))[None, :]
        down = (start + tl.arange(0, BLOCK_K))[:, None]
        rows = tl.load(x + token * H + along, (token < tokens) & (along < H), 0.0)
        columns = tl.load(weight + expert * H + down, (expert < E) & (down < H), 0.0)
        total = tl.dot(rows, columns, total, input_precision="ieee")
    tl.store(logits + token * E + expert, total, (token < tokens) & (expert < E))


def project_in_order(x: Tensor, weight: Tensor, logits: Tensor) -> None:
    if x.data_ptr() % 16:
        x = x.clone()  # another alignment would be another kernel
    tile = tile_for(x.dtype)
    grid = (triton.cdiv(len(x), tile["BLOCK_M"]), triton.cdiv(len(weight), tile["BLOCK_N"]))
    with torch.cuda.device(x.device):
        project_kernel[grid](x, weight, logits, len(x), *weight.shape, **tile)
