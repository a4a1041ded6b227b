"""The exchanges behind a `Buffer`, opened when a call first shows their shape."""

import itertools
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe.config import MoEConfig
from epmoe.errors import InputError
from epmoe.exchange import Dispatched, Exchange

LANES = 2  # dispatches that may await their combine at once
TIMEOUT = 300.0  # a server's ranks drift apart by minutes while they compile
_LEAST_ROOM = 256  # tokens, in normal mode

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Lane:
    exchange: Exchange
    fullest: Tensor  # int32 [L]: the most rows that each expert has had in low-latency mode
    live: "Handle | None" = None


@dataclass(eq=False)
class Handle:
    """What a combine needs of its dispatch. `dispatched` is None until it has been received."""

    lane: Lane
    tokens: int
    low_latency: bool
    dispatched: Dispatched | None = None
    # Normal mode: the window's row for each of the caller's. Low-latency mode: the caller's row
    # for each of `expand_x`.
    rows: Tensor = None  # type: ignore[assignment]
    serial: int = field(default_factory=itertools.count().__next__)


class Lanes:
    """Every choice here follows from the sequence of calls, so all ranks make the same one."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._by_shape: dict[tuple[MoEConfig, torch.device, bool], list[Lane]] = {}
        self._closed = False

    def __iter__(self) -> Iterator[Lane]:
        return itertools.chain(*self._by_shape.values())

    def for_low_latency(self, config: MoEConfig, device: torch.device) -> Lane:
        return self._pick(config, device, low_latency=True, room=config.max_tokens)

    def for_normal(self, config: MoEConfig, device: torch.device, tokens: int) -> Lane:
        """Normal mode names no largest batch, so the ranks agree on one and grow to it."""
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise InputError("normal mode waits for its counts, so a CUDA graph cannot capture it")
        most = self._largest(tokens, device)
        room = max(_LEAST_ROOM, 1 << (most - 1).bit_length())
        lane = self._pick(config, device, low_latency=False, room=room)
        if lane.exchange.config.max_tokens < most:
            lane.exchange.check()
            self._largest(0, device)  # a barrier: no peer still reads this rank's window
            lane.exchange.close()
            lane.exchange = self._open(replace(config, max_tokens=room), device)
        return lane

    def close(self) -> None:
        self._closed = True
        for lane in self:
            lane.exchange.close()
        self._by_shape.clear()

    def _pick(self, config: MoEConfig, device: torch.device, low_latency: bool, room: int) -> Lane:
        if self._closed:
            raise InputError("this Buffer has been destroyed")
        lanes = self._by_shape.setdefault((config, device, low_latency), [])
        lane = next((lane for lane in lanes if lane.live is None), None)
        # The second is opened only when needed, as it makes every wait of the first slower.
        if lane is None and len(lanes) < LANES:
            exchange = self._open(replace(config, max_tokens=room), device)
            with torch.inference_mode(False):
                fullest = torch.zeros(len(exchange.local_experts), dtype=torch.int32, device=device)
            lanes.append(lane := Lane(exchange, fullest))
        return lane or min(lanes, key=lambda lane: lane.live.serial if lane.live else -1)

    def _open(self, config: MoEConfig, device: torch.device) -> Exchange:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise InputError(
                "this dispatch needs a new exchange, which cannot be opened while a CUDA graph is "
                "captured: make the same sequence of calls once before capturing"
            )
        exchange = Exchange(config, group=self._group, device=device, timeout=TIMEOUT)
        _log.info("epmoe serves DeepEP's API on the %s transport: %s", exchange.transport, config)
        if exchange.transport == "collective":
            warnings.warn(
                "these ranks cannot share memory, so epmoe uses its collective transport, which "
                "waits on the host and cannot be captured in a CUDA graph",
                stacklevel=2,
            )
        return exchange

    def _largest(self, number: int, device: torch.device) -> int:
        on_host = "gloo" in dist.get_backend(self._group)
        value = torch.tensor(number, device="cpu" if on_host else device)
        dist.all_reduce(value, dist.ReduceOp.MAX, self._group)
        return int(value)
