"""Tiles of weights, read as they are stored and widened in registers to the rows' dtype.

Codes and scales are loaded as 32-bit words, the least that Triton prefetches. They are taken apart
by constant shifts and joins alone: across those, Triton can hand each lane the word that it will
multiply. A `tl.arange` or a last transposition would keep it from that.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe import formats, packing

DECODERS = {
    formats.PLAIN: "none",
    formats.CHANNEL_FP8: "e4m3",
    formats.MXFP4: "mxfp4",
    formats.INT4: "int4",
}
GROUP, STRIP = tl.constexpr(packing.GROUP), tl.constexpr(packing.STRIP)


def as_loaded(tensor: Tensor | None, decoder: str) -> Tensor | None:
    """Weights or their scales, in the type that `load_operands` reads."""
    if tensor is None or decoder == "none" or tensor.dtype == torch.float32:
        return tensor
    return tensor.view(-1).view(torch.uint32)


@triton.jit
def _load(pointers, valid, k, K: tl.constexpr, RAGGED: tl.constexpr):  # type: ignore[no-untyped-def]
    if RAGGED:
        valid &= k < K
    return tl.load(pointers, mask=valid, other=0)


@triton.jit
def _halves(pairs):  # type: ignore[no-untyped-def]
    """The low and the high 16 bits, along a new last axis."""
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))


@triton.jit
def _from_odd_e4m3(words, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Bytes 1 and 3. The last factors are the differences of the exponents' biases."""
    signs, magnitudes = words & 0x80008000, words & 0x7F007F00
    nans = magnitudes + 0x01000100 & 0x80008000  # only a NaN carries; it fills the wider exponent
    if DTYPE == tl.bfloat16:
        pairs = signs | (magnitudes >> 4) + (nans >> 4) * 15
        values = _halves(pairs).to(tl.bfloat16, bitcast=True) * 2.0**120
    else:
        values = _halves(signs | (magnitudes | nans) >> 1).to(tl.float16, bitcast=True) * 2.0**8
    return values.to(DTYPE)


