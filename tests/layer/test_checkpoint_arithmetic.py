"""Layers that load without a router, and activations whose parameters a config gives."""

import pytest
import torch
import torch.nn.functional as F

import epmoe
from epmoe.cli.models import read_model
from epmoe.integrations.transformers import experts as local_experts
from layer import tiny_models as tiny
from layer.test_checkpoint_faults import assert_near, refusal
from layer.test_pretrained import edit_config, run_each, small_config
from layer.tiny_models import LAYER, MODELS, E, H, K

X = torch.randn(8, H, generator=torch.Generator().manual_seed(0))


def saved(folder, family, changes=None):
    if family not in MODELS:
        pytest.skip(f"this release of transformers has no {family}")
    model = tiny.random_model(family, changes).requires_grad_(False)
    model.save_pretrained(folder)
    return model


def exchange(**changes):
    return epmoe.Exchange(small_config(**changes), device="cpu")


def test_a_layer_that_routes_by_hash_takes_supplied_routing(tmp_path):
    model, tokens = saved(tmp_path, "deepseek_v4"), torch.arange(len(X))
    block = model.model.layers[0].mlp
    block.gate.tid2eid.copy_(torch.rand(len(block.gate.tid2eid), E).topk(K).indices)
    ids = block.gate.tid2eid[tokens]  # from here on as docs/families.md says
    scores = F.softplus(X @ block.gate.weight.T).sqrt().gather(1, ids)
    weights = model.config.routed_scaling_factor * scores / scores.sum(1, keepdim=True)
    with exchange(shared_experts=1) as ranks:
        for edit in (edit_config(), edit_config(mlp_layer_types=None, num_hash_layers=1)):
            edit(tmp_path)
            layer = epmoe.MoELayer.from_pretrained(tmp_path, 0, ranks)
            assert layer.router is None
            assert_near(layer(X, ids=ids, weights=weights), block(X[None], tokens)[0])
    edit_config(num_hash_layers=0)(tmp_path)
    assert "gate.tid2eid" in refusal(tmp_path, layer=0, shared_experts=1)


def test_latent_experts_load_alone(tmp_path):
    block = tiny.Block(
        tiny.text_layer(saved(tmp_path, "nemotron_h", {"moe_latent_size": 32}))
    ).block
    assert "hidden=32 (not 64), for the routed experts in its moe_latent_size" in refusal(tmp_path)
    _, weights, ids = block.gate(X)
    with exchange(hidden=32) as ranks:
        layer = epmoe.MoELayer.from_pretrained(tmp_path, LAYER, ranks)
        routed = layer(block.fc1_latent_proj(X), ids=ids, weights=weights)
    assert layer.router is None and layer.shared is None
    assert_near(block.fc2_latent_proj(routed) + block.shared_experts(X), block(X[None])[0])
    assert read_model(tmp_path / "config.json")["hidden"] == 32


def test_kimi_k3s_fields(tmp_path):
    """transformers does not have it. These are the fields that vLLM reads."""
    saved(tmp_path, "kimi_linear")
    edit_config(hidden_act="situ", activation_situ_beta=4.0)(tmp_path)
    with exchange(shared_experts=2) as ranks:
        layer = epmoe.MoELayer.from_pretrained(tmp_path, LAYER, ranks)
    assert layer.experts.activation == layer.shared.activation == epmoe.Activation("situ", limit=4)
    edit_config(activation_situ_linear_beta=25, routed_expert_hidden_size=H)(tmp_path)
    with exchange() as ranks:
        layer = epmoe.MoELayer.from_pretrained(tmp_path, LAYER, ranks)
    assert layer.router is None
    assert layer.experts.activation == epmoe.Activation("situ", limit=4, up_limit=25)


def test_a_shared_experts_rank_takes_its_activation(ranks, tmp_path):
    """Only hy_v4's routed experts are clamped."""
    block = tiny.Block(tiny.text_layer(saved(tmp_path, "hy_v4", {"swiglu_limit": 0.5})))
    jobs = [(tmp_path, small_config(shared_experts=2, shared_ranks=2))]
    outputs = [out for (out,) in ranks.run(run_each, jobs, X)]
    assert_near(torch.stack(outputs, 1).flatten(0, 1), block(X))


@pytest.mark.parametrize(
    ("family", "routed", "shared"),
    [
        ("step3p7", "text_config.swiglu_limits", "text_config.swiglu_limits_shared"),
        ("bailing_hybrid", "expert_swiglu_limit_list", "share_expert_swiglu_limit_list"),
    ],
)
def test_limits_that_follow_the_silu(tmp_path, family, routed, shared):
    model = saved(tmp_path, family, {routed: [0, 2], shared: [7, 0.5]})
    block = tiny.Block(tiny.text_layer(model))
    expected = block(X)
    with exchange(shared_experts=1 if family == "step3p7" else 2) as ranks:
        assert_near(epmoe.MoELayer.from_pretrained(tmp_path, LAYER, ranks)(X), expected)
    model.set_experts_implementation("epmoe")
    assert_near(block(X), expected)
    assert block.block.experts in local_experts._of_module


def test_the_command_gets_a_name_or_the_parameters(tmp_path):
    saved(tmp_path, "gpt_oss")
    assert read_model(tmp_path / "config.json")["activation"] == "clamped_swiglu"
    edit_config(swiglu_limit=3)(tmp_path)
    expected = {"name": "clamped_swiglu", "alpha": 1.702, "beta": 1.0, "limit": 3.0}
    assert read_model(tmp_path / "config.json")["activation"] == expected
    for wrong in (0, None, "7", True, [7.0], float("nan"), "x" * 999):
        edit_config(swiglu_limit=wrong)(tmp_path)
        assert "swiglu_limit=" in refusal(tmp_path)
