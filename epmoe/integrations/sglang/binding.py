"""Builds a `MoELayer` on the weights of each MoE layer of a loaded model."""

import logging
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt import utils
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.models.gpt_oss import GptOssSparseMoeBlock
from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock
from torch import nn

from epmoe.config import MoEConfig
from epmoe.exchange import Exchange, SoloExchange
from epmoe.integrations.repeats import repeats_can_overflow
from epmoe.integrations.sglang import limits
from epmoe.integrations.sglang.weights import activation_of
from epmoe.layer import Experts, MoELayer, ServerRouter

_TIMEOUT = 300.0  # seconds, as SGLang's watchdog: a peer may be compiling SGLang's own kernels
_MOST_REQUESTS = 4096  # SGLang's cap for a rank, without --max-running-requests
_GATES = {Qwen3MoeSparseMoeBlock: "gate", GptOssSparseMoeBlock: "router"}

_log = logging.getLogger("sglang.epmoe")
# By config and local experts. None stands for the latter where ranks exchange tokens.
_exchanges: dict[tuple[MoEConfig, tuple[int, ...] | None], Exchange] = {}


def exchanges_with_peers() -> list[Exchange]:
    return [exchange for exchange in _exchanges.values() if exchange.world_size > 1]


def bind(model: nn.Module, is_draft: bool) -> None:
    """Every rank calls this."""
    found = [
        (block, layer)
        for block in model.modules()
        for layer in block.children()
        if isinstance(layer, FusedMoE)
    ]
    if not is_draft:
        limits.refuse({f"{type(model).__name__}, which has no FusedMoE layer": not found})
    for block, layer in found:
        limits.require_known_block(block, layer.quant_method.exchanges)
    warm = set()
    for block, layer in found:
        moe = _build(block, layer)
        method = layer.quant_method
        if (
            kind := (moe.exchange, moe.experts.down.shape, method.layout, method.routes)
        ) not in warm:
            warm.add(kind)
            _warm_up(moe, method)
        _log.info("epmoe runs layer %d: %s", layer.layer_id, _describe(moe, layer))


def _build(block: Any, layer: Any) -> MoELayer:
    method, activation = layer.quant_method, activation_of(layer.moe_runner_config)
    assert activation is not None
    experts = Experts(activation=activation, **method.layout.weights(layer)._asdict())
    config = MoEConfig(
        num_experts=layer.num_experts,
        top_k=layer.top_k,
        hidden=layer.hidden_size,
        max_tokens=_most_tokens(method.exchanges),
        dtype=layer.params_dtype,
        quantize=method.layout.format.quantize,
    )
    if method.exchanges and repeats_can_overflow(config, layer.moe_ep_size):
        limits.require_distinct_ids(block.topk, layer)
    exchange, router = _exchange_for(config, layer, experts.down.device), _router_of(block)
    method.moe = MoELayer(exchange, router, experts)
    method.process_weights_after_loading(layer)
    if router is not None:
        method.routes = True
        method.positions = torch.arange(config.max_tokens, device=exchange.device).int()
    # SGLang's kernels apply this factor on CUDA without an all-to-all; elsewhere the block does.
    if utils.is_cuda() and not method.exchanges:
        method.scale = layer.moe_runner_config.routed_scaling_factor or 1.0
    return method.moe


def _most_tokens(exchanges: bool) -> int:
    """In one step of one rank. A layer without peers serves more in several rounds."""
    schedule, parallel = context.get_schedule(), context.get_parallel()
    prefill = context.max_prefill_buffer_tokens() or schedule.max_prefill_tokens
    decode = _MOST_REQUESTS
    if schedule.max_running_requests:
        decode = max(1, schedule.max_running_requests // parallel.attn_dp_size)
    sizes = [prefill + decode if schedule.enable_mixed_chunk else prefill, decode]
    graphs = context.get_exec().graph.cuda_graph_config
    for phase in (graphs.prefill, graphs.decode):
        if phase.backend != "disabled":
            sizes += phase.bs or [phase.max_bs or 0]
    if exchanges:  # the ranks of an attention group each take a part of its tokens
        return -(-max(sizes) // parallel.attn_tp_size)
    return max(sizes) * parallel.attn_dp_size


def _exchange_for(config: MoEConfig, layer: Any, device: torch.device) -> Exchange:
    local, shared = None, layer.num_fused_shared_experts
    if not layer.quant_method.exchanges:
        # Fused shared experts have the last ids, and every rank holds them.
        count, experts = layer.num_local_experts - shared, range(layer.num_experts)
        first = layer.moe_ep_rank * count
        local = (*experts[first : first + count], *experts[len(experts) - shared :])
    if (config, local) not in _exchanges:
        if local is None:
            group = context.get_parallel().tp_group.cpu_group
            exchange = Exchange(config, group=group, device=device, timeout=_TIMEOUT)
            limits.refuse(
                {"ranks that cannot map each other's memory": exchange.transport == "collective"}
            )
        else:
            exchange = SoloExchange(config, device=device, local_experts=local)
        _exchanges[config, local] = exchange
    return _exchanges[config, local]


def _router_of(block: Any) -> ServerRouter | None:
    """Only these blocks are a gate, a top-k and the experts with nothing between them."""
    run = context.get_exec()
    sglang_needs_ids = (
        topk.is_expert_remapping_enabled()
        or topk.routing_simulation_enabled()
        or run.moe.ep_dispatch_algorithm is not None
        or run.moe.expert_distribution_recorder_mode is not None
        or run.features.enable_return_routed_experts
    )
    name = _GATES.get(type(block))
    if name is None or sglang_needs_ids:
        return None
    gate, renormalize = getattr(block, name), block.topk.topk_config.renormalize
    return ServerRouter(gate.weight, logit_bias=gate.bias, renormalize=renormalize)


def _warm_up(moe: MoELayer, method: Any) -> None:
    """Compiles, before serving begins, the kernels that a layer loads on first use."""
    config, device = moe.exchange.config, moe.exchange.device
    for power in range(config.max_tokens.bit_length() + 1):
        tokens = min(1 << power, config.max_tokens)
        x = torch.zeros(tokens, config.hidden, dtype=config.dtype, device=device)
        if method.routes:
            method.route_and_apply(x, torch.zeros(1, dtype=torch.int32, device=device))
            method.route_and_apply(x, None)
        else:
            ids = torch.full((tokens, config.top_k), -1, dtype=torch.int32, device=device)
            moe(x, ids=ids, weights=torch.zeros_like(ids, dtype=torch.float32), rounds=1)
    moe.exchange.check()


def _describe(moe: MoELayer, layer: Any) -> str:
    exchange, method = moe.exchange, layer.quant_method
    tokens, format = "no exchange", method.layout.format
    stored = moe.experts.down.dtype if format.is_plain else format.name
    if method.exchanges:
        tokens = (
            f"{exchange.world_size} ranks exchange up to {exchange.config.max_tokens} tokens "
            f"each over {exchange.transport}"
        )
    return (
        f"{'fused' if moe.fused else 'staged'}, {layer.num_local_experts} of {layer.num_experts} "
        f"experts in {stored}, routed by {'epmoe' if method.routes else 'SGLang'}, "
        f"{tokens}"
    )
