"""The FFN's GPU kernels themselves: their tile orders, and Triton's on any machine."""

import itertools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from epmoe import jit
from epmoe.activations import ACTIVATIONS
from epmoe.experts.problem import TILE_ORDERS, Problem, Weights
from epmoe.experts.sm90.shapes import Shape
from experts.test_ffn import NEEDS_GPU, make_case, run_checked

triton = pytest.importorskip("triton")
tl = triton.language

from epmoe.experts.triton import gemm  # noqa: E402
from epmoe.experts.triton.gemm import locate_tile  # noqa: E402
from epmoe.routing.logits_triton import project_in_order  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TRITON_DEVICE = torch.device("cpu" if INTERPRETED else "cuda")


def runs_triton(test):
    """On the GPU, and on the CPU inside `interpret`."""
    return test if INTERPRETED else pytest.mark.gpu(NEEDS_GPU(test))


def triton_ffn(x, counts, out, activation, split_k=None, **weights):
    """expert_ffn through Triton, also where another kernel would serve the call."""
    gemm.run(Problem(x, counts, Weights(**weights), out, activation, split_k=split_k))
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
    chosen = "test_triton_visits or test_triton_matches or test_triton_fp32 or test_triton_projects"
    interpret(__file__, chosen, passes=10)


@pytest.mark.parametrize(
    ("capability", "tiling"),
    [(80, "FEW_ROWS"), (80, "SOME_ROWS"), (80, "MANY_ROWS"), (90, "FP32"), (100, "MANY_ROWS")],
)
def test_triton_compiles(capability, tiling):
    from triton.backends.compiler import GPUTarget

    value, tiling = "*fp32" if tiling == "FP32" else "*bf16", getattr(gemm, tiling)
    fixed = gemm.constants(2880, 2880, "swiglu", 16, 1, tiling)
    fixed |= {"JOIN": False, "partials": None}
    types = dict.fromkeys(("source", "weights", "biases", "target"), value) | {"counts": "*i32"}
    types |= dict.fromkeys(("experts", "capacity", "group_m"), "i32")
    signature = {name: types.get(name, "constexpr") for name in gemm.grouped_gemm.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(4)}
    kernel = triton.compile(
        triton.compiler.ASTSource(gemm.grouped_gemm, signature, fixed, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": tiling.warps, "num_stages": tiling.stages},
    )
    assert kernel.metadata.shared <= 99 * 1024
    assert ("mma." in kernel.asm["ptx"]) == (value == "*bf16")  # fp32 is not rounded to tf32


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
