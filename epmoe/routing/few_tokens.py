"""A router's two launches for a decode step, prepared once. They give the bits of `route`."""

import itertools
from typing import Any

import torch
from torch import Tensor

from epmoe import jit
from epmoe.checks import is_dense
from epmoe.config import FLOAT_DTYPES, MoEConfig, fp8_groups
from epmoe.exchange.port import Routing
from epmoe.labels import labelled
from epmoe.routing import logits, selection

NO_ROUTING = Routing(0, False, 0, 0)


class FewTokenRouter:
    """For up to `max_tokens` tokens. It holds its weights' addresses, not the tensors."""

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
        quantizes: bool,
    ) -> None:
        """If it `quantizes`, each call also leaves x in FP8, and its scales, at `quantized`."""
        experts, hidden = weight.shape
        self._project = logits.prepare(weight, logits_dtype)
        self._select = selection.prepare(
            experts, top_k, logits_dtype, bias, weight.device, **options
        )
        # For a kernel that selects for itself.
        rule = {name: value for name, value in options.items() if name != "scale"}
        self.constants = selection.constants_for(experts, top_k, logits_dtype, bias, **rule)
        self.bias_and_scale, self.logits = (jit.address(bias), options["scale"]), 0
        self.max_tokens = most = logits.few_tokens(experts, hidden)
        self._grid_of = experts, hidden * quantizes
        self.quantized: tuple[int, int] | None = None
        # In scratch memory: the weights, the ids, the logits, x in FP8, and its scales.
        sizes = 4 * top_k, 4 * top_k, 4 * experts, hidden * quantizes, 4 * fp8_groups(hidden)
        *self._starts, self.scratch_bytes = itertools.accumulate(
            -(-most * size // 256) * 256 for size in sizes
        )
        self._prepared_for, self._routing = (0, 0), NO_ROUTING

    @labelled
    def route(self, x: int, tokens: int, scratch: int, stream: int, selects: bool) -> Routing:
        """Unless it `selects`, it leaves only its `logits`, and the result is NO_ROUTING."""
        project, select = self._project, self._select
        if (tokens, scratch) != self._prepared_for:
            self._prepared_for = tokens, scratch
            ids, scores, codes, scales = (scratch + start for start in self._starts)
            project.args.tokens = select.args.tokens = tokens
            project.args.logits = select.args.logits = self.logits = scores
            select.args.weights, select.args.ids = scratch, ids
            if self._grid_of[1]:
                project.args.codes, project.args.scales = self.quantized = codes, scales
            project.config.ctas = logits.grid(tokens, *self._grid_of)
            select.config.ctas = -(-32 * tokens // select.config.threads)
            self._routing = Routing(ids, False, scratch, 0)
        project.args.x = x
        project(stream)
        if not selects:
            return NO_ROUTING
        select(stream)
        return self._routing
