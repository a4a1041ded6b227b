"""expert_ffn against the float64 reference, on the CPU and on the GPU."""

import random

import pytest
import torch

from epmoe import InputError, reference
from epmoe.activations import ACTIVATIONS, as_activation
from epmoe.experts import expert_ffn
from epmoe.experts.problem import TILE_ORDERS

# The error of each row, relative to its norm.
TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 3e-6}
# On a GPU, batch invariance also takes a small case to the tiling of a large one.
BOTH_MODES = pytest.mark.parametrize("invariant", [False, True], ids=["default", "invariant"])
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def make_case(
    device,
    counts,
    *,
    hidden=328,
    inner=200,
    dtype=torch.bfloat16,
    activation="swiglu",
    biased=False,
    spare_rows=70,
    seed=0,
):
    """Arguments of expert_ffn, with NaN in the spare rows and in the weights of idle experts."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator, device=device) * scale).to(dtype)

    experts, rows = len(counts), sum(counts)
    height = inner if activation == "relu2" else 2 * inner
    spread = 4.0 if as_activation(activation).limit else 1.0  # to reach the limits
    case = {
        "x": normal(rows + spare_rows, hidden, scale=spread),
        "counts": torch.tensor(counts, dtype=torch.int32, device=device),
        "gate_up": normal(experts, height, hidden, scale=hidden**-0.5),
        "down": normal(experts, hidden, inner, scale=inner**-0.5),
        "activation": activation,
    }
    if biased:
        case |= {"gate_up_bias": normal(experts, height), "down_bias": normal(experts, hidden)}
    case["x"][rows:] = torch.nan
    case["gate_up"][case["counts"] == 0] = torch.nan
    case["down"][case["counts"] == 0] = torch.nan
    return case


def assert_rows_close(got, expected):
    errors = (got.double() - expected).norm(dim=1)
    limits = TOLERANCE[got.dtype] * expected.norm(dim=1)
    wrong = (~(errors <= limits)).nonzero()[:, 0]
    assert not len(wrong), f"rows {wrong[:8].tolist()}: {errors[wrong[:8]]} > {limits[wrong[:8]]}"


def poison_free_memory(device):
    """So that a skipped tile cannot find the last call's result in a reused scratch buffer."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        sizes = [1 << 20] * 8 + [1 << 28]  # the allocator has a small and a large pool
        blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sizes]
        del blocks


def run_guarded(case, function=expert_ffn, dtype=None, **options):
    """The valid rows, which start as NaN, after comparing the rest with what they were."""
    rows = int(case["counts"].sum())
    out = case["x"].new_full(case["x"].shape, torch.nan, dtype=dtype)
    out[rows:] = 3.0
    poison_free_memory(out.device)
    assert function(**case, out=out, **options) is out
    assert (out[rows:] == 3.0).all()
    return out[:rows]


def run_checked(case, function=expert_ffn, dtype=None, **options):
    got = run_guarded(case, function, dtype, **options)
    assert_rows_close(got, reference.expert_ffn(**case))
    return got


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_counts_around_tile_edges(device, dtype):
    for counts in ([0, 1, 31, 33], [255, 256, 0, 257, 513], [0, 0], list(range(1, 260, 8))):
        for spare_rows in (0, 7 * sum(counts) + 1):
            run_checked(make_case(device, counts, dtype=dtype, spare_rows=spare_rows))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@BOTH_MODES
def test_activations_with_biases(device, activation, dtype, invariant):
    case = make_case(device, [5, 0, 300, 40], dtype=dtype, activation=activation, biased=True)
    run_checked(case, batch_invariant=invariant)


@pytest.mark.parametrize("left_out", ["gate_up_bias", "down_bias"])
def test_one_bias(device, left_out):
    run_checked(make_case(device, [5, 70], biased=True) | {left_out: None})


@pytest.mark.parametrize(("hidden", "inner"), [(8, 64), (64, 8), (2880, 72), (1024, 512)])
@BOTH_MODES
def test_sizes(device, hidden, inner, invariant):
    case = make_case(device, [3, 0, 290], hidden=hidden, inner=inner, biased=True)
    run_checked(case, batch_invariant=invariant)


@pytest.mark.parametrize("seed", range(8))
def test_random_counts(device, seed):
    draw = random.Random(seed)
    experts = draw.choice([1, 7, 32, 33, 100])
    counts = [draw.choice([0, 1, draw.randrange(40), draw.randrange(600)]) for _ in range(experts)]
    case = make_case(device, counts, spare_rows=draw.randrange(300), seed=seed)
    run_checked(case, tile_order=draw.choice(list(TILE_ORDERS)))


