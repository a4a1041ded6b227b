"""4-bit and per-channel FP8 checkpoints, beside the libraries' own dequantisation.

`folder/plain` is each one's twin, with the weights that the library makes of its files.
"""

import functools
import json
import shutil

import pytest
import torch
import transformers
from harness.bounds import assert_rows_within_rounding
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import epmoe
import epmoe.integrations.transformers
from epmoe import reference
from epmoe.integrations.transformers import experts as local_experts
from layer import tiny_models as tiny
from layer.compressing import ROUTED, SHARED, compress_checkpoint, int4, mxfp4, scheme
from layer.test_checkpoint_faults import assert_near, in_turn
from layer.test_fp8_checkpoint import SCHEME, edit_tensor, edit_tensors
from layer.test_pretrained import edit_config, run_each, small_config
from layer.tiny_models import LAYER, E

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
H, BF16, E8M0 = 128, torch.bfloat16, torch.float8_e8m0fnu
X = torch.randn(16, H, generator=torch.Generator().manual_seed(0)).to(BF16)


def model_of(family, inner=64, at="", **changes):
    size = "intermediate_size" if family in ("gpt_oss", "cohere2_moe") else "moe_intermediate_size"
    changes |= {"hidden_size": H, size: inner}
    return tiny.random_model(family, {at + key: value for key, value in changes.items()}).to(BF16)


def compressed(family, *schemes, ignore=(), **changes):
    def write(folder):
        model_of(family, **changes).save_pretrained(folder)
        compress_checkpoint(folder, *schemes, ignore=ignore)

    return write


def nest_quantization(folder):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))


def read_by_transformers(folder, quantization):
    """Makes the twin."""
    (folder / "config.json").write_text((folder / "config.json").read_text("utf-8-sig"))
    twin = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization(dequantize=True), dtype=BF16
    )
    twin.save_pretrained(folder / "plain", save_original_format=False)


def write_gpt_oss(folder):
    """transformers' own writer needs a GPU."""

    @edit_tensors
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            codes, tensors[f"{name}_scales"], _ = mxfp4(tensors.pop(name).mT)
            tensors[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16))

    model_of("gpt_oss", swiglu_limit=3.0).save_pretrained(folder)
    quantize(folder)
    edit_config(quantization_config={"quant_method": "mxfp4"})(folder)
    read_by_transformers(folder, transformers.Mxfp4Config)


V4_SCHEME = SCHEME | {"scale_fmt": "ue8m0"}


def write_v4(folder):
    """FP4 experts beside an FP8 shared expert, by transformers' own operations."""
    model = model_of("deepseek_v4", 128)
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(V4_SCHEME)
    tensors = model.state_dict()
    for name, weights in model.state_dict().items():
        if ".experts." in name:
            codes, scales, _ = mxfp4(weights)
            stored = {name: codes.view(torch.int8), f"{name}_scale_inv": scales.view(E8M0)}
        elif ".shared_experts." in name:
            stored = Fp8Quantize(quantizer).convert({name: weights})
        else:
            continue
        tensors |= stored
        weights.copy_(Fp8Dequantize(quantizer)._dequantize_one(*stored.values()))
    model.save_pretrained(folder / "plain")
    model.config.quantization_config, model.config.expert_dtype = V4_SCHEME, "fp4"
    model.save_pretrained(folder, state_dict=tensors, save_original_format=False)


