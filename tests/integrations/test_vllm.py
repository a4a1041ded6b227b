"""The vLLM plugin's switch, and its prepare and finalize. scripts/test-vllm.sh runs all of it."""

import os
import sys

import pytest
import torch
from harness import on_ranks

from epmoe import ConfigError, InputError, reference
from epmoe.integrations.vllm import register
from epmoe.integrations.vllm.report import layer_paths
from integrations.servers import PATIENCE, ROOM, STEPS, Model, alias_deep_ep, needs

on_four_ranks = on_ranks(4, transports=["host"], timeout=PATIENCE)
OWN_KERNEL = {"moe_backend": "triton"}  # one way to rule out the whole layer


def load_plugins(switch):
    alias_deep_ep()  # vLLM looks once, and these ranks also serve the DeepEP tests
    os.environ["EPMOE_VLLM"] = switch
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from integrations.servers import vllm_rank

    return vllm_rank


def test_switched_off_it_imports_nothing(monkeypatch):
    monkeypatch.delenv("EPMOE_VLLM", raising=False)
    before = set(sys.modules)
    register()
    assert set(sys.modules) == before


def test_a_bad_switch_or_version_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("EPMOE_VLLM", "yes")
    with pytest.raises(ConfigError, match="EPMOE_VLLM must be 0 or 1, got 'yes'"):
        register()
    monkeypatch.setenv("EPMOE_VLLM", "1")
    (tmp_path / "vllm-0.36.0.dist-info").mkdir()
    (tmp_path / "vllm-0.36.0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.36.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=r"needs vLLM 0\.35\.x, and this one is 0\.36\.0"):
        register()


@needs("vllm")
@on_ranks(2, transports=["host"], fresh=True, timeout=PATIENCE)
def test_switched_off_vllm_keeps_its_own_choice(rank):
    vllm = load_plugins("0")
    from vllm import envs

    assert "epmoe.integrations.vllm" in sys.modules
    assert "EPMOE_VLLM" not in envs.compile_factors()
    with vllm.serving(rank):
        layer = vllm.build_layer(Model(rank, 64, torch.float32), "moe")
    kernel = vllm.kernel_of(layer)
    assert layer_paths(layer) == []
    assert type(kernel.prepare_finalize).__name__ == "MoEPrepareAndFinalizeNaiveDPEPModular"
    assert type(kernel.fused_experts) is vllm.UnpaddedExperts


@needs("vllm")
@on_four_ranks
def test_layer_set_up_selects_epmoe(rank):
    vllm = load_plugins("1")
    from vllm import envs

    assert "EPMOE_VLLM" in envs.compile_factors()
    model = Model(rank, 64, torch.float32)
    with vllm.serving(rank, **OWN_KERNEL):
        layers = torch.nn.ModuleList(vllm.build_layer(model, name) for name in "ab")
    path = "prepare/finalize, as the whole layer cannot serve --moe-backend=triton"
    assert layer_paths(layers) == [path, path]
    first, second = map(vllm.kernel_of, layers)
    assert type(first.prepare_finalize).__name__ == "EpmoePrepareAndFinalize"
    assert type(first.fused_experts) is vllm.PaddedExperts
    assert first.prepare_finalize.exchange is second.prepare_finalize.exchange
    assert first.prepare_finalize.exchange.transport == "host"


@needs("vllm")
@on_four_ranks
@pytest.mark.parametrize("experts", ["PaddedExperts", "PairExperts"])
@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 10), (torch.bfloat16, 12)])
def test_kernel_matches_the_reference(rank, experts, dtype, count):
    vllm = load_plugins("1")
    model = Model(rank, 64, dtype, experts=count)
    with vllm.serving(rank, **OWN_KERNEL) as config:
        layer = vllm.build_layer(model, "moe", [getattr(vllm, experts)])
        assert torch.equal(layer.routed_experts.expert_map, model.expert_map)
        kernel = vllm.kernel_of(layer)
        for tokens in STEPS:
            batch = model.draw(tokens)
            with vllm.step(config, tokens):
                model.verify(vllm.apply(kernel, model, *batch), *batch)
            assert kernel.fused_experts.rows == rank.size * max(*tokens, 1)
            model.verify(vllm.apply(kernel, model, *batch), *batch)  # the step's size is unknown
            assert kernel.fused_experts.rows == rank.size * ROOM
        kernel.prepare_finalize.exchange.check()


