"""Windows on NVSHMEM's symmetric heap, started from the torch process group.

NVSHMEM's free and finalize are collective, so they would hang on a dead rank. A closed window
is therefore freed when the next one is opened, where all ranks are known to be present.
"""

import itertools
from dataclasses import dataclass, field
from types import SimpleNamespace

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
    "NVSHMEM_CUMEM_GRANULARITY": str(32 << 20),  # the heap otherwise grows by 512 MiB at a time
}


@dataclass
class _Heap:
    """This process's NVSHMEM, which serves one set of ranks for as long as the process lives."""

    owner: tuple[object, ...] | None = None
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


def _start(team: Team) -> None:
    import nvshmem.core
    from cuda.core import Device

    device = Device(team.device.index)
    device.set_current()
    with environment_defaults(_SETTINGS):
        unique_id = team.together(lambda: nvshmem.core.get_unique_id(empty=team.rank != 0))
        unique_id = team.gather(unique_id)[0]
        team.together(
            lambda: nvshmem.core.init(
                device=device,
                uid=unique_id,
                rank=team.rank,
                nranks=team.size,
                initializer_method="uid",
            )
        )
    _heap.owner = _owner(team)


def open_window(team: Team, size: int) -> DeviceWindow:
    # The plain bindings, because nvshmem.core's buffers object to outliving the interpreter.
    from nvshmem import bindings

    if _heap.owner is None:
        _start(team)
    reusable = 0
    for serial in sorted(set.intersection(*team.gather(set(_heap.closed)))):
        address, freed = _heap.closed.pop(serial)
        bindings.free(address)
        reusable = max(reusable, freed)
    team.together(lambda: require_free_memory(0 if size <= reusable else size, team.device))
    serial = next(_heap.serials)

    def allocate() -> tuple[int, ...]:
        address = bindings.malloc(size)
        if not address:
            raise ConfigError(f"NVSHMEM could not allocate a window of {size} bytes")
        addresses = tuple(bindings.ptr(address, rank) or 0 for rank in range(team.size))
        if 0 in addresses:
            raise ConfigError(f"NVSHMEM has no peer access to rank {addresses.index(0)}")
        return addresses

    addresses = team.together(allocate)
    own = addresses[team.rank]
    interface = {"shape": (size,), "typestr": "|u1", "data": (own, False), "version": 2}
    memory = torch.as_tensor(
        SimpleNamespace(__cuda_array_interface__=interface), device=team.device
    )
    assert memory.data_ptr() == own, "torch copied the window"
    return DeviceWindow(memory, addresses, lambda: _heap.closed.update({serial: (own, size)}))