@BOTH_MODES
def test_most_experts(device, invariant):
    counts = [0 if 100 < e < 400 else e % 3 for e in range(1023)] + [9]
    run_checked(
        make_case(device, counts, hidden=64, inner=8, biased=True), batch_invariant=invariant
    )


def test_no_experts_and_no_rows(device):
    assert run_checked(make_case(device, [])).shape == (0, 328)
    assert expert_ffn(**make_case(device, [0, 0], spare_rows=0)).shape == (0, 328)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_in_place_equals_a_new_tensor(device, dtype):
    case = make_case(device, [700, 3, 0, 1500, 90], dtype=dtype)
    expected = run_checked(case)
    assert torch.equal(expert_ffn(**case)[: len(expected)], expected)
    assert torch.equal(expert_ffn(**case, out=case["x"])[: len(expected)], expected)


def test_strided_inputs_and_parameters(device):
    case = make_case(device, [4, 20])
    case["x"] = case["x"].repeat(1, 2)[:, :328]
    case["counts"] = case["counts"].long().repeat_interleave(2)[::2]
    case["down"] = torch.nn.Parameter(case["down"])
    assert not run_checked(case).requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("given", "served"),
    [
        ([-5, 30, -(2**31), 10], [0, 30, 0, 10]),
        ([20, 50, 7, 1], [20, 20, 0, 0]),
        ([3, 2**31 - 1, 2**31 - 1, 2**31 - 1], [3, 37, 0, 0]),
        ([1, -(2**40) + 5, 2**32 + 1, 4], [1, 0, 39, 0]),
    ],
)
def test_bad_counts_stay_inside_the_rows(device, dtype, given, served):
    case = make_case(device, served, dtype=dtype, spare_rows=0)
    expected = reference.expert_ffn(**case)
    wide = torch.int64 if max(given) >= 2**31 else torch.int32
    case["counts"] = torch.tensor(given, dtype=wide, device=device)
    guarded = torch.full((640, 328), 3.0, dtype=dtype, device=device)
    assert_rows_close(expert_ffn(**case, out=guarded[300:340]), expected)
    assert (guarded[:300] == 3.0).all() and (guarded[340:] == 3.0).all()


@pytest.mark.parametrize("activation", ["relu2", "clamped_swiglu"])
def test_a_nan_row_stays_nan_and_alone(device, activation):
    case = make_case(device, [9, 9], dtype=torch.float16, activation=activation, biased=True)
    clean = run_checked(case)
    case["x"][8, 5] = torch.nan
    got, others = expert_ffn(**case), [row for row in range(18) if row != 8]
    assert got[8].isnan().all() and torch.equal(got[others], clean[others])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_tile_orders_give_the_same_bits(device, dtype):
    case = make_case(device, [2900, 1, 600], dtype=dtype)
    first, *others = (run_checked(case, tile_order=order) for order in TILE_ORDERS)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("split_k", "rows"), [(2, 530), (5, 530), (3, 140)])
def test_split_k_is_deterministic(device, dtype, split_k, rows):
    case = make_case(device, [3, 0, rows, 40], dtype=dtype, biased=True)
    first = run_checked(case, split_k=split_k)
    for _ in range(5):
        assert torch.equal(expert_ffn(**case, split_k=split_k)[: len(first)], first)


