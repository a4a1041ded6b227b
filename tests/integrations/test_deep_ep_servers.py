"""DeepEP's API, called by vLLM's and SGLang's own code. scripts/test-vllm.sh runs it."""

from types import SimpleNamespace

import pytest
import torch
from harness import on_ranks

from epmoe import reference
from epmoe.integrations.deep_ep import Buffer, ElasticBuffer
from integrations.servers import EXPERTS, PATIENCE, ROOM, STEPS, TOP_K, Model, alias_deep_ep, needs

LOCAL = EXPERTS // 4
on_four_ranks = on_ranks(4, transports=["host"], timeout=PATIENCE)


def through_fp8(x):
    rows, scales = reference.quantize(x, "fp8")
    return rows.float() * scales.repeat_interleave(128, 1)


@needs("vllm")
@on_four_ranks
@pytest.mark.parametrize("mode", ["normal", "low_latency", "low_latency_fp8"])
def test_vllm_prepare_and_finalize(rank, mode):
    alias_deep_ep()
    from vllm.distributed.device_communicators import all2all
    from vllm.model_executor.layers.fused_moe import config as configs
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll

    from integrations.servers import vllm_rank as vllm

    hidden, fp8 = 2048, mode == "low_latency_fp8"  # the least that vLLM's class accepts
    model = Model(rank, hidden, torch.bfloat16)
    quantization = {"quant_dtype": torch.float8_e4m3fn, "block_shape": [128, 128]} if fp8 else {}
    quant = configs.FusedMoEQuantConfig.make(**quantization)
    with vllm.serving(rank):
        moe = configs.FusedMoEConfig(
            EXPERTS, TOP_K, hidden, 16, LOCAL, EXPERTS, vllm.MoEActivation.SILU, "cpu",
            configs.RoutingMethodType.Renormalize,
            configs.FusedMoEParallelConfig.make_no_parallel(), torch.bfloat16,
        )  # fmt: skip
        if mode == "normal":
            manager = all2all.DeepEPHTAll2AllManager(rank.control)
            buffer = manager.get_handle({})
            steps = deepep_ht.DeepEPHTPrepareAndFinalize(buffer, 4, 4, rank.index * LOCAL)
            experts = vllm.UnpaddedExperts(moe, quant)
        else:
            manager = all2all.DeepEPLLAll2AllManager(rank.control)
            sizes = {"max_num_tokens_per_dp_rank": ROOM, "token_hidden_size": hidden}
            sizes |= {"num_ep_ranks": 4, "num_global_experts": EXPERTS, "num_local_experts": LOCAL}
            buffer = manager.get_handle(sizes)
            steps = deepep_ll.DeepEPLLPrepareAndFinalize(buffer, ROOM, 4, use_fp8_dispatch=fp8)
            experts = vllm.BatchedExperts(moe, quant, max_num_tokens=ROOM, num_dispatchers=4)
        assert type(buffer) is Buffer
        kernel = vllm.mk.FusedMoEKernel(steps, experts)
        for tokens in STEPS:
            x, weights, ids = model.draw(tokens)
            out = vllm.apply(kernel, model, x, weights, ids)
            model.verify(out, through_fp8(x) if fp8 else x, weights, ids)
        buffer.check()
        rank.barrier()
        manager.destroy()


