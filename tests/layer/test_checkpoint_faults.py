"""Checkpoints that are unusual or damaged: transformers' own result, or one short error."""

import json
import shutil
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import epmoe
from layer.test_fp8_checkpoint import edit_tensors
from layer.test_pretrained import (
    FAMILIES,
    LAYER,
    E,
    H,
    edit_config,
    save_random_model,
    small_config,
    write,
)

INDEX, MLP = "model.safetensors.index.json", f"model.layers.{LAYER}.mlp"
UP = f"{MLP}.experts.3.up_proj.weight"


def load(folder, layer=LAYER, **changes):
    with epmoe.Exchange(small_config(**changes), device="cpu") as exchange:
        return epmoe.MoELayer.from_pretrained(folder, layer, exchange)


def output(folder, x, **changes):
    with epmoe.Exchange(small_config(max_tokens=64, **changes), device="cpu") as exchange:
        return epmoe.MoELayer.from_pretrained(folder, LAYER, exchange)(x)


def assert_near(out, expected, note=""):
    assert (out - expected).abs().max() <= 1e-5 * expected.abs().max(), note


def refusal(folder, **changes):
    with pytest.raises(epmoe.ConfigError) as caught:
        load(folder, **changes)
    message = str(caught.value).replace(str(folder), "")
    assert len(message) < 300 and "\n" not in message, message
    return message


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {}, tmp_path_factory


@pytest.fixture
def copy_of(originals, tmp_path):
    def copy(case):
        folders, factory = originals
        if case not in folders:
            folders[case] = save_random_model(factory.mktemp(case), case)
        return shutil.copytree(folders[case], tmp_path / "mödel [1]")

    return copy


def shared_of(case):
    return {"shared_experts": FAMILIES[case][1]}


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("deepseek_v3", "norm_topk_prob", "false"),
        ("qwen3_moe", "norm_topk_prob", "false"),
        ("qwen3_5_moe", "norm_topk_prob", False),
        ("deepseek_v3", "swiglu_limit", 10.0),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v2", "n_group", None),
        ("deepseek_v3", "n_shared_experts", "1"),
        ("deepseek_v3", "num_experts_per_tok", [2]),
        ("deepseek_v3", "routed_scaling_factor", None),
        ("deepseek_v3", "routed_scaling_factor", float("nan")),
        ("deepseek_v3", "first_k_dense_replace", "1"),
        ("qwen3_moe", "mlp_only_layers", 1),
        ("qwen3_moe", "per_layer_config", {"1": {"norm_topk_prob": False}}),
        ("qwen3_moe", "model_type", ["x"] * 999),
        ("qwen3_moe", "quantization_config", ["x"] * 999),
        ("qwen3_moe", "transformers_weights", 5),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_field_that_cannot_be_honoured_is_named(copy_of, case, key, value):
    edit_config(**{key: value})(folder := copy_of(case))
    assert key in refusal(folder, **shared_of(case))


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("qwen3_moe", "gate.bias"),
        ("qwen3_moe", "gate.e_score_correction_bias"),
        ("qwen3_moe", "shared_expert.up_proj.weight"),
        ("qwen3_moe", "experts.5.down_proj.bias"),
        ("qwen3_moe", "experts.5.down_proj.weight_scale"),
        ("qwen3_moe", f"experts.{E}.down_proj.weight"),
        ("deepseek_v3", "shared_experts.up_proj.bias"),
        ("deepseek_v3", "shared_expert_gate.weight"),
        ("gpt_oss", "experts.down_proj_scale_inv"),
    ],
)
def test_a_tensor_that_would_be_ignored_is_named(copy_of, case, name):
    edit_tensors(lambda t: t.update({f"{MLP}.{name}": torch.ones(E)}))(folder := copy_of(case))
    assert f"{MLP}.{name}" in refusal(folder, **shared_of(case))


def test_shared_experts_are_absent_only_if_their_tensors_are(copy_of, tmp_path):
    edit_config(n_shared_experts=None)(folder := copy_of("deepseek_v3"))
    assert "n_shared_experts" in refusal(folder)
    save_random_model(tmp_path / "none", "deepseek_v3", {"n_shared_experts": 0})  # of size 0
    probe = load_file(tmp_path / "none" / "probe.safetensors")
    assert_near(output(tmp_path / "none", probe["x"]), probe["out"])


def shard(folder, weight_map=lambda names: names):
    names = dict.fromkeys(load_file(folder / "model.safetensors"), "a.safetensors")
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map(names)}), "utf-16")


def link(name, target):
    def edit(folder):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(target)

    return edit


def truncate(length):
    path = "model.safetensors"
    return lambda folder: (folder / path).write_bytes((folder / path).read_bytes()[:length])


def in_turn(*edits):
    return lambda folder: [edit(folder) for edit in edits]