def rename_as_deepseek(folder):
    """The names and the fields of the published files."""

    @edit_tensors
    def rename(tensors):
        for name in [name for name in tensors if "experts." in name]:
            tensor, end = tensors.pop(name), "scale" if "scale" in name else "weight"
            mlp = name[: name.index("experts.")] + "experts"
            matrices = [m for m, p in (("w1", "gate"), ("w3", "up"), ("w2", "down")) if p in name]
            owners = {f"{mlp}.{e}": tensor[e] for e in range(E)} if tensor.dim() == 3 else None
            for owner, whole in (owners or {mlp: tensor}).items():
                for matrix, part in zip(matrices, whole.chunk(len(matrices)), strict=True):
                    tensors[f"{owner}.{matrix}.{end}"] = part.clone()
        for name in [name for name in tensors if ".mlp." in name]:
            theirs = name.removeprefix("model.").replace(".mlp.", ".ffn.")
            tensors[theirs.replace("e_score_correction_", "")] = tensors.pop(name)

    rename(folder)
    edit_config(mlp_layer_types=None, num_hash_layers=1)(folder)
    read_by_transformers(folder, transformers.FineGrainedFP8Config)


# A case's writer, its number of shared experts, and the formats of routed and of shared experts.
CASES = {
    "kimi_k25": (
        in_turn(
            compressed("kimi_k25", int4("Linear"), ignore=[SHARED], at="text_config."),
            nest_quantization,
        ),
        2,
        ("INT4", "plain"),
    ),
    "mixed": (
        compressed("deepseek_v3", scheme("MXFP4A16", ROUTED), int4(SHARED)),
        2,
        ("MXFP4", "INT4"),
    ),
    "averaged": (
        compressed("cohere2_moe", scheme("MXFP4A16", "Linear"), num_shared_experts=2),
        2,
        ("MXFP4", "MXFP4"),
    ),
    "channels": (
        compressed("glm4_moe", scheme("FP8_DYNAMIC", "Linear"), inner=48),
        2,
        ("per-channel FP8", "per-channel FP8"),
    ),
    "blocks": (
        compressed(
            "glm4_moe", scheme("FP8_DYNAMIC", "Linear"), scheme("FP8_BLOCK", ROUTED), inner=256
        ),
        2,
        ("FP8", "per-channel FP8"),
    ),
    "gpt_oss": (write_gpt_oss, 0, ("MXFP4",)),
    "v4": (write_v4, 1, ("MXFP4", "FP8")),
    "v4_published": (in_turn(write_v4, rename_as_deepseek), 1, ("MXFP4", "FP8")),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(case):
        CASES[case][0](folder := tmp_path_factory.mktemp(case))
        return folder

    return save


def config_of(case, **changes):
    sizes = {"hidden": H, "max_tokens": len(X), "shared_experts": CASES[case][1], "dtype": BF16}
    return small_config(**sizes | changes)


def load(folder, case, **changes):
    with epmoe.Exchange(config_of(case, **changes), device="cpu") as exchange:
        layer = epmoe.MoELayer.from_pretrained(folder, LAYER, exchange)
        return layer, layer(X.to(exchange.config.dtype))


def assert_same_experts(part, twin):
    """The libraries round each weight to bf16."""
    assert part.activation == twin.activation
    for e in range(len(twin.down)):
        stored = [t if t is None else t[e] for t in (part.gate_up_scales, part.down_scales)]
        found = reference.dequantize_expert(part.gate_up[e], part.down[e], *stored)
        assert found[0].to(BF16).equal(twin.gate_up[e]) and found[1].to(BF16).equal(twin.down[e])
    for name in ("gate_up_bias", "down_bias"):
        torch.testing.assert_close(getattr(part, name), getattr(twin, name), rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_that_the_library_reads(saved, case):
    (layer, _), (twin, _) = load(saved(case), case), load(saved(case) / "plain", case)
    parts = [part for part in ("experts", "shared") if getattr(layer, part)]
    assert tuple(getattr(layer, part)._weights.format.name for part in parts) == CASES[case][2]
    for part in parts:
        assert_same_experts(getattr(layer, part), getattr(twin, part))


def test_ranks_give_the_result_of_the_dequantised_weights(ranks, device, saved):
    cases = {"kimi_k25": {}, "gpt_oss": {}, "channels": {}, "mixed": {"shared_ranks": 2}}
    jobs = [(saved(case), config_of(case, **changes)) for case, changes in cases.items()]
    for case, *outputs in zip(cases, *ranks.run(run_each, jobs, X, device=device), strict=True):
        _, expected = load(saved(case) / "plain", case, dtype=torch.float32)
        out = torch.stack(outputs, 1).flatten(0, 1)
        assert_rows_within_rounding(out, expected.double(), fp8=False)


def test_transformers_dequantises_compressed_experts_and_hands_them_over(saved):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        saved("mixed"),
        experts_implementation="epmoe",
        quantization_config=transformers.CompressedTensorsConfig(dequantize=True),
    )
    layer = tiny.text_layer(model).float()
    _, expected = load(saved("mixed") / "plain", "mixed", dtype=torch.float32)
    assert_near(tiny.Block(layer)(X.float()), expected)
    assert layer.mlp.experts in local_experts._of_module


MLP = f"model.layers.{LAYER}.mlp"
UP, SHARED_UP = f"{MLP}.experts.3.up_proj.weight", f"{MLP}.shared_experts.up_proj.weight"
STACK = f"{MLP}.experts.gate_up_proj"


def field(path, value):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text("utf-8-sig"))
        parent, key = tiny.parent_of(config["quantization_config"], path)
        parent[key] = value
        edit_config(**config)(folder)

    return edit


