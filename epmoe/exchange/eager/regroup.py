"""A process group of the survivors of an exclusion, and a link on it.

`dist.new_group` would need all ranks of the job, or names that all survivors count alike.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from epmoe.exchange.eager.graph_link import GraphLink
from epmoe.exchange.survivors import Survivors
from epmoe.exchange.window.team import Team

_SLACK = 5.0  # seconds past the timeout, after which Gloo drops an operation that was given up


def link_survivors(
    survivors: Survivors, store: Any, device: torch.device, wire: torch.device
) -> GraphLink:
    """Its ranks are numbered from 0. Rows cross by NCCL if `wire` is a GPU, or else by Gloo."""
    ranks = survivors.ranks
    seat = ranks.index(survivors.rank), len(ranks)
    name = f"epmoe/survivors{survivors.addresses[ranks[0]]}"  # random, and new in each attempt
    group = dist.ProcessGroup(dist.PrefixStore(name, store), *seat)

    def connect() -> None:
        # A connection of its own, as a wait on it would hold up the meeting's heartbeats.
        own = dist.PrefixStore(f"{name}/backend", store.clone())
        backend: Any
        if wire.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            kind, backend = group.BackendType.NCCL, dist.ProcessGroupNCCL(own, *seat, options)
        else:
            limit = timedelta(seconds=survivors.timeout + _SLACK)
            kind, backend = group.BackendType.GLOO, dist.ProcessGroupGloo(own, *seat, limit)
        group._set_default_backend(kind)
        group._register_backend(wire, kind, backend)

    team = Team(group, device)
    with team.setting_up(survivors.timeout):
        team.together(lambda: team.call_blocking(connect))
        return GraphLink(team, wire, survivors.timeout)
