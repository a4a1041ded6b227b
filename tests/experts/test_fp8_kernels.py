"""The FP8 Triton kernels: on a GPU, in Triton's interpreter, and compiled for each GPU."""

import pytest
import torch

from epmoe import Activation, reference
from epmoe.activations import ACTIVATIONS
from epmoe.experts.problem import Problem, Weights
from epmoe.experts.triton import gemm_fp8
from experts.test_decoded import decoded_case
from experts.test_ffn_kernels import INTERPRETED, TRITON_DEVICE, interpret, runs_triton, triton
from experts.test_fp8 import make_fp8_case, run_checked

DTYPE = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter lacks bf16
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN


def triton_ffn(native, x, counts, out, activation, scales=None, **weights):
    """With `native` false, the path for GPUs that cannot multiply FP8."""
    if native and not (INTERPRETED or gemm_fp8.multiplies_fp8(TRITON_DEVICE)):
        pytest.skip("this GPU cannot multiply FP8")
    gemm_fp8.launch(Problem(x, counts, Weights(**weights), out, activation, scales), 2, native)
    return out


@runs_triton
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("activation", "spare_rows", "quantized"),
    list(zip(ACTIVATIONS, (0, 500, 3, 500, 0), (True, True, False, False, True), strict=True)),
)
def test_kernels_match_the_reference(activation, spare_rows, quantized, native):
    options = {"activation": activation, "spare_rows": spare_rows, "quantized": quantized}
    case = make_fp8_case(TRITON_DEVICE, [0, 2, 67], dtype=DTYPE, biased=True, **options)
    run_checked(case, triton_ffn, DTYPE, native=native)


@runs_triton
@pytest.mark.parametrize(
    ("activation", "spare_rows", "native"),
    [(Activation("clamped_swiglu", alpha=1, beta=0, limit=3), 0, True), ("relu2", 500, False)],
    ids=["few_rows", "many_rows"],
)
def test_kernels_with_a_scale_for_each_channel(activation, spare_rows, native):
    options = {"activation": activation, "spare_rows": spare_rows, "hidden": 208, "inner": 144}
    case, _ = decoded_case(
        "fp8_channel", TRITON_DEVICE, [0, 2, 9], dtype=DTYPE, biased=True, **options
    )
    case["x"], case["scales"] = reference.quantize(case["x"], "fp8")
    run_checked(case, triton_ffn, DTYPE, native=native)


@runs_triton
def test_kernels_with_whole_blocks_and_counts_past_the_rows():
    shape = {"hidden": 256, "inner": 128, "spare_rows": 0, "quantized": False}
    case = make_fp8_case(TRITON_DEVICE, [0, 19, 5, 0], dtype=DTYPE, **shape)
    overrun = torch.tensor([-3, 19, 2**31 - 1, 2**31 - 1], dtype=torch.int32, device=TRITON_DEVICE)
    run_checked(case, lambda **given: triton_ffn(False, **given | {"counts": overrun}), DTYPE)


@runs_triton
def test_kernels_quantise_with_the_bits_of_dispatch():
    """Every FP8 value, every tie between two, and their neighbours in fp32."""
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    edges = torch.stack([exact, (exact + exact.roll(1)) / 2])
    edges = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1)])
    edges = torch.cat([edges.clamp(max=448), torch.full((6, 1), 448.0)], 1).repeat(1, 2)[:, :208]
    drawn = torch.randn(12, 208, generator=torch.Generator().manual_seed(0))
    x = torch.cat([edges, -edges, drawn * torch.logspace(-14, 14, 12)[:, None], 0 * drawn[:1]])
    x[12, 3], x[13, 200] = torch.nan, torch.inf
    codes = torch.full((len(x) + 9, 208), 77, dtype=torch.uint8, device=TRITON_DEVICE)
    scales = torch.full((len(x) + 9, 2), 3.0, device=TRITON_DEVICE)
    counts = torch.tensor([5, len(x) - 5], dtype=torch.int32, device=TRITON_DEVICE)
    arguments = x.to(TRITON_DEVICE), codes, scales, counts, 2, len(codes), 208, 32, 16
    gemm_fp8.quantize_rows[(3,)](*arguments)
    got = codes[: len(x)].cpu().view(torch.float8_e4m3fn).float(), scales[: len(x)].cpu()
    rows, expected_scales = reference.quantize(x, "fp8")
    expected = rows.float(), expected_scales
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert (codes[len(x) :] == 77).all() and (scales[len(x) :] == 3.0).all()


def test_in_the_interpreter():
    interpret(__file__, "test_kernels_", passes=14)


@pytest.mark.parametrize(
    ("capability", "tiling", "activation", "instruction"),
    [
        (80, "FEW_ROWS", None, "f16.f16"),
        (80, "MANY_ROWS", "situ", "f16.f16"),
        (90, "FEW_ROWS", "swiglu", "mma.sync"),
        (90, "MANY_ROWS", "swiglu", "e4m3.e4m3"),
        (100, "MANY_ROWS", None, "f8f6f4"),
    ],
)
def test_the_gemm_compiles(capability, tiling, activation, instruction):
    tiling, last = getattr(gemm_fp8, tiling), activation is None
    fixed = gemm_fp8.constants(2880, 2880, activation, 16, capability > 80, tiling)
    fixed["PER_CHANNEL"] = activation == "situ" or capability == 100
    pointers = {"source": "u8", "weights": "u8", "biases": "bf16", "target": "u8"}
    pointers |= dict.fromkeys(("source_scales", "weight_scales", "target_scales"), "fp32")
    if last:
        del pointers["target_scales"]
        pointers["target"], fixed["target_scales"] = "bf16", None
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    kernel = compiled(gemm_fp8.grouped_gemm, capability, pointers, fixed, options)
    assert kernel.metadata.shared <= 99 * 1024
    assert instruction in kernel.asm["ptx"]


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_quantiser_compiles(capability):
    pointers = {"source": "bf16", "target": "u8", "target_scales": "fp32"}
    fixed = {"N": 2880, "EXPERT_SLOTS": 32, "BLOCK_M": gemm_fp8.QUANTIZED_AT_ONCE}
    kernel = compiled(gemm_fp8.quantize_rows, capability, pointers, fixed, {})
    assert "div.rn.f32" in kernel.asm["ptx"]  # an approximate one would give other bits


def compiled(kernel, capability, pointers, fixed, options):
    from triton.backends.compiler import GPUTarget

    types = {name: f"*{kind}" for name, kind in (pointers | {"counts": "i32"}).items()}
    types |= dict.fromkeys(fixed, "constexpr")
    signature = {name: types.get(name, "i32") for name in kernel.arg_names}
    aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in pointers}
    source = triton.compiler.ASTSource(kernel, signature, fixed, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