def with_last(name, value):
    def change(tensor):
        flat = tensor.view(torch.uint8) if tensor.dtype == E8M0 else tensor
        flat.view(-1)[-1] = value
        return tensor

    return edit_tensor(name, change)


def without(name):
    return edit_tensors(lambda tensors: tensors.pop(name))


def extra(name):
    return edit_tensors(lambda tensors: tensors.update({name: torch.ones(4)}))


def written(*schemes, **changes):
    def edit(folder):
        shutil.rmtree(folder)
        compressed("deepseek_v3", *schemes, **changes)(folder)

    return edit


GROUP, INT = "config_groups.group_0", "config_groups.group_1"
DAMAGE = {
    "mixed": {
        "weights.symmetric=False": written(scheme("W4A16_ASYM", "Linear", group_size=32)),
        "weight_packed holds matrices of 96 by 128: .* of 64": written(int4("Linear"), inner=96),
        "weights.group_size=128": field(f"{INT}.weights.group_size", 128),
        "weights.actorder='group'": field(f"{INT}.weights.actorder", "group"),
        "weights.num_bits=8 .* only 4": field(f"{INT}.weights.num_bits", 8),
        "weights.strategy='tensor_group'": field(f"{GROUP}.weights.strategy", "tensor_group"),
        "format='nvfp4-pack-quantized'": field(f"{GROUP}.format", "nvfp4-pack-quantized"),
        "input_activations.num_bits=4": field(
            f"{GROUP}.input_activations", {"dynamic": True, "num_bits": 4}
        ),
        "output_activations=": field(f"{GROUP}.output_activations", {"num_bits": 8}),
        "transform_config=": field("transform_config", {"config_groups": {"u": {}}}),
        "sparsity_config.format='sparse-24": field("sparsity_config.format", "sparse-24-bitmask"),
        "config_groups must be a JSON object": field("config_groups", None),
        "group_0 must be a JSON object": field(GROUP, ["Linear"]),
        "group_0.weights must be a JSON object": field(f"{GROUP}.weights", None),
        "targets must be names": field(f"{GROUP}.targets", "Linear"),
        r"targets has '\('": field(f"{GROUP}.targets", ["re:("]),
        "weight_packed, but no quantization_config": field(f"{GROUP}.targets", ["re:.*attn"]),
        "it has .*weight_packed, but no quantization_c": edit_config(quantization_config=None),
        "no tensor .*3.up_proj.weight_scale": without(f"{UP}_scale"),
        "no tensor .*3.up_proj.weight_packed": without(f"{UP}_packed"),
        r"weight_scale must be \[64, 4\], got \[64, 2\]": edit_tensor(
            f"{UP}_scale", lambda t: t[:, :2].clone()
        ),
        "weight_scale is BF16": edit_tensor(f"{UP}_scale", lambda t: t.to(BF16)),
        "weight_packed is I32": edit_tensor(f"{UP}_packed", lambda t: t.view(torch.int32)),
        "3.up_proj.weight_scale has the scale nan": with_last(f"{UP}_scale", 255),
        "3.up_proj.weight_scale: .* at most 160, got 200": with_last(f"{UP}_scale", 200),
        "experts.up_proj.weight_scale has the scale inf": with_last(
            f"{SHARED_UP}_scale", torch.inf
        ),
        r"weight_shape is \[128, 120\]": with_last(f"{SHARED_UP}_shape", 120),
        "weight_g_idx' is not supported": extra(f"{SHARED_UP}_g_idx"),
        "weight_global_scale' is not supported": extra(f"{UP}_global_scale"),
        "3.up_proj.weight' is not supported": extra(UP),
        "shared_experts.gate_proj.weight, but no n_shared": edit_config(n_shared_experts=0),
    },
    "channels": {
        "input_activations.dynamic=False": field(f"{GROUP}.input_activations.dynamic", False),
        "weights.strategy='tensor'": field(f"{GROUP}.weights.strategy", "tensor"),
        "no tensor .*up_proj.weight_scale": without(f"{UP}_scale"),
        "up_proj.weight_scale has the scale nan": with_last(f"{UP}_scale", torch.nan),
        r"weight_scale must have 2 axes": edit_tensor(f"{UP}_scale", torch.flatten),
    },
    "blocks": {"block_structure=.64, 64": field(f"{INT}.weights.block_structure", [64, 64])},
    "gpt_oss": {
        "no tensor .*gate_up_proj_scales": without(f"{STACK}_scales"),
        "no tensor .*gate_up_proj_blocks": without(f"{STACK}_blocks"),
        "gate_up_proj_blocks must have 4 axes": edit_tensor(
            f"{STACK}_blocks", lambda t: t.flatten(2)
        ),
        "gate_up_proj_scales has the scale nan": with_last(f"{STACK}_scales", 255),
    },
    "v4": {
        r"down_proj is I8; .* \('F8_E4M3',\)": edit_config(expert_dtype="fp8"),
        "scale_inv has the scale nan": with_last(f"{STACK}_scale_inv", 255),
        "MXFP4's are powers of two": edit_tensor(f"{STACK}_scale_inv", lambda t: 1.5 * t.float()),
    },
}


