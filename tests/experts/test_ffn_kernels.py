"""The FFN's GPU kernels themselves: their tile orders, and Triton's on any machine."""

import itertools
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from harness.bounds import assert_rows_within_rounding
from harness.quantized import DECODED

from epmoe import Activation, jit, pack_4bit, reference
from epmoe.activations import ACTIVATIONS
from epmoe.experts.problem import TILE_ORDERS, Problem, Weights
from epmoe.experts.sm90.shapes import Shape
from epmoe.formats import format_of
from experts.test_decoded import decoded_case
from experts.test_ffn import NEEDS_GPU, make_case, run_checked, run_guarded

triton = pytest.importorskip("triton")
tl = triton.language

from epmoe.experts.triton import gemm  # noqa: E402
from epmoe.experts.triton.activation import activate, activation_constants  # noqa: E402
from epmoe.experts.triton.decoding import DECODERS, as_loaded, load_operands  # noqa: E402
from epmoe.experts.triton.gemm import locate_tile  # noqa: E402
from epmoe.routing.logits_triton import project_in_order  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TRITON_DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
DTYPES = [torch.float16, torch.float32] + [torch.bfloat16] * (not INTERPRETED)  # it lacks bf16


def runs_triton(test):
    """On the GPU, and on the CPU inside `interpret`."""
    return test if INTERPRETED else pytest.mark.gpu(NEEDS_GPU(test))


def triton_ffn(
    x, counts, out, activation, batch_invariant=False, tile_order=None, split_k=None, **weights
):
    """expert_ffn through Triton, also where another kernel would serve the call."""
    options = batch_invariant, tile_order, split_k
    gemm.run(Problem(x, counts, Weights(**weights), out, activation, None, *options))
    return out


