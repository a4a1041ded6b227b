"""Models that are unlike the rest: each gives transformers' own result, or is refused."""

import numpy as np
import pytest
import torch
import transformers

import epmoe
from epmoe import reference
from epmoe.integrations.transformers import sharing
from integrations.test_transformers import (
    OWN_BATCHES,
    SHARED_BATCH,
    VOCABULARY,
    E,
    H,
    answers,
    assert_same,
    compare_on_ranks,
    experts_of,
    load_on_ranks,
    needs_registry,
    prompt_of,
    random_model,
    routed_tokens,
    small_config,
    with_each,
)

# Each choice of a zero-cost expert becomes a real expert's id, with a weight of 0.
LONGCAT = {"n_routed_experts": 4, "zero_expert_num": 8, "moe_topk": 4, "num_experts_per_tok": 4}
LONGCAT |= {"expert_ffn_hidden_size": 16, "num_layers": 1, "kv_lora_rank": 8, "q_lora_rank": 8}


@needs_registry
@pytest.mark.parametrize(
    ("layout", "lengths", "experts"),
    [(SHARED_BATCH, [21] * 4, "epmoe"), (OWN_BATCHES, [1, 14, 4, 9], "eager")],
)
def test_longcat_repeats_ids_on_ranks_with_one_expert(ranks, tmp_path, layout, lengths, experts):
    model = random_model("longcat_flash", **LONGCAT)
    compare_on_ranks(ranks, tmp_path, model, layout, lengths, experts=experts)


@pytest.mark.parametrize("count", [1, 8, 300])
def test_experts_alone_serve_an_id_as_often_as_it_comes(device, count):
    experts = experts_of(random_model("mixtral")).to(device, torch.bfloat16).requires_grad_(False)
    experts.config._experts_implementation = "epmoe"
    x = routed_tokens(count, device, torch.bfloat16)[0]
    ids = torch.full((count, 2 * E), 3, device=device)
    weights = torch.rand(ids.shape, generator=torch.Generator().manual_seed(0)).to(device)
    expected = reference.layer(x, ids, weights, experts.gate_up_proj, experts.down_proj)
    assert ((experts(x, ids, weights) - expected).norm(dim=1) <= 2**-6 * expected.norm(dim=1)).all()


def bypassing_config(name):
    if name == "dbrx":
        ffn = {"hidden_size": H, "ffn_hidden_size": H, "moe_num_experts": E}
        sizes = {"d_model": H, "n_heads": 4, "n_layers": 1, "vocab_size": VOCABULARY}
        return transformers.DbrxConfig(**sizes, ffn_config=ffn, attn_config={"rope_theta": 1e4})
    return small_config(name, **{"is_moe": True, "num_experts": 16} if name == "doge" else {})


@pytest.mark.parametrize("name", ["llama4_text", "dbrx", "jetmoe", "doge"])
def test_a_model_that_would_never_call_epmoe_is_refused(name):
    build, refusal = transformers.AutoModelForCausalLM.from_config, "bypasses transformers' experts"
    with torch.device("meta"):
        with pytest.raises(epmoe.ConfigError, match=refusal):
            build(bypassing_config(name), experts_implementation="epmoe")
        model = build(bypassing_config(name))
    for asked in ("epmoe", {"": "epmoe"}):
        with pytest.raises(epmoe.ConfigError, match=refusal):
            model.set_experts_implementation(asked)
    assert model.config._experts_implementation != "epmoe"


def test_a_quantiser_whose_experts_would_never_call_epmoe_is_refused():
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts
    from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

    model = random_model("gpt_oss", intermediate_size=32)
    model.set_experts_implementation("epmoe")
    for layer in model.model.layers:  # as the quantiser does where it finds its GPU kernels
        layer.mlp.experts = Mxfp4GptOssExperts(model.config)
    with pytest.raises(epmoe.ConfigError, match="Mxfp4GptOssExperts bypasses"):
        Mxfp4HfQuantizer(transformers.Mxfp4Config()).postprocess_model(model)


def test_a_model_with_no_experts_is_left_alone():
    model, prompt = random_model("doge"), prompt_of(3)
    expected = answers(model, prompt)
    model.set_experts_implementation("epmoe")
    assert_same(answers(model, prompt), expected)


@pytest.mark.parametrize("constants", [{"alpha": 1.5}, {"limit": 2}, {"alpha": 1.0, "limit": 0.5}])
def test_a_gates_constants_are_followed(constants):
    experts = experts_of(random_model("gpt_oss"))
    vars(experts).update(constants)
    torch.testing.assert_close(*with_each(experts, *routed_tokens(9)), atol=1e-4, rtol=0)


def test_a_refused_gate_is_named_with_its_constants():
    experts = experts_of(random_model("gpt_oss"))
    experts.alpha, experts.limit = 1.5, 0.0
    with pytest.raises(epmoe.ConfigError, match=r"alpha=1.5, limit=0.0\) is none of"):
        with_each(experts, *routed_tokens(3))


def test_torchs_defaults_change_nothing():
    inputs = routed_tokens(9)
    expected = with_each(experts_of(random_model("gpt_oss")), *inputs)[0]
    experts = experts_of(random_model("gpt_oss"))
    experts.config._experts_implementation = "epmoe"
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), torch.device("meta"), torch.autocast("cpu"):
            out = experts(*inputs)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(out, expected)


def come_late_to_the_all_gather(rank, folder):
    model = load_on_ranks(folder, SHARED_BATCH, max_tokens=np.int8(127), timeout=np.int8(60))
    gather = torch.distributed.all_gather

    def late(*arguments, **options):
        rank.barrier()
        return gather(*arguments, **options)

    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        expected = model(prompt_of(5)).logits
        if rank.index == 3:
            patch.setattr(torch.distributed, "all_gather", late)
            model(prompt_of(5))
        else:
            patch.setattr(sharing._of_module[experts_of(model)], "timeout", 0.3)
            with pytest.raises(epmoe.PeerError, match="did not join the all-gather .* 0.3 s"):
                model(prompt_of(5))
            rank.barrier()
        patch.undo()
        assert torch.equal(model(prompt_of(5)).logits, expected)


@needs_registry
def test_the_all_gather_has_a_deadline(ranks, tmp_path):
    random_model("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    ranks.run(come_late_to_the_all_gather, tmp_path)
