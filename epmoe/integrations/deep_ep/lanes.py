"""The exchanges behind a buffer, opened when a call first shows their shape."""

import itertools
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe.config import MAX_TOKENS, MoEConfig
from epmoe.errors import ConfigError, InputError, PeerError
from epmoe.exchange import Exchange
from epmoe.integrations.deadlines import finish

LANES = 2  # dispatches that may await their combine at once
_LEAST_ROOM = 1024  # tokens, in normal mode

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Lane:
    """An exchange, and the faults that only the device has seen so far."""

    exchange: Exchange
    fullest: Tensor  # int32 [L]: the most rows that each expert has had in low-latency mode
    stray: Tensor  # int32: the highest id of a token beyond an elastic dispatch's bound, or -1
    live: "Handle | None" = None


@dataclass(eq=False)
class Handle:
    """A dispatch that awaits its combine."""

    lane: Lane
    tokens: int
    serial: int = field(default_factory=itertools.count().__next__, kw_only=True)


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Lanes:
    """Every choice here follows from the sequence of calls, so all ranks make the same one."""

    def __init__(self, group: dist.ProcessGroup, owner: str, timeout: float) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise ConfigError(f"group must be a process group that holds this rank, got {group!r}")
        self._group, self._owner, self._timeout = group, owner, timeout
        self._by_shape: dict[tuple[MoEConfig, torch.device], list[Lane]] = {}
        self._rooms: dict[tuple[MoEConfig, torch.device], int] = {}
        self._closed = False
        self._failure: str | None = None

    def __iter__(self) -> Iterator[Lane]:
        return itertools.chain(*self._by_shape.values())

    def pick(self, config: MoEConfig, device: torch.device) -> Lane:
        """A free lane, or else that of the oldest live handle."""
        self._require_open()
        lanes = self._by_shape.setdefault((config, device), [])
        lane = next((lane for lane in lanes if lane.live is None), None)
        # The second is opened only when needed, as it makes every wait of the first slower.
        if lane is None and len(lanes) < LANES:
            exchange = self._open(config, device)
            with torch.inference_mode(False):
                fullest = torch.zeros(len(exchange.local_experts), dtype=torch.int32, device=device)
                lanes.append(lane := Lane(exchange, fullest, fullest.new_full((), -1)))
        return lane or min(lanes, key=lambda lane: lane.live.serial if lane.live else -1)

    def for_normal(self, shape: MoEConfig, device: torch.device, tokens: int) -> tuple[Lane, int]:
        """A lane, and the largest T of any rank. A shape's first batch settles its room."""
        self._require_open()
        if capturing(device):
            raise InputError("normal mode waits for its counts, so a CUDA graph cannot capture it")
        own = torch.tensor(tokens, device="cpu" if self._on_host() else device)
        most = int(self.all_reduce(own, dist.ReduceOp.MAX))
        fitting = min(max(_LEAST_ROOM, 1 << (most - 1).bit_length()), MAX_TOKENS)
        room = self._rooms.setdefault((shape, device), fitting)
        return self.pick(replace(shape, max_tokens=room), device), most

    def live(self, handle: Handle, kind: type[Handle], call: str) -> Lane:
        """The lane of a handle that may still be combined."""
        self._require_open()
        if not isinstance(handle, kind) or handle.lane not in self:
            raise InputError(f"handle must come from this {self._owner}'s {call}")
        if handle.lane.live is not handle:
            raise InputError(
                f"handle is stale: it serves one combine, and {LANES} may be live at once"
            )
        return handle.lane

    def all_reduce(self, values: Tensor, operation: dist.ReduceOp.RedOpType) -> Tensor:
        """The result lies where the group works: on the host, for Gloo."""
        values = values.cpu() if self._on_host() else values
        work = dist.all_reduce(values, operation, self._group, async_op=True)
        try:
            finish(work, f"the {self._owner}'s all-reduce", self._timeout)
        except PeerError as error:
            self._failure = str(error)  # a late peer would pair it with the wrong call
            raise
        return values

    def check(self) -> None:
        self._raise_if_failed()
        for lane in self:
            lane.exchange.check()
            most, stray = int(lane.fullest.max()), int(lane.stray)
            lane.fullest.zero_()
            lane.stray.fill_(-1)
            if most > (room := lane.exchange.config.max_tokens * self._group.size()):
                raise InputError(
                    f"an expert was sent {most} rows and has room for {room}, so some results "
                    "were NaN: in low-latency mode a token must not name an expert twice"
                )
            if stray >= 0:
                raise InputError(
                    f"expert {stray} was sent a token beyond this rank's num_max_tokens_per_rank, "
                    "so results were wrong: all ranks must give a dispatch the same value"
                )

    def close(self) -> None:
        self._closed = True
        for lane in self:
            lane.exchange.close()
        self._by_shape.clear()

    def _require_open(self) -> None:
        if self._closed:
            raise InputError(f"this {self._owner} has been destroyed")
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise PeerError(self._failure)

    def _on_host(self) -> bool:
        return "gloo" in dist.get_backend(self._group)

    def _open(self, config: MoEConfig, device: torch.device) -> Exchange:
        if capturing(device):
            raise InputError(
                "this dispatch needs a new exchange, which cannot be opened while a CUDA graph is "
                "captured: make the same sequence of calls once before capturing"
            )
        exchange = Exchange(config, group=self._group, device=device, timeout=self._timeout)
        _log.info("epmoe serves DeepEP's API on the %s transport: %s", exchange.transport, config)
        if exchange.transport == "collective":
            warnings.warn(
                "these ranks cannot share memory, so epmoe uses its collective transport, which "
                "waits on the host and cannot be captured in a CUDA graph",
                stacklevel=2,
            )
        return exchange
