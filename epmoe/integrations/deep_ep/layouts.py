"""DeepEP's layouts and scales. Nothing here waits for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe.config import FP8, FP8_GROUP, fp8_groups
from epmoe.errors import InputError
from epmoe.exchange import Dispatched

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
    if scales.dtype not in (torch.float32, torch.int32) or scales.dim() != 2:
        raise InputError(
            f"scales must be a float32 or int32 matrix, got {scales.dtype} {list(scales.shape)}"
        )
    if scales.shape[1] > room:
        raise InputError(
            f"a row has {scales.shape[1]} scales, above {room}: one for each {FP8_GROUP} values"
        )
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


class ExpertBatches:
    """A low-latency dispatch's results: `room` rows for each expert, the first `counts` valid."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        dtype: torch.dtype,
        scales: tuple[int, torch.dtype] | None,
        device: torch.device,
    ) -> None:
        experts, room, hidden = shape
        # One spare row, and one spare expert's scales, take the unused rows of `expand_x`.
        self._rows = torch.empty(experts * room + 1, hidden, dtype=dtype, device=device)
        self.x = self._rows[:-1].view(shape)
        self.counts = torch.empty(experts, dtype=torch.int32, device=device)
        self.scales: Tensor | None = None
        if scales is not None:
            columns, kind = scales
            self._scales = torch.empty(experts + 1, columns, room, dtype=kind, device=device).mT
            self.scales = self._scales[:-1]

    def fill(self, got: Dispatched) -> Tensor:
        """Spread out the packed rows. Returns the place of each, for the way back."""
        experts, room, _ = self.x.shape
        counts = got.expert_token_nums
        ends = F.pad(counts.cumsum(0), (1, 0))
        packed = torch.arange(len(got.expand_x), device=counts.device)
        expert = torch.searchsorted(ends[1:], packed, right=True)
        position = packed - ends[expert]
        unused = (expert == experts) | (position >= room)
        expert.masked_fill_(unused, experts)
        position.masked_fill_(unused, 0)
        places = position.add(expert, alpha=room)
        as_words(self._rows).index_copy_(0, places, as_words(got.expand_x))
        if self.scales is not None:
            assert got.scales is not None
            arrived = got.scales.view(self.scales.dtype)[:, : self.scales.shape[2]]
            self._scales[expert, position] = arrived
        torch.clamp(counts, max=room, out=self.counts)
        return places.masked_fill_(unused, 0)
