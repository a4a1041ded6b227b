"""Small random models through the transformers adapter, beside transformers' own eager experts."""

import gc
import weakref
from importlib.util import find_spec

import pytest
import torch
import transformers
from harness import NO_GPU

import epmoe
from epmoe import reference
from epmoe.integrations.transformers import configure, exchanges

E, K, H, INNER, VOCABULARY = 8, 2, 64, 16, 96
NARROW = {"moe_intermediate_size": INNER}
MODELS = {
    "mixtral": {"num_local_experts": E},
    "qwen3_moe": NARROW | {"num_experts": E, "norm_topk_prob": True},
    "deepseek_v3": NARROW
    | {"n_routed_experts": E, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
    | {"kv_lora_rank": 8, "q_lora_rank": 8, "num_hidden_layers": 3},
    "gpt_oss": {"num_local_experts": E},
}
SHARED_BATCH = {"tp_size": 4, "ep_size": 4, "tp_plan": {}}
OWN_BATCHES = {"fsdp_size": 4, "ep_size": 4}
needs_registry = pytest.mark.skipif(
    find_spec("transformers.distributed.expert_parallel") is None,
    reason="expert-parallel implementations need transformers 5.25",
)


def small_config(name, **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": H, "intermediate_size": INNER}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    tokens = {"num_experts_per_tok": K, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    return transformers.AutoConfig.for_model(
        name, **sizes | tokens | MODELS.get(name, {}) | changes
    )


def random_model(name, **changes):
    torch.manual_seed(0)
    config = small_config(name, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for key, tensor in model.state_dict().items():
        if ".mlp." in key:  # large enough to decide the logits, and to reach gpt-oss's clamp
            tensor.normal_(std=0.5 if "gate_up" in key else 0.15)
    return model.eval()


def experts_of(model):
    return model.model.layers[-1].mlp.experts


def prompt_of(length, device="cpu", batch=1):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(3, VOCABULARY, (batch, length), generator=generator).to(device)


@torch.no_grad()
def answers(model, prompt):
    """The prompt's logits, and its greedy continuation."""
    mask = torch.ones_like(prompt)
    logits = model(prompt).logits
    return logits, model.generate(prompt, attention_mask=mask, max_new_tokens=3, do_sample=False)


def assert_same(found, expected):
    torch.testing.assert_close(found[0], expected[0], atol=1e-5, rtol=0)
    assert found[1].tolist() == expected[1].tolist()


def routed_tokens(count, device="cpu", dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    weights, ids = torch.rand(count, E, generator=generator).topk(K)
    x = torch.randn(count, H, generator=generator)
    return x.to(device, dtype), ids.to(device), weights.to(device, dtype)


def with_each(experts, *inputs):
    """The module's output by epmoe, and by its own loop."""
    outputs = []
    for implementation in ("epmoe", "eager"):
        experts.config._experts_implementation = implementation
        with torch.no_grad():
            outputs.append(experts(*inputs))
    return outputs


@pytest.mark.parametrize("name", MODELS)
def test_experts_implementation_matches_eager(device, name):
    model, prompt = random_model(name).to(device), prompt_of(11, device, batch=2)
    expected = answers(model, prompt)
    model.set_experts_implementation("epmoe")
    assert experts_of(model).config._experts_implementation == "epmoe"
    assert_same(answers(model, prompt), expected)


@pytest.mark.parametrize("count", [0, 37])
def test_bf16_experts_skip_the_pairs_of_other_ranks(device, count):
    experts = experts_of(random_model("mixtral")).to(device, torch.bfloat16)
    experts.config._experts_implementation = "epmoe"
    x, ids, weights = routed_tokens(count, device, torch.bfloat16)
    ids[::3, 0] = ids[::2, 1] = E
    with torch.no_grad():
        expected = reference.layer(x, ids, weights, experts.gate_up_proj, experts.down_proj)
        out = experts(x, ids, weights)
    assert out.dtype == torch.bfloat16 and out.shape == x.shape
    assert ((out - expected).norm(dim=1) <= 2**-6 * expected.norm(dim=1)).all()


@pytest.mark.gpu
@NO_GPU
def test_experts_replay_in_a_graph():
    experts = experts_of(random_model("mixtral")).to("cuda", torch.bfloat16).requires_grad_(False)
    experts.config._experts_implementation = "epmoe"
    inputs, later = (routed_tokens(37, "cuda", torch.bfloat16, seed) for seed in (0, 1))
    expected = experts(*later)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = experts(*inputs)
    for tensor, values in zip(inputs, later, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert torch.equal(out, expected)


def test_other_activations_are_recognised():
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

    config = transformers.NemotronHConfig(hidden_size=H, n_routed_experts=E, **NARROW)
    ungated = NemotronHExperts(config)
    for tensor in ungated.state_dict().values():
        tensor.normal_(std=0.2)
    geglu = experts_of(random_model("mixtral", hidden_act="gelu_pytorch_tanh"))
    for experts in (ungated, geglu):
        torch.testing.assert_close(*with_each(experts, *routed_tokens(9)), atol=1e-4, rtol=0)


def test_rearranged_weights_follow_the_module():
    experts, inputs = experts_of(random_model("gpt_oss")), routed_tokens(9)
    for change in (
        lambda: None,
        lambda: experts.gate_up_proj.mul_(0.5),
        lambda: setattr(experts, "down_proj", torch.nn.Parameter(-experts.down_proj)),
        lambda: experts.load_state_dict({k: -v for k, v in experts.state_dict().items()}),
    ):
        with torch.no_grad():
            change()
        torch.testing.assert_close(*with_each(experts, *inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "changes", "attributes", "message"),
    [
        ("mixtral", {"hidden_act": "gelu"}, {}, "MixtralExperts: its activation .GELU"),
        ("gpt_oss", {}, {"limit": -1.0}, "GptOssExperts: its activation"),
        ("gpt_oss", {}, {"alpha": torch.tensor(1.7)}, "GptOssExperts: its activation"),
        ("mixtral", {}, {"act_fn": torch.nn.PReLU()}, "has weights of its own"),
        ("mixtral", {}, {"has_post_expert_norm": True}, "normalises each expert's output"),
    ],
)
def test_experts_that_would_be_wrong_are_refused(name, changes, attributes, message):
    experts = experts_of(random_model(name, **changes))
    for attribute, value in attributes.items():
        setattr(experts, attribute, value)
    with pytest.raises(epmoe.ConfigError, match=message):
        with_each(experts, *routed_tokens(3))


def test_quantised_weights_are_refused():
    experts = experts_of(random_model("mixtral")).to(torch.float8_e4m3fn)
    with pytest.raises(epmoe.ConfigError, match="gate_up_proj is torch.float8_e4m3fn"):
        with_each(experts, *routed_tokens(3))


def test_a_backward_pass_is_refused():
    model = random_model("mixtral")
    model.set_experts_implementation("epmoe")
    logits = model(prompt_of(4)).logits
    with pytest.raises(epmoe.InputError, match="no backward pass"):
        logits.sum().backward()


@pytest.mark.parametrize("option", [{"max_tokens": 0}, {"transport": "ib"}, {"timeout": -1}])
def test_bad_settings_are_refused(option):
    with pytest.raises(epmoe.ConfigError, match=f"{next(iter(option))} must be"):
        configure(**option)


def load_on_ranks(folder, layout, experts="epmoe", implementation="epmoe", **settings):
    configure(**{"max_tokens": 4, "timeout": 30} | settings)
    parallel = transformers.DistributedConfig(**layout, ep_implementation=implementation)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=parallel, experts_implementation=experts
    )


def answer_on_ranks(rank, folder, layout, lengths, options):
    model, prompt = load_on_ranks(folder, layout, **options), prompt_of(lengths[rank.index])
    found = answers(model, prompt)
    used = [(each.transport, int(each.expert_load.sum())) for each in exchanges(model)]
    return found, used


def compare_on_ranks(ranks, folder, model, layout, lengths, **options):
    """Returns each rank's exchanges, as (transport, pairs sent)."""
    model.save_pretrained(folder)
    results = ranks.run(answer_on_ranks, folder, layout, lengths, options, timeout=240)
    for (found, _), length in zip(results, lengths, strict=True):
        assert_same(found, answers(model, prompt_of(length)))
    return [used for _, used in results]


def pairs_of(length):
    """Two layers see the prompt twice, and then two more tokens."""
    return 2 * K * (2 * length + 2)


@needs_registry
@pytest.mark.parametrize("name", MODELS)
def test_ranks_that_share_a_prompt_send_each_token_once(ranks, tmp_path, name):
    used = compare_on_ranks(ranks, tmp_path, random_model(name), SHARED_BATCH, [37] * 4)
    assert [len(each) for each in used] == [1] * 4
    assert sum(pairs for [(_, pairs)] in used) == pairs_of(37)


@needs_registry
@pytest.mark.parametrize("name", MODELS)
def test_ranks_with_prompts_of_their_own(ranks, tmp_path, name):
    lengths = [1, 14, 4, 9]
    used = compare_on_ranks(ranks, tmp_path, random_model(name), OWN_BATCHES, lengths)
    assert used == [[("host", pairs_of(length))] for length in lengths]


@needs_registry
def test_tensor_and_data_parallel_ranks_on_the_collective_transport(ranks, tmp_path):
    layout, model = {"tp_size": 2, "fsdp_size": 2, "ep_size": 4}, random_model("mixtral")
    used = compare_on_ranks(ranks, tmp_path, model, layout, [3, 3, 19, 19], transport="collective")
    assert {transport for [(transport, _)] in used} == {"collective"}


@needs_registry
def test_the_exchange_serves_experts_that_the_ffn_cannot(ranks, tmp_path):
    model = random_model("mixtral", hidden_act="gelu")
    used = compare_on_ranks(ranks, tmp_path, model, SHARED_BATCH, [21] * 4, experts="grouped_mm")
    assert sum(pairs for [(_, pairs)] in used) == pairs_of(21)


@needs_registry
def test_the_experts_serve_transformers_own_all_reduce(ranks, tmp_path):
    model, own = random_model("gpt_oss"), {"implementation": "all_reduce"}
    assert compare_on_ranks(ranks, tmp_path, model, SHARED_BATCH, [5] * 4, **own) == [[]] * 4


def use_two_models(rank, folder):
    first, second = (load_on_ranks(folder, SHARED_BATCH) for _ in range(2))
    expected = answers(first, prompt_of(5))
    logits = second(prompt_of(5)).logits
    with pytest.raises(epmoe.InputError, match="no backward pass"):
        logits.sum().backward()
    [exchange], alive = exchanges(first), weakref.ref(first)
    del first
    gc.collect()
    assert alive() is None
    with pytest.raises(epmoe.InputError, match="closed"):
        exchange.check()
    assert_same(answers(second, prompt_of(5)), expected)


@needs_registry
def test_an_exchange_lives_as_long_as_its_model(ranks, tmp_path):
    random_model("mixtral").save_pretrained(tmp_path)
    ranks.run(use_two_models, tmp_path)
