"""epmoe's dispatch and combine, as the prepare and finalize of vLLM's modular MoE kernel."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceDelegate
from vllm.model_executor.layers.fused_moe.utils import masked_amax_scale, moe_kernel_quantize_input

from epmoe.errors import ConfigError, InputError
from epmoe.exchange import Dispatched, Exchange
from epmoe.integrations.repeats import merge_repeats, repeats_can_overflow


class EpmoePrepareAndFinalize(mk.FusedMoEPrepareAndFinalizeModular):
    """The rank layout is vLLM's `PaddedStandard`: global ids, and -1 where there is no pair."""

    _got: Dispatched

    def __init__(self, exchange: Exchange, sequence_shards: int) -> None:
        super().__init__()
        self.exchange = exchange
        self._sequence_shards = sequence_shards
        self._merges = repeats_can_overflow(exchange.config, exchange.world_size)

    @property
    def activation_format(self) -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.PaddedStandard

    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def max_num_tokens_per_rank(self) -> int:
        return self.exchange.config.max_tokens

    def num_dispatchers(self) -> int:
        return self.exchange.world_size

    def output_is_reduced(self) -> bool:
        return True

    def post_init_setup(self, fused_experts: Any) -> None:
        kind, hidden = fused_experts.quant_config.quant_dtype, self.exchange.config.hidden
        if isinstance(kind, str) and not fused_experts.expects_unquantized_inputs:
            raise ConfigError(f"epmoe's vLLM plugin does not support {kind} activations")
        if (returned := fused_experts.output_hidden_dim(hidden)) != hidden:
            raise ConfigError(
                f"{type(fused_experts).__name__} returns rows of {returned} values for rows of "
                f"{hidden}, and epmoe's vLLM plugin needs them equal"
            )

    def prepare(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: FusedMoEQuantConfig,
        defer_input_quant: bool = False,
    ) -> tuple[Tensor, Tensor | None, None, Tensor, Tensor]:
        largest = self._largest_batch()
        if len(a1) > largest:
            raise InputError(f"this rank has {len(a1)} tokens, above the step's largest, {largest}")
        if apply_router_weight_on_input:
            if topk_ids.shape[1] != 1:
                raise InputError(
                    f"apply_router_weight_on_input needs top_k=1, got {topk_ids.shape[1]}"
                )
            a1 = a1 * topk_weights.to(a1.dtype)
        if self._merges:
            topk_ids, topk_weights = merge_repeats(topk_ids, topk_weights)
        got = self._got = self.exchange.dispatch(a1, topk_ids, topk_weights.float(), layout="rank")
        assert got.weights is not None
        x, ids, weights = (
            self._in_use(rows, largest).flatten(0, 1).contiguous()
            for rows in (got.x, got.ids, got.weights)
        )
        scales = None
        if quant_config.quant_dtype is not None and not defer_input_quant:
            x, scales = _quantize(x, ids, quant_config)
        return x, scales, None, ids, weights

    def finalize(
        self,
        output: Tensor,
        fused_expert_output: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: mk.TopKWeightAndReduce,
    ) -> None:
        if isinstance(weight_and_reduce_impl, TopKWeightAndReduceDelegate):
            pairs = fused_expert_output.view(*topk_ids.shape, -1)
            if not apply_router_weight_on_input:
                pairs.mul_(topk_weights[..., None])
            # An expert kernel need not write the rows of pairs that are not served here.
            y = pairs.masked_fill_((topk_ids < 0)[..., None], 0).sum(1)
        else:
            y = weight_and_reduce_impl.apply(
                None, fused_expert_output, topk_weights, topk_ids, apply_router_weight_on_input
            )
        window = self._in_use(self._got.y, len(y) // self.exchange.world_size)
        window.copy_(y.reshape(window.shape))
        self.exchange.combine(self._got.y, self._got, out=output)

    def _largest_batch(self) -> int:
        """What the host knows of this step, so that decoding does not pay for a prefill's rows."""
        room = self.exchange.config.max_tokens
        step = get_forward_context().dp_metadata if is_forward_context_available() else None
        if step is None:
            return room
        most = -(-int(step.num_tokens_across_dp_cpu.max()) // self._sequence_shards)
        return min(max(most, 1), room)

    def _in_use(self, rows: Tensor, tokens: int) -> Tensor:
        return rows.unflatten(0, (self.exchange.world_size, -1))[:, :tokens]


def _quantize(x: Tensor, ids: Tensor, config: FusedMoEQuantConfig) -> tuple[Tensor, Tensor | None]:
    scale = config.a1_scale
    if config.act_scale_is_tensor_wide(scale):  # unused rows hold anything
        scale = masked_amax_scale(x, config.quant_dtype, row_valid=(ids >= 0).any(1))
    return moe_kernel_quantize_input(
        x, scale, config.quant_dtype, config.per_act_token_quant, config.block_shape
    )
