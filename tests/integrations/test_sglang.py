"""The SGLang plugin, in models that SGLang itself loads. scripts/test-vllm.sh runs all of it."""

import logging.handlers
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from harness import on_ranks

from epmoe import ConfigError, InputError, PeerError
from epmoe.integrations.sglang import register
from integrations.servers import PATIENCE, STEPS, needs
from integrations.servers import sglang_rank as sglang
from integrations.servers.quantized import int4
from integrations.servers.sglang_rank import FP8, ROOM, Weights, block_of, config_of, run_block

on_four_ranks = on_ranks(4, transports=["host"], timeout=PATIENCE)
EXCHANGE = {"attn_dp_size": 4, "ep_size": 4, "moe_a2a_backend": "deepep"}
EXCHANGE["chunked_prefill_size"] = 4 * ROOM  # SGLang divides it among the ranks
SETUPS = {"tp": {}, "tp_ep2": {"ep_size": 2}, "ep": {"ep_size": 4}, "dp_ep": EXCHANGE}
FUSED = {"enforce_shared_experts_fusion": True}
# A family, changes to its config, and options.
MODELS = {
    "qwen3": ("qwen3_moe", {}, {}),
    "qwen3_fp16": ("qwen3_moe", {"dtype": "float16", "norm_topk_prob": False}, {}),
    "qwen3_fp8": ("qwen3_moe", {"quantization_config": FP8}, {}),
    "qwen2": ("qwen2_moe", {}, {}),
    "deepseek": ("deepseek_v3", {}, {}),
    "deepseek_fused": ("deepseek_v3", {}, FUSED),
    "deepseek_fused_fp8": ("deepseek_v3", {"quantization_config": FP8}, FUSED),
    "mixtral": ("mixtral", {}, {}),
}


def test_switched_off_it_imports_nothing(monkeypatch):
    monkeypatch.delenv("EPMOE_SGLANG", raising=False)
    before = set(sys.modules)
    register()
    assert set(sys.modules) == before


