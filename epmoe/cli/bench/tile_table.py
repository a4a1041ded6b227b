"""The one launch before FlashInfer's CuTe-DSL GEMMs in a layer: it sorts pairs and zeroes sums.

FlashInfer's own `moe_sort` downloads headers when it is built, and zeroes in a second launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PAIRS_AT_ONCE = 1024


@triton.jit
def _sort(  # type: ignore[no-untyped-def]
    ids,
    tile_experts,
    tile_ends,
    listed,
    used,
    sums,
    total,
    values,
    ROWS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program lists one expert's pairs. Each counts all experts', so none waits for another."""
    expert, every, lanes = tl.program_id(0), tl.arange(0, BINS), tl.arange(0, BLOCK)
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(0, total, BLOCK):
        present = start + lanes < total
        counts += tl.histogram(tl.load(ids + start + lanes, mask=present, other=0), BINS)
    counts -= tl.where(every == 0, tl.cdiv(total, BLOCK) * BLOCK - total, 0)  # the masked lanes
    tiles = tl.cdiv(counts, ROWS)
    if expert == 0:
        tl.store(used, tl.sum(tiles))
    count = tl.sum(tl.where(every == expert, counts, 0))
    if count > 0:
        first = tl.sum(tl.where(every < expert, tiles, 0))
        end = first * ROWS
        for start in range(0, total, BLOCK):
            own = tl.load(ids + start + lanes, mask=start + lanes < total, other=-1) == expert
            tl.store(listed + end + tl.cumsum(own.to(tl.int32), 0) - 1, start + lanes, mask=own)
            end += tl.sum(own.to(tl.int32))
        for tile in range(first, tl.cdiv(end, ROWS)):
            tl.store(tile_experts + tile, expert)
            tl.store(tile_ends + tile, tl.minimum((tile + 1) * ROWS, end))
    wide = tl.arange(0, 2048)
    for start in range(expert * 2048, values, tl.num_programs(0) * 2048):
        tl.store(sums + start + wide, 0.0, mask=start + wide < values)


def sort_into_tiles(ids: Tensor, experts: int, rows: int, sums: Tensor) -> list[Tensor]:
    """The fields of a `TileTable` with `rows` places in a tile. `sums` is filled with zeros."""
    pairs = ids.numel()
    tiles = (pairs + min(experts, pairs) * (rows - 1)) // rows
    table = [ids.new_empty(size, dtype=torch.int32) for size in (tiles, tiles, tiles * rows, 1)]
    block = min(max(triton.next_power_of_2(pairs), 128), _PAIRS_AT_ONCE)
    bins = max(triton.next_power_of_2(experts), 32)
    _sort[(experts,)](ids, *table, sums, pairs, sums.numel(), rows, bins, block)
    return table
