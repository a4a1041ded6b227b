"""The one fused activation pass that the FFN's peers run between their two GEMMs."""

import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = 4, 256


@triton.jit
def activate_tile(  # type: ignore[no-untyped-def]
    projected, out, rows, present, tile, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    starts = rows.to(tl.int64)[:, None] * WIDTH
    mask = present[:, None] & (columns < WIDTH)
    gate = tl.load(projected + 2 * starts + columns, mask=mask).to(tl.float32)
    up = tl.load(projected + 2 * starts + WIDTH + columns, mask=mask).to(tl.float32)
    tl.store(out + starts + columns, gate * tl.sigmoid(gate) * up, mask=mask)


@triton.jit
def _swiglu(  # type: ignore[no-untyped-def]
    projected, out, places, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)
    present = rows < count
    if places is not None:
        rows = tl.load(places + rows, mask=present, other=0)
    activate_tile(projected, out, rows, present, tl.program_id(0) % tiles, WIDTH, COLUMNS)


def swiglu(projected: Tensor, places: Tensor | None = None) -> Tensor:
    """In a padded layout, `places` lists the rows in use; the padding costs nothing."""
    width = projected.shape[-1] // 2
    out = projected.new_empty((*projected.shape[:-1], width))
    count = len(projected if places is None else places)
    blocks = triton.cdiv(count, _ROWS) * triton.cdiv(width, _COLUMNS)
    _swiglu[(blocks,)](projected, out, places, count, width, _ROWS, _COLUMNS)
    return out
