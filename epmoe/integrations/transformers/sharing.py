"""The exchange that a model's layers share, and its settings."""

import weakref
from typing import Any

from torch import Tensor, nn

from epmoe.checks import whole_number
from epmoe.config import MAX_TOKENS, MoEConfig
from epmoe.errors import ConfigError
from epmoe.exchange import Exchange
from epmoe.exchange.options import checked_timeout
from epmoe.exchange.transports import TRANSPORTS

_settings: dict[str, Any] = {}


def configure(*, max_tokens: int = 256, transport: str = "auto", timeout: float = 60.0) -> None:
    """Set up the exchanges of the models loaded from now on. Call it alike on every rank.

    Args:
        max_tokens: a rank's tokens in one round. A longer batch takes several rounds.
        transport, timeout: as for `Exchange`.
    """
    max_tokens = whole_number("max_tokens", max_tokens, 1, MAX_TOKENS)
    if transport not in TRANSPORTS:
        raise ConfigError(f"transport must be one of {TRANSPORTS}, got {transport!r}")
    _settings.update(max_tokens=max_tokens, transport=transport, timeout=checked_timeout(timeout))


configure()


class ModelExchanges:
    """One exchange for each shape of layer, made on first use: only then are K and dtype known."""

    def __init__(self, mesh: Any) -> None:
        self._mesh = mesh
        self._max_tokens, self._transport = _settings["max_tokens"], _settings["transport"]
        self.timeout = _settings["timeout"]
        self.by_shape: dict[tuple[Any, ...], Exchange] = {}

    def serving(self, x: Tensor, experts: int, top_k: int, quantize: str | None) -> Exchange:
        shape = experts, top_k, x.shape[1], x.dtype, x.device, quantize
        if shape not in self.by_shape:
            config = MoEConfig(
                num_experts=experts,
                top_k=top_k,
                hidden=x.shape[1],
                max_tokens=self._max_tokens,
                dtype=x.dtype,
                quantize=quantize,
            )
            exchange = Exchange(
                config,
                group=self._mesh.get_group(),
                device=x.device,
                transport=self._transport,
                timeout=self.timeout,
            )
            weakref.finalize(self, exchange.close).atexit = False
            self.by_shape[shape] = exchange
        return self.by_shape[shape]


_of_module: weakref.WeakKeyDictionary[nn.Module, ModelExchanges] = weakref.WeakKeyDictionary()


def exchanges_for(module: nn.Module, mesh: Any) -> ModelExchanges:
    """transformers makes one mesh object for each model, so that tells whose layer this is."""
    shared = next((found for found in _of_module.values() if found._mesh is mesh), None)
    _of_module[module] = shared or ModelExchanges(mesh)
    return _of_module[module]


def exchanges(model: nn.Module) -> list[Exchange]:
    """The exchanges that `model` has made so far: one, unless its layers differ in shape."""
    owners = dict.fromkeys(_of_module[part] for part in model.modules() if part in _of_module)
    return [exchange for owner in owners for exchange in owner.by_shape.values()]
