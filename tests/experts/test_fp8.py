"""FP8 experts against the float64 reference: `expert_ffn` on every device, and in the layer."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import on_ranks
from harness.bounds import FP8, assert_rows_within_rounding, fp8_reference
from harness.quantized import decoded_weights
from layer.test_layer import Model, draw, make_config, tokens

import epmoe
from epmoe import InputError, expert_ffn, reference
from epmoe.activations import ACTIVATIONS
from epmoe.experts.problem import TILE_ORDERS
from experts.test_ffn import NEEDS_GPU, TOLERANCE, make_case, run_guarded


def quantize_blocks(weights, matrices=1):
    """Codes and scales of weights `[..., rows, width]` that stack `matrices` along their rows."""
    parts = weights.float().unflatten(-2, (matrices, weights.shape[-2] // matrices))
    rows, width = parts.shape[-2:]
    padded = F.pad(parts, (0, -width % 128, 0, -rows % 128))
    blocks = padded.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    codes = (blocks / scales).flatten(-2).flatten(-3, -2)[..., :rows, :width].flatten(-3, -2)
    return codes.clamp(-448, 448).to(FP8).contiguous(), scales[..., 0, :, 0].flatten(-3, -2)


def quantize_weights(gate_up, down):
    """Arguments of `Experts`. The scales are then spread, so that a wrong one shows."""
    gate_up, first = quantize_blocks(gate_up, gate_up.shape[1] // down.shape[2])
    down, second = quantize_blocks(down)
    generator = torch.Generator().manual_seed(0)
    for scales in (first, second):
        scales *= 2 ** (2 * torch.rand(scales.shape, generator=generator) - 1).to(scales.device)
    return {"gate_up": gate_up, "down": down, "gate_up_scales": first, "down_scales": second}


def make_fp8_case(device, counts, *, quantized=True, hidden=336, inner=208, **options):
    """As `make_case`. By default both sizes end in a short block."""
    case = make_case(device, counts, hidden=hidden, inner=inner, **options)
    case |= quantize_weights(case["gate_up"], case["down"])
    case["x"][:, :128] *= 0.25
    if quantized:
        case["x"], case["scales"] = reference.quantize(case["x"], "fp8")
    return case


def run_checked(case, function=expert_ffn, dtype=torch.bfloat16, **options):
    function = partial(function, **options)
    got = run_guarded(case, function, dtype)
    assert_rows_within_rounding(got, fp8_reference(case, dtype, function), fp8=True)
    return got


def test_with_no_sum_near_a_tie_the_two_references_agree():
    case = make_fp8_case(torch.device("cpu"), [7, 0, 30], dtype=torch.float32, biased=True)
    got = fp8_reference(case, torch.float32, partial(expert_ffn, batch_invariant=True))
    assert_rows_within_rounding(got.float(), reference.expert_ffn(**case), fp8=True)


@pytest.mark.parametrize("name", ["scales", "gate_up_scales", "down_scales"])
def test_one_scale_that_is_two_percent_off_is_noticed(name):
    def miscaled(**given):
        given[name] = given[name].clone()
        given[name].view(-1)[1 if name == "scales" else 4] *= 1.02
        return expert_ffn(**given)

    case = make_fp8_case(torch.device("cpu"), [70, 9], dtype=torch.float16)
    run_checked(case, dtype=torch.float16)
    with pytest.raises(AssertionError, match="are wrong"):
        run_checked(case, miscaled, torch.float16)


def test_the_reference_is_near_the_experts_before_quantisation():
    plain = make_case(torch.device("cpu"), [40, 40], hidden=336, inner=208, dtype=torch.float32)
    plain["gate_up"][:, 208:336, 128:256] *= 8  # the first blocks of up, not the gate's last
    plain["down"][:, 256:, :128] *= 8
    (gate_up, first), (down, second) = (
        quantize_blocks(plain["gate_up"], 2),
        quantize_blocks(plain["down"]),
    )
    weights = {"gate_up": gate_up, "down": down, "gate_up_scales": first, "down_scales": second}
    expected = reference.expert_ffn(**plain)
    error = (reference.expert_ffn(**plain | weights) - expected).norm() / expected.norm()
    assert 0.02 < error < 0.08


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_with_biases(device, activation, dtype):
    case = make_fp8_case(device, [5, 0, 300, 40], dtype=dtype, activation=activation, biased=True)
    run_checked(case, dtype=dtype)


@pytest.mark.parametrize(("hidden", "inner"), [(16, 16), (128, 384), (2880, 80), (1024, 512)])
@pytest.mark.parametrize("counts", [[0, 1, 15, 17], [63, 64, 0, 65, 257], [0, 0], []], ids=str)
def test_sizes_and_counts(device, hidden, inner, counts):
    run_checked(make_fp8_case(device, counts, hidden=hidden, inner=inner))


def test_tile_orders_give_the_same_bits(device):
    case = make_fp8_case(device, [700, 1, 90])
    first, *others = (run_checked(case, tile_order=order) for order in TILE_ORDERS)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("invariant", [False, True])
def test_plain_rows_are_quantised_as_dispatch_would(device, invariant):
    plain = make_fp8_case(device, [9, 70], quantized=False)
    plain["x"][3] = 0
    rows, scales = reference.quantize(plain["x"], "fp8")
    options = {"batch_invariant": invariant}
    expected = run_checked(plain | {"x": rows, "scales": scales}, **options)
    assert not expected[3].any()
    new = expert_ffn(**plain | {"x": rows, "scales": scales}, **options)
    assert new.dtype == torch.bfloat16 and torch.equal(new[:79], expected)
    assert torch.equal(expert_ffn(**plain, out=plain["x"], **options)[:79], expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_row_stays_nan_and_alone(device, value):
    case = make_fp8_case(device, [9, 9], quantized=False)
    clean = run_checked(case)
    case["x"][8, 5] = value
    got, others = expert_ffn(**case), [row for row in range(18) if row != 8]
    assert got[8].isnan().all() and torch.equal(got[others], clean[others])


def test_batch_invariance(device):
    case = make_fp8_case(device, [11, 300, 40], spare_rows=900)
    whole = run_checked(case, batch_invariant=True)
    weights = {name: case[name][1:2] for name in case if name.startswith(("gate_up", "down"))}
    for start, size in ((11, 1), (14, 16), (100, 70)):
        rows, counts = slice(start, start + size), torch.tensor([size], device=device)
        alone = expert_ffn(
            case["x"][rows], counts, scales=case["scales"][rows], **weights, batch_invariant=True
        )
        assert torch.equal(alone, whole[rows])


def widened(case):
    return {name: case[name].bfloat16() for name in ("x", "gate_up", "down")}


def half_of(storage):
    return {"out": storage, "x": storage.view(FP8).flatten()[: storage.numel()].view_as(storage)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"scales": None}, "x is torch.float8_e4m3fn, so scales must be given"),
        (lambda c: {"down_scales": None}, "down is .*, so down_scales must be given"),
        (lambda c: {"x": c["x"].bfloat16()}, "scales were given, but x is torch.bfloat16"),
        (lambda c: widened(c) | {"scales": None}, "gate_up_scales were given, but gate_up is"),
        (
            lambda c: widened(c) | {"x": c["x"], "gate_up_scales": None, "down_scales": None},
            "x is torch.float8_e4m3fn, which torch.bfloat16 weights cannot",
        ),
        (lambda c: {"gate_up": c["gate_up"].half()}, "gate_up must be torch.float8_e4m3fn, got"),
        (lambda c: {"x": c["x"].view(torch.float8_e5m2)}, "got torch.float8_e5m2"),
        (lambda c: {"down": c["down"][..., :200]}, "I.* multiple of 16, got 200"),
        (lambda c: {"scales": c["scales"][:, :1]}, r"\[A, ceil\(H/128\)\] = \[75, 3\]"),
        (lambda c: {"scales": c["scales"].mT.contiguous().mT}, "scales must be contiguous"),
        (lambda c: {"scales": 1.0}, "scales must be a tensor, got float"),
        (lambda c: {"gate_up_scales": c["down_scales"]}, r"= \[2, 4, 3\], got \[2, 3, 2\]"),
        (lambda c: {"down_scales": c["down_scales"].half()}, "down_scales must be torch.float32"),
        (lambda c: {"down_bias": c["x"][:2].half()}, "down_bias must be torch.bfloat16"),
        (lambda c: {"out": c["x"]}, "out must be torch.bfloat16 or .* got torch.float8"),
        (lambda c: half_of(c["x"].bfloat16()), "out overlaps a part of x"),
        (lambda c: {"split_k": 2}, "with FP8 weights split_k must be 1 or None, got 2"),
    ],
)
def test_bad_arguments(change, message):
    case = make_fp8_case(torch.device("cpu"), [2, 3])
    with pytest.raises(InputError, match=message):
        expert_ffn(**case | change(case))


@pytest.mark.gpu
@NEEDS_GPU
def test_graph_replays_with_other_counts():
    case = make_fp8_case(torch.device("cuda"), [300, 300, 300], quantized=False, spare_rows=0)
    out = run_checked(case)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        expert_ffn(**case, out=out)
    for counts in ([1, 0, 20], [0, 900, 0], [257, 31, 600]):
        case["counts"].copy_(torch.tensor(counts))
        case["x"].normal_()
        out.fill_(torch.nan)
        graph.replay()
        assert_rows_within_rounding(out[: sum(counts)], fp8_reference(case, out.dtype), fp8=True)
        assert out[sum(counts) :].isnan().all()


class ModelOfAnyForm(Model):
    """Any activation, perhaps with biases, perhaps in FP8 or in a `decoded` format."""

    def __init__(
        self, config, device, fp8, inner, activation="swiglu", biased=False, decoded=None, **options
    ):
        super().__init__(config, device, inner=inner, **options)
        gate_up = self.gate_up[:, :inner].contiguous() if activation == "relu2" else self.gate_up
        self.activation, self.weights = activation, {"gate_up": gate_up, "down": self.down}
        self.fp8 = fp8
        if decoded:
            shapes, random = (gate_up.shape, self.down.shape), torch.Generator(device)
            self.weights, _ = decoded_weights(decoded, *shapes, config.dtype, random.manual_seed(0))
        elif fp8:
            self.weights = quantize_weights(**self.weights)
        for name in ("gate_up", "down") if biased else ():
            shape = self.weights[name].shape[:2]
            self.weights[f"{name}_bias"] = draw(config, device, 5, *shape, spread=0.5)

    def of(self, experts):
        index = torch.tensor(list(experts), dtype=torch.int64, device=self.down.device)
        chosen = {name: tensor.index_select(0, index) for name, tensor in self.weights.items()}
        return chosen | {"activation": self.activation}

    def parts(self, exchange):
        config, shared = self.config, None
        if config.shared_experts and not config.shared_ranks:
            local = range(config.num_experts, len(self.down))
            shared = epmoe.SharedExperts(**self.of(local), gate=self.gate)
        experts = epmoe.Experts(**self.of(exchange.local_experts))
        return {"router": epmoe.Router(self.router), "experts": experts, "shared": shared}

    def route(self, x):
        return reference.route(x.double() @ self.router.double().T, self.config.top_k)

    def expected(self, x):
        config, (weights, ids) = self.config, self.route(x)
        shares = torch.zeros(len(x), len(self.down), dtype=torch.float64, device=x.device)
        shares.scatter_(1, ids.long(), weights.double())
        gates = 1 if self.gate is None else (x.double() @ self.gate.double().T).sigmoid()
        shares[:, config.num_experts :] = gates
        expert, token = shares.T.nonzero().unbind(1)
        used, counts = expert.unique_consecutive(return_counts=True)
        case = {"x": x[token], "counts": counts.int(), **self.of(used.tolist())}
        rows = fp8_reference(case, x.dtype) if self.fp8 else reference.expert_ffn(**case)
        out = torch.zeros_like(x, dtype=torch.float64)
        return out.index_add_(0, token, rows * shares[token, expert, None])

    def assert_matches(self, out, x):
        assert out.shape == x.shape and out.dtype == x.dtype
        if len(x):
            assert_rows_within_rounding(out, self.expected(x), fp8=self.fp8)


class Fp8Model(ModelOfAnyForm):
    def __init__(self, config, device):
        super().__init__(config, device, fp8=True, inner=144)


@pytest.mark.parametrize("fp8", [False, True])
def test_one_row_of_a_layer_that_is_two_percent_off_is_noticed(fp8):
    model = ModelOfAnyForm(make_config(shared_experts=1), "cpu", fp8, inner=144, gated=True)
    x = draw(model.config, "cpu", 9, 8, model.config.hidden)
    with epmoe.Exchange(model.config, device="cpu") as exchange:
        out = model.layer(exchange)(x)
    model.assert_matches(out, x)
    out[5] *= 1.02
    with pytest.raises(AssertionError, match=r"1 of \[8\] rows are wrong.*\n\[5\]"):
        model.assert_matches(out, x)


@on_ranks(4)
@pytest.mark.parametrize(
    "changes",
    [
        {"shared_experts": 2},
        {"shared_experts": 1, "shared_ranks": 1, "dtype": torch.float32},
        {"num_experts": 3, "top_k": 2, "combine": "reduced", "dtype": torch.float16},
    ],
    ids=["local_shared", "shared_rank", "a_rank_without_experts"],
)
def test_the_layer_gives_the_same_bits_with_and_without_fp8_dispatch(rank, changes):
    outputs = []
    for quantize in ("fp8", None):
        config = make_config(**changes, quantize=quantize)
        model, x = Fp8Model(config, rank.device), tokens(rank, config, [19, 0, 8, 5][rank.index])
        with rank.exchange(config) as exchange:
            outputs.append(model.layer(exchange)(x))
            exchange.check()
    model.assert_matches(outputs[0], x)
    assert torch.equal(*outputs)


def invariant_outputs(rank):
    config = make_config(quantize="fp8", shared_experts=1, max_tokens=32)
    model, outputs = Fp8Model(config, rank.device), []
    probe = torch.linspace(-2, 2, 3 * config.hidden).view(3, -1).to(rank.device, config.dtype)
    with rank.exchange(config) as exchange:
        layer = model.layer(exchange, batch_invariant=True)
        for count, start in ((3, 0), (40, 30)):
            x = tokens(rank, config, count)
            x[start : start + 3] = probe
            outputs.append(layer(x)[start : start + 3])
    model.assert_matches(outputs[0], probe)
    return [out.float().cpu().numpy().tobytes() for out in outputs]


def test_the_layer_is_batch_invariant(ranks, device):
    worlds = [ranks.run(invariant_outputs, world=world, device=device) for world in (1, 4)]
    assert len({out for world in worlds for of_rank in world for out in of_rank}) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"down_scales": None}, "float8_e4m3fn, so down_scales must be given"),
        (
            lambda w: {"gate_up_scales": w["down_scales"]},
            r"2\*ceil\(I/128\), ceil\(H/128\)\] = \[13, 4, 2\]",
        ),
        (lambda w: {"gate_up": w["gate_up"].half()}, "gate_up must be .*float8_e4m3fn"),
        (lambda w: {"down": w["down"].half()}, "gate_up must be .* got torch.float8_e4m3fn"),
        (lambda w: {n: w[n].half() for n in ("gate_up", "down")}, "gate_up_scales were given"),
        (lambda w: {"down": w["down"][:, :136]}, "H.* multiple of 16, got 136"),
    ],
)
def test_experts_that_do_not_fit_are_refused(change, message):
    weights = Fp8Model(make_config(), "cpu").weights
    with pytest.raises(epmoe.ConfigError, match=message):
        epmoe.Experts(**weights | change(weights))
