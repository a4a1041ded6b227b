"""`group_by_expert`: the stable sort in front of a grouped GEMM."""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from epmoe.checks import ID_DTYPES, check_computable, check_tensor, count_argument
from epmoe.config import MAX_EXPERTS
from epmoe.jit import Constants, Kernel, KernelSource, load_kernels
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


def _sources(experts: int, dtype: torch.dtype) -> list[KernelSource]:
    path = Path(__file__).with_suffix(".cu")
    constants: Constants = {
        "EXPERTS": experts,
        "ID": _ID_TYPES[dtype],
        "THREADS": _THREADS,
    }
    return [KernelSource(path, entry, constants) for entry in ("count_tiles", "place_pairs")]


@functools.cache
def _kernels(experts: int, dtype: torch.dtype, device: torch.device) -> list[Kernel]:
    return load_kernels(_sources(experts, dtype), device)


def _group_on_gpu(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    pairs = ids.numel()
    count_tiles, place_pairs = _kernels(experts, ids.dtype, ids.device)
    counts = ids.new_empty(experts, dtype=torch.int32)
    offsets = counts.new_empty(experts + 1)
    slots = counts.new_empty(pairs)
    tile_size = _THREADS * (-(-pairs // (_THREADS * _MAX_TILES)) or 1)
    tiles = -(-pairs // tile_size) or 1
    tiling = ids.data_ptr(), pairs, tile_size
    table_address = 0
    if pairs > _MAX_RECOUNTED_PAIRS:
        table = counts.new_empty(tiles, experts)
        table_address = table.data_ptr()
        count_tiles.launch(tiles, _THREADS, *tiling, table_address, pdl=True)
    results = counts.data_ptr(), offsets.data_ptr(), slots.data_ptr()
    place_pairs.launch(tiles, _THREADS, *tiling, table_address, *results, pdl=True)
    return counts, offsets, slots


def example_sources(arch: str) -> list[KernelSource]:
    return [*_sources(160, torch.int32), *_sources(MAX_EXPERTS, torch.int64)]
