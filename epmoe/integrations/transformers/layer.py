"""The `MoELayer` that stands in for an experts module of transformers."""

import threading
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from epmoe.config import FP8
from epmoe.exchange import Exchange
from epmoe.layer import Experts, MoELayer
from epmoe.layer.fused_sm90.round import fusion_obstacle

_logger = logging.get_logger("transformers.epmoe")


def quantization(arguments: dict[str, Any]) -> str | None:
    """The `MoEConfig.quantize` with which these experts can be fused."""
    return "fp8" if arguments["down"].dtype == FP8 else None


def announce(module: Any, exchange: Exchange, path: str, *, warn: bool = False) -> None:
    ranks = exchange.world_size
    where = f"{ranks} ranks, {exchange.transport} transport" if ranks > 1 else "this rank alone"
    message = f"epmoe runs {type(module).__name__} on {where}: {path}"
    if warn:
        _logger.warning_once(message)
    else:
        _logger.info(message)


class BorrowingLayer:
    """Holds the module's weights only during a call.

    FSDP and offloading give a module new tensors in every forward pass, and a model that has
    been moved must leave no weights behind.
    """

    def __init__(self) -> None:
        self._layer: MoELayer | None = None
        self._form: object = None
        self._lock = threading.Lock()  # threads may share a model
        self._stream: torch.cuda.Stream | None = None

    def run(
        self,
        module: Any,
        exchange: Exchange,
        arguments: dict[str, Any],
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        rounds: int | None = None,
    ) -> Tensor:
        """`arguments` are the module's `ffn_arguments`."""
        tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
        form = exchange, [(name, t.shape, t.dtype, t.device) for name, t in tensors.items()]
        with self._lock:
            if self._layer is None or form != self._form:
                self._layer, self._form = _build(module, exchange, arguments), form
            if x.is_cuda and not torch.cuda.is_current_stream_capturing():
                self._follow_last_call(torch.cuda.current_stream(x.device))
            held: dict[str, Any] = self._layer.experts._parameters
            held.update(tensors)
            try:
                return self._layer(x, ids=ids, weights=weights, rounds=rounds)
            finally:
                held.update(dict.fromkeys(tensors))

    def _follow_last_call(self, stream: torch.cuda.Stream) -> None:
        """A layer's kernels share its tile counters, so two streams must take turns."""
        if self._stream is not None and self._stream != stream:
            stream.wait_stream(self._stream)
        self._stream = stream


def _build(module: Any, exchange: Exchange, arguments: dict[str, Any]) -> MoELayer:
    layer = MoELayer(exchange, None, Experts(**arguments))
    if layer.fused:
        announce(module, exchange, "the fused layer")
    elif exchange.device.type == "cpu":
        announce(module, exchange, "the staged layer, on the CPU")
    else:
        needs = fusion_obstacle(exchange, layer.experts)
        announce(module, exchange, f"the staged layer, as the fused one needs {needs}", warn=True)
    return layer
