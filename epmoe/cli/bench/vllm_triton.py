"""vLLM's Triton kernel for a grouped GEMM, and the tile shapes that it is given."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

VLLM_KERNEL = "vllm.model_executor.layers.fused_moe.fused_moe"


class Tiles(NamedTuple):
    """One setting of the kernel."""

    m: int
    n: int
    k: int
    group: int
    warps: int
    stages: int


# By the most rows an expert has on average: shapes like those of vLLM's own Hopper tables.
_TILES = {
    12: [
        Tiles(16, 32, 64, 1, 4, 4),
        Tiles(16, 64, 128, 1, 4, 3),
        Tiles(16, 64, 128, 1, 4, 5),
        Tiles(16, 64, 256, 1, 4, 2),
        Tiles(16, 128, 128, 1, 8, 3),
        Tiles(16, 256, 128, 1, 8, 2),
    ],
    96: [
        Tiles(32, 256, 128, 1, 8, 3),
        Tiles(64, 64, 128, 1, 4, 4),
        Tiles(64, 128, 64, 1, 4, 3),
        Tiles(64, 128, 64, 1, 4, 4),
        Tiles(128, 128, 64, 1, 8, 3),
        Tiles(128, 256, 64, 1, 8, 4),
    ],
    torch.inf: [Tiles(128, 256, 64, 1, 8, 4), Tiles(128, 256, 64, 16, 8, 4)],
}


def tile_shapes(mean_rows: int) -> list[Tiles]:
    return next(shapes for most, shapes in _TILES.items() if mean_rows <= most)


class Blocks(NamedTuple):
    """Pairs in blocks of one expert each, as `moe_align_block_size` gives them."""

    pairs: Tensor | None  # of each place; None where each pair is a block of its own
    experts: Tensor  # of each block
    used: Tensor  # the number of places in use


def grouped_gemm(
    module: Any,
    tiles: Tiles,
    blocks: Blocks,
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    top_k: int = 1,
    factors: Tensor | None = None,
) -> Tensor:
    """Row p of `out` is pair p's expert on row `p // top_k` of `x`, times `factors[p]`."""
    _, n, k = weights.shape
    quantised = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16")
    unused = (*quantised, "per_channel_quant", "per_out_ch_quant", "HAS_BIAS", "SWAP_AB")
    constants = {
        **dict.fromkeys(unused, False),
        "naive_block_assignment": blocks.pairs is None,
        "MUL_ROUTED_WEIGHT": factors is not None,
        **{"group_n": 0, "group_k": 0, "top_k": top_k, "compute_type": module.tl.bfloat16},
        **{"BLOCK_SIZE_M": tiles.m, "BLOCK_SIZE_N": tiles.n, "BLOCK_SIZE_K": tiles.k},
        **{"GROUP_SIZE_M": tiles.group, "SPLIT_K": 1},
        **{"num_warps": tiles.warps, "num_stages": tiles.stages},
    }
    pointers = (x, weights, None, out, None, None, None, factors, *blocks, None)
    strides = (k, 1, n * k, 1, k, n, 1, *[0] * 7)  # the last are for scales and biases
    launch = module.fused_moe_kernel[(len(blocks.experts) * -(-n // tiles.n),)]
    launch(*pointers, n, k, len(blocks.experts) * tiles.m, len(out), *strides, **constants)
    return out
