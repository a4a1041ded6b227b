"""`group_by_expert`: the stable sort in front of a grouped GEMM."""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe.checks import ID_DTYPES, check_computable, check_tensor, count_argument
from epmoe.config import MAX_EXPERTS
from epmoe.exchange.port import LocalPairs
from epmoe.jit import Constants, Kernel, KernelSource, address, load_kernels
from epmoe.jit.structs import Struct
from epmoe.labels import labelled
from epmoe.routing.selection import check_pairs

_ID_TYPES = {torch.int32: "int", torch.int64: "i64"}
_THREADS = 512
_MAX_TILES = 64  # every CTA reads every tile's counts, so their number must stay bounded
_MAX_RECOUNTED_PAIRS = 8192  # up to here, each CTA counting all pairs beats a second launch


@labelled
def group_by_expert(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """`counts` [E], `offsets` [E + 1] and `slots` [T * K], all int32, from expert ids [T, K].

    `counts[e]` is the number of (token, k) pairs that chose expert e, and `offsets` is its
    exclusive prefix sum. `slots[offsets[e]:offsets[e + 1]]` lists those pairs as `token * K + k`,
    ascending. Id -1 is skipped, and so is any other outside [0, E): an error would have to wait
    for the GPU. The slots past `offsets[E]` hold -1.
    """
    check_pairs(*check_tensor("ids", ids, "T, K", None, ID_DTYPES))
    check_computable("ids", ids)
    experts = count_argument("num_experts", num_experts, MAX_EXPERTS)
    return (_group_on_gpu if ids.is_cuda else _group_on_cpu)(ids.contiguous(), experts)


def _group_on_cpu(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    bins = ids.masked_fill((ids < 0) | (ids >= experts), experts).flatten()
    counts = bins.bincount(minlength=experts + 1)[:experts]
    ordered, slots = bins.sort(stable=True)
    slots.masked_fill_(ordered == experts, -1)
    return counts.int(), F.pad(counts.cumsum(0), (1, 0)).int(), slots.int()


def _sources(experts: int, dtype: torch.dtype | None) -> list[KernelSource]:
    """With no `dtype`, for the pairs of a world of one."""
    path = Path(__file__).with_suffix(".cu")
    constants: Constants = {
        "EXPERTS": experts,
        "ID": _ID_TYPES[dtype or torch.int32],
        "THREADS": _THREADS,
        "FILTERED": dtype is None,
    }
    entries = "count_tiles", "place_pairs"
    return [KernelSource(path, entry, constants, (LocalPairs,)) for entry in entries]


@functools.cache
def _kernels(experts: int, dtype: torch.dtype | None, device: torch.device) -> list[Kernel]:
    return load_kernels(_sources(experts, dtype), device)


def _tiles(pairs: int) -> tuple[int, int]:
    """Their number and size."""
    size = _THREADS * (-(-pairs // (_THREADS * _MAX_TILES)) or 1)
    return -(-pairs // size) or 1, size


def _table_words(pairs: int, experts: int) -> int:
    return _tiles(pairs)[0] * experts if pairs > _MAX_RECOUNTED_PAIRS else 0


def _launch(kernels: list[Kernel], given: Struct, table: int, *results: int) -> None:
    """`given` is a `LocalPairs`; `results` point to counts, offsets and slots."""
    (count_tiles, place_pairs), pairs = kernels, given.count
    tiles, size = _tiles(pairs)
    if pairs > _MAX_RECOUNTED_PAIRS:
        count_tiles.launch(tiles, _THREADS, given, size, table)
    else:
        table = 0
    place_pairs.launch(tiles, _THREADS, given, size, table, *results)


def _group_on_gpu(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    pairs = ids.numel()
    counts = ids.new_empty(experts, dtype=torch.int32)
    offsets, slots = counts.new_empty(experts + 1), counts.new_empty(pairs)
    table = counts.new_empty(words) if (words := _table_words(pairs, experts)) else None
    given = LocalPairs(ids=ids.data_ptr(), count=pairs)
    results = counts.data_ptr(), offsets.data_ptr(), slots.data_ptr()
    _launch(_kernels(experts, ids.dtype, ids.device), given, address(table), *results)
    return counts, offsets, slots


class Grouping:
    """The same for a layer, into one run of int32 words: counts, offsets, slots, then scratch."""

    @staticmethod
    @functools.cache
    def load(experts: int, device: torch.device) -> "Grouping":
        return Grouping(experts, device)

    def __init__(self, experts: int, device: torch.device) -> None:
        kinds = *_ID_TYPES, None
        load_kernels([_sources(experts, kind)[0] for kind in kinds], device)  # side by side
        self._kernels = {kind: _kernels(experts, kind, device) for kind in kinds}
        self._experts, self.first_offset, self.first_slot = experts, experts, 2 * experts + 1

    def words(self, pairs: int) -> int:
        return self.first_slot + pairs + _table_words(pairs, self._experts)

    def launch(self, pairs: Struct, words: int) -> None:
        """Sorts `LocalPairs` by local expert. Where that is the id itself, a faster kernel does."""
        dtype = torch.int64 if pairs.ids_are_wide else torch.int32
        kernels = self._kernels[None if pairs.active or pairs.local_of else dtype]
        offsets, slots = words + 4 * self.first_offset, words + 4 * self.first_slot
        _launch(kernels, pairs, slots + 4 * pairs.count, words, offsets, slots)


def example_sources(arch: str) -> list[KernelSource]:
    return [*_sources(160, torch.int32), *_sources(MAX_EXPERTS, torch.int64), *_sources(3, None)]
