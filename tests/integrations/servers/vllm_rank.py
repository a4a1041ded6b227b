"""vLLM on a CPU rank. Its wheel's expert kernels need a GPU, so plain PyTorch ones stand in."""

import contextlib
import functools

import torch
from vllm.config import (
    DeviceConfig,
    KernelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed import (
    destroy_model_parallel,
    get_ep_group,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.v1.worker.workspace import init_workspace_manager

from epmoe import reference
from integrations.servers import INNER, ROOM


class PaddedExperts(mk.FusedMoEExpertsModular):
    """Weights and sums a token's pairs, as vLLM's Triton kernel does. Unused rows get NaN."""

    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_quant_scheme = _supports_activation = staticmethod(lambda *_: True)
    _supports_parallel_config = staticmethod(lambda _: True)
    activation_format = staticmethod(lambda: mk.FusedMoEActivationFormat.PaddedStandard)

    def finalize_weight_and_reduce_impl(self):
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M, N, K, *_):
        return (0,), (0,), (M, K)

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **more):
        self.rows = len(hidden_states)
        local = torch.where(topk_ids >= 0, expert_map[topk_ids], -1)
        if more["apply_router_weight_on_input"]:
            topk_weights = torch.ones_like(topk_weights)
        self.compute(output, hidden_states, local, topk_weights, w1, w2)

    def compute(self, output, x, ids, weights, w1, w2):
        output.copy_(reference.layer(x, ids, weights, w1, w2))
        output[(ids < 0).all(1)] = torch.nan


class UnpaddedExperts(PaddedExperts):
    activation_format = staticmethod(lambda: mk.FusedMoEActivationFormat.Standard)


class PairExperts(PaddedExperts):
    """Leaves the weighting and the sum to finalize."""

    def finalize_weight_and_reduce_impl(self):
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, M, N, K, topk, *_):
        return (0,), (0,), (M, topk, K)

    def compute(self, output, x, ids, weights, w1, w2):
        for k, column in enumerate(ids.split(1, 1)):
            super().compute(output[:, k], x, column, torch.ones(len(x), 1), w1, w2)


class BatchedExperts(PaddedExperts):
    activation_format = staticmethod(lambda: mk.FusedMoEActivationFormat.BatchedExperts)

    def finalize_weight_and_reduce_impl(self):
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, M, N, K, topk, experts, local, *_):
        return (0,), (0,), (local, M, K)

    def apply(self, output, hidden_states, w1, w2, a1q_scale, expert_tokens_meta, **_):
        if a1q_scale is not None:
            hidden_states = hidden_states.float() * a1q_scale.repeat_interleave(128, 2)
        output.fill_(torch.nan)
        for e, count in enumerate(expert_tokens_meta.expert_num_tokens.tolist()):
            output[e, :count] = reference.expert(hidden_states[e, :count], w1[e], w2[e])


def make_config(index, size, tp=1, dp=None, moe_backend="auto", **parallel):
    """Ranks beyond `tp * dp` form further servers."""
    dp = dp or size // tp
    parallel = {"enable_expert_parallel": True, "distributed_executor_backend": "mp", **parallel}
    parallel = ParallelConfig(
        data_parallel_size=dp, data_parallel_rank=index // tp % dp, **parallel
    )
    parallel.tensor_parallel_size = tp  # afterwards, as vLLM would count the GPUs
    return VllmConfig(
        device_config=DeviceConfig(device="cpu"),
        kernel_config=KernelConfig(moe_backend=moe_backend),
        parallel_config=parallel,
        scheduler_config=SchedulerConfig(
            max_num_batched_tokens=ROOM, max_num_seqs=ROOM, max_model_len=ROOM,
            is_encoder_decoder=False,
        ),
    )  # fmt: skip


@functools.cache
def _join(index, size):
    with set_current_vllm_config(make_config(index, size)):
        init_distributed_environment(1, 0, local_rank=index, backend="gloo")
    init_workspace_manager(torch.device("cpu"))
    mk.PIN_MEMORY = False  # pinning needs a GPU driver


@functools.lru_cache(maxsize=1)
def _form_groups(tp, dp):
    destroy_model_parallel()
    initialize_model_parallel(tp, backend="gloo")
    group = get_ep_group()
    if dp > 1:
        group.device_communicator.all2all_manager = AgRsAll2AllManager(group.cpu_group)


@contextlib.contextmanager
def serving(rank, **options):
    _join(rank.index, rank.size)
    config = make_config(rank.index, rank.size, **options)
    parallel = config.parallel_config
    with set_current_vllm_config(config):
        _form_groups(parallel.tensor_parallel_size, parallel.data_parallel_size)
        with torch.inference_mode():
            yield config


def build_layer(model, name, candidates=(UnpaddedExperts, PaddedExperts), **options):
    """By vLLM's own set-up, which chooses among `candidates` and pairs its choice."""
    unquantized._get_priority_backends = lambda _: [unquantized.UnquantizedMoeBackend.TRITON]
    unquantized.backend_to_kernel_cls = lambda _: list(candidates)
    experts, hidden, _ = model.down.shape
    layer = FusedMoEFactory(
        experts, model.top_k, hidden, INNER, params_dtype=model.down.dtype, prefix=name, **options
    )
    routed = layer.routed_experts
    routed.w13_weight.copy_(model.gate_up[model.mine])
    routed.w2_weight.copy_(model.down[model.mine])
    routed.quant_method.process_weights_after_loading(routed)
    return layer


def kernel_of(layer):
    return layer.routed_experts.quant_method.moe_kernel


def apply(kernel, model, x, weights, ids, weight_on_input=False):
    w1, w2 = model.gate_up[model.mine], model.down[model.mine]
    return kernel.apply(
        x, w1, w2, weights, ids, MoEActivation.SILU, len(model.down), model.expert_map,
        weight_on_input,
    )  # fmt: skip


def step(config, tokens, **more):
    mine = tokens[config.parallel_config.data_parallel_rank]
    return set_forward_context(None, config, mine, torch.tensor(tokens, dtype=torch.int32), **more)
