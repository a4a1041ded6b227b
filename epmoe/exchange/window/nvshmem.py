"""Windows on NVSHMEM's symmetric heap, started from the torch process group.

NVSHMEM's free and finalize are collective, so they would hang on a dead rank. A closed window
is therefore freed when the next one is opened, where all ranks are known to be present.
"""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from epmoe.errors import ConfigError
from epmoe.exchange.window.device import DeviceWindow, environment_defaults, require_free_memory
from epmoe.exchange.window.team import Team

# The kernels need peer pointers on one node and nothing else.
_SETTINGS = {
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    "NVSHMEM_DISABLE_NCCL": "1",
    "NVSHMEM_DISABLE_NVLS": "1",
    "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY": "1",  # its thread would spin on a core for good
    "NVSHMEM_CUMEM_GRANULARITY": str(32 << 20),  # the heap otherwise grows by 512 MiB at a time
}
_INITIALIZED = 2  # the least `init_status()` of a library that can be used


@dataclass
class _Heap:
    """This process's NVSHMEM, which serves one set of ranks for as long as the process lives."""

    owner: tuple[object, ...] | None = None
    failure: str | None = None  # why it serves nobody any more
    serials: "itertools.count[int]" = field(default_factory=itertools.count)
    closed: dict[int, tuple[int, int]] = field(default_factory=dict)  # serial: address, size


_heap = _Heap()


def _owner(team: Team) -> tuple[object, ...]:
    return (team.group, team.device) if team.size > 1 else (None, team.device)


def _same_ranks(team: Team) -> bool:
    """Whether the heap belongs to this team's ranks. A group made after a restart does not."""
    assert _heap.owner is not None
    group, device = _heap.owner
    if device != team.device or group is None or team.group is None:
        return _heap.owner == _owner(team)
    assert isinstance(group, dist.ProcessGroup)
    try:
        return dist.get_process_group_ranks(group) == dist.get_process_group_ranks(team.group)
    except (KeyError, ValueError):  # the first group has been destroyed
        return False


def obstacle(team: Team) -> str | None:
    """Why this rank cannot open an NVSHMEM window, if it cannot."""
    if _heap.failure:
        return _heap.failure
    if _heap.owner is not None:
        if _same_ranks(team):
            return None
        return "NVSHMEM already serves another group or device in this process"
    try:
        import nvshmem.core

        nvshmem.core.get_version()  # loads the library
        if nvshmem.core.init_status():
            return "another library has started NVSHMEM in this process"
    except Exception as error:
        extra = f"cu{(torch.version.cuda or '13').split('.')[0]}"
        return f"nvshmem4py did not load ({error}); it comes with epmoe's extra [{extra}]"
    return None


def _refuse_settings() -> None:
    """Those with which NVSHMEM would end the process, or give no window that kernels can use."""
    disabled = os.environ.get("NVSHMEM_DISABLE_P2P", "0")
    if not disabled.lower().startswith(("0", "n", "f")):
        raise ConfigError(f"NVSHMEM_DISABLE_P2P={disabled} forbids mapping a peer's memory")
    if (kind := os.environ.get("NVSHMEM_HEAP_KIND", "")).upper() == "SYSMEM":
        raise ConfigError(f"NVSHMEM_HEAP_KIND={kind} would put the window in host memory")


def _collectively(team: Team, action: Callable[[], Any]) -> Any:
    """A call of NVSHMEM that waits for all ranks. If it fails, the library is not used again."""
    from cuda.core import Device

    def on_device() -> Any:
        Device(team.device.index).set_current()
        return action()

    try:
        return team.together(lambda: team.call_blocking(on_device))
    except BaseException as error:
        _heap.failure = f"NVSHMEM has failed in this process: {error}"
        raise


@functools.cache
def _library() -> ctypes.CDLL:
    """The bindings of malloc and free keep the GIL, so no other thread could give up on them."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("nvshmem_host").abs_path)
    library.nvshmem_malloc.restype, library.nvshmem_free.restype = ctypes.c_void_p, None
    return library


def start(team: Team) -> None:
    """By all ranks, none of which has an `obstacle`. A failure is a ConfigError on every rank."""
    import nvshmem.core

    if _heap.owner is not None:
        return
    team.together(_refuse_settings)

    def init() -> None:
        from cuda.core import Device

        place = {"rank": team.rank, "nranks": team.size, "device": Device(team.device.index)}
        nvshmem.core.init(uid=unique_id, initializer_method="uid", **place)
        # It may return after half a start, and would then end the process in its next call.
        if int(nvshmem.core.init_status()) < _INITIALIZED:
            raise ConfigError("NVSHMEM did not start: see its log, and the NVSHMEM_* variables")

    with torch.cuda.device(team.device), environment_defaults(_SETTINGS):
        unique_id = team.together(lambda: nvshmem.core.get_unique_id(empty=team.rank != 0))
        unique_id = team.gather(unique_id)[0]
        _collectively(team, init)
    _heap.owner = _owner(team)


def open_window(team: Team, size: int) -> DeviceWindow:
    # Not nvshmem.core's buffers, which object to outliving the interpreter.
    from nvshmem import bindings

    library, reusable = _library(), 0
    for serial in sorted(set.intersection(*team.gather(set(_heap.closed)))):
        address, freed = _heap.closed.pop(serial)
        _collectively(team, functools.partial(library.nvshmem_free, ctypes.c_void_p(address)))
        reusable = max(reusable, freed)
    team.together(lambda: require_free_memory(0 if size <= reusable else size, team.device))
    serial = next(_heap.serials)
    address = _collectively(team, lambda: library.nvshmem_malloc(ctypes.c_size_t(size)))

    def map_peers() -> tuple[int, ...]:
        if not address:
            raise ConfigError(
                f"NVSHMEM could not allocate a window of {size} bytes; lower max_tokens, or raise "
                "NVSHMEM_SYMMETRIC_SIZE if its heap cannot grow"
            )
        addresses = tuple(bindings.ptr(address, rank) or 0 for rank in range(team.size))
        if 0 in addresses:
            raise ConfigError(f"NVSHMEM has no peer access to rank {addresses.index(0)}")
        return addresses

    addresses = team.together(map_peers)
    own = addresses[team.rank]
    interface = {"shape": (size,), "typestr": "|u1", "data": (own, False), "version": 2}
    memory = torch.as_tensor(
        SimpleNamespace(__cuda_array_interface__=interface), device=team.device
    )
    assert memory.data_ptr() == own, "torch copied the window"
    return DeviceWindow(
        memory, addresses, lambda: _heap.closed.update({serial: (own, size)}), _retire
    )


def _retire() -> None:
    _heap.failure = "NVSHMEM has lost a rank in this process, to an exclusion"
