"""The experts implementation: this rank's experts on tokens that are already here."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from epmoe.config import MAX_EXPERTS, MoEConfig
from epmoe.errors import InputError
from epmoe.exchange import SoloExchange
from epmoe.integrations.transformers.layer import BorrowingLayer, quantization
from epmoe.integrations.transformers.weights import ffn_arguments

_ROUND_TOKENS = 8192  # costs no memory: a layer on one rank sizes its scratch by the batch


class InferenceOnly(torch.autograd.Function):
    """Lets a forward pass run with gradients on, but no backward pass skip the experts unseen."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        return function(*inputs[:3])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise InputError("epmoe has no backward pass: train with another implementation")


def without_gradient(
    function: Callable[..., Tensor], module: Any, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    if not torch.is_grad_enabled():
        return function(x, ids, weights)
    return InferenceOnly.apply(function, x, ids, weights, *module.parameters())


class _LocalExperts:
    """One module's layer, in a world of one."""

    def __init__(self) -> None:
        self._exchanges: dict[tuple[Any, ...], SoloExchange] = {}
        self._layer = BorrowingLayer()

    def run(self, module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        arguments = ffn_arguments(module)
        count, top_k, quantize = len(arguments["down"]), ids.shape[1], quantization(arguments)
        shape = count, top_k, x.shape[1], x.dtype, x.device, quantize
        if shape not in self._exchanges:
            config = MoEConfig(
                # The id `count` is an expert that lives elsewhere, so its pairs are masked.
                num_experts=max(count, top_k, min(count + 1, MAX_EXPERTS)),
                top_k=top_k,
                hidden=x.shape[1],
                max_tokens=_ROUND_TOKENS,
                dtype=x.dtype,
                quantize=quantize,
            )
            local = list(range(count))
            self._exchanges[shape] = SoloExchange(config, device=x.device, local_experts=local)
        return self._layer.run(module, self._exchanges[shape], arguments, x, ids, weights)


_of_module: weakref.WeakKeyDictionary[Any, _LocalExperts] = weakref.WeakKeyDictionary()


@torch.compiler.disable
def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The id after this rank's last expert adds nothing: so transformers marks others' pairs."""
    if module not in _of_module:
        _of_module[module] = _LocalExperts()
    run = functools.partial(_of_module[module].run, module)
    return without_gradient(run, module, hidden_states, top_k_index, top_k_weights)