@needs("vllm")
@on_four_ranks
@pytest.mark.parametrize("fp8", [False, True])
def test_vllm_v2_prepare_and_finalize(rank, fp8):
    alias_deep_ep()
    from vllm.distributed.device_communicators import all2all
    from vllm.model_executor.layers.fused_moe import config as configs
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_v2

    from integrations.servers import vllm_rank as vllm

    class Experts(vllm.PaddedExperts):
        """Takes the local ids and the row count, as vLLM's own Triton kernel needs a GPU."""

        def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **more):
            x, self.rows = hidden_states, len(hidden_states)
            if fp8:
                x = x.float() * more["a1q_scale"].repeat_interleave(128, 1)
            used = int(more["expert_tokens_meta"].psum_recv_per_rank[-1])
            output.fill_(torch.nan)
            self.compute(output[:used], x[:used], topk_ids[:used], topk_weights[:used], w1, w2)

    hidden = 256
    model = Model(rank, hidden, torch.bfloat16)
    quantization = {"quant_dtype": torch.float8_e4m3fn, "block_shape": [128, 128]} if fp8 else {}
    with vllm.serving(rank) as config, pytest.MonkeyPatch.context() as patch:
        # vLLM asks for a recent NCCL and probes it on a GPU, where it also quantises.
        patch.setattr(all2all, "has_deep_ep_v2", lambda: True)
        if fp8:
            quantize = lambda x, *_, **__: reference.quantize(x, "fp8")  # noqa: E731
            patch.setattr(deepep_v2, "moe_kernel_quantize_input", quantize)
        manager = all2all.DeepEPV2All2AllManager(rank.control)
        manager._gin_checked = True
        sizes = {"num_max_tokens_per_rank": ROOM, "hidden": hidden, "num_topk": TOP_K}
        buffer = manager.get_handle(sizes | {"num_experts": EXPERTS, "use_fp8_dispatch": fp8})
        assert type(buffer) is ElasticBuffer and manager.max_sms_used() == 0
        moe = configs.FusedMoEConfig(
            EXPERTS, TOP_K, hidden, 16, LOCAL, EXPERTS, vllm.MoEActivation.SILU, "cpu",
            configs.RoutingMethodType.Renormalize,
            configs.FusedMoEParallelConfig.make_no_parallel(), torch.bfloat16,
        )  # fmt: skip
        steps = deepep_v2.DeepEPV2PrepareAndFinalize(
            buffer, 4, 4, rank.index * LOCAL, EXPERTS, TOP_K, fp8
        )
        experts = Experts(moe, configs.FusedMoEQuantConfig.make(**quantization))
        kernel = vllm.mk.FusedMoEKernel(steps, experts)
        steps.defer_globalize = True
        for tokens in STEPS:
            x, weights, ids = model.draw(tokens)
            # A server pads an idle rank's count to 1.
            with vllm.step(config, [max(count, 1) for count in tokens]):
                out = vllm.apply(kernel, model, x, weights, ids)
            assert experts.rows == 4 * max(*tokens, 1)
            model.verify(out, through_fp8(x) if fp8 else x, weights, ids)
        buffer.check()
        rank.barrier()
        manager.destroy()


def run_experts(model, got):
    """On what SGLang's dispatcher hands to its expert kernels."""
    x, gate_up, down = got.hidden_states, model.gate_up[model.mine], model.down[model.mine]
    if x.dim() == 2:
        assert all(count % 128 == 0 for count in got.num_recv_tokens_per_expert)
        return reference.layer(x, got.topk_ids, got.topk_weights, gate_up, down).bfloat16()
    if got.hidden_states_scale is not None:
        x = x.float() * got.hidden_states_scale.repeat_interleave(128, 2)
    y = torch.full(x.shape, torch.nan, dtype=torch.bfloat16)
    for e, count in enumerate(got.masked_m.tolist()):
        y[e, :count] = reference.expert(x[e, :count], gate_up[e], down[e])
    return y