@needs("vllm")
@on_four_ranks
def test_repeated_ids_lose_no_pair(rank):
    vllm = load_plugins("1")
    model = Model(rank, 64, torch.float32, top_k=6)
    with vllm.serving(rank, **OWN_KERNEL) as config, vllm.step(config, STEPS[0]):
        kernel = vllm.kernel_of(vllm.build_layer(model, "moe"))
        x, weights, ids = model.draw(STEPS[0])
        model.verify(vllm.apply(kernel, model, x, weights, ids % 4), x, weights, ids % 4)


@needs("vllm")
@on_four_ranks
def test_whole_layers_match_the_reference(rank):
    vllm = load_plugins("1")
    models = [Model(rank, 64, torch.float32, seed=seed) for seed in (0, 1)]

    def route(hidden_states, gating_output, topk, renormalize):
        return reference.route(gating_output, topk)

    with vllm.serving(rank, **OWN_KERNEL) as config:
        layers = [
            vllm.build_layer(model, f"layers.{index}.moe", custom_routing_function=route)
            for index, model in enumerate(models)
        ]
        for tokens in STEPS:
            with vllm.step(config, tokens):
                for model, layer in zip(models, layers, strict=True):
                    x = model.draw(tokens)[0]
                    logits = x[:, : len(model.down)].clone()
                    out = layer(x.clone(), logits)
                    model.verify(out, x, *reference.route(logits, model.top_k))


@needs("vllm")
@on_four_ranks
@pytest.mark.parametrize("experts", ["PaddedExperts", "PairExperts"])
def test_weights_on_the_input(rank, experts):
    vllm = load_plugins("1")
    model = Model(rank, 64, torch.float32, top_k=1)
    x, ones, ids = model.draw(STEPS[0])
    weights = torch.rand(ones.shape, generator=torch.Generator().manual_seed(rank.index))
    with vllm.serving(rank, **OWN_KERNEL):
        kernel = vllm.kernel_of(vllm.build_layer(model, "moe", [getattr(vllm, experts)]))
        out = vllm.apply(kernel, model, x, weights, ids, weight_on_input=True)
    model.verify(out, x * weights, ones, ids)


@needs("vllm")
@on_four_ranks
def test_refusals(rank):
    vllm = load_plugins("1")
    from vllm.config import LoRAConfig
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
    from vllm.model_executor.layers.fused_moe.oracle import base

    model = Model(rank, 64, torch.float32)
    for options, message in [
        ({"enable_expert_parallel": False}, "--enable-expert-parallel"),
        ({"all2all_backend": "deepep_low_latency"}, "the backend is 'deepep_low_latency'"),
    ]:
        with vllm.serving(rank, **options), pytest.raises(ConfigError, match=message):
            vllm.build_layer(model, "moe")
    with vllm.serving(rank, **OWN_KERNEL) as config:
        layer = vllm.build_layer(model, "moe")
        moe, kernel = layer.moe_config, vllm.kernel_of(layer)
        with vllm.step(config, (1, 1, 1, 1)), pytest.raises(InputError, match="2 tokens, above"):
            vllm.apply(kernel, model, *model.draw((2, 2, 2, 2)))
        with pytest.raises(ConfigError, match="monolithic"):
            base.maybe_make_prepare_finalize(moe, None, use_monolithic=True)
        with pytest.raises(ConfigError, match="nvfp4 activations"):
            base.make_moe_kernel(FusedMoEQuantConfig.make("nvfp4"), moe, vllm.PaddedExperts)
        for option in ("enable_elastic_ep", "enable_dbo"):
            setattr(config.parallel_config, option, True)
            with pytest.raises(ConfigError, match=option):
                vllm.build_layer(model, option)
            setattr(config.parallel_config, option, False)
        config.lora_config = LoRAConfig()
        with pytest.raises(ConfigError, match="LoRA"):
            vllm.build_layer(model, "lora")
