"""DeepEP's layouts and scales. Nothing here waits for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe.config import FP8, FP8_GROUP, fp8_groups
from epmoe.errors import InputError

_EXPONENTS_PER_WORD = 4


def count_pairs(ids: Tensor, experts: int) -> Tensor:
    """int32 [T, experts]: how often each token names each expert."""
    bins = torch.where((ids >= 0) & (ids < experts), ids, experts).long()
    counts = torch.zeros(len(ids), experts + 1, dtype=torch.int32, device=ids.device)
    return counts.scatter_add_(1, bins, torch.ones_like(bins, dtype=torch.int32))[:, :experts]


def as_words(rows: Tensor) -> Tensor:
    """A dense matrix as int64, which indexing moves faster, and in any dtype."""
    return rows.view(torch.int64)


def scales_to_carry(scales: Tensor, hidden: int) -> Tensor:
    """Scales of four bytes, bit for bit, in the fp32 columns that an exchange carries."""
    room = fp8_groups(hidden)
    if scales.shape[1] < room:
        scales = F.pad(scales.view(torch.int32), (0, room - scales.shape[1]))
    return scales.view(torch.float32)


def quantize_by_powers_of_two(x: Tensor, packed: bool) -> tuple[Tensor, Tensor]:
    """FP8 rows and their scales: fp32, or with `packed` four exponents to an int32 (UE8M0)."""
    tokens, hidden = x.shape
    if packed and hidden % (multiple := FP8_GROUP * _EXPONENTS_PER_WORD):
        raise InputError(f"use_ue8m0 needs a hidden size divisible by {multiple}, got {hidden}")
    groups = fp8_groups(hidden)
    values = F.pad(x.float(), (0, -hidden % FP8_GROUP)).reshape(tokens, groups, FP8_GROUP)
    least = values.abs().amax(2).clamp_(min=1e-4) / torch.finfo(FP8).max
    exponents = (least.view(torch.int32) + 0x7FFFFF) >> 23  # any mantissa bit rounds up
    scales = (exponents << 23).view(torch.float32)
    rows = (values / scales[..., None]).flatten(1)[:, :hidden].to(FP8)
    if packed:
        words = scales.new_empty((tokens, groups // _EXPONENTS_PER_WORD), dtype=torch.int32)
        words.view(torch.uint8).copy_(exponents)
        return rows, words
    return rows, scales