@pytest.mark.parametrize(("case", "message"), [(c, m) for c in DAMAGE for m in DAMAGE[c]])
def test_what_cannot_be_served_is_refused_by_name(saved, tmp_path, case, message):
    DAMAGE[case][message](folder := shutil.copytree(saved(case), tmp_path / "model"))
    with pytest.raises(epmoe.ConfigError, match=message) as caught:
        load(folder, case)
    assert len(str(caught.value).replace(str(folder), "")) < 300


def test_float16_takes_the_scales_that_it_can_hold(saved, tmp_path):
    folder = shutil.copytree(saved("mixed"), tmp_path / "model")
    layer, out = load(folder, "mixed", dtype=torch.float16)
    assert layer.shared.down_scales.dtype == torch.float16
    _, expected = load(folder, "mixed", dtype=torch.float32)
    assert_rows_within_rounding(out, expected.double(), fp8=False)
    with_last(f"{UP}_scale", 127 + 14)(folder)
    with pytest.raises(epmoe.ConfigError, match="weight_scale has the scale 16384, .* float16"):
        load(folder, "mixed", dtype=torch.float16)


def test_experts_of_two_formats_are_refused(tmp_path):
    """Their packed codes have one shape and one dtype."""
    compressed("deepseek_v3", int4("Linear"), scheme("MXFP4A16", r"re:.*experts\.3\."))(tmp_path)
    with pytest.raises(epmoe.ConfigError, match="expert 0 is INT4, but expert 3 is MXFP4"):
        load(tmp_path, "mixed")
