"""4-bit and per-channel FP8 experts that SGLang's own models create and load, on CPU ranks."""

from contextlib import contextmanager

import pytest
import torch

from epmoe import Activation, reference
from integrations.servers import STEPS, needs
from integrations.servers import sglang_rank as sglang
from integrations.servers.quantized import CHECKPOINTS, QuantizedExperts
from integrations.servers.sglang_rank import EXPERTS, HIDDEN, ROOM, TOP_K, Weights, config_of
from integrations.test_sglang import SETUPS, on_four_ranks

pytestmark = needs("sglang")

INNER = 384  # a quarter of it must be padded


@contextmanager
def updating(runner):
    """Takes tensors of layer 1's block, between the steps of SGLang's own weight update."""
    from sglang.srt.model_loader.loader import DefaultModelLoader

    tensors, cpu = {}, torch.device("cpu")
    yield tensors
    DefaultModelLoader.restore_weights_before_loading(runner.model, cpu)
    runner.model.load_weights([(f"model.layers.1.mlp.{name}", t) for name, t in tensors.items()])
    DefaultModelLoader.postprocess_weights(runner.model, cpu)


def under_experts(tensors):
    return {f"experts.{name}": tensor for name, tensor in tensors}


def qwen(name):
    kind, quantization, *names = CHECKPOINTS[name]
    if name == "deepseek_v4":  # SGLang's dense FP8 layers need a GPU
        dense = [f"model.layers.{n}.self_attn.{p}_proj" for n in (0, 1) for p in "qkvo"]
        quantization = quantization | {"ignored_layers": dense}
    config = config_of("qwen3_moe", quantization_config=quantization, moe_intermediate_size=INNER)
    experts, routing = (
        QuantizedExperts(kind, EXPERTS, HIDDEN, INNER),
        Weights(config_of("qwen3_moe")),
    )
    tensors = under_experts(experts.by_expert(*names)) | {"gate.weight": routing.gate}
    return config, experts, routing, tensors


def assert_one_copy(layer):
    theirs = [p for name, p in layer.named_parameters() if "shape" not in name]
    theirs = [p for p in theirs if layer.with_bias or p.dim() == 3]
    assert {(p.data_ptr(), p.nbytes) for p in layer.quant_method.moe.experts.parameters()} == {
        (p.data_ptr(), p.untyped_storage().nbytes()) for p in theirs
    }


@on_four_ranks
@pytest.mark.parametrize("setup", ["tp", "dp_ep"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_format(rank, name, setup):
    config, experts, routing, tensors = qwen(name)
    own, fp8_rows = setup == "dp_ep", name == "fp8_dynamic"
    with sglang.started(rank, config, **SETUPS[setup]) as runner:
        with updating(runner) as update:
            update |= tensors
        with updating(runner) as update:  # which must leave the experts as they are
            update["gate.weight"] = routing.gate
        layer = sglang.block_of(runner).experts
        assert_one_copy(layer)
        assert layer.quant_method.moe.exchange.config.quantize == ("fp8" if fp8_rows else None)
        for step in STEPS:
            x = routing.tokens(step[rank.index * own], rank.index * own)
            experts.verify(sglang.run_block(runner, x), x, *routing.route(x), fp8_rows=fp8_rows)


@on_four_ranks
def test_eplb_moves_repacked_experts(rank):
    from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
    from sglang.srt.eplb.expert_location import get_global_expert_location_metadata

    config, experts, routing, tensors = qwen("int4")
    options = {"enable_eplb": True, "ep_num_redundant_experts": 4} | SETUPS["ep"]
    with sglang.started(rank, config, **options) as runner, pytest.MonkeyPatch.context() as patch:
        with updating(runner) as update:
            update |= tensors
        x, recorder = routing.tokens(ROOM, 0), get_global_expert_distribution_recorder()
        with recorder.with_forward_pass(1, None), recorder.with_current_layer(1):
            sglang.run_block(runner, x)
        before = get_global_expert_location_metadata().physical_to_logical_map[1].clone()
        patch.setattr(torch, "get_device_module", lambda *_: torch.cpu)
        patch.setattr(torch.cpu, "empty_cache", lambda: None, raising=False)
        list(runner.eplb_manager.rebalance())
        assert not before.equal(get_global_expert_location_metadata().physical_to_logical_map[1])
        with recorder.with_current_layer(1):
            experts.verify(sglang.run_block(runner, x), x, *routing.route(x))


@on_four_ranks
def test_deepseeks_block_with_v4s_limit(rank):
    config = config_of("deepseek_v3", swiglu_limit=0.5)
    with sglang.started(rank, config, enforce_shared_experts_fusion=True) as runner:
        weights = Weights(config)
        weights.load_into(runner)
        x, limited = weights.tokens(ROOM, 0), dict(alpha=1, beta=0, limit=0.5)
        weights.verify(sglang.run_block(runner, x), x, Activation("clamped_swiglu", **limited))


@on_four_ranks
@pytest.mark.parametrize("setup", ["tp", "tp_ep2", "ep"])
def test_gpt_oss(rank, setup):
    """At `--tp-size 4` its ranks get 96, 96, 96 and 32 columns."""
    config, random = config_of("gpt_oss"), torch.Generator().manual_seed(0)
    experts = QuantizedExperts("mxfp4", EXPERTS, HIDDEN, config["intermediate_size"], bias=True)
    gate = torch.randint(-64, 65, (EXPERTS, HIDDEN), generator=random) / 512
    bias = torch.randint(-64, 65, (EXPERTS,), generator=random) / 64
    x = torch.randint(-16, 17, (ROOM, HIDDEN), generator=random) / 2  # large enough to be clamped
    chosen = reference.route((x @ gate.T + bias).bfloat16(), TOP_K)
    with sglang.started(rank, config, **SETUPS[setup]) as runner:
        with updating(runner) as update:
            update |= under_experts(experts.as_gpt_oss())
        with updating(runner) as update:
            update |= {"router.weight": gate, "router.bias": bias}
        layer = sglang.block_of(runner).experts
        assert_one_copy(layer)
        assert layer.quant_method.routes
        x = x.bfloat16()
        experts.verify(sglang.run_block(runner, x), x, *chosen, "clamped_swiglu")
