"""What a peer chain runs around its GEMMs. No kernel touches the row of another rank's pair.

vLLM's own passes go over the whole worst-case buffer, which is mostly unused on many ranks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.cli.bench.round_trip import ByRank
from epmoe.cli.bench.swiglu import activate_tile

_ROWS, _COLUMNS = 4, 256  # of one step of an activation
_PAIRS_AT_ONCE = 256
_MANY_TOKENS = 1024  # enough to fill the GPU with one block for each


@triton.jit
def _local_ids(ids, pairs, present, first, LOCAL: tl.constexpr):  # type: ignore[no-untyped-def]
    experts = tl.load(ids + pairs, mask=present, other=-1) - first
    return experts, (experts >= 0) & (experts < LOCAL)


@triton.jit(do_not_specialize=["first"])
def _count(  # type: ignore[no-untyped-def]
    ids, counts, slots, total, first, LOCAL: tl.constexpr, BLOCK: tl.constexpr
):
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts, served = _local_ids(ids, pairs, pairs < total, first, LOCAL)
    taken = tl.atomic_add(counts + experts, 1, mask=served, sem="relaxed")
    tl.store(slots + pairs, taken, mask=served)


@triton.jit(do_not_specialize=["first"])
def _scatter(  # type: ignore[no-untyped-def]
    x,
    ids,
    counts,
    slots,
    ends,
    places,
    out,
    first,
    STEP: tl.constexpr,
    LOCAL: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    LOCAL_BLOCK: tl.constexpr,
    K_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    token = tl.program_id(0)
    k, columns = tl.arange(0, K_BLOCK), tl.arange(0, COLUMNS)
    pairs = token * TOP_K + k
    experts, served = _local_ids(ids, pairs, k < TOP_K, first, LOCAL)
    needed = tl.max(served.to(tl.int32)) > 0
    if needed | (token == 0):
        row = tl.load(x + token.to(tl.int64) * WIDTH + columns, mask=columns < WIDTH)
        if ends is None:
            found = experts * STEP + tl.atomic_add(counts + experts, 1, mask=served, sem="relaxed")
        else:
            every = tl.arange(0, LOCAL_BLOCK)
            sizes = tl.load(counts + every, mask=every < LOCAL, other=0)
            padded = tl.cdiv(sizes, STEP) * STEP
            if token == 0:
                tl.store(ends + every, tl.cumsum(padded, 0) - padded + sizes, mask=every < LOCAL)
            found = tl.sum(tl.where(every[None, :] < experts[:, None], padded[None, :], 0), 1)
            found += tl.load(slots + pairs, mask=served, other=0)
        found = tl.where(served, found, -1)
        tl.store(places + pairs, found, mask=served)
        for pair in tl.static_range(TOP_K):
            place = tl.max(tl.where(k == pair, found, -1))
            if place >= 0:
                tl.store(out + place.to(tl.int64) * WIDTH + columns, row, mask=columns < WIDTH)


def _row_options(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    return {"COLUMNS": columns, "num_warps": 4 if columns <= 4096 else 8}


def scatter(
    got: ByRank, local: range, counts: Tensor, ends: Tensor | None, step: int, out: Tensor
) -> Tensor:
    """Copy the served pairs' rows to `out`, by expert. Returns each such pair's place.

    `counts` must be zero. Without `ends`, expert e starts at row `e * step`. With it, each starts
    at the next multiple of `step`, and `ends` gets where it ends.
    """
    (tokens, top_k), width = got.ids.shape, got.x.shape[1]
    places, slots = torch.empty_like(got.ids), None
    if ends is not None:
        slots, pairs = torch.empty_like(got.ids), tokens * top_k
        _count[(triton.cdiv(pairs, _PAIRS_AT_ONCE),)](
            got.ids, counts, slots, pairs, local.start, len(local), _PAIRS_AT_ONCE
        )
    _scatter[(tokens,)](
        *(got.x, got.ids, counts, slots, ends, places, out, local.start),
        *(step, len(local), top_k, width, *map(triton.next_power_of_2, (len(local), top_k))),
        **_row_options(width),
    )
    return places


@triton.jit
def _swiglu_listed(  # type: ignore[no-untyped-def]
    projected,
    out,
    listed,
    used,
    total,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    count = tl.load(used)
    for start in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        numbers = start + tl.arange(0, ROWS)
        rows = tl.load(listed + numbers, mask=numbers < count, other=total)
        activate_tile(projected, out, rows, rows < total, tl.program_id(0), WIDTH, COLUMNS)


@triton.jit
def _swiglu_by_expert(  # type: ignore[no-untyped-def]
    projected,
    out,
    counts,
    ends,
    step,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    expert = tl.program_id(2)
    count = tl.load(counts + expert)
    first = expert * step if ends is None else tl.load(ends + expert) - count
    for start in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        numbers = start + tl.arange(0, ROWS)
        rows = first + numbers
        activate_tile(projected, out, rows, numbers < count, tl.program_id(0), WIDTH, COLUMNS)


def _activation_grid(rows: int, width: int) -> tuple[int, int]:
    """For about so many rows. The blocks loop if there are more."""
    return triton.cdiv(width, _COLUMNS), min(triton.cdiv(rows, _ROWS), 1024)


def swiglu_listed(
    projected: Tensor, out: Tensor, listed: Tensor, used: Tensor, likely: int
) -> None:
    """The rows in `listed[:used]`, which are `likely` so many. One past the last is padding."""
    width = out.shape[1]
    _swiglu_listed[_activation_grid(likely, width)](
        projected, out, listed, used, len(out), width, _ROWS, _COLUMNS
    )


def swiglu_by_expert(
    projected: Tensor, out: Tensor, counts: Tensor, ends: Tensor | None, step: int, likely: int
) -> None:
    """The rows that `scatter` placed, of which an expert has `likely` so many."""
    width = out.shape[1]
    _swiglu_by_expert[(*_activation_grid(likely, width), len(counts))](
        projected, out, counts, ends, step, width, _ROWS, _COLUMNS
    )


@triton.jit
def _term(rows, places, weights, pair, columns, end, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    place = pair if places is None else tl.load(places + pair)
    row = rows + place.to(tl.int64) * WIDTH
    term = tl.load(row + columns, mask=columns < end, other=0.0).to(tl.float32)
    if places is not None:
        term *= tl.load(weights + pair)
    return term


@triton.jit(do_not_specialize=["first"])
def _sum_pairs(  # type: ignore[no-untyped-def]
    rows,
    ids,
    places,
    weights,
    counts,
    out,
    first,
    LOCAL: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    LOCAL_BLOCK: tl.constexpr,
    BRANCH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    token = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total, terms = tl.zeros((COLUMNS,), tl.float32), 0
    for k in tl.static_range(TOP_K):
        pair = token * TOP_K + k
        expert = tl.load(ids + pair) - first
        served = (expert >= 0) & (expert < LOCAL)
        terms += served.to(tl.int32)
        if BRANCH:
            if served:
                total += _term(rows, places, weights, pair, columns, WIDTH, WIDTH)
        else:
            total += _term(rows, places, weights, pair, columns, tl.where(served, WIDTH, 0), WIDTH)
    if terms > 0:
        tl.store(out + token.to(tl.int64) * WIDTH + columns, total, mask=columns < WIDTH)
    if counts is not None:
        if token + tl.program_id(1) == 0:
            every = tl.arange(0, LOCAL_BLOCK)
            tl.store(counts + every, 0, mask=every < LOCAL)


def sum_pairs(
    rows: Tensor,
    got: ByRank,
    local: range,
    few_served: bool,
    places: Tensor | None = None,
    counts: Tensor | None = None,
) -> None:
    """Sum each token's served pairs into `got.y`, and zero `counts` for the next call.

    Rows at `places` get their weights here. Without it, row p is pair p's, and already weighted.
    """
    (tokens, top_k), width = got.ids.shape, rows.shape[1]
    # A branch saves the arithmetic of other ranks' pairs, but a token's loads then take turns.
    branch = few_served and tokens >= _MANY_TOKENS
    options = _row_options(width if branch else min(width, 1024))
    _sum_pairs[(tokens, triton.cdiv(width, options["COLUMNS"]))](
        *(rows, got.ids, places, got.weights, counts, got.y, local.start),
        *(len(local), top_k, width, triton.next_power_of_2(len(local)), branch),
        **options,
    )
