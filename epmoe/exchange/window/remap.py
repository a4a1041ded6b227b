"""Puts new memory behind the addresses of GPU windows, so that captured graphs stay valid.

NVSHMEM and PyTorch both map their windows with CUDA's virtual memory management. A mapping can
only be replaced whole, and one of NVSHMEM's heap may hold more than the window.
"""

import functools
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from epmoe import jit
from epmoe.errors import ConfigError
from epmoe.exchange.survivors import Survivors
from epmoe.exchange.window.device import DeviceWindow, require_free_memory
from epmoe.jit.launcher import primary_context


class _Range(NamedTuple):
    start: int
    size: int


def _call(name: str, *arguments: Any) -> Any:
    return jit.checked(getattr(jit.driver(), name)(*arguments), f"move a window ({name})")


def _mappings(address: int, size: int) -> list[_Range]:
    """Those that hold these bytes, in order."""
    found, end = [], address + size
    while address < end:
        result = jit.driver().cuMemGetAddressRange(address)
        length = jit.checked(result, "find a window's mapping")
        found.append(_Range(int(result[1]), length))
        address = sum(found[-1])
    return found


def _span(mappings: Sequence[_Range]) -> _Range:
    return _Range(mappings[0].start, sum(mapping.size for mapping in mappings))


def _replace(old: Sequence[_Range], new: Sequence[tuple[Any, int]], location: Any) -> None:
    """`new` are the handles and sizes of allocations that are as large as `old` in all."""
    cuda, span = jit.driver(), _span(old)
    for mapping in old:
        _call("cuMemUnmap", *mapping)
    start = span.start
    for handle, size in new:
        _call("cuMemMap", start, size, 0, handle, 0)
        start += size
    access = cuda.CUmemAccessDesc()
    access.location = location
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _call("cuMemSetAccess", *span, [access], 1)


def renew_windows(
    window: DeviceWindow, device: torch.device, survivors: Survivors, clear: Callable[[], None]
) -> None:
    """By all survivors, with their GPUs idle. `clear` prepares this rank's window for its peers.

    The other ranks' addresses then lead to this rank's old memory, which no survivor reads.
    """
    cuda, rank, size = jit.driver(), survivors.rank, len(window.memory)
    as_file = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    properties = cuda.CUmemAllocationProp()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id, properties.requestedHandleTypes = device.index, as_file
    replace = functools.partial(_replace, location=properties.location)

    with primary_context(device.index), ExitStack() as cleanup:

        def held(handle: Any) -> Any:
            cleanup.callback(cuda.cuMemRelease, handle)  # a mapping keeps its memory alive
            return handle

        mappings = [_mappings(address, size) for address in window.addresses]
        spans = list(map(_span, mappings))
        own, lead = spans[rank], window.addresses[rank] - spans[rank].start
        for peer, address in enumerate(window.addresses):
            if spans[peer] != (address - lead, own.size):
                raise ConfigError(f"the windows of ranks {rank} and {peer} are not mapped alike")
        old = [(held(_call("cuMemRetainAllocationHandle", at)), n) for at, n in mappings[rank]]
        require_free_memory(own.size, device)
        new = held(_call("cuMemCreate", own.size, properties, 0))

        gone = sorted(set(range(len(spans))) - set(survivors.ranks))
        for peer in gone:
            replace(mappings[peer], old)
        replace(mappings[rank], [(new, own.size)])
        for start, end in (0, lead), (lead + size, own.size):  # what else lay in those mappings
            if start < end:
                _call("cuMemcpyDtoD", own.start + start, spans[gone[0]].start + start, end - start)
        torch.cuda.synchronize(device)
        clear()
        torch.cuda.synchronize(device)

        descriptor = int(_call("cuMemExportToShareableHandle", new, as_file, 0))
        cleanup.callback(os.close, descriptor)
        for peer, theirs in cleanup.enter_context(survivors.swapping(descriptor)).items():
            handle = held(_call("cuMemImportFromShareableHandle", theirs, as_file))
            replace(mappings[peer], [(handle, own.size)])
