"""A router's two launches for a decode step, prepared once. They give the bits of `route`."""

from typing import Any

import torch
from torch import Tensor

from epmoe.checks import is_dense
from epmoe.config import FLOAT_DTYPES, MoEConfig
from epmoe.exchange.port import Routing
from epmoe.labels import labelled
from epmoe.routing import logits, selection


class FewTokenRouter:
    """For up to `logits.FEW_TOKENS` tokens. It holds its weights' addresses, not the tensors."""

    @staticmethod
    def serves(
        config: MoEConfig, device: torch.device, weight: Tensor, bias: Tensor | None
    ) -> bool:
        def fits(tensor: Tensor, *shape: int) -> bool:
            return tensor.shape == shape and tensor.device == device and is_dense(tensor)

        if bias is not None and not (fits(bias, config.num_experts) and bias.dtype in FLOAT_DTYPES):
            return False
        fitting = fits(weight, config.num_experts, config.hidden)
        return fitting and weight.dtype == config.dtype != torch.float32

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        top_k: int,
        logits_dtype: torch.dtype,
        options: dict[str, Any],
    ) -> None:
        experts = len(weight)
        self._project = logits.prepare(weight, logits_dtype)
        self._select = selection.prepare(
            experts, top_k, logits_dtype, bias, weight.device, **options
        )
        self._ctas_across = -(-experts // 8)
        # In scratch memory: the weights, the ids, then the logits.
        self._pair_bytes = 4 * logits.FEW_TOKENS * top_k
        self.scratch_bytes = 2 * self._pair_bytes + 4 * logits.FEW_TOKENS * experts
        self._prepared_for, self._routing = (0, 0), Routing(0, False, 0, 0)

    @labelled
    def route(self, x: int, tokens: int, scratch: int, stream: int) -> Routing:
        project, select = self._project, self._select
        if (tokens, scratch) != self._prepared_for:
            self._prepared_for, ids = (tokens, scratch), scratch + self._pair_bytes
            project.args.tokens = select.args.tokens = tokens
            project.args.logits = select.args.logits = ids + self._pair_bytes
            select.args.weights, select.args.ids = scratch, ids
            project.config.ctas = -(-tokens // 16) * self._ctas_across
            select.config.ctas = -(-32 * tokens // select.config.threads)
            self._routing = Routing(ids, False, scratch, 0)
        project.args.x = x
        project(stream)
        select(stream)
        return self._routing
