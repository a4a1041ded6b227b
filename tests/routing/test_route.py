import random
from math import inf, nan

import pytest
import torch

from epmoe import InputError, reference
from epmoe.routing import route
from epmoe.routing.scorings import SCORINGS

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Experts, top_k and options. A true "bias" stands for a random one.
MODELS = {
    "default": (160, 8, {}),
    "glm_4_5": (160, 8, dict(scoring="sigmoid", bias=True, scale=2.5)),
    "deepseek_v2": (160, 6, dict(groups=8, top_groups=3, renormalize=False, scale=16.0)),
    "deepseek_v3": (256, 8, dict(scoring="sigmoid", bias=True, groups=8, top_groups=4, scale=2.5)),
    "deepseek_v4": (256, 6, dict(scoring="sqrt_softplus", bias=True, scale=1.5)),
    "unbounded": (40, 9, dict(scoring="sqrt_softplus", renormalize=False, groups=4, top_groups=2)),
    "kimi_k2": (384, 8, dict(scoring="sigmoid", bias=True, groups=1, top_groups=1, scale=2.827)),
    "olmoe": (64, 8, dict(renormalize=False)),
    "mixtral": (8, 2, {}),
    "one_expert": (1, 1, {}),
    "every_expert": (22, 22, dict(scoring="sigmoid", renormalize=False)),
    "biased_softmax": (60, 16, dict(bias=True)),
    "largest": (1024, 32, {}),
    "odd_groups": (105, 21, dict(bias=True, groups=5, top_groups=1)),
    "many_groups": (240, 7, dict(scoring="sigmoid", bias=True, groups=40, top_groups=3)),
    "groups_of_one": (48, 4, dict(scoring="sigmoid", bias=True, groups=48, top_groups=4)),
}
each_model = pytest.mark.parametrize("model", MODELS)


@pytest.fixture(autouse=True)
def poisoned_outputs():
    """In this mode torch.empty fills its result with NaN, or with the largest integer."""
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode("default")


def model_case(model, device):
    torch.manual_seed(0)
    experts, top_k, options = MODELS[model]
    if options.get("bias"):
        options = {**options, "bias": (torch.randn(experts) / 10).to(device)}
    return experts, top_k, options


def assert_matches_reference(logits, top_k, **options):
    weights, ids = route(logits, top_k, **options)
    assert weights.device == ids.device == logits.device
    assert weights.is_contiguous() and ids.is_contiguous()
    on_cpu = {name: v.cpu() if torch.is_tensor(v) else v for name, v in options.items()}
    expected_weights, expected_ids = reference.route(logits.cpu(), top_k, **on_cpu)
    torch.testing.assert_close(ids.cpu(), expected_ids, rtol=0, atol=0)
    tolerance = 1e-6 * abs(options.get("scale", 1.0))
    size = (expected_weights / options.get("scale", 1.0)).clamp(min=1)  # of a score above 1
    torch.testing.assert_close(
        weights.cpu() / size, expected_weights / size, rtol=0, atol=tolerance
    )


def with_special_values(logits):
    """Each row is NaN or infinite in a share of its places that grows from none to all."""
    special = torch.tensor([nan, -nan, -inf, inf])
    kinds = torch.randint(1, 5, (len(logits), 1))
    replaced = torch.rand(logits.shape) < torch.linspace(0, 1.2, len(logits))[:, None]
    return torch.where(replaced, special[torch.randint(12, logits.shape) % kinds], logits)


@each_model
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_reference(device, model, dtype):
    experts, top_k, options = model_case(model, device)
    assert_matches_reference((2 * torch.randn(67, experts)).to(device, dtype), top_k, **options)


@each_model
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_and_infinity(device, model, dtype):
    experts, top_k, options = model_case(model, device)
    logits = with_special_values(torch.randn(60, experts))
    logits[1], logits[2], logits[3], logits[4, -1] = nan, -inf, inf, inf
    assert_matches_reference(logits.to(device, dtype), top_k, **options)


