"""The tilings of the fused layer's kernel, and the rule that picks one."""

from collections.abc import Callable

from epmoe.experts.sm90.shapes import (
    DECODING_FEW,
    DECODING_SOME,
    LARGE,
    LARGE_TOKENS_A,
    SMALL,
    SMALL_TOKENS_A,
    Shape,
    decoding_tiling,
)

# Gathered rows cannot be multicast, so none has a cluster. With two consumers an SM can read twice
# its share of HBM's bandwidth, which shortens the tail, when other CTAs have run out of tiles.
FEW_ROWS = SMALL._replace(block_m=64, block_n=128, consumers=2, lookahead=3)
SOME_ROWS = FEW_ROWS._replace(block_m=128, box_m=32)
MANY_ROWS = LARGE._replace(cluster=1)
MANY_TOKENS_A = LARGE_TOKENS_A._replace(cluster=1)
# Gathers each row half as often. A tile takes twice as long, so each SM must have many.
WIDE = SOME_ROWS._replace(block_n=256, consumers=4, k_atoms=1)
# 192 accumulator registers a thread, the most that fit, and so the fewest bytes loaded for each
# FLOP. With two gather warps instead of six, the tensor cores wait for rows a fifth of the time.
LARGEST = WIDE._replace(block_m=192, consumers=2, gather_warps=6)


def gathering(staged: Shape, mean_rows: float, experts_per_sm: float) -> Shape:
    """A shape that sums in the order of `staged`, and so gives its bits."""
    wide_tiles_per_sm = experts_per_sm * staged._replace(tiling=WIDE).n_blocks()[0]
    if staged.format.mainloop.tokens_are_a:
        tiling = SMALL_TOKENS_A if mean_rows <= 100 else MANY_TOKENS_A
    elif staged.splits != (1, 1):
        tiling = staged.tiling
    elif staged.format.mainloop.decoder:
        tiling = decoding_tiling(staged, DECODING_FEW if mean_rows <= 40 else DECODING_SOME)
    elif mean_rows <= 16:
        tiling = FEW_ROWS
    elif mean_rows > MANY_ROWS.block_m:
        tiling = LARGEST
    elif mean_rows > 100:
        tiling = LARGEST if wide_tiles_per_sm >= 3 else MANY_ROWS
    elif wide_tiles_per_sm >= 24:
        tiling = WIDE
    else:
        tiling = FEW_ROWS if mean_rows <= 40 else SOME_ROWS
    return staged._replace(tiling=tiling, gathered=True)


def token_ranges(shape_for: Callable[[int], Shape], low: int, high: int) -> dict[Shape, int]:
    """The most tokens that each shape serves, ascending. Each serves one range, so bisect."""
    first, last = shape_for(low), shape_for(high)
    if first == last or high - low < 2:
        return {first: low} | {last: high}
    middle = (low + high) // 2
    return token_ranges(shape_for, low, middle) | token_ranges(shape_for, middle, high)
