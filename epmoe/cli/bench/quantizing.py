"""The fused passes to FP8 that the peers' kernels need before them. Widths are multiples of 128."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.config import FP8, FP8_GROUP

_GROUP = tl.constexpr(FP8_GROUP)
_GROUPS_AT_ONCE = 16


@triton.jit
def _to_fp8(values):  # type: ignore[no-untyped-def]
    peaks = tl.maximum(tl.max(tl.abs(values), 1), 1e-10)
    return (values * (448.0 / peaks)[:, None]).to(tl.float8e4nv), peaks / 448.0


@triton.jit
def _swiglu_fp8(  # type: ignore[no-untyped-def]
    projected, out, scales, places, count, height, WIDTH: tl.constexpr, ROWS: tl.constexpr
):
    groups: tl.constexpr = WIDTH // _GROUP
    group = tl.program_id(0) % groups
    numbers = tl.program_id(0) // groups * ROWS + tl.arange(0, ROWS)
    present = numbers < count
    rows = tl.load(places + numbers, mask=present, other=0)
    starts = rows.to(tl.int64)[:, None] * WIDTH
    columns = group * _GROUP + tl.arange(0, _GROUP)[None, :]
    gate = tl.load(projected + 2 * starts + columns, mask=present[:, None]).to(tl.float32)
    up = tl.load(projected + 2 * starts + WIDTH + columns, mask=present[:, None]).to(tl.float32)
    codes, factors = _to_fp8(gate * tl.sigmoid(gate) * up)
    tl.store(out + starts + columns, codes, mask=present[:, None])
    across = (rows // height * groups + group) * height + rows % height
    tl.store(scales + across, factors, mask=present)


def swiglu_fp8(projected: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at `places`. Scales lie with rows innermost, so DeepGEMM need not transpose them."""
    *outer, height, both = projected.shape
    groups = both // 2 // FP8_GROUP
    out = projected.new_empty((*outer, height, both // 2), dtype=FP8)
    scales = places.new_empty((*outer, groups, height), dtype=torch.float32)
    blocks = triton.cdiv(len(places), _GROUPS_AT_ONCE) * groups
    _swiglu_fp8[(blocks,)](
        projected, out, scales, places, len(places), height, both // 2, _GROUPS_AT_ONCE
    )
    return out, scales.mT


@triton.jit
def _stage(  # type: ignore[no-untyped-def]
    x,
    ids,
    weights,
    out,
    scales,
    out_ids,
    out_weights,
    GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    AT_ONCE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    present = groups < GROUPS
    values = (token * GROUPS + groups)[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    row = tl.load(x + values, mask=present[:, None])
    if scales is None:
        tl.store(out + values, row, mask=present[:, None])
    else:
        codes, factors = _to_fp8(row.to(tl.float32))
        tl.store(out + values, codes, mask=present[:, None])
        tl.store(scales + token * GROUPS + groups, factors, mask=present)
    if tl.program_id(1) == 0:
        k = tl.arange(0, 32)
        pairs = token * TOP_K + k
        tl.store(out_ids + pairs, tl.load(ids + pairs, mask=k < TOP_K), mask=k < TOP_K)
        tl.store(out_weights + pairs, tl.load(weights + pairs, mask=k < TOP_K), mask=k < TOP_K)


def stage(x: Tensor, ids: Tensor, weights: Tensor, into: tuple[Tensor | None, ...]) -> None:
    """Write FP8 rows, their scales, the ids and the weights `into` four contiguous tensors.

    With no tensor for the scales, the rows are copied as they are.
    """
    groups = x.shape[1] // FP8_GROUP
    grid = (len(x), triton.cdiv(groups, _GROUPS_AT_ONCE))
    _stage[grid](x, ids, weights, *into, groups, ids.shape[1], _GROUPS_AT_ONCE)
