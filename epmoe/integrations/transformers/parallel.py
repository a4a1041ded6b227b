"""The expert-parallel implementation: a layer on the exchange that the model shares."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers.distributed.expert_parallel import EPImplementation

from epmoe.errors import InputError
from epmoe.exchange import Exchange
from epmoe.integrations.deadlines import finish
from epmoe.integrations.repeats import merge_repeats, repeats_can_overflow
from epmoe.integrations.transformers.experts import without_gradient
from epmoe.integrations.transformers.layer import BorrowingLayer, announce, quantization
from epmoe.integrations.transformers.sharing import exchanges_for
from epmoe.integrations.transformers.weights import ffn_arguments
from epmoe.layer.rounds import run_rounds


class ExpertParallel(EPImplementation):
    """transformers makes one for each layer."""

    num_local_experts: Any  # an int, which transformers reads from an untyped module attribute

    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._module = experts
        self._exchanges = exchanges_for(experts, ep_mesh)
        self._layer = BorrowingLayer()
        self._announced: str | None = None

    @torch.compiler.disable
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return without_gradient(
            self._serve, self._module, hidden_states, top_k_index, top_k_weights
        )

    def _serve(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The ranks of a tensor-parallel group hold the same batch, so each sends a share of it."""
        ranks = self.tp_mesh.size()
        share = -(-len(x) // ranks)
        first = self.tp_mesh.get_local_rank() * share
        mine = slice(first, first + share)
        out = self._serve_share(x[mine], ids[mine], weights[mine], share)
        if ranks == 1:
            return out
        if len(out) < share:
            out = F.pad(out, (0, 0, 0, share - len(out)))
        whole, group = x.new_empty(ranks, *out.shape), self.tp_mesh.get_group()
        if x.is_cuda and "nccl" in dist.get_backend_config(group):  # the host does not wait
            dist.all_gather(list(whole), out, group)
        else:
            work = dist.all_gather(list(whole), out, group, async_op=True)
            finish(work, "the all-gather of a layer's results", self._exchanges.timeout)
        return whole.flatten(0, 1)[: len(x)]

    def _serve_share(self, x: Tensor, ids: Tensor, weights: Tensor, share: int) -> Tensor:
        """`share` is the largest in the tensor-parallel group, and may be more than `x` has."""
        module, experts = self._module, self.num_local_experts * self.ep_mesh.size()
        implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
        arguments = ffn_arguments(module) if implementation == "epmoe" else None
        quantize = None if arguments is None else quantization(arguments)
        exchange = self._exchanges.serving(x, experts, ids.shape[1], quantize)
        if repeats_can_overflow(exchange.config, exchange.world_size):
            ids, weights = merge_repeats(ids, weights)
        step = exchange.config.max_tokens
        rounds, agree = max(1, -(-share // step)), not self.shares_batch
        if agree and x.is_cuda and torch.cuda.is_current_stream_capturing():
            if rounds > 1:
                raise InputError(
                    f"ranks with batches of their own can capture at most max_tokens={step} "
                    f"tokens in a CUDA graph, got {share}"
                )
            agree = False
        if arguments is not None:
            known = None if agree else rounds
            return self._layer.run(module, exchange, arguments, x, ids, weights, known)

        path = f"dispatch and combine around experts_implementation={implementation!r}"
        if path != self._announced:
            announce(module, exchange, path)
            self._announced = path
        out = x.new_empty(x.shape)

        def run_round(index: int) -> None:
            part = slice(index * step, (index + 1) * step)
            self._round_of_own_experts(exchange, x[part], ids[part], weights[part], out[part])

        run_rounds(exchange, self, run_round, rounds, agree)
        return out

    def _round_of_own_experts(
        self, exchange: Exchange, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor
    ) -> None:
        """Another experts implementation sees each row as a token with one expert of weight 1."""
        got = exchange.dispatch(x, ids, weights.float())
        local = torch.repeat_interleave(got.expert_token_nums.long())[:, None]
        if len(local):
            rows = got.expand_x[: len(local)]
            rows.copy_(self.experts_forward(rows, local, rows.new_ones(local.shape)))
        exchange.combine(got.expand_x, got, out=out)
