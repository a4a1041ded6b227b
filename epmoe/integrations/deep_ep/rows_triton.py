"""The GPU's side of `rows.py`.

Whatever may change between the calls of one exchange is an unspecialised argument, so that each
kernel is compiled once. Rows and scales move as int32 words.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.config import MAX_TOP_K

_PROGRAMS = 1024  # of a kernel that learns its row count on the device
_BLOCK = 2048


@triton.jit
def _copy_row(
    source: tl.tensor, target: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    for start in range(0, WORDS, BLOCK):
        word = start + tl.arange(0, BLOCK)
        tl.store(target + word, tl.load(source + word, word < WORDS), word < WORDS)


@triton.jit(do_not_specialize=["columns"])
def move_batches_kernel(
    packed: tl.tensor,
    batches: tl.tensor,
    packed_scales: tl.tensor,
    batch_scales: tl.tensor,
    counts: tl.tensor,
    columns: tl.int32,
    TO_BATCHES: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    ROOM: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALES: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
) -> None:
    experts = tl.arange(0, EXPERT_BLOCK)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    ends, total = tl.cumsum(sizes, 0), tl.sum(sizes, 0)
    row = tl.program_id(0)
    while row < total:
        expert = tl.sum((ends <= row).to(tl.int32), 0).to(tl.int64)
        position = row - tl.sum(tl.where(ends <= row, sizes, 0), 0)
        in_packed = packed + row.to(tl.int64) * WORDS
        if position < ROOM:
            in_batch = batches + (expert * ROOM + position) * WORDS
            if TO_BATCHES:
                _copy_row(in_packed, in_batch, WORDS, BLOCK)
            else:
                _copy_row(in_batch, in_packed, WORDS, BLOCK)
            if SCALES:
                column = tl.arange(0, SCALE_BLOCK)
                used = column < columns
                scales = tl.load(packed_scales + row.to(tl.int64) * SCALES + column, used)
                tl.store(batch_scales + (expert * columns + column) * ROOM + position, scales, used)
        elif not TO_BATCHES:
            for start in range(0, WORDS, BLOCK):
                word = start + tl.arange(0, BLOCK)
                tl.store(in_packed + word, -1, word < WORDS)  # NaN in every floating type
        row += tl.num_programs(0)


@triton.jit(do_not_specialize=["bound", "fan", "columns", "row_stride", "column_stride"])
def spread_kernel(
    window: tl.tensor,
    rows: tl.tensor,
    window_scales: tl.tensor,
    row_scales: tl.tensor,
    places: tl.tensor,
    bound: tl.int32,
    fan: tl.int32,
    columns: tl.int32,
    row_stride: tl.int32,
    column_stride: tl.int32,
    ROOM: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALES: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    slot = (token // bound * ROOM + token % bound).to(tl.int64)
    for k in range(fan):
        place = tl.load(places + token * fan + k).to(tl.int64)
        if place >= 0:
            _copy_row(window + slot * WORDS, rows + place * WORDS, WORDS, BLOCK)
            if SCALES:
                column = tl.arange(0, SCALE_BLOCK).to(tl.int64)
                used = column < columns
                scales = tl.load(window_scales + slot * SCALES + column, used)
                tl.store(row_scales + place * row_stride + column * column_stride, scales, used)


@triton.jit(do_not_specialize=["bound", "fan"])
def collect_kernel(
    window: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    bound: tl.int32,
    fan: tl.int32,
    ROOM: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    MOST_FAN: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    slot = (token // bound * ROOM + token % bound).to(tl.int64)
    ks = tl.arange(0, MOST_FAN)
    if tl.max(tl.load(places + token * fan + ks, ks < fan, -1), 0) >= 0:
        for start in range(0, HIDDEN, BLOCK):
            value = start + tl.arange(0, BLOCK)
            total = tl.zeros((BLOCK,), tl.float32)
            for k in range(fan):
                place = tl.load(places + token * fan + k).to(tl.int64)
                if place >= 0:
                    total += tl.load(rows + place * HIDDEN + value, value < HIDDEN).to(tl.float32)
            rounded = total.to(window.dtype.element_ty)
            tl.store(window + slot * HIDDEN + value, rounded, value < HIDDEN)


def _block(width: int) -> int:
    return min(triton.next_power_of_2(width), _BLOCK)


def _widths(words: int, scales: Tensor | None) -> dict[str, int]:
    columns = 0 if scales is None else scales.shape[-1]
    return {
        "WORDS": words,
        "BLOCK": _block(words),
        "SCALES": columns,
        "SCALE_BLOCK": triton.next_power_of_2(columns or 1),
    }


def move_batches(
    packed: Tensor,
    batches: Tensor,
    packed_scales: Tensor | None,
    batch_scales: Tensor | None,
    counts: Tensor,
    to_batches: bool,
) -> None:
    experts, room, words = batches.shape
    columns = 0 if batch_scales is None else batch_scales.shape[2]
    with torch.cuda.device_of(packed):
        move_batches_kernel[(min(len(packed), _PROGRAMS),)](
            packed, batches, packed_scales, batch_scales, counts, columns, to_batches,
            experts, triton.next_power_of_2(experts), room, **_widths(words, packed_scales),
        )  # fmt: skip


def spread(
    window: Tensor,
    rows: Tensor,
    window_scales: Tensor | None,
    row_scales: Tensor | None,
    places: Tensor,
) -> None:
    (world, bound, fan), (_, room, words) = places.shape, window.shape
    layout = (0, 0, 0) if row_scales is None else (row_scales.shape[1], *row_scales.stride())
    with torch.cuda.device_of(window):
        spread_kernel[(world * bound,)](
            window, rows, window_scales, row_scales, places, bound, fan, *layout,
            room, **_widths(words, window_scales),
        )  # fmt: skip


def collect(window: Tensor, rows: Tensor, places: Tensor) -> None:
    (world, bound, fan), (_, room, hidden) = places.shape, window.shape
    with torch.cuda.device_of(window):
        collect_kernel[(world * bound,)](
            window, rows, places, bound, fan, room, hidden, _block(hidden), MAX_TOP_K
        )
