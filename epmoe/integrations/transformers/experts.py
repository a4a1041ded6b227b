"""The experts implementation: this rank's experts on tokens that are already here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from epmoe.errors import InputError
from epmoe.experts import expert_ffn
from epmoe.integrations.transformers.weights import ffn_arguments
from epmoe.routing import group_by_expert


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


@torch.compiler.disable
def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Ids outside this rank's experts add nothing: transformers marks other ranks' pairs so."""

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        arguments = ffn_arguments(module)
        counts, _, slots = group_by_expert(ids, len(arguments["down"]))
        rows = x[slots // ids.shape[1]]
        expert_ffn(rows, counts, out=rows, **arguments)
        pairs = x.new_zeros(len(slots) + 1, x.shape[1])  # the last row takes the slots of -1
        pairs[slots] = rows
        return (pairs[:-1].unflatten(0, ids.shape) * weights.float()[..., None]).sum(1).to(x.dtype)

    return without_gradient(run, module, hidden_states, top_k_index, top_k_weights)