def test_a_bad_switch_or_version_ends_the_process(monkeypatch, tmp_path):
    monkeypatch.setenv("EPMOE_SGLANG", "yes")
    with pytest.raises(SystemExit, match="EPMOE_SGLANG must be 0 or 1, got 'yes'"):
        register()
    monkeypatch.setenv("EPMOE_SGLANG", "1")
    (tmp_path / "sglang-1.1.0.dist-info").mkdir()
    (tmp_path / "sglang-1.1.0.dist-info" / "METADATA").write_text("Name: sglang\nVersion: 1.1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match=r"needs SGLang 1\.0\.1, and this one is 1\.1\.0"):
        register()


def verify_steps(rank, runner, weights, own_tokens):
    for step in STEPS:
        x = weights.tokens(step[rank.index if own_tokens else 0], rank.index * own_tokens)
        weights.verify(run_block(runner, x), x)


def verify_model(rank, model, setup):
    family, changes, options = MODELS[model]
    config, log = config_of(family, **changes), logging.handlers.BufferingHandler(100)
    logging.getLogger("sglang.epmoe").handlers = [log]
    logging.getLogger("sglang.epmoe").setLevel(logging.INFO)
    with sglang.started(rank, config, **options, **setup) as runner:
        weights = Weights(config)
        weights.load_into(runner)
        verify_steps(rank, runner, weights, own_tokens=setup is EXCHANGE)
        assert block_of(runner).experts.num_fused_shared_experts == (options is FUSED)
        assert not any(".moe." in name for name in runner.model.state_dict())
    _, line = (record.getMessage() for record in log.buffer)
    assert "layer 1: staged" in line
    assert f"routed by {'epmoe' if family == 'qwen3_moe' else 'SGLang'}" in line
    assert (f"{rank.size} ranks exchange" if setup is EXCHANGE else "no exchange") in line


@needs("sglang")
@on_four_ranks
@pytest.mark.parametrize(
    ("model", "setup"), [(m, s) for m in MODELS for s in SETUPS if (m, s) != ("mixtral", "dp_ep")]
)
def test_a_models_block(rank, model, setup):
    verify_model(rank, model, SETUPS[setup])


@needs("sglang")
@on_ranks(1, transports=["host"], fresh=True, timeout=PATIENCE)
def test_one_rank_switched_off_and_then_on(rank):
    with sglang.started(rank, config_of("qwen3_moe"), switch="0") as runner:
        assert type(block_of(runner).experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    ours = [name for name in sys.modules if name.startswith("epmoe.integrations.sglang")]
    assert ours == ["epmoe.integrations.sglang"]
    sys.modules["sglang.srt.plugins"]._plugins_loaded = False
    for model in MODELS:
        verify_model(rank, model, {})


@needs("sglang")
@on_four_ranks
@pytest.mark.parametrize("model", ["deepseek", "deepseek_fused"])
@pytest.mark.parametrize("setup", ["ep", "dp_ep"])
def test_the_routed_scale_is_applied_once_on_cuda(rank, model, setup):
    """There DeepSeek's block leaves it to the experts, unless they exchange tokens."""
    from sglang.srt.models import deepseek_v2

    config = config_of("deepseek_v3")
    with (
        sglang.started(rank, config, **MODELS[model][2], **SETUPS[setup]) as runner,
        pytest.MonkeyPatch.context() as patch,
    ):
        from epmoe.integrations.sglang import binding

        weights = Weights(config)
        weights.load_into(runner)
        patch.setattr(deepseek_v2, "_is_cuda", True)
        patch.setattr(binding, "utils", SimpleNamespace(is_cuda=lambda: True))
        binding.bind(runner.model, is_draft=False)
        verify_steps(rank, runner, weights, own_tokens=setup == "dp_ep")


@needs("sglang")
@on_four_ranks
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe"])
@pytest.mark.parametrize("setup", ["ep", "dp_ep"])
def test_padding_reaches_no_expert_and_large_batches(rank, family, setup):
    config = config_of(family)
    with sglang.started(rank, config, **SETUPS[setup]) as runner:
        weights = Weights(config)
        weights.load_into(runner)
        exchange = block_of(runner).experts.quant_method.moe.exchange
        x, real = weights.tokens(ROOM, 0), 5
        x[real:] = torch.nan
        with sglang.padded_after(real):
            out = run_block(runner, x)
        weights.verify(out[:real], x[:real])
        assert family == "qwen2_moe" or not out[real:].any()  # its shared expert sees the NaN
        exchange.check()
        x = weights.tokens(ROOM + 1, 0)
        if setup == "ep":
            weights.verify(run_block(runner, x), x)
        else:
            with pytest.raises(InputError, match=f"max_tokens={ROOM}"):
                run_block(runner, x)


@needs("sglang")
@on_four_ranks
@pytest.mark.parametrize("setup", ["ep", "dp_ep"])
def test_eplb_sees_the_load_and_moves_experts(rank, setup):
    from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
    from sglang.srt.eplb.expert_location import get_global_expert_location_metadata

    config = config_of("qwen3_moe")
    options = {"enable_eplb": True, "ep_num_redundant_experts": 4} | SETUPS[setup]
    with sglang.started(rank, config, **options) as runner:
        weights, recorder = Weights(config), get_global_expert_distribution_recorder()
        weights.load_into(runner)
        x = weights.tokens(ROOM, 0)
        with recorder.with_forward_pass(1, None), recorder.with_current_layer(1):
            weights.verify(run_block(runner, x), x)
        before = get_global_expert_location_metadata().physical_to_logical_map[1].clone()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "get_device_module", lambda *_: torch.cpu)
            patch.setattr(torch.cpu, "empty_cache", lambda: None, raising=False)
            list(runner.eplb_manager.rebalance())
        after = get_global_expert_location_metadata().physical_to_logical_map[1]
        busiest = weights.route(x)[1].flatten().bincount().argmax()
        assert not before.equal(after) and (after == busiest).sum() > 1
        with recorder.with_current_layer(1):
            verify_steps(rank, runner, weights, own_tokens=setup == "dp_ep")


@needs("sglang")
@on_four_ranks
@pytest.mark.parametrize("setup", [*SETUPS, "dp2_ep"])
def test_a_whole_model_against_transformers(rank, setup):
    import transformers

    options = SETUPS.get(setup, EXCHANGE | {"attn_dp_size": 2})
    if "attn_dp_size" in options:  # or SGLang gathers for the head with a Triton kernel
        options = options | {"enable_dp_lm_head": True}
    config = config_of("qwen3_moe", initializer_range=0.05)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    with sglang.started(rank, config, checkpoint=model, **options) as runner:
        group = rank.index * options.get("attn_dp_size", 1) // rank.size
        tokens = [234 * i % 256 for i in range(1, 9 - 2 * group)]
        # bf16 may break a near tie the other way, so these tokens were chosen to have none.
        routed = model.float()(torch.tensor([tokens]), output_router_logits=True).router_logits
        assert torch.cat(routed).topk(sglang.TOP_K + 1).values.diff()[:, -1].max() < -0.04
        got = sglang.prefill_and_decode(runner, tokens[:-1], tokens[-1])

        def error():
            wanted = model(torch.tensor([tokens])).logits[0, -2:]
            return (got - wanted).norm() / wanted.norm()

        assert error() < 0.03
        for layer in model.model.layers:  # the experts must matter
            layer.mlp.experts.down_proj[::2] = 0
        assert error() > 0.1


@needs("sglang")
@on_four_ranks
def test_weights_may_change_only_in_place(rank):
    with sglang.started(rank, config_of("qwen3_moe")) as runner:
        layer = block_of(runner).experts
        layer.quant_method.process_weights_after_loading(layer)
        layer.w2_weight.data = layer.w2_weight.clone()
        with pytest.raises(ConfigError, match=r"layers\.1\.mlp\.experts\.w2_weight .* in place"):
            layer.quant_method.process_weights_after_loading(layer)


REFUSED = {
    "--enable-torch-compile": ("qwen3_moe", {}, {"enable_torch_compile": True}),
    "--cpu-offload-gb": ("qwen3_moe", {}, {"cpu_offload_gb": 1}),
    "--enable-two-batch-overlap": ("qwen3_moe", {}, EXCHANGE | {"enable_two_batch_overlap": True}),
    "--deepep-mode": ("qwen3_moe", {}, EXCHANGE | {"deepep_mode": "normal"}),
    "--chunked-prefill-size -1": ("qwen3_moe", {}, EXCHANGE | {"chunked_prefill_size": -1}),
    "--moe-a2a-backend mooncake": ("qwen3_moe", {}, EXCHANGE | {"moe_a2a_backend": "mooncake"}),
    "--moe-runner-backend deep_gemm": ("qwen3_moe", {}, {"moe_runner_backend": "deep_gemm"}),
    "torch.float32": ("qwen3_moe", {}, {"dtype": "float32"}),
    "int4 weights .* group_size=128": (
        "qwen3_moe", {"quantization_config": int4(group_size=128)}, {},
    ),
    "INT4 experts cut to 48 columns": (
        "qwen3_moe", {"quantization_config": int4(), "moe_intermediate_size": 192}, {},
    ),
    "expert biases or interleaved rows on plain": ("gpt_oss", {"quantization_config": None}, {}),
    "weight_block_size=None": (
        "qwen3_moe", {"quantization_config": FP8 | {"weight_block_size": None}}, {},
    ),
    "cut to 64 columns": (
        "qwen3_moe", {"quantization_config": FP8, "moe_intermediate_size": 256}, {},
    ),
    "olmoe.OlmoeMoE, only": ("olmoe", {}, {}),
    "MixtralMoE with --moe-a2a-backend deepep": ("mixtral", {}, EXCHANGE),
    "Qwen3ForCausalLM, which has no": ("qwen3", {}, {}),
}  # fmt: skip


@needs("sglang")
@on_four_ranks
@pytest.mark.parametrize("name", REFUSED)
def test_refused_at_start_up(rank, name):
    family, changes, options = REFUSED[name]
    with (
        pytest.raises(ConfigError, match=f"cannot serve .*{name}"),
        sglang.started(rank, config_of(family, **changes), **options),
    ):
        pass


@needs("sglang")
@on_four_ranks
def test_routing_that_can_repeat_ids_needs_as_many_experts_on_a_rank(rank):
    config = config_of("qwen3_moe", num_experts_per_tok=5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_SIMULATE_UNIFORM_EXPERTS", "1")
        with (
            pytest.raises(ConfigError, match="simulated routing, .* top_k=5 above a rank's 4"),
            sglang.started(rank, config, **EXCHANGE),
        ):
            pass
    with sglang.started(rank, config, **EXCHANGE) as runner:
        assert block_of(runner).experts.quant_method.routes


def outlive_a_peer(rank):
    from epmoe.integrations.sglang import binding

    binding._TIMEOUT = 10.0
    config = config_of("qwen3_moe")
    with sglang.started(rank, config, **EXCHANGE | {"attn_dp_size": 2, "ep_size": 2}) as runner:
        from sglang.srt.managers.scheduler import Scheduler

        rank.barrier()
        if rank.index:
            os._exit(0)
        with pytest.raises(PeerError) as caught:
            run_block(runner, Weights(config).tokens(4, 0))
        assert caught.value.ranks == [1]
        # After a replay no layer has raised. The scheduler must, once the step has ended.
        calls = []
        result = SimpleNamespace(copy_done=SimpleNamespace(synchronize=lambda: calls.append(1)))
        with pytest.raises(PeerError):
            Scheduler.process_batch_result(None, None, result)
        assert calls


@needs("sglang")
def test_a_dead_peer_stops_the_scheduler(ranks):
    ranks.run(outlive_a_peer, world=2, dying=[1], timeout=PATIENCE)
