"""Every MoE family of the installed transformers: its own block's result, or refused by name."""

import contextlib
import copy
import functools
import inspect
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import epmoe
import epmoe.integrations.transformers
from epmoe.layer.checkpoint.families import FAMILIES, REFUSED
from layer import tiny_models as tiny
from layer.test_checkpoint_faults import INDEX, assert_near
from layer.test_fp8_checkpoint import SCHEME, edit_tensors
from layer.test_pretrained import FAMILIES as CASES
from layer.test_pretrained import edit_config, small_config
from layer.tiny_models import LAYER, MODELS, H, K

OTHER_HEADS = {"text_config.num_sliding_attention_heads": 8}  # saved in per_layer_config
X = torch.randn(24, H, generator=torch.Generator().manual_seed(0))


def folder_of(model_type):
    other = {"kimi_k2": "kimi_k25", "step3p5": "step3p7", "nllb-moe": "nllb_moe"}
    return other.get(model_type, model_type.removesuffix("_text"))


SERVED = {folder_of(name): name for name in FAMILIES}
UNSERVED = {folder_of(name): name for name in REFUSED}


def installed(names):
    return [name for name in names if name in MODELS]


EXCHANGES = {}


def exchange_for(**needs):
    if (config := small_config(max_tokens=len(X), **needs)) not in EXCHANGES:
        EXCHANGES[config] = epmoe.Exchange(config, device="cpu")
    return EXCHANGES[config]


@pytest.fixture(scope="module", autouse=True)
def release_what_is_cached():
    yield
    for exchange in EXCHANGES.values():
        exchange.close()
    EXCHANGES.clear()
    model_of.cache_clear()


def load(folder, needs=None):
    """As a user would, it takes top_k and the number of shared experts from the error."""
    needs = {"top_k": K, "shared_experts": 0} | (needs or {})
    try:
        return epmoe.MoELayer.from_pretrained(folder, LAYER, exchange_for(**needs))
    except epmoe.ConfigError as error:
        if not (asked := re.findall(r"(top_k|shared_experts)=(\d+) \(not", str(error))):
            raise
    needs |= {name: int(value) for name, value in asked}
    return epmoe.MoELayer.from_pretrained(folder, LAYER, exchange_for(**needs))


def refusal(folder, needs=None):
    with pytest.raises(epmoe.ConfigError) as caught:
        load(folder, needs)
    message = str(caught.value).replace(str(folder), "")
    assert len(message) < 300 and "\n" not in message, message
    return message


model_of = functools.cache(tiny.random_model)


def save(folder, model, **options):
    """Returns the block whose result the checkpoint must give."""
    model.save_pretrained(folder, **options)
    return tiny.Block(tiny.text_layer(model))


# Fields that the MoE block of no family reads.
OUTSIDE_THE_BLOCK = re.compile(
    "token_id|vocab|head|rope|lora|attention|attn|window|position|^linear_|mamba|^index|conv|_eps"
    "|dropout|pdrop|initializer|use_cache|^output_|tie_word|pretraining|loss|^time_step|^hc_|mtp"
    "|nextn|ngram|^ple_|qk_|num_hidden_layers|n_layers"
)
OTHER_CHOICES = {
    "hidden_act": ["gelu", "gelu_pytorch_tanh"],
    "mlp_hidden_act": ["silu"],
    "name": ["gelu", "gelu_pytorch_tanh"],
    "topk_method": ["greedy"],
    "scoring_func": ["sigmoid", "sqrtsoftplus"],
    "expert_selection_fn": ["sigmoid"],
    "shared_expert_combination_strategy": ["sum"],
    "mlp_only_layers": [[LAYER]],
    "mlp_layer_types": [["sparse", "dense"]],
    "layers_block_type": [["moe", "mlp"]],
    "decoder_sparse_step": [2, 3],
    "first_k_dense_replace": [0, LAYER + 1],
    "expert_layer_offset": [0],
    "moe_layer_end_index": [0],
    "moe_topk": [3, [1, 3]],
    "moe_latent_size": [32],
    "moe_norm_min": [0.9],
    "moe_normalize_expert_weights": [None, 2.0],
    "n_group": [2, None],
    "topk_group": [1, 4],
    **dict.fromkeys(["swiglu_limits", "expert_swiglu_limit_list"], [[0, 0.5], [0.5, 0]]),
    **dict.fromkeys(["swiglu_limits_shared", "share_expert_swiglu_limit_list"], [[0, 0.5]]),
}
TOP_K = re.compile("per_tok|moe_(top_?)?k$")
LEFT_OUT = object()
# For time's sake, only the families that also run on ranks have their integers lowered too.
ON_RANKS = {model_type for model_type, _, _ in CASES.values()}


