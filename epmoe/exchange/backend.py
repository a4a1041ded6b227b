"""What `Exchange` asks of an implementation, once it has checked the caller's arguments."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from epmoe.config import MoEConfig, payload_dtype, scales_per_row
from epmoe.exchange.faults import Fault
from epmoe.exchange.stamp import NO_STAMP
from epmoe.exchange.survivors import Survivors
from epmoe.exchange.table import Encoder, Table


@dataclass(frozen=True)
class ExpertBuffers:
    """The results of a dispatch in the expert layout, reused each round."""

    expand_x: Tensor
    assist_info: Tensor
    expert_token_nums: Tensor
    recv_count: Tensor
    scales: Tensor

    @classmethod
    def allocate(
        cls, config: MoEConfig, world_size: int, local_experts: int, device: torch.device
    ) -> "ExpertBuffers":
        rows = config.max_tokens * world_size * min(config.top_k, local_experts)
        return cls(
            torch.empty((rows, config.hidden), dtype=payload_dtype(config), device=device),
            torch.empty((rows, 3), dtype=torch.int32, device=device),
            torch.empty(local_experts, dtype=torch.int32, device=device),
            torch.empty(1, dtype=torch.int32, device=device),
            torch.empty((rows, scales_per_row(config)), dtype=torch.float32, device=device),
        )


@dataclass(frozen=True)
class RankBuffers:
    """The results of a dispatch in the rank layout: `world_size * max_tokens` rows each."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    scales: Tensor
    y: Tensor

    @classmethod
    def of_window(cls, regions: dict[str, Tensor]) -> "RankBuffers":
        x, ids, weights, scales = (
            regions[name].flatten(0, 1) for name in ("rows", "ids", "weights", "scales")
        )
        # `data` gives a tensor its own count of writes; views share the window's.
        return cls(x, ids.data, weights.data, scales, regions["returns"][: len(x)])

    def were_written(self) -> bool:
        """Whether PyTorch has ever written to the ids or the weights."""
        return bool(self.ids._version or self.weights._version)


class Backend(ABC):
    """One rank's end of an exchange.

    Calls come in legal order: each send is followed by its receive, and a combine belongs to
    the dispatch before it. Tensors are contiguous, aligned to 16 bytes and on the right device.
    `buffers` is None in the rank layout.
    """

    rank_buffers: RankBuffers
    encode: Encoder  # for the tables that it reads
    default_table: Table  # of the config's placement
    table: Table  # of the next or the latest dispatch
    # What the next combine tells the peers of the layer that it serves: see stamp.py.
    stamp = NO_STAMP
    router: Tensor | None = None

    @abstractmethod
    def send_dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        active: Tensor | None,
        scales: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        """Send and count. With `scales`, x is already quantised."""

    @abstractmethod
    def receive_dispatch(self, buffers: ExpertBuffers | None) -> None:
        """Wait, prefix-sum and expand."""

    @abstractmethod
    def send_combine(self, y: Tensor, buffers: ExpertBuffers | None) -> None:
        """Return the experts' rows. `y` may be `rank_buffers.y` itself."""

    @abstractmethod
    def receive_combine(
        self,
        out: Tensor,
        weights: Tensor | None,
        shared: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        """Wait and sum. `weights` replace the dispatch's; `shared` [S, T, H] is added last."""

    def dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        active: Tensor | None,
        scales: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        """Both halves."""
        self.send_dispatch(x, ids, weights, active, scales, buffers)
        self.receive_dispatch(buffers)

    def combine(
        self,
        y: Tensor,
        out: Tensor,
        weights: Tensor | None,
        shared: Tensor | None,
        buffers: ExpertBuffers | None,
    ) -> None:
        """Both halves."""
        self.send_combine(y, buffers)
        self.receive_combine(out, weights, shared, buffers)

    def wait_seconds(self) -> list[float] | None:
        """The time spent waiting for each rank, where the transport can tell ranks apart."""
        return None

    @abstractmethod
    def fail(self, faults: Mapping[int, Fault]) -> NoReturn:
        """Raise a PeerError, now and from every later call."""

    @abstractmethod
    def abandon(self) -> None:
        """This rank cannot go on: fail its later calls and replays, and tell the peers."""

    @abstractmethod
    def stop(self, faults: Mapping[int, Fault]) -> None:
        """Fail, if that has not happened yet, tell the peers, and let queued work end."""

    @abstractmethod
    def regroup(self, survivors: Survivors) -> None:
        """After `stop`, by all survivors: move to windows that only they can reach."""

    @abstractmethod
    def resume(self) -> None:
        """Once all survivors have regrouped: start afresh among them."""

    @abstractmethod
    def raise_if_failed(self) -> None:
        """Raise a PeerError that is already known, without waiting for anything."""

    def wait_for_replays(self) -> None:
        """Where they have no deadline of their own, so that a synchronise cannot hang."""
        return

    @abstractmethod
    def check(self) -> None:
        """Wait for queued work; raise PeerError, or InputError once for bad ids."""

    @abstractmethod
    def close(self, by_exception: bool) -> None:
        """Tell the peers and release what can be released, without waiting for any of them."""
