"""The layer behind transformers' experts, in bf16 and FP8: each call beside the reference."""

import contextlib
import copy
import gc
import logging.handlers
import os
import weakref

import pytest
import torch
import transformers
from harness.bounds import FP8, assert_rows_within_rounding, fp8_reference
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, replace_with_fp8_linear

import epmoe
from epmoe import reference
from epmoe.integrations.transformers import configure, exchanges
from integrations.test_transformers import (
    OWN_BATCHES,
    SHARED_BATCH,
    E,
    K,
    experts_of,
    needs_registry,
    prompt_of,
    random_model,
)

H, INNER, LAYERS = 256, 128, 2
# transformers' own FP8 kernels come from the Hub, so only the experts are quantised.
NOT_QUANTIZED = ["lm_head", ".*self_attn.*"]
FORMATS = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])


def model_of(fp8, inner=INNER, **options):
    model = random_model("qwen3_moe", hidden_size=H, moe_intermediate_size=inner).bfloat16()
    if fp8:
        config = transformers.FineGrainedFP8Config(modules_to_not_convert=NOT_QUANTIZED, **options)
        replace_with_fp8_linear(model, NOT_QUANTIZED, config, pre_quantized=True)
        model.config.quantization_config = config
        for layer in model.model.layers:
            for name, tensor in layer.mlp.experts.to_empty(device="cpu").state_dict().items():
                shape = tensor.shape
                tensor.copy_(
                    torch.rand(shape) / 16 + 0.02 if "scale" in name else torch.randn(shape)
                )
    model.config._experts_implementation = "epmoe"
    return model.requires_grad_(False)


def tokens_of(count, device="cpu"):
    generator = torch.Generator().manual_seed(count)
    weights, ids = torch.rand(count, E, generator=generator).topk(K)
    x = torch.randn(count, H, generator=generator)
    return x.to(device, torch.bfloat16), ids.to(device), weights.to(device, torch.bfloat16)


def assert_right(out, experts, x, ids, weights):
    """`experts` holds all of the layer's experts."""
    state = {name: tensor.to(x.device) for name, tensor in experts.state_dict().items()}
    token, k = (ids < E).nonzero().unbind(1)
    chosen, order = ids[token, k].sort(stable=True)
    token, k = token[order], k[order]
    case = {"x": x[token], "counts": chosen.bincount(minlength=E).int(), "activation": "swiglu"}
    case |= {"gate_up": state["gate_up_proj"], "down": state["down_proj"]}
    if fp8 := case["down"].dtype == FP8:
        case |= {f"{n}_scales": state[f"{n}_proj_scale_inv"].float() for n in ("gate_up", "down")}
    rows = fp8_reference(case, x.dtype) if fp8 else reference.expert_ffn(**case)
    expected = torch.zeros_like(x, dtype=torch.float64)
    expected.index_add_(0, token, rows * weights[token, k, None])
    assert out.dtype == x.dtype
    assert_rows_within_rounding(out, expected, fp8=fp8)


@contextlib.contextmanager
def announcements():
    """What epmoe has logged, once the block has ended."""
    logger, handler = logging.getLogger("transformers.epmoe"), logging.handlers.MemoryHandler(99)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    lines = []
    try:
        yield lines
    finally:
        lines += [record.getMessage() for record in handler.buffer]
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def assert_path(lines, layers, device, where):
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    if hopper or device.type == "cpu":  # other GPUs warn, and only once in a process
        path = "the fused layer" if hopper else "the staged layer, on the CPU"
        assert [line.partition("Experts on ")[2] for line in lines] == [f"{where}: {path}"] * layers


@FORMATS
def test_experts_alone_run_the_layer(device, fp8):
    experts = experts_of(model_of(fp8)).to(device)
    with announcements() as lines:
        for count in (37, 1, 300):
            x, ids, weights = tokens_of(count, device)
            ids[1::3, 0] = ids[1::2, 1] = E  # other ranks' pairs
            assert_right(experts(x, ids, weights), experts, x, ids, weights)
        assert experts(*tokens_of(0, device)).shape == (0, H)
    assert_path(lines, 1, device, "this rank alone")


@FORMATS
def test_the_layer_reads_the_weights_where_they_lie_and_keeps_none(device, fp8):
    experts, inputs = experts_of(model_of(fp8)).to(device), tokens_of(9, device)
    first = experts(*inputs)
    for tensor in experts.parameters():  # a copy would miss this write
        tensor.data.copy_(tensor.data.float().roll(1, 0))
    assert_right(experts(*inputs), experts, *inputs)

    old = [StorageWeakRef(tensor.untyped_storage()) for tensor in experts.parameters()]
    rolled = {name: t.float().roll(-1, 0).to(t.dtype) for name, t in experts.state_dict().items()}
    del tensor
    experts.load_state_dict(rolled, assign=True)
    gc.collect()
    assert all(storage.expired() for storage in old)
    assert torch.equal(experts(*inputs), first)


def test_the_layer_follows_a_new_dtype_a_copy_and_the_end_of_its_module():
    experts, (x, ids, weights) = experts_of(model_of(fp8=False)), tokens_of(9)
    with torch.inference_mode():
        experts(x, ids, weights)
    assert_right(experts(x, ids, weights), experts, x, ids, weights)
    for module in (experts.half(), copy.deepcopy(experts)):
        assert_right(module(x.half(), ids, weights), module, x.half(), ids, weights)
    alive = weakref.ref(experts)
    del experts
    gc.collect()
    assert alive() is None