def variants(values, both_ways, prefix=""):
    """Each field's dotted path, with other values for it."""
    for key, value in values.items():
        if key in OTHER_CHOICES:
            others = OTHER_CHOICES[key]
        elif key in ("ffn_config", "ffn_act_fn"):
            yield from variants(value, both_ways, f"{prefix}{key}.")
            continue
        elif OUTSIDE_THE_BLOCK.search(key) or not isinstance(value, int | float):
            continue
        elif isinstance(value, bool):
            others = [not value]
        elif isinstance(value, int):
            others = [value + 1 if TOP_K.search(key) else value * 3, value // 2][
                : 2 if both_ways else 1
            ]
        else:
            others = [value * 1.25 + 0.25]
        # Without its sizes, a config still has those of the tensors.
        is_size = re.search("size$|_dim$|d_model|(num|local|routed)_experts$", key)
        yield from ((prefix + key, other) for other in others + [LEFT_OUT] * (not is_size))


def contents(layer):
    """Layers with the same give the same result, so only one of them need run."""
    tensors = [tensor.numpy().tobytes() for tensor in layer.state_dict().values()]
    activations = [part.activation for part in (layer.experts, layer.shared) if part]
    return layer.exchange, layer.router._options, activations, tensors


def special_float(values):
    return float(values["__float__"]) if "__float__" in values else values


def shapes(module):
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


def check_each_field(folder, model, block, needs):
    """Each field that transformers saves is changed in turn, and then left out."""
    whole = json.loads((folder / "config.json").read_text(), object_hook=special_float)
    outer = whole.get("thinker_config", whole)
    text = outer.get("text_config", outer)
    original, state, fitting = copy.deepcopy(text), block.state_dict(), shapes(block)
    config_class = transformers.CONFIG_MAPPING[text["model_type"]]
    decoder = type(tiny.text_layer(model))
    index = [LAYER] if "layer_idx" in inspect.signature(decoder).parameters else []

    def theirs():
        """None if transformers cannot run this config. NaN if it does not fit the weights."""
        with contextlib.suppress(Exception):
            config = config_class(**copy.deepcopy(text), experts_implementation="eager")
            with torch.device("meta"):
                other = tiny.Block(decoder(config, *index)).eval()
            if shapes(other) != fitting:
                return torch.tensor(torch.nan)
            other.load_state_dict(state, assign=True)
            return other(X)

    unchanged, served, refused = theirs(), set(), set()
    assert torch.equal(unchanged, block(X))
    as_saved = contents(load(folder, needs))
    for path, value in variants(original, both_ways=text["model_type"] in ON_RANKS):
        text.update(copy.deepcopy(original))
        parent, key = tiny.parent_of(text, path)
        parent[key] = value
        if value is LEFT_OUT:
            del parent[key]
        (folder / "config.json").write_text(json.dumps(whole))
        try:
            layer = load(folder, needs)
        except epmoe.ConfigError as error:
            assert key in str(error), f"{path}={value!r}"
            refused.add(key)
            continue
        if (expected := theirs()) is None or (value is LEFT_OUT and expected.isnan().any()):
            continue
        assert_near(
            unchanged if contents(layer) == as_saved else layer(X), expected, f"{path}={value!r}"
        )
        served |= set() if torch.equal(expected, unchanged) else {key}
    assert refused & {"hidden_size", "d_model"}
    assert any(map(TOP_K.search, served))


def check_each_tensor(folder, block, needs):
    """The index leaves out each of the block's tensors in turn. They are known by their values."""
    tensors, index = load_file(folder / "model.safetensors"), folder / INDEX
    values = {v for t in block.state_dict().values() for v in t.flatten().tolist()}
    names = [
        name
        for name, tensor in tensors.items()
        if f".{LAYER}." in name
        and not re.search(r"experts\.[1-9]", name)
        and values.issuperset(tensor.flatten()[:4].tolist())
    ]
    assert len(names) >= 3
    for name in names:
        rest = dict.fromkeys(tensors.keys() - {name}, "model.safetensors")
        index.write_text(json.dumps({"weight_map": rest}))
        message = refusal(folder, needs)
        router = re.search(r"no router \((.*)\)", message)
        assert name.endswith(f".{router[1]}") if router else name in message, (name, message)
    index.unlink()


@pytest.mark.parametrize("family", installed(SERVED))
def test_a_family_matches_its_own_block(tmp_path, family):
    model, folder = model_of(family), tmp_path / "original"
    block, layer = save(folder, model), load(folder)
    assert_near(layer(X), expected := block(X))
    needs = {"shared_experts": len(layer.shared.down) if layer.shared else 0}
    save(tmp_path, model, save_original_format=False)
    assert_near(load(tmp_path, needs)(X), expected)
    check_each_tensor(folder, block, needs)
    check_each_field(folder, model, block, needs)


@pytest.mark.parametrize("family", installed(UNSERVED))
def test_another_is_refused_with_the_reason(tmp_path, family):
    model_of(family).save_pretrained(tmp_path)
    message = refusal(tmp_path)
    assert UNSERVED[family] in message and REFUSED[UNSERVED[family]] in message