@each_model
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_lower_id_wins_a_tie(device, model, dtype):
    experts, top_k, options = model_case(model, device)
    if "bias" in options:
        options["bias"] = torch.zeros_like(options["bias"])
    levels = torch.tensor([-1.0, -0.0, 0.0, -3.0, 1.0])
    logits = levels[torch.randint(60, (40, experts)) % torch.randint(1, 6, (40, 1))]
    assert_matches_reference(logits.to(device, dtype), top_k, **options)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_options(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    groups = draw.choice([1, 1, 2, 3, 8, 17, 33])
    size, top_groups = draw.randint(1, 1024 // groups), draw.randint(1, groups)
    bias = (torch.randn(groups * size) / 4).to(device, draw.choice(DTYPES))
    assert_matches_reference(
        with_special_values(3 * torch.randn(9, groups * size)).to(device, draw.choice(DTYPES)),
        draw.randint(1, min(32, size * top_groups)),
        scoring=draw.choice(list(SCORINGS)),
        renormalize=draw.random() < 0.5,
        bias=draw.choice([None, bias]),
        groups=groups,
        top_groups=top_groups,
        scale=draw.choice([1, -0.5, 2.5]),
    )


def test_worked_example(device):
    logits = torch.tensor([[1.0, 4.0, 3.0, 4.0], [nan, inf, 0.0, inf], [nan, -inf, -inf, nan]])
    weights, ids = route(logits.to(device), 3)
    assert ids.tolist() == [[1, 3, 2], [1, 3, 2], [1, 2, 0]]
    expected = [0.4223188, 0.4223188, 0.1553624, 0.5, 0.5, 0, 0, 0, 0]
    assert weights.flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_sqrt_softplus_worked_example(device):
    rows = [[0.0, 25.0, 100.0, -1.0], [nan, inf, 0.0, inf], [nan, -inf, -inf, nan]]
    options = dict(scoring="sqrt_softplus", bias=torch.tensor([9.0, 0, -6, 0], device=device))
    weights, ids = route(torch.tensor(rows, device=device), 3, scale=1.5, **options)
    assert ids.tolist() == [[0, 1, 2], [1, 3, 2], [1, 2, 0]]
    expected = [1.5 * score / 15.8325546 for score in (0.8325546, 5, 10)] + [0.75, 0.75, 0, 0, 0, 0]
    assert weights.flatten().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("renormalize", [False, True])
def test_sqrt_softplus_over_the_whole_range(device, renormalize):
    logits = torch.arange(-170.0, 130.0, 0.25).view(-1, 8)
    logits[-2:, 0] = torch.tensor([3e38, inf])
    for scale in (1.0, -3e38):
        options = dict(scoring="sqrt_softplus", renormalize=renormalize, scale=scale)
        assert_matches_reference(logits.to(device), 4, **options)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_logits_keep_their_order_where_scores_cannot(device, scoring):
    after_one = torch.tensor(1.0).nextafter(torch.tensor(2.0)).item()
    rows = [[-900, -500, 0, -700], [50, 70, 60, 80], [1, after_one, 1e-45, 0], [-3e38, 3e38, 0, 1]]
    logits = torch.tensor(rows, device=device)
    ids = route(logits, 3, scoring=scoring)[1]
    assert ids.tolist() == [[2, 1, 3], [3, 1, 2], [1, 0, 2], [1, 3, 2]]
    assert_matches_reference(logits, 3, scoring=scoring)


@pytest.mark.parametrize("model", ["deepseek_v3", "deepseek_v4", "odd_groups", "biased_softmax"])
def test_bias_that_is_not_finite(device, model):
    experts, top_k, options = model_case(model, device)
    options["bias"][:3] = torch.tensor([inf, nan, -inf])
    options["bias"][-40:] = nan
    logits = with_special_values(torch.randn(30, experts))
    assert_matches_reference(logits.to(device), top_k, **options)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_strided_and_misaligned_input(device, dtype):
    experts, top_k, options = model_case("deepseek_v3", device)
    wide = torch.randn(experts, 2 * experts, dtype=dtype).to(device)
    views = [wide[:9, skip : skip + experts] for skip in (0, 1, 2, 4)]
    views += [wide[:9, ::2], wide.T[:9], wide[0, :experts].expand(9, -1)]
    views += [wide.flatten()[: 9 * (experts + 1)].view(9, -1)[:, :experts]]
    for logits in views:
        assert_matches_reference(logits, top_k, **options)
    biases = (torch.randn(2 * experts) / 10).to(device)
    for bias in (biases[1 : experts + 1], biases[::2]):
        assert_matches_reference(views[0], top_k, **{**options, "bias": bias})


@pytest.mark.parametrize("model", ["default", "deepseek_v3"])
@pytest.mark.parametrize("tokens", [0, 1, 5, 4099])
def test_source_rows_at_any_batch_size(device, model, tokens):
    experts, top_k, options = model_case(model, device)
    logits = torch.randn(tokens, experts).to(device)
    weights, ids, rows = route(logits, top_k, return_source_rows=True, **options)
    assert weights.shape == ids.shape == rows.shape == (tokens, top_k)
    assert rows.dtype == torch.int32 and rows.device == logits.device
    assert rows.tolist() == [[k * tokens + t for k in range(top_k)] for t in range(tokens)]
    assert torch.equal(ids[-3:], route(logits[-3:], top_k, **options)[1])


@pytest.mark.parametrize(("model", "tokens"), [("mixtral", 40961), ("largest", 1500)])
def test_long_batch(device, model, tokens):
    experts, top_k, _ = model_case(model, device)
    assert_matches_reference(torch.randn(tokens, experts).to(device), top_k)


@each_model
def test_a_token_does_not_depend_on_its_batch(device, model):
    experts, top_k, options = model_case(model, device)
    logits = torch.randn(37, experts).to(device)
    alone = zip(*(route(row[None], top_k, **options) for row in logits), strict=True)
    for together, parts in zip(route(logits, top_k, **options), alone, strict=True):
        assert torch.equal(together, torch.cat(parts))


def test_weights_do_not_depend_on_alignment(device):
    torch.manual_seed(0)
    shifted = torch.randn(50, 257).to(device)[:, 1:]
    weights = [route(x, 8, renormalize=False)[0] for x in (shifted, shifted.contiguous())]
    assert torch.equal(*weights)


def test_inputs_are_left_alone_and_no_gradient_flows(device):
    experts, top_k, options = model_case("deepseek_v3", device)
    logits = with_special_values(torch.randn(9, experts)).to(device)
    before = logits.clone()
    options["bias"].requires_grad_()
    assert not route(logits.requires_grad_(), top_k, **options)[0].requires_grad
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("model", ["default", "deepseek_v3"])
@pytest.mark.gpu
@needs_gpu
def test_graph_replays_with_new_logits(model):
    experts, top_k, options = model_case(model, "cuda")
    source, graph = torch.zeros(300, experts, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        weights, ids = route(source * 2, top_k, **options)
    for _ in range(3):
        source.normal_()
        graph.replay()
        expected_weights, expected_ids = route(source * 2, top_k, **options)
        assert torch.equal(weights, expected_weights) and torch.equal(ids, expected_ids)


@pytest.mark.gpu
@needs_gpu
def test_bias_on_another_device():
    with pytest.raises(InputError, match="bias must be on cuda.*, got cpu"):
        route(torch.zeros(2, 8, device="cuda"), 2, bias=torch.zeros(8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(logits=[[0.0]]), "logits must be a tensor, got list"),
        (dict(logits=torch.zeros(8)), r"shape \[T, E\], got \[8\]"),
        (dict(logits=torch.zeros(2, 8).double()), "got torch.float64"),
        (dict(logits=torch.zeros(2, 8, device="meta")), "on meta"),
        (dict(logits=torch.zeros(2, 8).to_sparse()), "must be dense"),
        (dict(logits=torch.zeros(2, 0)), "1 to 1024 experts, got 0"),
        (dict(logits=torch.zeros(2, 1025)), "1 to 1024 experts, got 1025"),
        (dict(logits=torch.zeros(8).expand(1 << 30, 8)), "at most 2147483647"),
        (dict(top_k=0), "top_k must be an integer from 1 to 32, got 0"),
        (dict(top_k=33), "got 33"),
        (dict(top_k=2.0), "got 2.0"),
        (dict(top_k=True), "got True"),
        (dict(top_k=torch.tensor(2)), "got tensor"),
        (dict(top_k=9), "top_k=9 is above the 8 eligible"),
        (dict(top_k=5, groups=4, top_groups=2), "top_k=5 is above the 4 eligible"),
        (dict(scoring="relu"), "got 'relu'"),
        (dict(scoring=["softmax"]), r"one of .*'sqrt_softplus'.*got \['softmax'\]"),
        (dict(renormalize="no"), "renormalize must be True or False"),
        (dict(return_source_rows=None), "return_source_rows must be True or False"),
        (dict(bias=0.5), "bias must be a tensor"),
        (dict(bias=torch.zeros(7)), r"shape \[E\] = \[8\], got \[7\]"),
        (dict(bias=torch.zeros(8).int()), "got torch.int32"),
        (dict(groups=2), "go together"),
        (dict(top_groups=2), "go together"),
        (dict(groups=3, top_groups=1), "groups=3 must divide the 8 experts"),
        (dict(groups=0, top_groups=1), "groups must be an integer from 1 to 8, got 0"),
        (dict(groups=2, top_groups=3), "top_groups must be an integer from 1 to 2, got 3"),
        (dict(scale=nan), "got nan"),
        (dict(scale=1e39), "finite in fp32"),
        (dict(scale="2"), "got '2'"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(InputError, match=message):
        route(**{"logits": torch.zeros(2, 8), "top_k": 2, **change})
