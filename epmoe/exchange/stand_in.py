"""A rank of a node whose peers do not run, for the benchmark's rig with a stand-in link."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe.config import MoEConfig
from epmoe.exchange.cuda import CudaBackend
from epmoe.exchange.exchange import Exchange
from epmoe.exchange.window.device import DeviceWindow
from epmoe.exchange.window.layout import WindowLayout
from epmoe.exchange.window.team import Team


class _Mirrored(Team):
    """Every other rank answers as this one does."""

    def _end_step(
        self, value: Any, error: Exception | None = None, final: bool = False
    ) -> list[Any]:
        if error is not None:
            raise error
        return [value]


class _Echoing(CudaBackend):
    _loopback = True

    def _tell_peers(self, fault: object) -> None:
        """The windows outlive it, and none of their owners is waiting."""


class StandInExchange(Exchange):
    """Serves layers with `rounds=`, on windows that the caller keeps: uint8, of `window_bytes`.

    Its signal to a peer comes back as that peer's signal to it, and so only once the stores that it
    covers have landed. What the peers would have sent must lie in this rank's window beforehand.
    The kernels are those of any exchange. A peer's window may be in pinned host memory.
    """

    def __init__(
        self, config: MoEConfig, rank: int, windows: Sequence[Tensor], timeout: float = 10
    ) -> None:
        self._seat, self._windows = rank, windows
        super().__init__(config, device=windows[rank].device, timeout=timeout)

    def region(self, rank: int, name: str) -> Tensor:
        """Of any rank's window; window/layout.py has the names."""
        return WindowLayout(self.config, self.world_size).regions[name].view(self._windows[rank])

    def _make_team(self, group: dist.ProcessGroup | None) -> Team:
        team = _Mirrored(None, self.device, alone=True)
        team.rank, team.size = self._seat, len(self._windows)
        return team

    def _connect(self, transport: str) -> None:
        addresses = tuple(window.data_ptr() for window in self._windows)
        window = DeviceWindow(self._windows[self.rank], addresses, release=lambda: None)
        self.transport, options = "symm_mem", (self._timeout, None, False, self._load)
        with torch.cuda.device(self.device):
            self._open = _Echoing(self.config, self._team, lambda *_: window, *options)
