"""An `MoELayer` on the weights of a vLLM runner, and one step of it."""

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from epmoe.errors import ConfigError
from epmoe.exchange import Exchange
from epmoe.experts.problem import Weights
from epmoe.integrations.repeats import merge_repeats, repeats_can_overflow
from epmoe.integrations.vllm.activations import activation_of
from epmoe.integrations.vllm.exchanges import config_of, group_exchange, solo_exchange
from epmoe.integrations.vllm.routing import gate_router, is_watched, real_tokens, route_options
from epmoe.layer import Experts, MoELayer
from epmoe.routing import route


def _addresses(runner: MoERunner) -> list[int]:
    modules = [runner] if runner.gate is None else [runner, runner.gate]
    return [parameter.data_ptr() for module in modules for parameter in module.parameters()]


def _exchange(runner: MoERunner, weights: Weights, quantize: str | None) -> Exchange:
    moe, device = runner.moe_config, weights.down.device
    config = config_of(moe, moe.in_dtype, quantize)
    held = None
    if runner.expert_map is not None:
        slots = runner.expert_map.tolist()
        held = tuple(slots.index(slot) for slot in range(len(weights.down)))
    if not moe.moe_parallel_config.use_all2all_kernels:
        return solo_exchange(config, device, held)
    exchange = group_exchange(config, device)
    if held != tuple(exchange.local_experts):
        raise ConfigError(
            f"vLLM gives this rank the experts {held}, and epmoe expects {exchange.local_experts}"
        )
    return exchange


class WholeLayer:
    """Not a module, or vLLM would find every weight twice, and EPLB would move it twice."""

    def __init__(self, runner: MoERunner) -> None:
        moe, routed = runner.moe_config, runner.routed_experts
        layout, activation = routed.quant_method.layout, activation_of(routed)
        assert activation is not None
        weights = layout.weights(routed)
        if moe.use_deferred_moe_finalize or runner._fse_fuse_gate:
            raise ConfigError(
                f"{runner.layer_name} defers its experts' sum or fuses its shared expert's gate, "
                "which epmoe's layer cannot do"
            )
        self._runner, self._addresses = runner, _addresses(runner)
        self._router, self._gate, self._shared = runner.router, runner.gate, runner.shared_experts
        self._top_k = moe.experts_per_token
        self._weights_on_input = routed.apply_router_weight_on_input
        self._options = route_options(runner.router)
        router = None
        if self._options is not None and not self._weights_on_input:
            router = gate_router(runner, self._options)
        self._has_gate = router is not None
        experts = Experts(activation=activation, **weights._asdict())
        exchange = _exchange(runner, weights, layout.format.quantize)
        self.layer = MoELayer(exchange, router, experts, batch_invariant=envs.VLLM_BATCH_INVARIANT)
        self._alone = exchange.world_size == 1
        self._rounds = None if self._alone else 1  # which spares the ranks an agreement
        self._merges = (
            self._options is None  # a plain top-k repeats no id
            and not self._alone
            and repeats_can_overflow(exchange.config, exchange.world_size)
        )

    def is_current(self) -> bool:
        """Whether the runner's weights are still where they were."""
        return self._addresses == _addresses(self._runner)

    @property
    def path(self) -> str:
        routing = "vLLM's gate and top-k"
        if self._routes():
            routing = "epmoe's gate and top-k" if self._has_gate else "vLLM's gate, epmoe's top-k"
        return f"{'fused' if self.layer.fused else 'staged'}, with {routing}"

    def _routes(self) -> bool:
        return self._options is not None and not is_watched(self._router)

    def step(
        self, x: Tensor, logits: Tensor, shared_input: Tensor | None, input_ids: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """What `MoERunner._forward_impl` returns. The shared experts remain vLLM's."""
        shared = self._shared
        if shared is None:
            return self._routed(x, logits, input_ids)
        on_other_stream = shared.maybe_forward_async(shared_input)
        if not on_other_stream:
            shared(shared_input, SharedExpertsOrder.NO_OVERLAP)
        out = self._routed(x, logits, input_ids)
        if on_other_stream:
            shared.wait()
        return shared.output, out

    def _routed(self, x: Tensor, logits: Tensor, input_ids: Tensor | None) -> Tensor:
        routes, tokens, active = self._routes(), x.shape[0], None
        if routes and (tokens > 1 or not self._alone):  # only an idle rank pads to one token
            active = real_tokens(tokens)
        if routes and self._has_gate:
            return self.layer.forward(x, active=active, rounds=self._rounds)
        if self._gate is not None:
            logits = self._gate(x)
            logits = logits[0] if isinstance(logits, tuple) else logits
        if routes and self._options:
            weights, ids = route(logits, self._top_k, **self._options)
        else:
            weights, ids = self._router.select_experts(x, logits, input_ids=input_ids)
        return self.serve(x, weights, ids, active)

    def serve(self, x: Tensor, weights: Tensor, ids: Tensor, active: Tensor | None) -> Tensor:
        if ids.dtype == torch.uint32:
            ids = ids.view(torch.int32)
        if self._merges:
            ids, weights = merge_repeats(ids, weights)
        if self._weights_on_input:
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        return self.layer.forward(x, ids=ids, weights=weights, active=active, rounds=self._rounds)
