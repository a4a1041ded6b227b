"""What a layer may know of a world of one. Its kernels see `LocalPairs`, of port.cuh."""

from abc import ABC, abstractmethod

from torch import Tensor

from epmoe.config import MoEConfig
from epmoe.exchange.table import Table


class LocalPort(ABC):
    """Tensors are dense and checked, and hold at least one token.

    `slots` lists the served pairs by local expert, as `group_by_expert` does.
    """

    table: Table  # of the layer whose round it is

    def __init__(self, config: MoEConfig, expert_load: Tensor) -> None:
        self.config, self.device, self._load = config, expert_load.device, expert_load

    @abstractmethod
    def dispatch(self, x: Tensor, slots: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """A row for each slot, its scales if the config quantises, and each pair's row."""

    @abstractmethod
    def combine(
        self,
        y: Tensor,
        pair_rows: Tensor,
        ids: Tensor,
        weights: Tensor,
        active: Tensor | None,
        shared: Tensor | None,
        out: Tensor,
    ) -> None:
        """`shared` [S, T, H] is added last."""

    @abstractmethod
    def check(self) -> None:
        """Raise InputError once for a bad id. Queued work has ended."""
