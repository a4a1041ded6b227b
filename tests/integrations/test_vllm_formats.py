"""4-bit and per-channel FP8 experts that vLLM's own classes create and load, on CPU ranks."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from epmoe import Activation, ConfigError, reference
from epmoe.cli.bench.checking import require_close_rows
from epmoe.cli.bench.serve import gpt_oss
from epmoe.cli.compose import load_model
from epmoe.integrations.vllm.report import layer_paths
from integrations.servers import ROOM, checkpoints, needs, quantized
from integrations.servers.quantized import CHECKPOINTS, QuantizedExperts
from integrations.test_vllm import on_four_ranks
from integrations.test_vllm_layer import OURS, SETUPS, load, steps

pytestmark = needs("vllm")

EXPERTS, HIDDEN = 12, 128
INNER = 384  # a quarter of it must be padded
GPT_OSS = replace(load_model("gpt_oss_20b"), num_experts=EXPERTS, hidden=HIDDEN, intermediate=320)


def parsed(config):
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.models.deepseek_v4.quant_config import DeepseekV4FP8Config

    if config["quant_method"] == "fp8":
        made = DeepseekV4FP8Config.from_config(config)
        made._resolved_expert_dtype, made._resolved_moe_quant_algo = "fp4", ""
        return made
    return get_quantization_config(config["quant_method"]).from_config(config)


def quantized_block(Block, name, inner=INNER, **options):
    kind, config, values, _ = CHECKPOINTS[name]
    experts = QuantizedExperts(kind, EXPERTS, HIDDEN, inner)
    tensors = list(experts.by_expert(values, "weight_scale"))
    options |= {"quant_config": parsed(config), "intermediate_size": inner}
    return Block(torch.bfloat16, checkpoint=tensors, **options), experts


def assert_one_copy(runner):
    ours = runner.routed_experts.quant_method.whole.layer.experts.parameters()
    theirs = [p for name, p in runner.routed_experts.named_parameters() if "shape" not in name]
    assert {(p.data_ptr(), p.nbytes) for p in ours} == {
        (p.data_ptr(), p.untyped_storage().nbytes()) for p in theirs
    }


@on_four_ranks
@pytest.mark.parametrize("setup", ["one", "tp", "tp+ep", "dp+ep"])
def test_each_format_in_each_set_up(rank, setup):
    vllm, Block = load()
    with vllm.serving(rank, **SETUPS[setup]) as config:
        for name in CHECKPOINTS:
            block, experts = quantized_block(Block, name)
            fp8_rows, layer = name == "fp8_dynamic", block.runner._quant_method.whole.layer
            assert layer_paths(block.runner) == [OURS]
            assert layer.exchange.config.quantize == ("fp8" if fp8_rows else None)
            assert_one_copy(block.runner)
            for x in steps(vllm, config, block):
                experts.verify(block(x), x, *block.route(x), fp8_rows=fp8_rows)


@on_four_ranks
def test_deepseek_v4s_activation_and_scoring(rank):
    vllm, Block = load()
    bias, limited = torch.linspace(0, 0.3, EXPERTS), dict(alpha=1, beta=0, limit=0.5)
    options = dict(scoring_func="sqrtsoftplus", e_score_correction_bias=bias, swiglu_limit=0.5)
    with vllm.serving(rank) as config:
        block, experts = quantized_block(Block, "deepseek_v4", **options)
        assert layer_paths(block.runner) == [OURS]
        for x in steps(vllm, config, block):
            chosen = block.route(x, scoring="sqrt_softplus", bias=bias)
            experts.verify(block(x), x, *chosen, Activation("clamped_swiglu", **limited))


@on_four_ranks
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_reload_is_repacked_in_place(rank, mode):
    vllm, Block = load()
    from vllm.model_executor.model_loader.reload import direct, layerwise

    with vllm.serving(rank, **SETUPS["tp"]) as config:
        for name in ("int4", "deepseek_v4"):
            kind, _, values, _ = CHECKPOINTS[name]
            record = direct.record_checkpoint_layout
            if mode == "layerwise":
                record = layerwise.record_metadata_for_reloading
            block, _ = quantized_block(Block, name, before_loading=record)
            runner, experts = block.runner, QuantizedExperts(kind, EXPERTS, HIDDEN, INNER, seed=1)
            whole, tensors = runner._quant_method.whole, experts.by_expert(values, "weight_scale")
            if mode == "direct":
                for parameter, view in direct._checkpoint_views(runner):
                    parameter.data = view
                    view.view(torch.uint8).fill_(0x7F)  # also where no loader writes
                block.load(list(tensors))
            else:
                layerwise.initialize_layerwise_reload(runner)
                list(runner.load_weights(tensors))
                layerwise.finalize_layerwise_processing(runner, None)
            runner._quant_method.process_weights_after_loading(runner.routed_experts)  # harmless
            assert runner._quant_method.whole is whole and whole.is_current()
            for x in steps(vllm, config, block):
                experts.verify(block(x), x, *block.route(x))


@on_four_ranks
def test_eplb_moves_repacked_experts(rank):
    vllm, Block = load()
    with vllm.serving(rank) as config:
        for name in ("int4", "mxfp4", "fp8_weights"):
            assert quantized_block(Block, name, enable_eplb=True)[0].runner.eplb_state
            block, experts = quantized_block(Block, name)
            for rows in block.runner.get_expert_weights():  # from the next rank, as EPLB would
                moved = rank.gather(rows.view(torch.uint8).clone())[(rank.index + 1) % 4]
                rows.view(torch.uint8).copy_(moved)
            for x in steps(vllm, config, block):
                weights, ids = block.route(x)
                experts.verify(block(x), x, weights, (ids + EXPERTS // 4) % EXPERTS)


def finish_loading(model):
    from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

    for layer in model.model.layers:
        routed = layer.mlp.experts.routed_experts
        routed.quant_method.process_weights_after_loading(routed)
    finalize_model_weights(model)
    assert layer_paths(model) == [OURS] * len(model.model.layers)
    block = model.model.layers[0].mlp
    block.router.register_forward_hook(lambda *_: pytest.fail("vLLM's gate ran"))
    return block


@on_four_ranks
@pytest.mark.parametrize("setup", ["one", "tp", "tp+ep", "dp+ep"])
@pytest.mark.parametrize("packed", [True, False])
def test_gpt_oss_through_its_own_loader(rank, setup, packed):
    """At `-tp 4` its ranks get 96, 96, 96 and 32 columns in MXFP4."""
    vllm, _ = load()
    from integrations.servers.vllm_gpt_oss import build

    settings = gpt_oss.config_json(GPT_OSS, 1) | {"vocab_size": 64, "eos_token_id": 1}
    experts = QuantizedExperts("mxfp4", EXPERTS, HIDDEN, GPT_OSS.intermediate, bias=True)
    tensors = {f"experts.{name}": tensor for name, tensor in experts.as_gpt_oss()}
    if not packed:
        del settings["quantization_config"]
        tensors = {name: tensor for name, tensor in tensors.items() if name.endswith("bias")}
        gate_up = torch.stack(experts.plain["gate_up"].chunk(2, 1), 2).flatten(1, 2)
        tensors["experts.gate_up_proj"] = gate_up.mT.bfloat16()
        tensors["experts.down_proj"] = experts.plain["down"].mT.bfloat16()
    random = torch.Generator().manual_seed(0)
    gate = torch.randint(-64, 65, (EXPERTS, 1 + HIDDEN), generator=random).div(512).bfloat16()
    tensors["router.bias"], tensors["router.weight"] = 8 * gate[:, 0], gate[:, 1:]
    with vllm.serving(rank, **SETUPS[setup]) as config:
        model, parallel = build(config, settings), config.parallel_config
        model.load_weights((f"model.layers.0.mlp.{name}", t) for name, t in tensors.items())
        block = finish_loading(model)
        assert_one_copy(block.experts)
        inner = block.experts.moe_config.intermediate_size_per_partition
        assert inner == (320 if setup != "tp" else 128 if packed else 80)
        random.manual_seed(parallel.data_parallel_rank)
        x = torch.randint(-16, 17, (ROOM, HIDDEN), generator=random).div(2).bfloat16()  # it clamps
        logits = F.linear(x.float(), gate[:, 1:].float(), tensors["router.bias"].float())
        chosen = reference.route(logits.bfloat16(), GPT_OSS.top_k)
        compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
        with vllm.step(config, (ROOM,) * parallel.data_parallel_size):
            experts.verify(block(x), x, *chosen, "clamped_swiglu")
            if setup == "one":
                block.router._forward_hooks.clear()
                experts.verify(compiled(x.clone()), x, *chosen, "clamped_swiglu")


@on_four_ranks
def test_the_benchmarks_gpt_oss_gives_its_probe(rank):
    vllm, _ = load()
    from integrations.servers.vllm_gpt_oss import build

    with vllm.serving(rank, **SETUPS["one"]) as config, vllm.step(config, (ROOM,)):
        model = build(config, gpt_oss.config_json(GPT_OSS, 2) | {"vocab_size": 64})
        probe = gpt_oss.fill(model, GPT_OSS, seed=0)
        out = finish_loading(model)(probe.x[:ROOM])
        require_close_rows(out, probe.expected[:ROOM], 2 * 2**-8)


@on_four_ranks
def test_gpt_oss_loads_the_checkpoint_of_the_gpu_engines(rank):
    vllm, _ = load()
    from integrations.servers.vllm_gpt_oss import build

    settings = checkpoints.MODELS["gpt_oss"] | {"hidden_size": HIDDEN, "intermediate_size": 64}
    with vllm.serving(rank, **SETUPS["one"]) as config, tempfile.TemporaryDirectory() as scratch:
        checkpoints.write(Path(scratch, "model"), settings)
        model = build(config, settings)
        loaded = model.load_weights(load_file(Path(scratch, "model", "model.safetensors")).items())
        assert loaded == {name for name, _ in model.named_parameters()}
        finish_loading(model)


@on_four_ranks
def test_what_cannot_be_served_is_named(rank):
    vllm, Block = load()
    static = quantized.PER_TOKEN | {"strategy": "tensor", "dynamic": False}
    channels = CHECKPOINTS["fp8_weights"][1]["config_groups"]["group_0"]["weights"]
    with vllm.serving(rank, **SETUPS["tp"]):
        for config, message in [
            (quantized.int4(group_size=128), "int4 weights with strategy=group, group_size=128"),
            (quantized.int4(symmetric=False), "and zero points"),
            (quantized.int4(num_bits=8), "int8 weights"),
            (quantized.compressed("float-quantized", channels, static), "dynamic=False"),
        ]:
            with pytest.raises(ConfigError, match=message):
                Block(torch.bfloat16, quant_config=parsed(config))
        with pytest.raises(ConfigError, match="intermediate size 48, .* multiple of 32"):
            quantized_block(Block, "int4", inner=192)
        with pytest.raises(ConfigError, match="swigluoai on the weights of CompressedTensorsWNA16"):
            quantized_block(Block, "int4", activation="swigluoai")
        experts = QuantizedExperts("mxfp4", EXPERTS, HIDDEN, INNER)
        experts.stored["down"][1][5, 7] = 255  # e8m0's NaN
        tensors = list(experts.by_expert("weight_packed", "weight_scale"))
        options = {"intermediate_size": INNER, "quant_config": parsed(CHECKPOINTS["mxfp4"][1])}
        with pytest.raises(ConfigError, match=r"experts\.w2_weight_scale: .* got 255"):
            Block(torch.bfloat16, checkpoint=tensors, **options)
