"""The expert-parallel implementation: dispatch, this rank's experts, combine."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.distributed.expert_parallel import EPImplementation

from epmoe.errors import InputError
from epmoe.exchange import Dispatched
from epmoe.experts import expert_ffn
from epmoe.integrations.transformers.experts import without_gradient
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
        out = x.new_empty(share, x.shape[1])
        self._run_rounds(x[mine], ids[mine], weights[mine].float(), out)
        if ranks == 1:
            return out
        whole = x.new_empty(ranks, *out.shape)
        dist.all_gather(list(whole), out, self.tp_mesh.get_group())
        return whole.flatten(0, 1)[: len(x)]

    def _run_rounds(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        """`out` has the rows of the group's largest share, which may be more than `x` has."""
        experts, top_k = self.num_local_experts * self.ep_mesh.size(), ids.shape[1]
        implementation = getattr(
            getattr(self._module, "config", None), "_experts_implementation", 0
        )
        arguments = ffn_arguments(self._module) if implementation == "epmoe" else None
        exchange = self._exchanges.serving(x, experts, top_k)
        step = exchange.config.max_tokens
        rounds = max(1, -(-len(out) // step))
        # `expert_ffn` picks its tiles by the rows it is given, so it gets no more than can arrive.
        most_rows = len(out) * exchange.world_size * top_k if self.shares_batch else None

        def run_round(index: int) -> None:
            part = slice(index * step, (index + 1) * step)
            got = exchange.dispatch(x[part], ids[part], weights[part])
            if arguments is None:
                self._run_own_experts(got)
            else:
                rows = got.expand_x[:most_rows]
                expert_ffn(rows, got.expert_token_nums, out=rows, **arguments)
            exchange.combine(got.expand_x, got, out=out[: len(x)][part])

        agreeing = not self.shares_batch
        if agreeing and x.is_cuda and torch.cuda.is_current_stream_capturing():
            if rounds > 1:
                raise InputError(
                    f"ranks with batches of their own can capture at most max_tokens={step} "
                    f"tokens in a CUDA graph, got {len(out)}"
                )
            agreeing = False
        run_rounds(exchange, run_round, rounds, agreeing)

    def _run_own_experts(self, got: Dispatched) -> None:
        """Another experts implementation sees each row as a token with one expert of weight 1."""
        ids = torch.repeat_interleave(got.expert_token_nums.long())[:, None]
        if len(ids):
            rows = got.expand_x[: len(ids)]
            rows.copy_(self.experts_forward(rows, ids, rows.new_ones(ids.shape)))
