"""`MoELayer.from_pretrained` beside transformers' own blocks."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from harness import on_ranks
from safetensors.torch import load_file, save_file

import epmoe
from epmoe.layer import MoELayer

E, K, H, INNER, LAYER = 8, 2, 64, 16, 1
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_LAYER = 11
TEXT = (
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the "
    "age of foolishness. def mean(values): return sum(values) / len(values)  # 平均值. "
    "Der Rhein entspringt in den Alpen und mündet nach gut 1230 Kilometern in die Nordsee."
)

WIDE = {"moe_intermediate_size": INNER}
DEEPSEEK = WIDE | {"n_routed_experts": E, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8}
QWEN = WIDE | {"num_experts": E}
GATED = {"shared_expert_intermediate_size": 40}
# A case's model type, its shared experts and its config.
FAMILIES = {
    "granitemoe": ("granitemoe", 0, {"num_local_experts": E}),
    "mixtral": ("mixtral", 0, {"num_local_experts": E}),
    "geglu": ("mixtral", 0, {"num_local_experts": E, "hidden_act": "gelu_pytorch_tanh"}),
    "olmoe": ("olmoe", 0, {"num_experts": E}),
    "qwen2_moe": ("qwen2_moe", 1, QWEN | GATED),
    "qwen3_moe": ("qwen3_moe", 0, QWEN | {"norm_topk_prob": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", 1, QWEN | GATED),
    "deepseek_v2": (
        "deepseek_v2",
        2,
        DEEPSEEK | LATENT | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0},
    ),
    "deepseek_v3": ("deepseek_v3", 1, DEEPSEEK | LATENT),
    "glm4_moe": ("glm4_moe", 1, DEEPSEEK | {"n_group": 1, "topk_group": 1}),
    "gpt_oss": ("gpt_oss", 0, {"num_local_experts": E}),
}


def moe_block(layer):
    return getattr(layer, "block_sparse_moe", None) or layer.mlp


def save_random_model(folder, case, sizes=None, **save_options):
    """A small checkpoint, with an input and its block's output in `probe.safetensors`."""
    import transformers

    model_type, _, options = FAMILIES[case]
    config = transformers.AutoConfig.for_model(
        model_type,
        **{"vocab_size": 32, "intermediate_size": INNER, "num_hidden_layers": 2},
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": K},
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
        **{"hidden_size": H} | options | (sizes or {}),
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for layer in model.eval().model.layers:
        for name, tensor in moe_block(layer).state_dict().items():
            tensor.normal_(std=0.5 if "gate_up" in name else 0.15)  # some pass gpt-oss's clamp
    model.save_pretrained(folder, **save_options)
    x = torch.randn(1, 40, config.hidden_size)
    with torch.no_grad():
        out = moe_block(model.model.layers[LAYER])(x)
    out = out[0] if isinstance(out, tuple) else out
    save_file({"x": x[0], "out": out[0]}, folder / "probe.safetensors")
    return folder


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folders = {}

    def save(case, **options):
        key = case, *options.items()
        if key not in folders:
            folders[key] = save_random_model(tmp_path_factory.mktemp(case), case, **options)
        return folders[key]

    return save


def small_config(**changes):
    shape = {"num_experts": E, "top_k": K, "hidden": H, "max_tokens": 8, "dtype": torch.float32}
    return epmoe.MoEConfig(**shape | changes)


def run_each(rank, jobs, x):
    """Outputs for this rank's rows of x. It is here, where a rank imports no transformers."""
    outputs = []
    for folder, config in jobs:
        with rank.exchange(config) as exchange:
            layer = MoELayer.from_pretrained(folder, LAYER, exchange)
            outputs.append(layer(x[rank.index :: rank.size].to(rank.device)).cpu())
    return outputs


def compare_with_probe(rank, folder, changes):
    probe = load_file(folder / "probe.safetensors")
    x, expected = (probe[name][rank.index :: rank.size].to(rank.device) for name in ("x", "out"))
    with rank.exchange(small_config(**changes)) as exchange:
        out = MoELayer.from_pretrained(folder, LAYER, exchange)(x)
    torch.testing.assert_close(out, expected, atol=1e-5 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize("case", FAMILIES)
def test_each_family_matches_transformers(ranks, device, saved, case):
    changes = {"shared_experts": FAMILIES[case][1]}
    ranks.run(compare_with_probe, saved(case), changes, device=device)


@pytest.mark.parametrize("case", ["granitemoe", "qwen3_moe"])
def test_stacked_experts_in_shards(ranks, saved, case):
    folder = saved(case, save_original_format=False, max_shard_size="40KB")
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    ranks.run(compare_with_probe, folder, {"placement": [[7, 0], [], [1, 2, 3, 0], [6, 5, 4]]})


def load_with_a_placement(rank, folder):
    probe, placement = load_file(folder / "probe.safetensors"), [[7, 0], [], [1, 2, 3], [6, 5, 4]]
    x, expected = (probe[name][:8] for name in ("x", "out"))
    with rank.exchange(small_config(spare_slots=1)) as exchange:
        layer = MoELayer.from_pretrained(folder, LAYER, exchange, placement=placement)
        assert layer.placement == placement and layer.local_experts == placement[rank.index]
        out = layer(x)
    torch.testing.assert_close(out, expected, atol=1e-5 * expected.abs().max().item(), rtol=0)


def test_a_layer_loads_the_experts_of_its_own_placement(ranks, saved):
    ranks.run(load_with_a_placement, saved("mixtral"))


def test_shared_experts_on_ranks_of_their_own(ranks, device, saved):
    changes = {"shared_experts": 2, "shared_ranks": 2}
    ranks.run(compare_with_probe, saved("deepseek_v2"), changes, device=device)


def load_without_the_others_experts(rank, source, scratch):
    """Each rank gets a checkpoint in which the other ranks' experts lie in a missing shard."""
    folder = shutil.copytree(source, scratch / str(rank.index))
    shards = dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")
    for name in shards:
        if ".experts." in name and int(name.split(".")[5]) // 2 != rank.index:
            shards[name] = "missing.safetensors"
    assert "missing.safetensors" in shards.values()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    compare_with_probe(rank, folder, {})


def test_a_rank_reads_only_its_own_experts(ranks, saved, tmp_path):
    ranks.run(load_without_the_others_experts, saved("mixtral"), tmp_path)


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8-sig")

    return edit


def edit_expert(change):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        name = f"model.layers.{LAYER}.mlp.experts.3.up_proj.weight"
        save_file(tensors | {name: change(tensors[name])}, folder / "edited")
        (folder / "edited").replace(folder / "model.safetensors")

    return edit


def write(name, content):
    return lambda folder: (folder / name).write_text(content)


ELSEWHERE = {f"model.layers.{LAYER}.mlp.gate.weight": "../x", "lm_head.weight": "model.safetensors"}
ROUTER_ELSEWHERE = json.dumps({"weight_map": ELSEWHERE})
DAMAGE = {
    "model_type='phimoe' is not supported": edit_config(model_type="phimoe"),
    r"quantised weights \(gptq\)": edit_config(quantization_config={"quant_method": "gptq"}),
    "hidden_act='relu' is not supported": edit_config(hidden_act="relu"),
    "topk_method='other' is not supported": edit_config(topk_method="other"),
    r"MoEConfig with top_k=4 \(not 2\)": edit_config(num_experts_per_tok=4),
    "up_proj.weight is F8_E4M3": edit_expert(lambda t: t.to(torch.float8_e4m3fn)),
    r"up_proj.weight must be \[16, 64\], got \[8, 64\]": edit_expert(lambda t: t[:8]),
    "cannot read config.json": write("config.json", "{"),
    "cannot read model.safetensors": write("model.safetensors", "cut short"),
    "outside the checkpoint": write("model.safetensors.index.json", ROUTER_ELSEWHERE),
    "there is no model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_what_cannot_be_served_is_refused_by_name(saved, tmp_path, message):
    folder = shutil.copytree(saved("deepseek_v3"), tmp_path / "model")
    DAMAGE[message](folder)
    with epmoe.Exchange(small_config(shared_experts=1), device="cpu") as exchange:
        with pytest.raises(epmoe.ConfigError, match=message):
            MoELayer.from_pretrained(folder, LAYER, exchange)


def test_a_wrong_layer_config_or_path_is_refused(saved, tmp_path):
    folder = saved("deepseek_v3")
    with epmoe.Exchange(small_config(), device="cpu") as exchange:
        for message, location, layer in [
            ("layer 0 has no router", folder, 0),
            ("layer 2 has no router", folder, 2),
            ("layer must be an integer", folder, -1),
            (r"shared_experts=1 \(not 0\)", folder, LAYER),
            ("there is no config.json", tmp_path, LAYER),
            ("not a folder", str(tmp_path / "absent"), LAYER),
        ]:
            with pytest.raises(epmoe.ConfigError, match=message):
                MoELayer.from_pretrained(location, layer, exchange)


def granite_hidden_states():
    """What reaches one MoE block of the real model when it reads TEXT."""
    import transformers

    model = transformers.AutoModel.from_pretrained(
        GRANITE, dtype=torch.float32, num_hidden_layers=GRANITE_LAYER + 1
    )
    seen = []
    moe_block(model.layers[GRANITE_LAYER]).register_forward_pre_hook(lambda _, x: seen.extend(x))
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(GRANITE)(TEXT, return_tensors="pt"))
    return seen[0][0].bfloat16()


@pytest.fixture(scope="session")
def granite():
    """The checkpoint, real hidden states, and the output of transformers' block for them.

    Where there is no network, EPMOE_TEST_GRANITE names a folder with the checkpoint, which may be
    cut down to one layer and narrower experts, and with `hidden_states.safetensors`.
    """
    import transformers
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open
    from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE

    if checkpoint := os.environ.get("EPMOE_TEST_GRANITE"):
        x = load_file(Path(checkpoint, "hidden_states.safetensors"))["x"]
        weights = Path(checkpoint, "model.safetensors")
    else:
        try:
            weights = hf_hub_download(GRANITE, "model.safetensors")
        except OSError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{GRANITE} cannot be downloaded: {error}")
        checkpoint, x = GRANITE, granite_hidden_states()
    config = transformers.AutoConfig.from_pretrained(checkpoint, experts_implementation="eager")
    block, stored = GraniteMoeMoE(config), safe_open(weights, "pt")
    names = {
        "router.weight": "router.layer",
        "experts.gate_up_proj": "input_linear",
        "experts.down_proj": "output_linear",
    }
    prefix = f"model.layers.{GRANITE_LAYER}.block_sparse_moe"
    block.load_state_dict(
        {new: stored.get_tensor(f"{prefix}.{names[new]}.weight") for new in names}
    )
    with torch.no_grad():
        return checkpoint, x.float().numpy(), block(x.float()[None])[0].numpy()


@on_ranks(4, 8)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_real_text_through_a_granite_layer(rank, granite, dtype, limit):
    checkpoint, *arrays = granite
    x, expected = (torch.tensor(a).tensor_split(rank.size)[rank.index] for a in arrays)
    config = epmoe.MoEConfig(num_experts=32, top_k=8, hidden=1024, max_tokens=16, dtype=dtype)
    with rank.exchange(config) as exchange:
        layer = MoELayer.from_pretrained(checkpoint, GRANITE_LAYER, exchange)
        out = layer(x.to(rank.device, dtype)).cpu()
    errors = (out - expected).norm(dim=1) / expected.norm(dim=1)
    print(f"largest error of a token: {errors.max():.1e}")
    assert errors.max() < limit
