"""MXFP4, INT4 and per-channel FP8 weights give the result of their dequantised values."""

import hashlib

import pytest
import torch
from harness import on_ranks
from harness.bounds import assert_rows_within_rounding
from harness.quantized import DECODED, decoded_weights, published
from layer.test_layer import make_config, tokens

from epmoe import Activation, Experts, InputError, expert_ffn, pack_4bit, reference
from experts import test_fp8
from experts.test_ffn import BOTH_MODES, make_case, run_guarded

KINDS = pytest.mark.parametrize("kind", DECODED)
SIZES = {"hidden": 320, "inner": 192}


def decoded_case(kind, device, counts, **options):
    """Arguments of expert_ffn, and the same with plain weights."""
    case = make_case(device, counts, **SIZES | options)
    shapes, random = (case["gate_up"].shape, case["down"].shape), torch.Generator(device)
    stored, plain = decoded_weights(kind, *shapes, case["x"].dtype, random.manual_seed(1))
    return case | stored, case | plain


def run_checked(case, plain, **options):
    got = run_guarded(case, **options)
    assert_rows_within_rounding(got, reference.expert_ffn(**plain), fp8=False)
    return got


@KINDS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_counts_around_tile_edges(device, kind, dtype):
    for counts in ([0, 1, 7, 9, 31, 33], [255, 256, 0, 257, 65], list(range(1, 130, 8))):
        case, plain = decoded_case(kind, device, counts, dtype=dtype)
        assert torch.equal(reference.expert_ffn(**case), reference.expert_ffn(**plain))
        run_checked(case, plain)


@KINDS
@BOTH_MODES
@pytest.mark.parametrize(
    "activation",
    [
        "relu2",
        Activation("clamped_swiglu", alpha=1, beta=0, limit=3),
        Activation("situ", limit=4, up_limit=2),
    ],
    ids=["relu2", "clamped_swiglu", "situ"],
)
def test_biases_and_activations(device, kind, activation, invariant):
    cases = decoded_case(kind, device, [40, 0, 3], activation=activation, biased=True)
    run_checked(*cases, batch_invariant=invariant)


@KINDS
def test_a_long_sum_in_parts_and_in_any_tiling(device, kind):
    case, plain = decoded_case(kind, device, [20, 70], hidden=2880, inner=64, spare_rows=0)
    run_checked(case, plain, split_k=3)
    few = run_checked(case, plain, split_k=1)
    if device.type == "cuda":
        assert torch.equal(few, run_guarded(case, batch_invariant=True))


@KINDS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_weight_is_decoded_exactly(device, kind, dtype):
    """Each row of x picks one column of `down`, through a relu2 of the identity."""
    size = 192
    case, plain = decoded_case(
        kind, device, [size], hidden=size, inner=size, dtype=dtype, activation="relu2", spare_rows=0
    )
    eye = torch.eye(size, device=device)[None]
    if kind == "fp8_channel":
        ones = eye.to(case["down"].dtype), torch.ones_like(case["gate_up_scales"])
    else:
        codes = (2 * eye if kind == "mxfp4" else 8 + eye).byte()
        scales = torch.full_like(case["gate_up_scales"], 127 if kind == "mxfp4" else 1)
        ones = pack_4bit(codes[..., 0::2] | codes[..., 1::2] << 4, scales)
    case |= {"x": eye[0].to(dtype), "gate_up": ones[0], "gate_up_scales": ones[1]}
    assert torch.equal(run_guarded(case), plain["down"][0].T.float().to(dtype))


@BOTH_MODES
@pytest.mark.parametrize("activation", ["relu2", "clamped_swiglu"])
def test_per_channel_fp8_weights_take_fp8_rows_too(device, activation, invariant):
    options = {"hidden": 336, "inner": 208, "activation": activation, "biased": True}
    case, _ = decoded_case("fp8_channel", device, [3, 0, 40, 150], spare_rows=0, **options)
    case["x"], case["scales"] = reference.quantize(case["x"], "fp8")
    test_fp8.run_checked(case, batch_invariant=invariant)


@on_ranks(4)
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mxfp4", {"num_experts": 3, "top_k": 2, "shared_experts": 1}),
        ("int4", {"shared_experts": 1, "shared_ranks": 1}),
        ("fp8_channel", {"quantize": "fp8"}),
    ],
    ids=DECODED,
)
def test_a_layer_matches_the_reference(rank, kind, changes):
    config = make_config(hidden=128, **changes)
    model = test_fp8.ModelOfAnyForm(config, rank.device, bool(config.quantize), 64, decoded=kind)
    x = tokens(rank, config, 9)
    with rank.exchange(config) as exchange:
        model.assert_matches(model.layer(exchange)(x), x)


@pytest.mark.parametrize(
    ("kind", "digest"), [("mxfp4", "6a4a4e6ede1b40c9"), ("int4", "3fcfce84f6c5b168")]
)
def test_the_packed_order_is_that_of_stored_states(kind, digest):
    codes = (torch.arange(16 * 64) * 37 % 251).byte().view(16, 64)
    scales = torch.arange(64).view(16, 4).to(torch.uint8 if kind == "mxfp4" else torch.bfloat16)
    packed = torch.cat([part.view(torch.uint8) for part in pack_4bit(codes, scales)], 1)
    assert hashlib.sha256(bytes(packed.flatten().tolist())).hexdigest()[:16] == digest


@KINDS
def test_states_and_casts_keep_the_weights(kind):
    def experts(seed):
        random = torch.Generator().manual_seed(seed)
        stored, _ = decoded_weights(kind, (2, 128, 64), (2, 64, 64), torch.bfloat16, random)
        return Experts(**stored)

    source, target = experts(0), experts(1)
    target.load_state_dict(source.state_dict())
    target.float()
    for name, tensor in target.state_dict().items():
        saved = source.state_dict()[name]
        assert tensor.dtype == (torch.float32 if saved.dtype == torch.bfloat16 else saved.dtype)
        assert torch.equal(tensor.to(saved.dtype).view(torch.uint8), saved.view(torch.uint8))


def test_bad_4_bit_weights_are_refused():
    random = torch.Generator().manual_seed(0)
    codes, scales, _ = published("mxfp4", (2, 64, 64), torch.bfloat16, random)
    for arguments, message in (
        ((codes.int(), scales), "codes must be torch.uint8, got torch.int32"),
        ((codes[:, :60], scales[:, :60]), r"rows a multiple of 8 .* got \[2, 60, 32\]"),
        ((codes[..., :16], scales[..., :1]), r"multiple of 64, got \[2, 64, 16\]"),
        ((codes, scales[..., :1]), r"scales must have shape .* = \[2, 64, 2\], got \[2, 64, 1\]"),
        ((codes, scales | 255), "at most 160, got 255"),
        ((codes, scales * torch.nan), "at most .* got nan"),
    ):
        with pytest.raises(InputError, match=message):
            pack_4bit(*arguments)
    case, _ = decoded_case("int4", torch.device("cpu"), [3, 1])
    for changed, message in (
        ({"down": codes}, "down is torch.uint8: 4-bit weights must come from pack_4bit"),
        ({"down_scales": None}, "down_scales must be given"),
        ({"down_scales": case["down_scales"].half()}, "must be torch.bfloat16, got torch.float16"),
        ({"gate_up_scales": case["gate_up_scales"].byte()}, "gate_up_scales must be torch.bf"),
        ({"down_scales": case["gate_up_scales"]}, r"down_scales must have shape .* \[2, 320, 6\]"),
    ):
        with pytest.raises(InputError, match=message):
            expert_ffn(**case | changed)
