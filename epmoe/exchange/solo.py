"""A world of one inside a larger job, for the integrations."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from epmoe.checks import whole_number
from epmoe.config import MoEConfig
from epmoe.errors import ConfigError, InputError
from epmoe.exchange.backend import Backend
from epmoe.exchange.exchange import Exchange
from epmoe.exchange.window.team import Team


class SoloExchange(Exchange):
    """Serves layers on a rank that has all the tokens, whatever process groups exist.

    `local_experts` are the experts that this rank holds, in the order of its weights. Pairs of
    other experts are masked, so the caller sums the ranks' results.
    """

    def __init__(
        self,
        config: MoEConfig,
        *,
        device: torch.device | str | int | None = None,
        local_experts: Sequence[int] | None = None,
    ) -> None:
        super().__init__(config, device=device)
        if local_experts is not None:
            last = config.num_experts - 1
            held = tuple(whole_number("a local expert", e, 0, last) for e in local_experts)
            if not held or len(set(held)) < len(held):
                raise ConfigError(f"local_experts must be distinct, and not none: {list(held)}")
            self._local_experts = held

    def _make_team(self, group: dist.ProcessGroup | None) -> Team:
        return Team(None, self.device, alone=True)

    def _open_backend(self) -> Backend:
        raise InputError("a SoloExchange has no window: it serves only layers")
