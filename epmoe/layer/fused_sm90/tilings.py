"""The tilings of the fused layer's kernel, and the rule that picks one."""

from epmoe.experts.sm90.shapes import LARGE, LARGE_FP8, SMALL, SMALL_FP8, Shape

# Gathered rows cannot be multicast, so none has a cluster. Two consumers let an SM read twice its
# share of the bandwidth, which shortens the end, when other blocks are done.
FEW_ROWS = SMALL._replace(tile_rows=64, consumers=2, lookahead_steps=3)
SOME_ROWS = FEW_ROWS._replace(tile_rows=128, box_rows=32)
MANY_ROWS = LARGE._replace(cluster=1)
# Gathers each row half as often, but its tiles are too long unless each SM has many.
WIDE = SOME_ROWS._replace(consumers=4, slabs=1)
# The most sums that the registers hold, and so the fewest bytes for each product. With only two
# gathering warps, the tensor cores would wait for rows a fifth of the time.
LARGEST = WIDE._replace(tile_rows=192, consumers=2, panels=2, gatherers=6)


def gathering(staged: Shape, mean_rows: float, experts_per_sm: float) -> Shape:
    """A shape with the bits of `staged`."""
    wide_tiles_per_sm = experts_per_sm * staged._replace(tiling=WIDE).columns()[0]
    if staged.fp8:
        tiling = SMALL_FP8 if mean_rows <= 100 else LARGE_FP8
    elif staged.splits != (1, 1):
        tiling = staged.tiling
    elif mean_rows <= 16:
        tiling = FEW_ROWS
    elif mean_rows > MANY_ROWS.tile_rows:
        tiling = LARGEST
    elif mean_rows > 100:
        tiling = LARGEST if wide_tiles_per_sm >= 3 else MANY_ROWS
    elif wide_tiles_per_sm >= 24:
        tiling = WIDE
    else:
        tiling = FEW_ROWS if mean_rows <= 40 else SOME_ROWS
    return staged._replace(tiling=tiling, gathered=True)
