"""The exchange over a process group's all-to-all: any number of ranks, on any number of nodes.

A sending half packs its rows, and the receiving half moves them. Sizes follow the routing, so
the host waits in each call. collective_fixed.py has the calls that a CUDA graph captures.
"""

from typing import NoReturn

import torch
from torch import Tensor

from epmoe.config import MoEConfig, pairs_per_token, payload_dtype, scales_per_row
from epmoe.errors import ConfigError
from epmoe.exchange.backend import ExpertBuffers
from epmoe.exchange.eager.backend import EagerBackend, as_bytes, own_modes
from epmoe.exchange.eager.collective_link import Broken, wire_device
from epmoe.exchange.eager.graph_link import GraphLink
from epmoe.exchange.eager.groups import add_gloo, team_of
from epmoe.exchange.eager.handshake import Call, Faults
from epmoe.exchange.stamp import NO_STAMP, clashes
from epmoe.exchange.survivors import Survivors
from epmoe.exchange.window.host import available_memory
from epmoe.exchange.window.team import Team
from epmoe.placement import most_slots


class CollectiveBackend(EagerBackend):
    _outgoing: tuple[Tensor, list[int]]  # uint8 rows, and how many of them go to each rank
    _slots: Tensor  # those of the inbox that the last dispatch filled, ascending
    _sent_stamp = NO_STAMP  # of the latest combine
    _returned: Tensor
    _place: Tensor  # in `_returned`, of each [token, k] or each [rank, token]

    def __init__(self, config: MoEConfig, team: Team, timeout: float, expert_load: Tensor) -> None:
        device = team.device
        regions: dict[str, Tensor] = {}
        team.together(lambda: regions.update(_allocate_inbox(config, team.size, device)))
        super().__init__(config, team, timeout, regions, expert_load)
        # It numbers the ranks by their place in `_live`.
        self._link: GraphLink | None = None
        self._retired: list[GraphLink] = []
        if team.group is not None and team.size > 1:
            self._wire, self._group = wire_device(team.group, device), team.group
            self._link = GraphLink(team, self._wire, timeout)
        self._fields = ["rows", "ids", "weights", "positions"] + ["scales"] * bool(config.quantize)

    @own_modes()
    def send_dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        active: Tensor | None,
        scales: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        self._plan = plan = self._plan_dispatch(ids, weights, active)
        records = self._pack(x, scales, *plan.needed.nonzero().unbind(1))
        self._outgoing = records, plan.needed.sum(1).tolist()

    def _pack(self, x: Tensor, scales: Tensor | None, ranks: Tensor, tokens: Tensor) -> Tensor:
        """A uint8 record for each (rank, token): the token's slot, and then `_fields`."""
        values = {name: as_bytes(rows)[tokens] for name, rows in self._payload(x, scales).items()}
        values |= self._plan.pairs_for(ranks[:, None], tokens)
        slots = self._rank * self._config.max_tokens + tokens[:, None]
        record = [slots, *(values[name] for name in self._fields)]
        return torch.cat(list(map(as_bytes, record)), 1)

    def _unpack(self, records: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The records' slots, and the bytes of each field."""
        widths = [self.regions[name][0, 0].nbytes for name in self._fields]
        slots, *values = records.split([8, *widths], 1)
        return from_bytes(slots, torch.int64)[:, 0], dict(zip(self._fields, values, strict=True))

    @own_modes()
    def receive_dispatch(self, buffers: ExpertBuffers | None) -> None:
        records = self._transfer(Call.DISPATCH_RANK if buffers is None else Call.DISPATCH_EXPERT)
        self._slots, values = self._unpack(records)
        self.regions["ids"].fill_(-1)
        self.regions["weights"].zero_()
        for name, value in values.items():
            as_bytes(self.regions[name].flatten(0, 1)).index_copy_(0, self._slots, value)
        if buffers is not None:
            slots, _, local = self._find_pairs()
            counts = self.regions["counts"].view(-1)
            cells = slots // self._config.max_tokens * self._most_local + local
            counts.copy_(cells.bincount(minlength=len(counts)))
            self._expand(buffers, self._prefix_sum(buffers))

    @own_modes()
    def send_combine(self, y: Tensor, buffers: ExpertBuffers | None) -> None:
        if self._returns_pairs(buffers):
            slots, rows = self._arrivals.slots, y[self._arrivals.rows]
        elif buffers is not None:
            slots, rows = self._reduce(y)
        else:
            slots, rows = self._slots, y[self._slots]
        owners = slots // self._config.max_tokens
        self._sent_stamp = self._read_stamp()
        self._outgoing = as_bytes(rows), owners.bincount(minlength=self._world).tolist()

    @own_modes()
    def receive_combine(
        self,
        out: Tensor,
        weights: Tensor | None,
        shared: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        try:
            rows = self._transfer(Call.COMBINE_RANK if buffers is None else Call.COMBINE_EXPERT)
            if self._link:
                stamps = dict(zip(self._live, self._link.stamps, strict=True))
                if faults := clashes(stamps, self._rank):
                    self.fail(faults)
        except BaseException:
            out.fill_(torch.nan)
            raise
        self._returned = rows.view(-1).view(self._config.dtype).view(-1, self._config.hidden)
        plan = self._plan
        if self._returns_pairs(buffers):  # rows arrive in the order (rank, token, k)
            order = (
                plan.ranks.masked_fill(plan.ranks < 0, self._world).flatten().argsort(stable=True)
            )
            self._place = order.argsort().view_as(plan.ranks)
        else:
            self._place = plan.needed.flatten().cumsum(0).view_as(plan.needed) - 1
        out.copy_(self._sum_returns(weights, shared, buffers))
        del self._returned

    def _pair_rows(self, k: int, tokens: Tensor) -> Tensor:
        return self._returned[self._place[tokens, k]]

    def _rank_rows(self, rank: int, tokens: Tensor) -> Tensor:
        return self._returned[self._place[rank, tokens]]

    def _transfer(self, call: Call) -> Tensor:
        self.raise_if_failed()  # a pending call's wait() may come again
        rows, counts = self._outgoing
        del self._outgoing
        if not self._link:
            return rows
        try:
            tokens, depth = len(self._plan.live), self._depth(call)
            counts = [counts[rank] for rank in self._live]
            return self._link.all_to_all(call, self._sent_stamp, rows, counts, tokens, depth)
        except Broken as broken:
            self._fail_for(broken)
        except BaseException:
            self._abandon()
            raise

    def _depth(self, call: Call) -> int:
        """The most rows that cross between two ranks for one token."""
        by_pair = call == Call.COMBINE_EXPERT and self._config.combine == "exact"
        return min(self._config.top_k, self._most_local) if by_pair else 1

    def _fail_for(self, broken: Broken) -> NoReturn:
        self.fail({self._live[seat]: fault for seat, fault in broken.faults.items()})

    def _tell_peers(self, faults: Faults) -> None:
        if self._link:
            seats = enumerate(self._live)
            self._link.leave_notice({seat: faults[rank] for seat, rank in seats if rank in faults})

    def regroup(self, survivors: Survivors) -> None:
        if self._link:
            self._retired.append(self._link)
            self._link.retire()
        self._link, self._live = None, survivors.ranks
        if len(self._live) > 1:
            team = team_of(survivors, self._group.get_group_store(), self._device)
            with team.setting_up(self._timeout):
                if self._wire.type == "cpu":
                    add_gloo(team, self._timeout)
                link = GraphLink(team, self._wire, self._timeout)
            self._link = link

    def close(self, by_exception: bool) -> None:
        super().close(by_exception)
        if self._link:
            self._link.close()
        self._link = None


def from_bytes(columns: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, as some columns of a uint8 matrix need not be aligned for a view."""
    values = columns.new_empty((len(columns), columns.shape[1] // dtype.itemsize), dtype=dtype)
    as_bytes(values).copy_(columns)
    return values


def _allocate_inbox(config: MoEConfig, world_size: int, device: torch.device) -> dict[str, Tensor]:
    """The regions of a window that hold data, in private memory and for any number of ranks."""
    slots, pairs = (world_size, config.max_tokens), pairs_per_token(config)
    shapes: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "counts": ((world_size, most_slots(config, world_size)), torch.int32),
        "ids": ((*slots, pairs), torch.int32),
        "weights": ((*slots, pairs), torch.float32),
        "positions": ((*slots, pairs), torch.int32),
        "scales": ((*slots, scales_per_row(config)), torch.float32),
        "rows": ((*slots, config.hidden), payload_dtype(config)),
        "returns": ((world_size * config.max_tokens, config.hidden), config.dtype),
    }
    size = sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in shapes.values())
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()
    if device.type == "cuda":  # PyTorch's cache is free to us as well
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if size > free:
        raise ConfigError(
            f"the exchange's buffers need {size} bytes, but {device} has {free} bytes free. "
            "Lower max_tokens"
        )
    return {name: torch.empty(s, dtype=dtype, device=device) for name, (s, dtype) in shapes.items()}
