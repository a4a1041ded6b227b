"""FP8 checkpoints, beside what transformers makes of the same files."""

import shutil

import pytest
import torch
from experts.test_fp8 import quantize_blocks
from harness.bounds import FP8
from safetensors.torch import load_file, save_file

import epmoe
from epmoe import reference
from layer.test_pretrained import LAYER, E, edit_config, moe_block, save_random_model, small_config

HIDDEN, INNER = 256, 128
SCHEME = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
SCHEME |= {"weight_block_size": [128, 128]}
# A case's family, its shared experts and the dtype of its scales.
CASES = {
    "deepseek_v3": ("deepseek_v3", 1, torch.float32),
    "qwen3": ("qwen3_moe", 0, torch.bfloat16),
    "two_shared": ("deepseek_v2", 2, torch.float8_e8m0fnu),
}


def edit_tensors(change):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "edited", {"format": "pt"})
        (folder / "edited").replace(folder / "model.safetensors")

    return edit


def save_fp8_model(folder, case, inner=INNER):
    family, _, scale_dtype = CASES[case]

    def quantize(tensors):
        for name in [name for name in tensors if "experts." in name]:
            tensors[name], scales = quantize_blocks(tensors[name])
            scales *= torch.empty_like(scales).uniform_(0.05, 0.4)  # so that a wrong one shows
            tensors[f"{name}_scale_inv"] = scales.to(scale_dtype).contiguous()

    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": inner}
    save_random_model(folder, family, sizes)
    edit_tensors(quantize)(folder)
    edit_config(quantization_config=SCHEME)(folder)
    config = folder / "config.json"
    config.write_text(config.read_text("utf-8-sig"))
    return folder


def restored(experts):
    """The weights in fp32."""
    return [
        reference.dequantize(weights, scales, rows_per_scale=128).float()
        for weights, scales in (
            (experts.gate_up, experts.gate_up_scales),
            (experts.down, experts.down_scales),
        )
    ]


def compare(rank, folder, shared_experts):
    theirs = load_file(folder / "theirs.safetensors")
    x, expected = (theirs[name][rank.index :: rank.size] for name in ("x", "out"))
    config = small_config(hidden=HIDDEN, shared_experts=shared_experts, quantize="fp8")
    with rank.exchange(config) as exchange:
        layer = epmoe.MoELayer.from_pretrained(folder, LAYER, exchange)
        out = layer(x.to(rank.device)).cpu()
    assert layer.experts.down.dtype == FP8
    for name, weights in zip(("gate_up", "down"), restored(layer.experts), strict=True):
        torch.testing.assert_close(weights.cpu(), theirs[name][exchange.local_experts])
    if shared_experts:
        gate_up, down = (weights.cpu() for weights in restored(layer.shared))
        torch.testing.assert_close(gate_up[:, INNER:].flatten(0, 1), theirs["shared_up"])
        torch.testing.assert_close(torch.cat(list(down), 1), theirs["shared_down"])
    # They keep the activations in fp32.
    assert (out - expected).norm() < 0.06 * expected.norm()


