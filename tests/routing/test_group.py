import random

import pytest
import torch

from epmoe import InputError, reference
from epmoe.routing import group_by_expert, route

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
each_dtype = pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)


@pytest.fixture(autouse=True)
def poisoned_outputs():
    """In this mode torch.empty fills its result with NaN, or with the largest integer."""
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode("default")


def assert_matches_reference(results, ids, experts):
    counts, offsets, valid = reference.group_by_expert(ids.cpu(), experts)
    slots = torch.cat([valid, valid.new_full((ids.numel() - len(valid),), -1)])
    for result, expected in zip(results, (counts, offsets, slots), strict=True):
        torch.testing.assert_close(result, expected.to(ids.device), rtol=0, atol=0)


def check(ids, experts):
    assert_matches_reference(group_by_expert(ids, experts), ids, experts)


def test_worked_example(device):
    counts, offsets, slots = group_by_expert(torch.tensor([[2, 0], [-1, 2], [2, 2]]).to(device), 4)
    assert counts.tolist() == [1, 0, 4, 0]
    assert offsets.tolist() == [0, 1, 1, 5, 5]
    assert slots.tolist() == [1, 0, 3, 4, 5, -1]


@each_dtype
@pytest.mark.parametrize("experts", [1, 8, 60, 160, 256, 513, 1024])
@pytest.mark.parametrize("tokens", [0, 1, 8, 129, 2500])
def test_matches_reference(device, dtype, experts, tokens):
    torch.manual_seed(tokens)
    check(torch.randint(-1, experts, (tokens, 8), dtype=dtype).to(device), experts)


@pytest.mark.parametrize("pairs", [(1 << n) + step for n in range(8, 18) for step in (0, 1)])
def test_sizes_around_each_change_of_tiling(device, pairs):
    torch.manual_seed(pairs)
    check(torch.randint(-1, 60, (pairs, 1), dtype=torch.int32).to(device), 60)


@pytest.mark.parametrize("tokens", [128, 40960])
@pytest.mark.parametrize("only", [-1, 0, 159])
def test_every_pair_alike(device, tokens, only):
    check(torch.full((tokens, 8), only, dtype=torch.int32, device=device), 160)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_skew(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    experts, shape = draw.randint(1, 1024), (int(2 ** draw.uniform(0, 13)), draw.randint(1, 32))
    ids = (torch.rand(shape) ** draw.choice([1, 3, 20]) * experts).long()
    check(ids.masked_fill(torch.rand(shape) < draw.random(), -1).to(device), experts)


@each_dtype
@pytest.mark.parametrize("tokens", [16, 5000])
def test_ids_out_of_range_are_skipped(device, dtype, tokens):
    torch.manual_seed(0)
    limits = torch.iinfo(dtype)
    # The last two would be valid if their high bits were dropped.
    choices = [0, 3, 7, 8, 9, -1, -2, limits.max, limits.min + 3, (1 << limits.bits // 2) + 3]
    check(torch.tensor(choices, dtype=dtype)[torch.randint(10, (tokens, 8))].to(device), 8)


@each_dtype
def test_strided_and_misaligned_input(device, dtype):
    torch.manual_seed(0)
    ids = torch.randint(60, (100, 7), dtype=dtype).to(device)
    for view in (ids[1:], ids[:, 1:6], ids[::3], ids.T, ids[0].expand(50, 7), ids[:, :0]):
        check(view, 60)


@pytest.mark.parametrize("tokens", [8, 4096, 20000])
@pytest.mark.gpu
@needs_gpu
def test_graph_of_route_then_group_replays(tokens):
    torch.set_deterministic_debug_mode("default")  # no fills, so the kernels follow one another
    torch.manual_seed(0)
    logits, graph = torch.zeros(tokens, 160, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = group_by_expert(route(logits, 8)[1], 160)
    for _ in range(3):
        logits.normal_()
        graph.replay()
        assert_matches_reference(results, reference.route(logits, 8)[1], 160)


@pytest.mark.parametrize(
    ("ids", "experts", "message"),
    [
        ([[0]], 4, "ids must be a tensor, got list"),
        (torch.zeros(4).int(), 4, r"shape \[T, K\], got \[4\]"),
        (torch.zeros(2, 2), 4, "got torch.float32"),
        (torch.zeros(2, 2, device="meta").int(), 4, "on meta"),
        (torch.zeros(8).int().expand(1 << 28, 8), 4, "at most 2147483647"),
        (torch.zeros(2, 2).int(), 0, "num_experts must be an integer from 1 to 1024, got 0"),
        (torch.zeros(2, 2).int(), 1025, "got 1025"),
        (torch.zeros(2, 2).int(), 4.0, "got 4.0"),
    ],
)
def test_bad_arguments(ids, experts, message):
    with pytest.raises(InputError, match=message):
        group_by_expert(ids, experts)
