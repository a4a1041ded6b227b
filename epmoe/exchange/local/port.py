"""What a layer may know of a world of one. Its kernels see `LocalPairs`, of port.cuh."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from epmoe.config import MoEConfig


class LocalPort(ABC):
    """Tensors are dense and checked, and hold at least one token.

    `slots` lists the served pairs by local expert, as `group_by_expert` does.
    """

    def __init__(self, config: MoEConfig, experts: Sequence[int], expert_load: Tensor) -> None:
        self.config, self.device, self._load = config, expert_load.device, expert_load
        self._local_of = None
        if list(experts) != list(range(config.num_experts)):
            index = {expert: local for local, expert in enumerate(experts)}
            table = [index.get(expert, -1) for expert in range(config.num_experts)]
            self._local_of = torch.tensor(table, dtype=torch.int32, device=self.device)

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
