"""Windows in PyTorch's symmetric memory."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe.exchange.window.device import DeviceWindow, environment_defaults, require_free_memory
from epmoe.exchange.window.team import Team

_SETTINGS = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}  # ranks may share a GPU

_parked: list[Tensor] = []  # allocations that nothing uses, and that could not be freed yet
_retired: list[object] = []  # those that PyTorch's pool must not get back


class RenumberedStore(dist.Store):
    """A store in which the first number of each key counts from 0.

    PyTorch numbers its rendezvous keys by one counter for the whole process. Ranks that have been
    in different groups before would otherwise wait under different keys, until the store times out.
    """

    def __init__(self, store: Any) -> None:
        super().__init__()
        self._store = store
        self._numbers: dict[str, int] = {}

    def _key(self, key: str) -> str:
        def renumber(found: re.Match[str]) -> str:
            return f"/{self._numbers.setdefault(found[0], len(self._numbers))}"

        return re.sub(r"/\d+", renumber, key, count=1)

    def set(self, key: str, value: Any) -> None:
        self._store.set(self._key(key), value)

    def get(self, key: str) -> bytes:
        return self._store.get(self._key(key))

    def add(self, key: str, value: int) -> int:
        return self._store.add(self._key(key), value)

    def wait(self, keys: list[str], *timeout: Any) -> None:  # type: ignore[override]
        self._store.wait([self._key(key) for key in keys], *timeout)


class _MeetingStore:
    """What a rendezvous asks of a store, with the deadlines of the team's meeting."""

    def __init__(self, team: Team) -> None:
        self._team, self._meeting = team, team.meeting
        self._written: set[str] = set()

    def _key(self, key: str) -> str:
        return f"{self._meeting.name}/rendezvous/{key}"

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self._meeting.store.ask(self._meeting.deadline(), method, *arguments)

    def set(self, key: str, value: Any) -> None:
        self._written.add(key)
        self._meeting.store.tell("set", self._key(key), value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._ask("get", self._key(key))

    def add(self, key: str, value: int) -> int:
        self._written.add(key)
        return self._ask("add", self._key(key), value)

    def wait(self, keys: list[str], *timeout: Any) -> None:
        self._team.wait_until(lambda: self._ask("check", list(map(self._key, keys))))

    def clear(self) -> None:
        for key in self._written:
            self._meeting.store.tell("delete_key", self._key(key))


@contextlib.contextmanager
def _rendezvous_group(team: Team) -> Iterator[str]:
    """The name of a group of the team's ranks that has a store of its own, and no backend."""
    name, keys = f"epmoe-{team.meeting.name}", _MeetingStore(team)
    store = RenumberedStore(keys)
    group = dist.ProcessGroup(store, team.rank, team.size)
    torch._C._distributed_c10d._register_process_group(name, group)  # type: ignore[arg-type]
    try:
        yield name
    finally:
        keys.clear()
        torch._C._distributed_c10d._unregister_process_group(name)  # type: ignore[arg-type]


class _Loan:
    """Lends an allocation to tensors, and frees it after the last of them.

    PyTorch aborts the process if that happens while a graph is captured, and the garbage collector
    may drop a closed exchange at any time.
    """

    def __init__(self, allocation: Tensor) -> None:
        self.__cuda_array_interface__ = allocation.__cuda_array_interface__
        weakref.finalize(self, _park_if_capturing, allocation).atexit = False


def _park_if_capturing(allocation: Tensor) -> None:
    if torch.cuda.is_current_stream_capturing():
        _parked.append(allocation)


def open_window(team: Team, size: int) -> DeviceWindow:
    _parked.clear()
    team.together(lambda: require_free_memory(size, team.device))
    if team.size == 1:  # nobody to map it for
        memory = torch.empty(size, dtype=torch.uint8, device=team.device)
        return DeviceWindow(memory, (memory.data_ptr(),), lambda: None)

    from torch.distributed import _symmetric_memory as symmetric

    with environment_defaults(_SETTINGS), _rendezvous_group(team) as group:
        memory = team.together(lambda: symmetric.empty(size, dtype=torch.uint8, device=team.device))
        handles = [team.together(lambda: symmetric.rendezvous(memory, group))]  # type: ignore[arg-type]
    # A peer's own mapping keeps this memory alive, so letting go of it needs no handshake.
    start = memory.data_ptr() - handles[0].buffer_ptrs[team.rank]
    addresses = tuple(address + start for address in handles[0].buffer_ptrs)
    lent = torch.as_tensor(_Loan(memory), device=team.device)
    assert lent.data_ptr() == memory.data_ptr(), "torch copied the window"
    return DeviceWindow(lent, addresses, handles.clear, lambda: _retired.extend([lent, *handles]))
