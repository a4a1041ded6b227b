"""The order in which 4-bit weights are kept, so that a kernel decodes them in few instructions.

Checkpoints hold a row's codes in order, two to a byte, with a scale for each group of 32. Here each
strip of 8 rows keeps its bytes, but reorders them:

- Codes are 32-bit words [group][row][t]. Word t has the pairs of codes 8j + 2t and 8j + 2t + 1, for
  j from 0 to 3: what lane 4 row + t gives to a tensor core. `BITS` places them in the word.
- Scales are [two groups][row][group].

`state_dict`s hold this order, so it must not change.
"""

import functools

import torch
from torch import Tensor

from epmoe.checks import check_computable, check_tensor
from epmoe.config import FLOAT_DTYPES
from epmoe.errors import InputError

GROUP, STRIP = 32, 8
SIZE_MULTIPLE = 2 * GROUP
# No checkpoint stores codes in this dtype, so none can be mistaken for packed ones.
PACKED = torch.int64
# The kernels' bf16 arithmetic overflows on larger scales.
MOST_EXPONENT, MOST_SCALE = 127 + 33, 2.0**26
_CODES_AT_ONCE = 1 << 24  # bounds the temporaries

Bits = tuple[int, ...]


def _bits(*pairs: Bits) -> Bits:
    """From the places of each pair's first code. Its second lies 16 bits on, round the word."""
    return tuple((bit + half) % 32 for places in pairs for half in (0, 16) for bit in places)


# Where each bit of a word's 8 codes lies. A mask, after a rotation or a multiplication, leaves two
# e2m1 codes as two bf16 values.
BITS = {
    "mxfp4": _bits((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3)),
    "int4": _bits((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)),
}


@functools.cache
def _tables(bits: Bits) -> Tensor:
    """For each byte of a word and each of its values, the word with those bits moved."""
    places = torch.tensor(bits, device="cpu").view(4, 1, 8)
    set_bits = torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu") & 1
    return (set_bits << places).sum(-1).int()


def _move_bits(words: Tensor, bits: Bits) -> Tensor:
    """Bit i of each word goes to `bits[i]`. A word is the 4 bytes along the last axis."""
    tables = _tables(bits).to(words.device)
    moved = functools.reduce(torch.bitwise_or, (tables[i][words[..., i].int()] for i in range(4)))
    return moved.contiguous()[..., None].view(torch.uint8)


def _pack_codes(codes: Tensor, kind: str) -> Tensor:
    """Of whole strips, `[rows, K/2]`."""
    words = codes.reshape(-1, STRIP, codes.shape[1] // 16, 4, 4).permute(0, 2, 1, 4, 3)
    return _move_bits(words, BITS[kind]).view(codes.shape).view(PACKED)


def unpack_codes(packed: Tensor, kind: str) -> Tensor:
    """`[..., rows, K/2]` uint8, as `pack_4bit` takes them."""
    words = packed.contiguous().view(torch.uint8).view(-1, packed.shape[-1] // 2, STRIP, 4, 4)
    inverse = tuple(map(BITS[kind].index, range(32)))
    return _move_bits(words, inverse).permute(0, 2, 1, 4, 3).reshape(*packed.shape[:-1], -1)


def unpack_scales(packed: Tensor) -> Tensor:
    strips = packed.reshape(-1, packed.shape[-1] // 2, STRIP, 2)
    return strips.transpose(1, 2).reshape(packed.shape)


def _check_scales(scales: Tensor) -> None:
    if not scales.numel():
        return
    if scales.dtype == torch.uint8:
        if (most := int(scales.max())) > MOST_EXPONENT:
            raise InputError(f"an e8m0 scale must be a byte of at most {MOST_EXPONENT}, got {most}")
    elif not (largest := float(scales.abs().max())) <= MOST_SCALE:
        raise InputError(f"a scale must be at most {MOST_SCALE:g} in magnitude, got {largest:g}")


def pack_4bit(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """4-bit weights and their scales as `Experts` and `expert_ffn` take them, in as many bytes.

    Args:
        codes: `[..., rows, K/2]` uint8, with the first of two codes in a byte's low bits.
        scales: `[..., rows, K/32]`. In e8m0, or its bytes as uint8, the codes are MXFP4's e2m1.
            In the model's dtype, they are INT4, and a code is its value plus 8.
    """
    shape = check_tensor("codes", codes, "..., rows, K/2", None, (torch.uint8,))
    check_computable("codes", codes)
    if len(shape) < 2 or shape[-2] % STRIP or not shape[-1] or 2 * shape[-1] % SIZE_MULTIPLE:
        raise InputError(
            f"codes must have shape [..., rows, K/2], with rows a multiple of {STRIP} and K a "
            f"positive multiple of {SIZE_MULTIPLE}, got {list(shape)}"
        )
    dtypes = torch.uint8, torch.float8_e8m0fnu, *FLOAT_DTYPES
    found = check_tensor("scales", scales, "...", None, dtypes, codes.device)
    if found != (grid := (*shape[:-1], 2 * shape[-1] // GROUP)):
        raise InputError(
            f"scales must have shape [..., rows, K/{GROUP}] = {list(grid)}, got {list(found)}"
        )
    kind = "int4" if scales.dtype in FLOAT_DTYPES else "mxfp4"
    scales = scales.detach() if kind == "int4" else scales.view(torch.uint8)
    _check_scales(scales)
    rows = codes.reshape(-1, shape[-1])
    packed = rows.new_empty((len(rows), shape[-1] // PACKED.itemsize), dtype=PACKED)
    step = STRIP * max(1, _CODES_AT_ONCE // (STRIP * shape[-1]))
    for top in range(0, len(rows), step):
        packed[top : top + step] = _pack_codes(rows[top : top + step], kind)
    strips = scales.reshape(-1, STRIP, grid[-1] // 2, 2).transpose(1, 2)
    own = strips.clone(memory_format=torch.contiguous_format)
    return packed.view(*shape[:-1], packed.shape[-1]), own.view(grid)
