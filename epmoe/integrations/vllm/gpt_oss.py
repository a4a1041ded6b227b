"""gpt-oss's block runs its gate itself. This leaves the gate to epmoe's layer, and saves a GEMM."""

import functools
from typing import Any

from torch import Tensor
from vllm.model_executor.models.gpt_oss import MLPBlock

from epmoe.integrations.vllm.methods import EpmoeMethod

_stock_init, _stock_forward = MLPBlock.__init__, MLPBlock.forward


def take_over_gates() -> None:
    MLPBlock.__init__, MLPBlock.forward = _init, _forward


@functools.wraps(_stock_init)
def _init(block: MLPBlock, *args: Any, **kwargs: Any) -> None:
    _stock_init(block, *args, **kwargs)
    whole = isinstance(block.experts.routed_experts.quant_method, EpmoeMethod)
    if whole and type(block) is MLPBlock and not block.is_sequence_parallel:
        vars(block.experts)["gate"] = block.router  # no submodule, so its weights keep one name


def _forward(block: MLPBlock, x: Tensor) -> Tensor:
    if block.experts.gate is None:
        return _stock_forward(block, x)
    return block.experts(hidden_states=x, router_logits=x)
