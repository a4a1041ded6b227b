"""Process groups that the collective transport makes for itself.

`dist.new_group` would need all ranks of the job, or names that all members count alike.
"""

import ctypes
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from epmoe.exchange.survivors import Survivors
from epmoe.exchange.window.device import environment_defaults
from epmoe.exchange.window.team import Team

_SLACK = 5.0  # seconds past the timeout, after which Gloo drops an operation that was given up
# Otherwise PyTorch starts a watchdog, which ends the process if a peer dies in a transfer.
_NO_WATCHDOG = {"TORCH_NCCL_BLOCKING_WAIT": "1"}

# By the group whose ranks it has.
_nccl_groups = weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]()
_aborted: set[dist.ProcessGroup] = set()


def keep_for_good(group: dist.ProcessGroup) -> None:
    """Even at exit. Its destructor would wait for an operation that is stuck, or for its graphs."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def _install(backend: Any, kind: Any, group: dist.ProcessGroup, wire: torch.device) -> None:
    group._set_default_backend(kind)
    group._register_backend(wire, kind, backend)


def _own_store(team: Team) -> dist.Store:
    """A connection of its own, as a wait on it would hold up the meeting's heartbeats."""
    group: Any = team.group
    return dist.PrefixStore(f"epmoe/{team.meeting.name}/backend", group.get_group_store().clone())


def nccl_group(team: Team, wire: torch.device) -> dist.ProcessGroup:
    """Of the team's ranks. All exchanges on their group share it, until it is aborted."""
    assert team.group is not None
    if all(team.gather(team.group in _nccl_groups and not is_aborted(_nccl_groups[team.group]))):
        return _nccl_groups[team.group]
    store = team.together(lambda: team.call_blocking(lambda: _own_store(team)))
    group = dist.ProcessGroup(store, team.rank, team.size)
    with environment_defaults(_NO_WATCHDOG):
        backend = dist.ProcessGroupNCCL(
            store, team.rank, team.size, dist.ProcessGroupNCCL.Options()
        )
    _install(backend, group.BackendType.NCCL, group, wire)
    keep_for_good(group)

    def connect() -> None:
        """NCCL connects on first use and blocks while it does: get that done while all are here."""
        torch.cuda.set_device(wire)
        probe = torch.zeros(team.size, dtype=torch.uint8, device=wire)
        dist.all_to_all_single(torch.empty_like(probe), probe, group=group)

    team.together(lambda: team.call_blocking(connect))
    _nccl_groups[team.group] = group
    return group


def note_abort(group: dist.ProcessGroup) -> None:
    _aborted.add(group)


def is_aborted(group: dist.ProcessGroup) -> bool:
    """By any exchange of this process."""
    return group in _aborted


def team_of(survivors: Survivors, store: Any, device: torch.device) -> Team:
    """Its ranks are numbered from 0, and its group has no backend yet."""
    ranks = survivors.ranks
    name = f"epmoe/survivors{survivors.addresses[ranks[0]]}"  # random, and new in each attempt
    seat = ranks.index(survivors.rank), len(ranks)
    return Team(dist.ProcessGroup(dist.PrefixStore(name, store), *seat), device)


def add_gloo(team: Team, timeout: float) -> None:
    def connect() -> None:
        assert team.group is not None
        limit = timedelta(seconds=timeout + _SLACK)
        backend = dist.ProcessGroupGloo(_own_store(team), team.rank, team.size, limit)
        _install(backend, team.group.BackendType.GLOO, team.group, torch.device("cpu"))

    team.together(lambda: team.call_blocking(connect))