def tiles_in_order(order, height, columns):
    band = {"row_major": 1, "column_major": height, "grouped": 8}[order]
    grid = itertools.product(range(height), range(columns))
    return sorted(grid, key=lambda tile: (tile[0] // band, tile[1], tile[0]))


@triton.jit
def list_tiles(listed, height, band, COLUMNS: tl.constexpr):
    index = tl.arange(0, 256)
    row, column = locate_tile(index, height, COLUMNS, band)
    tl.store(listed + 2 * index, row, mask=index < height * COLUMNS)
    tl.store(listed + 2 * index + 1, column, mask=index < height * COLUMNS)


@runs_triton
@pytest.mark.filterwarnings("ignore:divide by zero")  # in the masked lanes
@pytest.mark.parametrize("order", TILE_ORDERS)
def test_triton_visits_each_tile_once(order):
    for height, columns in itertools.product((2, 7, 8, 9, 19), (1, 3, 13)):
        listed = torch.full((height * columns, 2), -1, dtype=torch.int32, device=TRITON_DEVICE)
        list_tiles[(1,)](listed, height, TILE_ORDERS[order], columns)
        assert list(map(tuple, listed.tolist())) == tiles_in_order(order, height, columns)


@runs_triton
@pytest.mark.parametrize(
    ("activation", "spare_rows", "split_k"),
    list(zip(ACTIVATIONS, (0, 500, 5000, 0, 0), (1, 1, 1, 2, 1), strict=True)),
)
def test_triton_matches_the_reference(activation, spare_rows, split_k):
    dtype = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter lacks bf16
    shape = {"hidden": 136, "inner": 72, "spare_rows": spare_rows, "activation": activation}
    counts = [0, 1, 33] if INTERPRETED else [0, 1, 31, 33, 150]
    case = make_case(TRITON_DEVICE, counts, dtype=dtype, biased=True, **shape)
    run_checked(case, triton_ffn, split_k=split_k)


@runs_triton
def test_triton_fp32_with_counts_past_the_rows():
    shape = {"hidden": 72, "inner": 40, "spare_rows": 0}
    case = make_case(TRITON_DEVICE, [0, 35, 5, 0], dtype=torch.float32, **shape)
    overrun = torch.tensor([-3, 35, 2**31 - 1, 2**31 - 1], dtype=torch.int32, device=TRITON_DEVICE)
    run_checked(case, lambda **given: triton_ffn(**given | {"counts": overrun}))


@triton.jit
def widen(source, weights, scales, wide, DECODER: tl.constexpr):
    """64 rows of 64 weights."""
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    _, right = load_operands(
        source, rows, rows < 64, weights, scales, columns, columns < 64, 0, 64, 64, False, DECODER
    )
    tl.store(wide + columns * 64 + rows, right)


@runs_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on overflow and NaN
@pytest.mark.parametrize("kind", DECODED)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_triton_decodes_every_code_with_any_scale(kind, dtype):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randperm(4096, generator=generator).byte().view(64, 64)
    if kind == "fp8_channel":
        stored, scales = codes.view(torch.float8_e4m3fn), torch.ones(64, 1)
    elif kind == "mxfp4":
        stored, scales = pack_4bit(codes[:, :32], torch.linspace(0, 160, 128).byte().view(64, 2))
    else:
        scales = torch.randn(128, generator=generator) * torch.logspace(-8, 3, 128)
        stored, scales = pack_4bit(codes[:, :32], scales.view(64, 2).to(dtype))
    format, wide = format_of(stored, scales), torch.ones(64, 64, dtype=dtype, device=TRITON_DEVICE)
    loaded = (as_loaded(part.to(TRITON_DEVICE), DECODERS[format]) for part in (stored, scales))
    widen[(1,)](wide.clone(), *loaded, wide, DECODERS[format])
    expected = format.dequantize(stored, scales).to(dtype)
    torch.testing.assert_close(wide.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def run_decoded(case, plain, **options):
    got = run_guarded(case, triton_ffn, **options)
    assert_rows_within_rounding(got, reference.expert_ffn(**plain), fp8=False)
    return got


@runs_triton
@pytest.mark.parametrize("kind", DECODED)
@pytest.mark.parametrize(
    ("dtype", "spare_rows", "split_k", "activation"),
    [
        (torch.float16, 0, 2, Activation("clamped_swiglu", alpha=1, beta=0, limit=3)),
        (torch.float16, 500, 1, "relu2"),
        (torch.float32, 0, 1, Activation("situ", limit=4, up_limit=2)),
    ]
    + [(torch.bfloat16, spare, split_k, "swiglu") for spare, split_k in ((0, 1), (5000, 2))]
    * (not INTERPRETED),
    ids=str,
)
def test_triton_matches_the_dequantised_weights(kind, dtype, spare_rows, split_k, activation):
    """Each tiling. With few rows, the last step is short."""
    options = {"dtype": dtype, "spare_rows": spare_rows, "activation": activation, "biased": True}
    if INTERPRETED:
        cases = decoded_case(kind, TRITON_DEVICE, [0, 3], hidden=192, inner=64, **options)
    else:
        cases = decoded_case(kind, TRITON_DEVICE, [0, 1, 31, 33, 150], **options)
    run_decoded(*cases, split_k=split_k)


@pytest.mark.gpu
@NEEDS_GPU
@pytest.mark.parametrize("kind", DECODED)
def test_triton_gives_a_decoded_row_the_same_bits_in_any_batch_and_order(kind):
    case, plain = decoded_case(kind, TRITON_DEVICE, [5, 700, 0, 40], spare_rows=5000)
    together = run_decoded(case, plain, batch_invariant=True)
    for order in TILE_ORDERS:
        again = run_guarded(case, triton_ffn, batch_invariant=True, tile_order=order)
        assert torch.equal(again, together)
    alone = {"x": case["x"][600:603], "counts": case["counts"].new_tensor([0, 3, 0, 0])}
    assert torch.equal(
        run_guarded(case | alone, triton_ffn, batch_invariant=True), together[600:603]
    )


@triton.jit
def activate_all(
    gates,
    ups,
    results,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
):
    index = tl.arange(0, 1024)
    gate, up = tl.load(gates + index), tl.load(ups + index)
    tl.store(results + index, activate(gate, up, ACTIVATION, ALPHA, BETA, LIMIT, UP_LIMIT))


@runs_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("limit", "up_limit"), [(1e-6, 1e6), (3, 0.5), (1e6, None)])
def test_triton_soft_caps_with_the_precision_of_fp32(limit, up_limit):
    activation = Activation("situ", limit=limit, up_limit=up_limit)
    gate = torch.cat([torch.linspace(-4, 4, 512), torch.logspace(-9, 9, 512)])
    up = gate.roll(300) * torch.tensor([1, -1]).repeat(512)
    gate[0], up[1], gate[2] = torch.nan, torch.nan, torch.inf
    got = torch.zeros(1024, device=TRITON_DEVICE)
    inputs = gate.to(TRITON_DEVICE), up.to(TRITON_DEVICE)
    activate_all[(1,)](*inputs, got, **activation_constants(activation))
    expected = reference.activate(torch.cat([gate, up]).double(), activation)
    torch.testing.assert_close(got.cpu().double(), expected, rtol=2**-19, atol=0, equal_nan=True)


@runs_triton
@pytest.mark.parametrize("weight_dtype", [torch.float16, torch.float32], ids=str)
def test_triton_projects_in_one_pass_and_in_splits(weight_dtype):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(70, 600, generator=generator).to(TRITON_DEVICE, torch.float16)
    weight = (torch.randn(13, 600, generator=generator) / 25).to(TRITON_DEVICE, weight_dtype)
    for invariant, sms in ((True, 1), (False, 1), (False, 100)):
        logits = project_in_order(x, weight, invariant, sms)
        expected = x.double() @ weight.double().T
        torch.testing.assert_close(logits.double(), expected, atol=2e-5, rtol=0)


def interpret(file, chosen, passes):
    """In a new process, because Triton reads the switch when it is imported."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", file, "-k", chosen],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    passed = result.returncode == 0 and f"{passes} passed" in result.stdout
    assert passed, result.stdout + result.stderr


def test_triton_in_its_interpreter():
    names = "visits", "matches", "fp32", "projects", "decodes", "soft_caps"
    interpret(__file__, " or ".join(f"test_triton_{name}" for name in names), passes=29)


def compiled_gemm(capability, tiling, value, decoder):
    from triton.backends.compiler import GPUTarget

    fixed = gemm.constants(2880, 2880, "swiglu", 16, 1, tiling)
    fixed |= {"JOIN": False, "partials": None, "DECODER": decoder}
    types = dict.fromkeys(("source", "weights", "biases", "target"), value) | {"counts": "*i32"}
    types |= dict.fromkeys(("experts", "capacity", "group_m"), "i32")
    if decoder == "none":
        fixed["scales"] = None
    else:
        types |= {"weights": "*u32", "scales": "*fp32" if decoder == "e4m3" else "*u32"}
    signature = {name: types.get(name, "constexpr") for name in gemm.grouped_gemm.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(5)}
    kernel = triton.compile(
        triton.compiler.ASTSource(gemm.grouped_gemm, signature, fixed, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": tiling.warps, "num_stages": tiling.stages},
    )
    assert kernel.metadata.shared <= 99 * 1024
    return kernel


@pytest.mark.parametrize(
    ("capability", "tiling"),
    [(80, "FEW_ROWS"), (80, "SOME_ROWS"), (80, "MANY_ROWS"), (90, "FP32"), (100, "MANY_ROWS")],
)
def test_triton_compiles(capability, tiling):
    value = "*fp32" if tiling == "FP32" else "*bf16"
    kernel = compiled_gemm(capability, getattr(gemm, tiling), value, "none")
    assert ("mma." in kernel.asm["ptx"]) == (value == "*bf16")  # fp32 is not rounded to tf32


@pytest.mark.parametrize(
    ("capability", "tiling", "decoder"),
    [(80, "FEW_ROWS", "mxfp4"), (80, "FEW_ROWS", "e4m3"), (100, "MANY_ROWS", "int4")],
)
def test_triton_compiles_with_wide_prefetches_of_the_codes(capability, tiling, decoder):
    kernel = compiled_gemm(capability, getattr(gemm, tiling), "*bf16", decoder)
    widths = Counter(re.findall(r"cp\.async\.c[ag]\.shared.*\], (0x\w+)", kernel.asm["ptx"]))
    assert widths["0x10"] and set(widths) <= {"0x10", "0x4"}
    assert ("0x4" in widths) == (decoder != "e4m3")  # the groups' scales
    if decoder == "mxfp4":  # no wide tile of weights goes through shared memory
        assert not re.search(r"memdesc<(\d+x)?(128x64|64x128)xbf16", kernel.asm["ttgir"])


@pytest.mark.gpu
@NEEDS_GPU
@pytest.mark.parametrize("order", TILE_ORDERS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_hopper_visits_each_tile_once(order, interleaved):
    device = torch.device("cuda", torch.cuda.current_device())
    shape = Shape(torch.bfloat16, 1288, 328, splits=(2, 3))
    path, constants = Path(__file__).with_name("ffn_tiles.cu"), shape.constants()
    source = jit.KernelSource(path, "list_tiles", constants)
    counts = [4700, 0, 1, 257] + [0] * 70 + [2050, 512, 31]
    on_device = torch.tensor(counts, dtype=torch.int32, device=device)
    listed = torch.full((2000, 7), -1, dtype=torch.int32, device=device)
    lead = TILE_ORDERS[order] if interleaved else 2**32 - 1
    arguments = len(counts), sum(counts), TILE_ORDERS[order], lead, len(listed), listed.data_ptr()
    jit.load_kernels([source], device)[0].launch(1, 32, on_device.data_ptr(), *arguments)

    tiles = [tile for tile in listed.tolist() if tile[3]]
    owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).tolist()
    last_write = {tile[2]: index for index, tile in enumerate(tiles) if not tile[0]}
    assert all(last_write[tile[2]] < index for index, tile in enumerate(tiles) if tile[0])
    gemms = [tile[0] for tile in tiles]
    assert (gemms != sorted(gemms)) == (lead < len(last_write))
    for second, steps in enumerate((21, 6)):
        columns = shape.n_blocks()[second]
        visits = torch.zeros((sum(counts), columns, steps))
        starts = []
        for _, expert, top, rows, column, first, end in (t for t in tiles if t[0] == second):
            assert Counter(owners[top : top + rows]) == {expert: rows}
            visits[top : top + rows, column, first:end] += 1
            if expert == 0 and first == 0:
                starts.append((top, column))
        assert (visits == 1).all()
        tops = sorted({top for top, _ in starts})
        in_grid = [(tops.index(top), column) for top, column in starts]
        assert in_grid == tiles_in_order(order, len(tops), columns)