@triton.jit
def _from_e4m3(words, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    """`[word, 2, 2, n]`. By integer arithmetic, because Ampere has no FP8 type."""
    codes = tl.join(_from_odd_e4m3(words << 8, DTYPE), _from_odd_e4m3(words, DTYPE))
    return codes.permute(0, 2, 3, 1)


@triton.jit
def _spread(first, second, third, fourth):  # type: ignore[no-untyped-def]
    """From the words' pairs j, each `[group, t, n]`, to `[group, j // 2, j % 2, t, 2, n]`."""
    pairs = tl.join(tl.join(first, second), tl.join(third, fourth))
    return _halves(pairs).permute(0, 4, 3, 1, 5, 2)


@triton.jit
def _from_mxfp4(words, exponents, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    # A code becomes a bf16's sign, lowest two exponent bits and highest fraction bit.
    CODES: tl.constexpr = 0x81C081C0
    second, third = words >> 3 | words << 29, words >> 6 | words << 26
    fourth = (words & 0x001B001B) * 0x1084  # shifts by 2, 7 and 12, with no carry
    tiny = _spread(words & CODES, second & CODES, third & CODES, fourth & CODES)
    factors = tl.maximum(exponents << 7, 0x40)  # the exponent 0 is a subnormal
    if DTYPE == tl.bfloat16:
        tiny = tiny.to(tl.bfloat16, bitcast=True)
        factors = factors.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        tiny = (tiny.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        factors = (factors << 16).to(tl.float32, bitcast=True)
    return (tiny * 2.0**126 * factors).to(DTYPE)


@triton.jit
def _from_int4(words, scales):  # type: ignore[no-untyped-def]
    # As the fraction of a float whose last bit is worth 1, a code needs no conversion.
    HALF: tl.constexpr = tl.bfloat16 if scales.dtype == tl.bfloat16 else tl.float16
    BASE: tl.constexpr = 128.0 if HALF == tl.bfloat16 else 1024.0
    BASES: tl.constexpr = 0x43004300 if HALF == tl.bfloat16 else 0x64006400
    CODES: tl.constexpr = 0x000F000F
    first, second = words & CODES | BASES, words >> 4 & CODES | BASES
    third, fourth = words >> 8 & CODES | BASES, words >> 12 & CODES | BASES
    values = _spread(first, second, third, fourth).to(HALF, bitcast=True) - (BASE + 8)
    return values.to(scales.dtype) * scales


@triton.jit
def _load_4bit(  # type: ignore[no-untyped-def]
    weights,
    scales,
    rows,
    valid,
    k_block,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr,
    DECODER: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """From the order of epmoe/packing.py, whose words have the pairs j of a group's columns."""
    GROUPS: tl.constexpr = BLOCK_K // GROUP
    WIDTH: tl.constexpr = rows.shape[1]
    strip, row = rows // STRIP, rows % STRIP

    # A strip has K words, so its part of a tile is one run of BLOCK_K words.
    word = tl.arange(0, 4 * GROUPS)[:, None]
    k = k_block * BLOCK_K + word // 4 * GROUP
    words = _load(weights + strip * K + row * 4 + (k + word % 4), valid, k, K, RAGGED)
    words = words.reshape(GROUPS, 4, WIDTH)

    # A row's scales lie in twos.
    k = k_block * BLOCK_K + tl.arange(0, GROUPS // 2)[:, None] * (2 * GROUP)
    two = (strip * (K // (2 * GROUP)) + k // (2 * GROUP)) * STRIP + row
    if DECODER == "mxfp4":  # two rows share a word
        both = _load(scales + two // 2, valid & (row % 2 == 0), k, K, RAGGED)
        both |= _load(scales + two // 2, valid & (row % 2 == 1), k, K, RAGGED) >> 16
        factors = tl.join(both & 255, both >> 8 & 255)
    elif DTYPE == tl.float32:
        first = _load(scales + 2 * two, valid, k, K, RAGGED)
        factors = tl.join(first, _load(scales + 2 * two + 1, valid, k, K, RAGGED))
    else:
        factors = _halves(_load(scales + two, valid, k, K, RAGGED)).to(DTYPE, bitcast=True)
    factors = factors.permute(0, 2, 1).reshape(GROUPS, 1, 1, 1, 1, WIDTH)
    return _from_mxfp4(words, factors, DTYPE) if DECODER == "mxfp4" else _from_int4(words, factors)


@triton.jit
def load_operands(  # type: ignore[no-untyped-def]
    source,
    rows,
    row_valid,
    weights,
    scales,
    weight_rows,
    weight_valid,
    k_block,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr,
    DECODER: tl.constexpr,
):
    """`[m, BLOCK_K]` and `[BLOCK_K, n]`, for `rows` `[m, 1]` and `weight_rows` `[1, n]`.

    Both are 0 where not valid and, if RAGGED, past K. A channel's scale is left for the sum.
    """
    HEIGHT: tl.constexpr = rows.shape[0]
    k = k_block * BLOCK_K + tl.arange(0, BLOCK_K)
    left = _load(source + rows * K + k[None, :], row_valid, k[None, :], K, RAGGED)
    if DECODER == "none":
        right = _load(weights + weight_rows * K + k[:, None], weight_valid, k[:, None], K, RAGGED)
    else:
        if DECODER == "e4m3":
            word = k_block * (BLOCK_K // 4) + tl.arange(0, BLOCK_K // 4)[:, None]
            words = _load(
                weights + weight_rows * (K // 4) + word, weight_valid, word, K // 4, RAGGED
            )
            right = _from_e4m3(words, left.dtype)
        else:
            right = _load_4bit(
                weights,
                scales,
                weight_rows,
                weight_valid,
                k_block,
                K,
                BLOCK_K,
                RAGGED,
                DECODER,
                left.dtype,
            )
            # Triton gives a lane four adjacent terms of the sum. In this order of both operands'
            # terms, they come from one word. Taller tiles decode once, into shared memory.
            if HEIGHT == 16:
                left = left.reshape(HEIGHT, BLOCK_K // GROUP, 2, 2, 4, 2).permute(0, 1, 3, 4, 2, 5)
                left, right = left.reshape(HEIGHT, BLOCK_K), right.permute(0, 2, 3, 1, 4, 5)
        right = right.reshape(BLOCK_K, weight_rows.shape[1])
    return left, right