def test_a_family_that_is_new_to_epmoe_is_refused_by_name(tmp_path):
    """No model is built, as nobody knows yet how to shrink it."""
    new = [MODELS[family][0] for family in MODELS if family not in SERVED | UNSERVED]
    save_file({}, tmp_path / "model.safetensors")
    for model_type in [*new, "next_years_moe"]:
        for nested in ({}, {"text_config": {"model_type": "its_text_model"}}):
            (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | nested))
            assert f"{model_type!r} is not supported" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("cohere2_moe", {"num_shared_experts": 0}),
        ("cohere2_moe", {"expert_selection_fn": "sigmoid", "norm_topk_prob": False}),
        ("ernie4_5_moe", {"moe_num_shared_experts": 0, "use_bias": True}),
        ("granitemoeshared", {"shared_intermediate_size": 0}),
        ("lfm2_moe", {"use_expert_bias": False}),
        ("step3p7", {"text_config.layer_types": ["sliding_attention"] * 2} | OTHER_HEADS),
    ],
)
def test_fields_that_change_which_tensors_there_are(tmp_path, family, changes):
    block = save(tmp_path, tiny.random_model(family, changes))
    assert_near(load(tmp_path)(X), block(X))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("afmoe", "route_norm", False),
        ("afmoe", "score_func", "softmax"),
        ("cohere2_moe", "expert_selection_fn", "relu"),
        ("dbrx", "ffn_config", 5),
        ("ernie4_5_moe", "num_experts_per_tok", 1),  # beside its moe_k
        ("hunyuan_v1_moe", "moe_topk", [2]),
        ("kimi_linear", "norm_topk_prob", False),  # beside its moe_renormalize
        ("mellum", "mlp_layer_types", "sparse"),
        ("mellum", "per_layer_config", [1]),
    ],
)
def test_a_field_that_transformers_does_not_write_is_named(tmp_path, family, key, value):
    save(tmp_path, model_of(family))
    edit_config(**{key: value})(tmp_path)
    assert key in refusal(tmp_path)


def test_a_size_that_the_kernels_cannot_serve_is_named(tmp_path):
    save(tmp_path, tiny.random_model("laguna", {"shared_expert_intermediate_size": 20}))
    assert re.search("shared_expert_intermediate_size.*multiple of 8, got 20", refusal(tmp_path))


def test_kimi_k2s_own_model_type(tmp_path):
    block = save(tmp_path, model_of("kimi_k25"))
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_config(text_config=text | {"model_type": "kimi_k2"})(tmp_path)
    assert_near(load(tmp_path)(X), block(X))


@edit_tensors
def transpose_experts(tensors):
    tensors.update({k: t.mT.contiguous() for k, t in tensors.items() if ".experts." in k})


def test_qwen3_vls_experts_lie_either_way(tmp_path):
    block = save(tmp_path, model_of("qwen3_vl_moe"))
    transpose_experts(tmp_path)
    assert_near(load(tmp_path)(X), block(X))
    square = tiny.random_model("qwen3_vl_moe", {"text_config.moe_intermediate_size": H // 2})
    block = save(tmp_path, square)
    assert_near(load(tmp_path)(X), block(X))
    transpose_experts(tmp_path)
    assert "gate_up_proj is [8, 64, 64], which does not show" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("cohere2_moe", {"num_shared_experts": 1, "intermediate_size": 16}),  # averaged
        ("nemotron_h", {"moe_shared_expert_intermediate_size": 32}),  # with no gate
        ("step3p7", {"text_config.share_expert_dim": 32}),  # gate and up in a stack each
        ("aria", {}),  # transposed
    ],
)
def test_fp8_in_other_forms(tmp_path, family, changes):
    @edit_tensors
    def quantize(tensors):
        for name in [k for k in tensors if re.search(r"(experts?|moe)\..*(proj|fc\d)\.weight", k)]:
            *stack, _, _ = tensors[name].shape
            scales = tensors[f"{name}_scale_inv"] = 0.01 + 0.01 * torch.rand(*stack, 1, 1)
            tensors[name] = (tensors[name] / scales).to(torch.float8_e4m3fn)

    save(tmp_path, tiny.random_model(family, changes))
    exact = load(tmp_path)
    quantize(tmp_path)
    edit_config(quantization_config=SCHEME)(tmp_path)
    if family == "aria":
        assert "experts.fc1.weight has scales" in refusal(tmp_path)
        return
    layer = load(tmp_path)
    for part, theirs in ((layer.experts, exact.experts), (layer.shared, exact.shared)):
        for name in ("gate_up", "down"):
            codes, scales = getattr(part, name).float(), getattr(part, f"{name}_scales")
            found = codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)
            # Half a step of e4m3, among its normal and its subnormal numbers.
            torch.testing.assert_close(found, getattr(theirs, name), rtol=2**-4, atol=0.02 * 2**-10)