@needs("sglang")
@on_four_ranks
@pytest.mark.parametrize(("decode_dtype", "hooked"), [("fp8", True), ("bf16", False)])
def test_sglang_dispatcher(rank, decode_dtype, hooked):
    alias_deep_ep()
    from sglang.srt import runtime_context
    from sglang.srt.layers.dp_attention import set_is_extend_in_batch
    from sglang.srt.layers.moe.token_dispatcher import deepep
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    model = Model(rank, 256, torch.bfloat16)
    with (
        pytest.MonkeyPatch.context() as patch,
        runtime_context.get_context().override_server_args(),
    ):
        # SGLang asks a GPU for its SM count, and combines in normal mode only beside DeepGEMM.
        gpu = SimpleNamespace(multi_processor_count=20)
        patch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
        patch.setattr(deepep.deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)
        dispatchers = [
            deepep.DeepEPDispatcher(
                rank.control, TOP_K, False, EXPERTS, LOCAL, 256, torch.bfloat16,
                deepep.DeepEPMode.AUTO, async_finish=hooked, return_recv_hook=hooked,
            )
            for _ in range(2)
        ]  # fmt: skip
        for dispatcher in dispatchers:
            dtypes = {"normal_dispatcher_output_dtype": "bf16"}
            dispatcher.set_quant_config(dtypes | {"dispatcher_output_dtype": decode_dtype})
        for prefill in (True, False, True, False):
            set_is_extend_in_batch(prefill)
            for pair in (STEPS[:2], STEPS[2:]):  # two batches in flight
                batches = list(zip(dispatchers, map(model.draw, pair), strict=True))
                for dispatcher, (x, weights, ids) in batches:
                    dispatcher.dispatch_a(x, StandardTopKOutput(weights, ids, None))
                for dispatcher in dispatchers:
                    got = dispatcher.dispatch_b()
                    assert got.hidden_states.dim() == (2 if prefill else 3)
                    dispatcher.combine_a((run_experts(model, got), got.topk_ids, got.topk_weights))
                for dispatcher, (x, weights, ids) in batches:
                    x = through_fp8(x) if decode_dtype == "fp8" and not prefill else x
                    model.verify(dispatcher.combine_b(), x, weights, ids)
        buffer = runtime_context.get_resources().buffers.pop("deepep_ep_state").buffer
        assert type(buffer) is Buffer
        buffer.check()
        rank.barrier()
        buffer.destroy()


def run_v2_experts(model, got):
    """Reads and returns what SGLang's DeepGEMM runner does."""
    x, gate_up, down = got.hidden_states, model.gate_up[model.mine], model.down[model.mine]
    if got.hidden_states_scale is not None:
        x = x.float() * got.hidden_states_scale.repeat_interleave(128, 1)
    if not got.is_expanded:
        y = reference.layer(x, got.topk_ids, got.topk_weights, gate_up, down)
        return y.bfloat16(), got.topk_weights
    y, start = torch.full(x.shape, torch.nan, dtype=torch.bfloat16), 0
    for e, end in enumerate(got.psum_num_recv_tokens_per_expert.tolist()):
        rows = reference.expert(x[start:end], gate_up[e], down[e])
        y[start:end] = rows * got.topk_weights[start:end, None]
        start = end + -end % got.expert_alignment
    return y, None


@needs("sglang")
@on_four_ranks
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("expanded_prefill", [False, True])
def test_sglang_v2_dispatcher(rank, fp8, expanded_prefill):
    alias_deep_ep()
    from sglang.srt import runtime_context
    from sglang.srt.layers.dp_attention import set_is_extend_in_batch
    from sglang.srt.layers.moe.token_dispatcher import deepep_v2
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    model = Model(rank, 256, torch.bfloat16)
    with (
        pytest.MonkeyPatch.context() as patch,
        runtime_context.get_context().override_server_args(deepep_v2_mode="hybrid"),
    ):
        patch.setenv("SGLANG_DEEPEP_V2_ENABLE_PREFILL_EXPAND", str(int(expanded_prefill)))
        # SGLang quantises on a GPU.
        quantize = lambda x, *_, **__: reference.quantize(x, "fp8")  # noqa: E731
        patch.setattr(deepep_v2, "sglang_per_token_group_quant_fp8", quantize)
        dispatcher = deepep_v2.DeepEPv2Dispatcher(
            rank.control, TOP_K, EXPERTS, LOCAL, 256, torch.bfloat16, fp8
        )
        dispatcher.prebuild()
        for prefill in (True, False):
            set_is_extend_in_batch(prefill)
            for tokens in STEPS:
                x, weights, ids = model.draw(tokens)
                got = dispatcher.dispatch(x, StandardTopKOutput(weights, ids, None))
                assert got.is_expanded == (expanded_prefill or not prefill)
                results = deepep_v2.DeepEPv2CombineInput(*run_v2_experts(model, got))
                model.verify(
                    dispatcher.combine(results), through_fp8(x) if fp8 else x, weights, ids
                )
        buffer = runtime_context.get_resources().buffers.pop("deepep_v2_ep_state").buffer
        assert type(buffer) is ElasticBuffer
        buffer.check()
        rank.barrier()
        buffer.destroy()
