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


def _replace(mappings: Sequence[_Range], handles: Sequence[Any], location: Any) -> None:
    cuda = jit.driver()
    access = cuda.CUmemAccessDesc()
    access.location = location
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for mapping, handle in zip(mappings, handles, strict=True):
        _call("cuMemUnmap", *mapping)
        _call("cuMemMap", *mapping, 0, handle, 0)
        _call("cuMemSetAccess", *mapping, [access], 1)


def share_a_mapping(windows: Sequence[DeviceWindow], device: torch.device) -> bool:
    with primary_context(device.index):
        first, second = (_mappings(w.memory.data_ptr(), len(w.memory)) for w in windows)
    return not set(first).isdisjoint(second)


def renew_windows(
    window: DeviceWindow, device: torch.device, survivors: Survivors, clear: Callable[[], None]
) -> None:
    """By all survivors, with their GPUs idle. `clear` prepares this rank's window for its peers.

    The other ranks' addresses then lead to this rank's old memory, which no survivor reads.
    """
    cuda, rank, size = jit.driver(), survivors.rank, len(window.memory)
    as_file = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    with primary_context(device.index), ExitStack() as cleanup:

        def held(call: str, *arguments: Any) -> Any:
            handle = _call(call, *arguments)
            cleanup.callback(cuda.cuMemRelease, handle)  # a mapping keeps its memory alive
            return handle

        addresses = window.addresses
        mappings = [_mappings(address, size) for address in addresses]
        own, address = mappings[rank], addresses[rank]
        for peer, theirs in enumerate(mappings):
            if theirs != [(start - address + addresses[peer], length) for start, length in own]:
                raise ConfigError(f"the windows of ranks {rank} and {peer} are not mapped alike")
        old = [held("cuMemRetainAllocationHandle", mapping.start) for mapping in own]
        properties = _call("cuMemGetAllocationPropertiesFromHandle", old[0])
        properties.requestedHandleTypes = as_file
        require_free_memory(sum(mapping.size for mapping in own), device)
        new = [held("cuMemCreate", mapping.size, properties, 0) for mapping in own]

        window.retire()
        replace = functools.partial(_replace, location=properties.location)
        for peer in survivors.excluded:
            replace(mappings[peer], old)
        replace(own, new)
        to_old = addresses[survivors.excluded[0]] - address
        for start, end in (own[0].start, address), (address + size, sum(own[-1])):
            if start < end:  # what else lay in those mappings
                _call("cuMemcpyDtoD", start, start + to_old, end - start)
        clear()
        torch.cuda.synchronize(device)

        files = []
        for handle in new:
            files.append(int(_call("cuMemExportToShareableHandle", handle, as_file, 0)))
            cleanup.callback(os.close, files[-1])
        for peer, given in cleanup.enter_context(survivors.swapping(files)).items():
            imported = [held("cuMemImportFromShareableHandle", file, as_file) for file in given]
            replace(mappings[peer], imported)