@pytest.mark.parametrize("case", CASES)
def test_fp8_checkpoints_match_transformers(ranks, device, tmp_path, case):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_fp8_model(tmp_path, case),
        dtype=torch.float32,
        experts_implementation="eager",
        quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
    )
    block, x = moe_block(model.model.layers[LAYER]).float(), torch.randn(1, 40, HIDDEN)
    theirs = {"x": x[0], "gate_up": block.experts.gate_up_proj, "down": block.experts.down_proj}
    if shared := getattr(block, "shared_experts", None):
        theirs |= {"shared_up": shared.up_proj.weight, "shared_down": shared.down_proj.weight}
    with torch.no_grad():
        save_file(theirs | {"out": block(x)[0]}, tmp_path / "theirs.safetensors")
    ranks.run(compare, tmp_path, CASES[case][1], device=device)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Its experts end in a short block."""
    return save_fp8_model(tmp_path_factory.mktemp("fp8"), "deepseek_v3", inner=144)


def load(folder, shared_experts=1):
    config = small_config(hidden=HIDDEN, shared_experts=shared_experts, dtype=torch.bfloat16)
    with epmoe.Exchange(config, device="cpu") as exchange:
        return epmoe.MoELayer.from_pretrained(folder, LAYER, exchange)


MLP = f"model.layers.{LAYER}.mlp"
UP = f"{MLP}.experts.3.up_proj.weight"


def unquantize(prefix):
    def change(tensors):
        for name in [name for name in tensors if name.startswith(prefix) and "scale" not in name]:
            scales = tensors.pop(f"{name}_scale_inv")
            tensors[name] = reference.dequantize(tensors[name], scales, rows_per_scale=128).float()

    return edit_tensors(change)


def test_short_blocks_and_a_shared_expert_that_is_not_quantised(deepseek, tmp_path):
    folder = shutil.copytree(deepseek, tmp_path / "model")
    unquantize(f"{MLP}.shared_experts")(folder)
    layer, stored = load(folder), load_file(folder / "model.safetensors")
    assert layer.shared.down.dtype == torch.bfloat16 and layer.shared.down_scales is None
    assert torch.equal(layer.experts.gate_up[3, 144:].float(), stored[UP].float())
    assert torch.equal(layer.experts.gate_up_scales[3, 2:], stored[f"{UP}_scale_inv"])


def scheme(**changes):
    return edit_config(quantization_config=SCHEME | changes)


def edit_tensor(name, change):
    return edit_tensors(lambda tensors: tensors.update({name: change(tensors[name])}))


DAMAGE = {
    r"weight_block_size=\[64, 64\] are not supported": scheme(weight_block_size=[64, 64]),
    "weight_block_size=None": scheme(weight_block_size=None),
    "activation_scheme='static'": scheme(activation_scheme="static"),
    "fmt='e5m2'": scheme(fmt="e5m2"),
    "expert_dtype='int4'": scheme(expert_dtype="int4"),
    r"down_proj.weight is F8_E4M3; .* one of \('I8',\)": scheme(expert_dtype="fp4"),
    "scale_inv has the scale nan": edit_tensor(f"{UP}_scale_inv", lambda t: t * torch.nan),
    "no tensor .*up_proj.weight_scale_inv": edit_tensors(lambda t: t.pop(f"{UP}_scale_inv")),
    r"scale_inv must be \[2, 2\], got \[1, 2\]": edit_tensor(f"{UP}_scale_inv", lambda t: t[:1]),
    "scale_inv is U8": edit_tensor(f"{UP}_scale_inv", lambda t: t.byte()),
    "up_proj.weight is F8_E5M2": edit_tensor(UP, lambda t: t.view(torch.float8_e5m2)),
    "up_proj.weight has scales, but is not FP8": edit_tensor(UP, lambda t: t.bfloat16()),
    "gate.weight is F8_E4M3": edit_tensor(f"{MLP}.gate.weight", lambda t: t.to(FP8)),
    "the weights of .*experts.3 mix FP8 and plain": unquantize(UP),
    "expert 0 is FP8, but expert 3 is plain": unquantize(f"{MLP}.experts.3."),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_what_cannot_be_served_is_refused_by_name(deepseek, tmp_path, message):
    folder = shutil.copytree(deepseek, tmp_path / "model")
    DAMAGE[message](folder)
    with pytest.raises(epmoe.ConfigError, match=message):
        load(folder)


@edit_tensors
def stack_experts(tensors):
    """As transformers holds them in memory."""
    for suffix in ("", "_scale_inv"):
        gate, up, down = (
            torch.stack([tensors.pop(f"{MLP}.experts.{e}.{name}.weight{suffix}") for e in range(E)])
            for name in ("gate_proj", "up_proj", "down_proj")
        )
        tensors[f"{MLP}.experts.gate_up_proj{suffix}"] = torch.cat([gate, up], 1)
        tensors[f"{MLP}.experts.down_proj{suffix}"] = down


def test_stacked_experts_load_the_same(tmp_path):
    apart = load(save_fp8_model(tmp_path, "qwen3"), 0).state_dict()
    stack_experts(tmp_path)
    torch.testing.assert_close(load(tmp_path, 0).state_dict(), apart, rtol=0, atol=0)


def test_matrices_that_share_a_block_are_refused(tmp_path):
    stack_experts(save_fp8_model(tmp_path / "stacked", "qwen3", inner=144))
    save_fp8_model(tmp_path / "two_shared", "two_shared", inner=144)
    for name, shared_experts in (("stacked", 0), ("two_shared", 2)):
        with pytest.raises(epmoe.ConfigError, match="size 144, which share blocks of scales"):
            load(tmp_path / name, shared_experts)
