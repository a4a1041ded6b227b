"""The collective transport while a CUDA graph is captured: no shape follows the data.

A round's capacity is the T of its dispatch, not `max_tokens`. Each peer gets a block with room for
all that T tokens can send it. Its rows in use come first, as collective.py would send them, and the
rest hold anything. So a rank that runs eagerly can take part: see graph_link.py.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from epmoe.config import MoEConfig
from epmoe.errors import ConfigError, InputError, PeerError
from epmoe.exchange.backend import ExpertBuffers
from epmoe.exchange.eager.backend import as_bytes, own_modes
from epmoe.exchange.eager.collective import CollectiveBackend, from_bytes
from epmoe.exchange.eager.collective_link import Broken
from epmoe.exchange.eager.graph_link import GraphLink
from epmoe.exchange.eager.handshake import Call, Faults
from epmoe.exchange.eager.header import stamp_on_device
from epmoe.exchange.faults import bad_id_error
from epmoe.exchange.stamp import NO_STAMP
from epmoe.exchange.window.team import Team

_log = logging.getLogger("epmoe.collective")

Term = tuple[Tensor, Tensor]  # bool [n]: which of some rows [n, H] count


@dataclass(frozen=True)
class Records:
    """The W * T records of a dispatch, in the order of their arrival."""

    counts: Tensor  # [W]: those in use from each source
    slots: Tensor  # source * max_tokens + token
    served: Tensor  # [W * T, pairs]
    weights: Tensor
    rows: Tensor | None  # [W * T, pairs]: in expand_x, and 0 for a pair that is not served


class CapturableBackend(CollectiveBackend):
    """Each round is the base class's, unless its dispatch is captured."""

    always_fixed = False  # for CPU ranks, which cannot capture, to test this code
    _fixed = False  # whether the latest round is
    _blocks: tuple[Tensor, Tensor, int | Tensor]  # to be sent, with their counts and the stamp
    _records: Records

    def __init__(self, config: MoEConfig, team: Team, timeout: float, expert_load: Tensor) -> None:
        super().__init__(config, team, timeout, expert_load)
        self._capacities: set[int] = set()
        # 1 + token * K + k of the first bad id in a fixed round, or 0; and then that id.
        self._first_bad = torch.zeros(2, dtype=torch.int64, device=self._device)

    def _is_capturing(self) -> bool:
        on_gpu = self._device.type == "cuda"
        return self.always_fixed or (on_gpu and torch.cuda.is_current_stream_capturing())

    def _is_eager(self) -> bool:
        """For the parts of a round after the first."""
        if not self._fixed and self._is_capturing():
            raise ConfigError(
                "a CUDA graph cannot capture the rest of a round on the collective transport, "
                "whose sizes an eager dispatch has set: capture the dispatch too"
            )
        return not self._fixed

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
        if not self._is_capturing():
            self.wait_for_replays()  # or the host could wait for a replay without end
            self._fixed = False
            return super().send_dispatch(x, ids, weights, active, scales, buffers)
        if self._link:
            self._link.begin_capture()
        self._fixed, world, capacity = True, self._world, len(x)
        if capacity not in self._capacities:
            self._capacities.add(capacity)
            _log.info("the collective transport is captured at a capacity of %d tokens", capacity)
        self._plan = plan = self._plan_dispatch(ids, weights, active)
        ranks = self._range(world)[:, None].expand(-1, capacity).flatten()
        records = self._pack(x, scales, ranks, _true_first(plan.needed).flatten())
        self._blocks = records.unflatten(0, (world, capacity)), plan.needed.sum(1), NO_STAMP

    def _note_bad_ids(self, ids: Tensor, bad: Tensor) -> None:
        if not self._fixed:
            return super()._note_bad_ids(ids, bad)
        if len(ids):
            any_bad, first = bad.flatten().long().max(0, keepdim=True)
            found = torch.cat([(first + 1) * any_bad, ids.flatten().gather(0, first).long()])
            self._first_bad.copy_(torch.where(self._first_bad[0] > 0, self._first_bad, found))

    @own_modes()
    def receive_dispatch(self, buffers: ExpertBuffers | None) -> None:
        if self._is_eager():
            return super().receive_dispatch(buffers)
        call = Call.DISPATCH_RANK if buffers is None else Call.DISPATCH_EXPERT
        blocks, counts, _ = self._transfer_blocks(call)
        capacity, room = blocks.shape[1], self._config.max_tokens
        slots, values = self._unpack(blocks.flatten(0, 1))
        used = self._range(capacity) < counts[:, None]
        # An aborted transfer leaves any bytes, and a wild index would end the CUDA context.
        tokens = (slots.view_as(used) % room).clamp(max=capacity - 1)
        slots = (self._range(self._world)[:, None] * room + tokens).flatten()
        ids = from_bytes(values["ids"], torch.int32).masked_fill(~used.flatten()[:, None], -1)
        weights, rows = from_bytes(values["weights"], torch.float32), None
        if buffers is None:
            self._fill_inbox(tokens, used, values)
        else:
            rows = self._fill_expand_x(buffers, slots, ids, values)
        self._records = Records(counts, slots, ids >= 0, weights, rows)

    def _fill_inbox(self, tokens: Tensor, used: Tensor, values: dict[str, Tensor]) -> None:
        """Each of a source's first T slots takes its record. The others have no pair."""
        world, capacity = used.shape
        record_of = tokens.new_full((world, capacity + 1), -1)
        numbers = self._range(world * capacity).view_as(used)
        record_of.scatter_(1, tokens.masked_fill(~used, capacity), numbers)
        record_of = record_of[:, :capacity]
        self.regions["ids"].fill_(-1)
        self.regions["weights"].zero_()
        for name, value in values.items():
            if name != "positions":
                self.regions[name].view(torch.uint8)[:, :capacity] = value[record_of.clamp(min=0)]
        for name, blank in (("ids", -1), ("weights", 0)):
            self.regions[name][:, :capacity].masked_fill_(record_of[..., None] < 0, blank)

    def _fill_expand_x(
        self, buffers: ExpertBuffers, slots: Tensor, ids: Tensor, values: dict[str, Tensor]
    ) -> Tensor:
        """Returns each pair's row. Pairs arrive by (source, token, k), which the sort keeps."""
        experts, room = len(buffers.expert_token_nums), self._config.max_tokens
        local_index = self.table.arrays["local_index"]
        local = local_index[ids.long().clamp(0, len(local_index) - 1)]
        local, order = local.masked_fill(ids < 0, experts).flatten().sort(stable=True)
        length = len(buffers.expand_x) // room * len(self._plan.live)
        bounds = torch.searchsorted(local, self._range(experts + 1)).clamp_(max=length)
        buffers.expert_token_nums.copy_(bounds.diff())
        buffers.recv_count.copy_(bounds[-1:])

        records, ks = order[:length] // self._pairs, order[:length] % self._pairs
        slots = slots[records]
        buffers.assist_info[:length] = torch.stack([slots // room, slots % room, ks], 1)
        for name, field in (("rows", buffers.expand_x), ("scales", buffers.scales)):
            if name in values:
                torch.index_select(values[name], 0, records, out=as_bytes(field[:length]))
        rows = torch.empty_like(order).scatter_(0, order, self._range(len(order)))
        return rows.masked_fill(rows >= length, 0).view_as(ids)

    @own_modes()
    def send_combine(self, y: Tensor, buffers: ExpertBuffers | None) -> None:
        if self._is_eager():
            return super().send_combine(y, buffers)
        records, world, capacity = self._records, self._world, len(self._plan.live)
        counts, depth = records.counts, 1
        if records.rows is None:
            rows = y.index_select(0, records.slots)
        elif self._returns_pairs(buffers):
            served = records.served.view(world, capacity * self._pairs)
            counts, depth = served.sum(1), self._depth(Call.COMBINE_EXPERT)
            pairs = _true_first(served)[:, : capacity * depth]
            rows = _rows_of(y, records.rows.view_as(served).gather(1, pairs).flatten())
        else:
            columns = zip(records.served.t(), records.rows.t(), records.weights.t(), strict=True)
            terms = ((on, _rows_of(y, at).float() * by[:, None]) for on, at, by in columns)
            rows = self._sum_masked(len(records.slots), terms)
        blocks = as_bytes(rows).unflatten(0, (world, capacity * depth))
        self._blocks = blocks, counts, stamp_on_device(self.stamp, self.router)

    @own_modes()
    def receive_combine(
        self,
        out: Tensor,
        weights: Tensor | None,
        shared: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        if self._is_eager():
            return super().receive_combine(out, weights, shared, buffers)
        call = Call.COMBINE_RANK if buffers is None else Call.COMBINE_EXPERT
        try:
            blocks, _, failed = self._transfer_blocks(call)
        except BaseException:
            out.fill_(torch.nan)
            raise
        returned, plan = blocks.view(self._config.dtype), self._plan

        def terms() -> Iterator[Term]:
            if self._returns_pairs(buffers):
                factors = plan.weights if weights is None else self._per_pair(weights)
                ranks = plan.ranks.flatten()
                nth = (ranks == self._range(self._world)[:, None]).cumsum(1) - 1
                places = ranks * blocks.shape[1] + nth.gather(0, ranks.clamp(min=0)[None])[0]
                places = places.masked_fill(ranks < 0, 0).view_as(plan.ranks)
                for on, at, by in zip((plan.ranks >= 0).t(), places.t(), factors.t(), strict=True):
                    yield on, returned.flatten(0, 1)[at].float() * by[:, None]
            else:
                places = (plan.needed.cumsum(1) - 1).clamp(min=0)
                for rank in self._ranks_in_order():
                    yield plan.needed[rank], returned[rank][places[rank]]
            for rows in () if shared is None else shared:
                yield plan.live, rows

        out.copy_(self._sum_masked(len(out), terms())).masked_fill_(failed, torch.nan)

    def _sum_masked(self, length: int, terms: Iterable[Term]) -> Tensor:
        """The bits of `_sum_in_order`: a sum from +0 is never -0, so adding +0 changes nothing."""
        total = torch.zeros(length, self._config.hidden, dtype=torch.float32, device=self._device)
        for counted, rows in terms:
            total += torch.where(counted[:, None], rows, 0)
        return total.to(self._config.dtype)

    def _transfer_blocks(self, call: Call) -> tuple[Tensor, Tensor, Tensor]:
        """As `GraphLink.fixed_all_to_all`."""
        self.raise_if_failed()
        blocks, counts, stamp = self._blocks
        del self._blocks
        if not self._link:
            return blocks, counts, counts.new_zeros((), dtype=torch.bool)
        try:
            blocks, counts = self._of_live(blocks), self._of_live(counts)
            tokens = len(self._plan.live)
            blocks, counts, failed = self._link.fixed_all_to_all(
                call, stamp, blocks, counts, tokens
            )
        except Broken as broken:
            self._fail_for(broken)
        except BaseException:
            self._abandon()
            raise
        return self._of_all(blocks), self._of_all(counts), failed

    def _of_live(self, by_rank: Tensor) -> Tensor:
        if len(self._live) == self._world:
            return by_rank
        return torch.stack([by_rank[rank] for rank in self._live])

    def _of_all(self, by_seat: Tensor) -> Tensor:
        """Zeros stand for the excluded ranks."""
        if len(self._live) == self._world:
            return by_seat
        parts, none = dict(zip(self._live, by_seat, strict=True)), torch.zeros_like(by_seat[0])
        return torch.stack([parts.get(rank, none) for rank in range(self._world)])

    def _ask_link(self, method: Callable[[GraphLink], None]) -> None:
        try:
            if self._link:
                method(self._link)
        except Broken as broken:
            if not self._faults:
                self._fail_for(broken)
        super().raise_if_failed()

    def raise_if_failed(self) -> None:
        self._ask_link(GraphLink.raise_if_failed)

    def wait_for_replays(self) -> None:
        self._ask_link(GraphLink.settle)

    def check(self) -> None:
        self.wait_for_replays()
        if self._capacities and self._bad_id is None:
            if self._device.type == "cuda":  # in a world of one, nothing has waited yet
                torch.cuda.synchronize(self._device)
            if any([link.was_replayed() for link in self._retired]):
                raise InputError(
                    "a graph from before exclude() was replayed, and gave NaN: on the collective "
                    "transport, capture it again"
                )
            place, value = self._first_bad.tolist()
            if place:
                self._first_bad.zero_()
                token, k = divmod(place - 1, self._config.top_k)
                self._bad_id = bad_id_error(value, token, k, self._config.num_experts)
        super().check()

    def stop(self, faults: Faults) -> None:
        super().stop(faults)
        with suppress(PeerError):
            self.wait_for_replays()

    def close(self, by_exception: bool) -> None:
        if by_exception:
            self.abandon()  # before the wait, so that the peers hear of it at once
        with suppress(PeerError):
            self.wait_for_replays()
        super().close(by_exception)


def _true_first(flags: Tensor) -> Tensor:
    """For each row, the columns that are true, ascending, and then the others."""
    return (~flags).to(torch.uint8).argsort(dim=1, stable=True)


def _rows_of(y: Tensor, indices: Tensor) -> Tensor:
    """A rank without experts has no row, not even one to fill its blocks with."""
    return y.index_select(0, indices) if len(y) else y.new_zeros((len(indices), y.shape[1]))