def test_scales_that_are_powers_of_two_are_converted():
    experts, inputs = experts_of(model_of(fp8=True, scale_fmt="ue8m0")), tokens_of(9)
    assert experts.down_proj_scale_inv.dtype == torch.float8_e8m0fnu
    assert_right(experts(*inputs), experts, *inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation_scheme": "static"}, "activation_scheme is 'static'"),
        ({"weight_block_size": (64, 64)}, r"weight_block_size is \(64, 64\)"),
        ({"weight_block_size": None}, "weight_block_size is None"),
        ({"inner": 96}, "intermediate size, 96, is no multiple of 128"),
    ],
)
def test_other_kinds_of_fp8_are_refused(options, message):
    with pytest.raises(epmoe.ConfigError, match=f"FP8Experts: its {message}"):
        experts_of(model_of(fp8=True, **options))(*tokens_of(3))


def fp4_experts(**options):
    experts = experts_of(model_of(fp8=True, expert_dtype="fp4", **options))
    for name, tensor in experts.state_dict().items():
        random = torch.randint(-128, 128, tensor.shape)
        tensor.copy_(torch.exp2(random % 3 - 7) if "scale" in name else random)
    return experts


@needs_registry  # older releases choose FP4 in another way
@pytest.mark.parametrize("scale_fmt", ["ue8m0", "float"])
def test_fp4_gives_the_result_of_the_dequantised_weights(device, scale_fmt):
    experts, inputs = fp4_experts(scale_fmt=scale_fmt).to(device), tokens_of(9, device)
    plain, dequantize = experts_of(model_of(fp8=False)), Fp8Dequantize(None)._dequantize_one
    for name in ("down_proj", "gate_up_proj_scale_inv", "gate_up_proj"):
        changed = getattr(experts, name)  # the packed copy must follow
        changed.copy_(changed.float().flip(0))
        for matrix, weights in plain.state_dict().items():
            stored = getattr(experts, matrix), getattr(experts, f"{matrix}_scale_inv")
            weights.copy_(dequantize(*(tensor.cpu() for tensor in stored)))
        assert_right(experts(*inputs), plain, *inputs)


@needs_registry
def test_fp4_that_cannot_be_packed_is_refused():
    with pytest.raises(epmoe.ConfigError, match="FP8Experts: of its FP4 down_proj, .* of 64"):
        fp4_experts(inner=96)(*tokens_of(3))
    experts = fp4_experts()
    experts.down_proj_scale_inv.mul_(1.5)
    with pytest.raises(epmoe.ConfigError, match="down_proj_scale_inv has a scale that is no power"):
        experts(*tokens_of(3))


def load_split(rank, folder, fp8, parallel):
    if not fp8 or rank.device.type == "cuda":
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            distributed_config=parallel,
            experts_implementation="epmoe",
            use_kernels=False,  # on a GPU, transformers would fetch some from the Hub
        )
    # With no GPU, `from_pretrained` would dequantise.
    model = model_of(fp8)
    scales = [f"{n}_scale_inv" for n in model.ep_plan if n.endswith("_proj")]
    model.ep_plan = model.ep_plan | dict.fromkeys(scales, "grouped_gemm")
    parallel, _, meshes = model.prepare_distribute_model(parallel)
    return model.maybe_distribute_model(model, parallel, meshes)


def check_each_call(rank, folder, fp8, layout, lengths):
    os.environ["LOCAL_RANK"] = str(rank.device.index or 0)  # transformers takes it for the GPU
    configure(max_tokens=8, timeout=60)
    parallel = transformers.DistributedConfig(**layout, ep_implementation="epmoe")
    model, whole, calls = load_split(rank, folder, fp8, parallel), model_of(fp8), []
    model.requires_grad_(False)  # or FSDP refuses FP8 weights beside their fp32 scales
    for mine, theirs in zip(model.model.layers, whole.model.layers, strict=True):
        assert type(mine.mlp.experts).__name__.endswith(type(theirs.mlp.experts).__name__)
        mine.mlp.experts.register_forward_hook(
            lambda _, inputs, out, experts=theirs.mlp.experts: calls.append((out, experts, *inputs))
        )
    prompt = prompt_of(lengths[rank.index], rank.device)
    with announcements() as lines, torch.no_grad():
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2)
    [exchange] = exchanges(model)
    exchange.check()
    assert exchange.config.quantize == ("fp8" if fp8 else None)
    assert_path(lines, LAYERS, rank.device, f"4 ranks, {exchange.transport} transport")
    assert len(calls) == 2 * LAYERS
    for call in calls:
        assert_right(*call)
    rank.barrier()
    exchange.close()


@needs_registry
@FORMATS
@pytest.mark.parametrize(
    ("layout", "lengths"),
    [(SHARED_BATCH, [37] * 4), (OWN_BATCHES, [1, 19, 4, 9])],
    ids=["one prompt", "four prompts"],
)
def test_ranks_run_the_layer(ranks, device, tmp_path, fp8, layout, lengths):
    model_of(fp8).save_pretrained(tmp_path)
    ranks.run(check_each_call, tmp_path, fp8, layout, lengths, device=device, timeout=240)