@pytest.mark.parametrize(("hidden", "inner"), [(4104, 64), (64, 4104)])
def test_few_long_tiles(device, hidden, inner):
    """Hopper splits the long GEMM unasked, which batch invariance must not follow."""
    case = make_case(device, [9], hidden=hidden, inner=inner)
    run_checked(case)
    roomy = case | {"x": case["x"].repeat(4, 1)}
    assert torch.equal(*(run_checked(c, batch_invariant=True) for c in (case, roomy)))


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_batch_invariance(device, dtype):
    case = make_case(device, [11, 600, 40], dtype=dtype, spare_rows=5000)
    whole = run_checked(case, batch_invariant=True)
    for start, size in ((11, 1), (14, 16), (300, 64), (333, 200), (610, 1)):
        rows = slice(start, start + size)
        alone = expert_ffn(
            case["x"][rows],
            torch.tensor([size], device=device),
            case["gate_up"][1:2],
            case["down"][1:2],
            batch_invariant=True,
        )
        assert torch.equal(alone, whole[rows])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"x": c["x"][0]}, r"x must have shape \[A, H\], got \[328\]"),
        (lambda c: {"x": c["x"].double()}, "x must be torch.bfloat16 or .* got torch.float64"),
        (lambda c: {"x": c["x"][:, :24]}, r"\[A, H\] = \[A, 328\], got \[75, 24\]"),
        (lambda c: {"down": c["down"][:, :20]}, "H.* multiple of 8, got 20"),
        (lambda c: {"x": c["x"].to("meta")}, "CPU or CUDA device, got .* on meta"),
        (lambda c: {"counts": [2, 3]}, "counts must be a tensor, got list"),
        (lambda c: {"counts": c["counts"].float()}, "int32 or torch.int64, got torch.float32"),
        (lambda c: {"counts": c["counts"].to("meta")}, "counts must be on c.*, got meta"),
        (lambda c: {"counts": c["counts"][:1]}, r"counts must have shape \[L\] = \[2\], got \[1\]"),
        (
            lambda c: {n: c[n][:1].expand(1025, -1, -1) for n in ("gate_up", "down")},
            "at most 1024 experts, got 1025",
        ),
        (lambda c: {"down": c["down"][..., :12]}, "I.* multiple of 8, got 12"),
        (lambda c: {"down": c["down"].half()}, "down must be torch.bfloat16, got torch.float16"),
        (lambda c: {"down": c["down"].to("meta")}, "down must be on c.*, got meta"),
        (lambda c: {"down": c["down"].mT.contiguous().mT}, "down must be contiguous"),
        (lambda c: {"gate_up": c["gate_up"].mT}, r"gate_up must have shape \[L, 2I, H\]"),
        (lambda c: {"activation": "relu2"}, r"gate_up must have shape \[L, I, H\]"),
        (lambda c: {"activation": "tanh"}, "activation must be one of .* got 'tanh'"),
        (lambda c: {"gate_up_bias": c["x"][:2]}, r"gate_up_bias must have shape \[L, 2I\]"),
        (lambda c: {"down_bias": c["x"][0]}, r"down_bias must have shape \[L, H\]"),
        (lambda c: {"out": c["x"][1:]}, r"out must have shape \[A, H\] = \[75, 328\]"),
        (lambda c: {"x": c["x"][1:], "out": c["x"][:-1]}, "out overlaps a part of x"),
        (lambda c: {"out": c["gate_up"][0, :75]}, "out overlaps gate_up"),
        (lambda c: {"tile_order": "spiral"}, "tile_order must be one of .* got 'spiral'"),
        (lambda c: {"split_k": 0}, "split_k must be an integer from 1 to 16, got 0"),
        (lambda c: {"split_k": 2.0}, "split_k must be an integer"),
    ],
)
def test_bad_arguments(device, change, message):
    case = make_case(device, [2, 3])
    with pytest.raises(InputError, match=message):
        expert_ffn(**case | change(case))


@pytest.mark.gpu
@NEEDS_GPU
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_graph_replays_with_other_counts(dtype):
    case = make_case(torch.device("cuda"), [300, 300, 300], dtype=dtype, spare_rows=0)
    out = run_checked(case)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        expert_ffn(**case, out=out)
    for counts in ([1, 0, 2], [0, 900, 0], [0, 0, 0], [257, 31, 600]):
        case["counts"].copy_(torch.tensor(counts))
        case["x"].normal_()
        out.fill_(torch.nan)
        graph.replay()
        assert_rows_close(out[: sum(counts)], reference.expert_ffn(**case))
        assert out[sum(counts) :].isnan().all()


@pytest.mark.gpu
@NEEDS_GPU
@pytest.mark.parametrize(
    "counts", [[900, 5, 4000, 77] * 4, [3, 40, 0, 140] * 30], ids=["large", "small"]
)
def test_chained_calls_on_competing_streams(counts):
    """Each call reads what the last one wrote, while other streams take SMs away from it."""
    case = make_case(torch.device("cuda"), counts, biased=True, spare_rows=0)

    def chain(settle):
        x = case["x"].clone()
        for _ in range(30):
            expert_ffn(**case | {"x": x}, out=x)
            settle()
        return x

    case["down"] *= 0.25  # keeps the values from growing
    expected = chain(torch.cuda.synchronize)
    results, streams = [], [torch.cuda.Stream() for _ in range(3)]
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # so that the launches queue up
            results.append(chain(lambda: None))
    torch.cuda.synchronize()
    assert expected.isfinite().all() and all(torch.equal(got, expected) for got in results)


@pytest.mark.gpu
@NEEDS_GPU
def test_rows_past_32_bit_offsets():
    case = make_case(torch.device("cuda"), [300, 300], hidden=2880, inner=72, biased=True)
    expected = reference.expert_ffn(**case)
    rows = 2**31 // 2880 + 1000
    x = case["x"].new_zeros((rows, 2880))
    x[:300], x[-300:] = case["x"][:300], case["x"][300:600]
    case["counts"][0] = rows - 300
    expert_ffn(**case | {"x": x}, out=x)
    assert_rows_close(torch.cat([x[:300], x[-300:]]), expected)