DAMAGE = [
    ("config.json", write("config.json", "")),
    ("config.json", write("config.json", "[]")),
    ("config.json", write("config.json", "[" * 100_000)),
    ("config.json", link("config.json", "config.json")),
    ("text_config", edit_config(model_type="wrapper", text_config="qwen3_moe")),
    ("model.safetensors", truncate(0)),
    ("model.safetensors", truncate(100)),
    ("model.safetensors", truncate(-1)),
    ("model.safetensors", link("model.safetensors", ".")),
    (INDEX, in_turn(shard, link(INDEX, "nowhere"))),
    (INDEX, in_turn(shard, write(INDEX, "{}"))),
    (INDEX, lambda folder: shard(folder, list)),
    (INDEX, lambda folder: shard(folder, lambda names: names | {UP: None})),
    ("b\\x00", lambda folder: shard(folder, lambda names: names | {UP: "b\0"})),
    ("bbb", lambda folder: shard(folder, lambda names: names | {UP: "b" * 999})),
    ("probe.safetensors", lambda f: shard(f, lambda names: names | {UP: "probe.safetensors"})),
    (UP, edit_tensors(lambda t: t.pop(UP))),
    (UP, edit_tensors(lambda t: t.update({UP: t[UP].long()}))),
    (UP, edit_tensors(lambda t: t.update({UP: t[UP].flatten()}))),
    (UP, edit_tensors(lambda t: t.update({UP: t[UP].T.contiguous()}))),
    ("gate.weight", edit_tensors(lambda t: t.pop(f"{MLP}.gate.weight"))),
    ("gate.weight", edit_tensors(lambda t: t.update({f"{MLP}.gate.weight": torch.ones(())}))),
]


@pytest.mark.parametrize(("named", "damage"), DAMAGE)
def test_a_damaged_file_is_named(copy_of, named, damage):
    damage(folder := copy_of("qwen3_moe"))
    assert named in refusal(folder)


def as_in_the_hubs_cache(folder):
    for path in list(folder.iterdir()):
        path.symlink_to(path.rename(folder.parent / f"blob-{path.name}"))


def leave_old_shards(folder):
    """transformers reads the single file."""
    old = {name: -tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(old, folder / "old.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(old, "old.safetensors")}))


def name_the_weights(folder):
    shutil.copy(folder / "model.safetensors", folder / "new.safetensors")
    edit_tensors(lambda t: t[UP].neg_())(folder)
    edit_config(transformers_weights="new.safetensors")(folder)


def nest(folder):
    """The outer model's fields are not the text model's, which here keeps a default."""
    text = json.loads((folder / "config.json").read_text())
    del text["hidden_act"]
    outer = {"model_type": "wrapper", "hidden_act": "gelu_pytorch_tanh", "text_config": text}
    (folder / "config.json").write_text(json.dumps(outer))


@pytest.mark.parametrize(
    "edit", [shard, as_in_the_hubs_cache, leave_old_shards, name_the_weights, nest]
)
def test_an_unusual_checkpoint_loads(copy_of, edit):
    edit(folder := copy_of("qwen3_moe"))
    probe = load_file(folder / "probe.safetensors")
    assert_near(output(str(folder), probe["x"]), probe["out"])


def test_torchs_defaults_and_numpys_integers_load_the_same(copy_of):
    folder = copy_of("deepseek_v3")
    expected = load(folder, shared_experts=1).state_dict()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            found = load(folder, np.int8(LAYER), shared_experts=1).state_dict()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_weights_that_the_dtype_cannot_hold_are_named(copy_of):
    edit_tensors(lambda t: t[UP].mul_(1e6))(folder := copy_of("qwen3_moe"))
    assert "expert 3" in refusal(folder, dtype=torch.float16)


def test_arguments_of_another_type_are_refused(copy_of):
    folder = copy_of("qwen3_moe")
    for location in (None, bytes(folder)):
        assert "checkpoint must be" in refusal(location)
    assert "there is no config.json" in refusal(folder / "model.safetensors")
    with pytest.raises(epmoe.ConfigError, match="exchange must be an epmoe.Exchange"):
        epmoe.MoELayer.from_pretrained(folder, LAYER, small_config())


def lack_a_shard(rank, folder):
    """Only rank 1 holds expert 3."""
    probe = load_file(folder / "probe.safetensors")
    with pytest.raises(epmoe.Error) as caught, rank.exchange(small_config()) as exchange:
        start = time.monotonic()
        epmoe.MoELayer.from_pretrained(folder, LAYER, exchange)(torch.zeros(1, H))
    assert time.monotonic() - start < 10  # of a timeout of 30 s
    assert "b.safetensors" in str(caught.value) if rank.index == 1 else caught.value.ranks == [1]
    with rank.exchange(small_config()) as exchange:
        if rank.index == 1:
            with pytest.raises(epmoe.ConfigError, match="b.safetensors"):
                epmoe.MoELayer.from_pretrained(folder, LAYER, exchange)
            shutil.copy(folder / "a.safetensors", folder / "b.safetensors")
        layer = epmoe.MoELayer.from_pretrained(folder, LAYER, exchange)
        assert_near(layer(probe["x"]), probe["out"])


def test_a_rank_that_cannot_load_is_named_at_once_or_loads_again(ranks, copy_of):
    shard(folder := copy_of("qwen3_moe"), lambda names: names | {UP: "b.safetensors"})
    ranks.run(lack_a_shard, folder)
