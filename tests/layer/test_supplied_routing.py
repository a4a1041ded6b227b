"""`layer(x, ids=, weights=)`, and a layer with no router."""

import itertools

import pytest
import torch
from harness import on_ranks
from harness.bounds import assert_rows_within_rounding
from harness.rounds import assert_same_bits

import epmoe
from epmoe import reference
from epmoe.config import FLOAT_DTYPES
from epmoe.layer import ServerRouter
from layer.test_fused import NEEDS_HOPPER, launches
from layer.test_layer import Model, make_config, tokens

DTYPES = list(itertools.product((torch.int32, torch.int64), FLOAT_DTYPES))
TRANSPORTS = ("host", "gloo", "symm_mem")


def routing(config, count, device, seed=0):
    """Distinct ids with some of -1, and weights that every float dtype holds exactly."""
    random = torch.Generator().manual_seed(seed)
    ids = torch.rand(count, config.num_experts, generator=random).topk(config.top_k).indices
    ids[torch.rand(ids.shape, generator=random) < 0.15] = -1
    weights = torch.randint(1, 64, ids.shape, generator=random) / 64
    return ids.to(device), weights.to(device)


def without_router(model, exchange, **options):
    return epmoe.MoELayer(exchange, **model.parts(exchange) | {"router": None}, **options)


@on_ranks(1, 4, transports=TRANSPORTS)
@pytest.mark.parametrize("fused", [None, False])
def test_every_dtype_of_ids_and_weights_gives_the_reference(rank, fused):
    config = make_config()
    model, x = Model(config, rank.device), tokens(rank, config, [21, 0, 8, 3][rank.index])
    ids, weights = routing(config, len(x), rank.device, rank.index)
    with rank.exchange(config) as exchange:
        layer = without_router(model, exchange, fused=fused)
        first, *others = (layer(x, ids=ids.to(i), weights=weights.to(w)) for i, w in DTYPES)
        exchange.check()
        load = ids[ids >= 0].bincount(minlength=config.num_experts)
        assert torch.equal(exchange.expert_load, len(DTYPES) * load)
    expected = reference.layer(x, ids, weights, model.gate_up, model.down)
    assert_rows_within_rounding(first, expected, fp8=False)
    for out in others:
        assert_same_bits("out", out, first)


@on_ranks(1, 4, transports=("host", "symm_mem"))
def test_it_takes_the_routers_place_with_any_leading_axes(rank):
    config = make_config(shared_experts=1)
    model, x = Model(config, rank.device, gated=True), tokens(rank, config, 12)
    active = x[:, 0] > -0.5
    with rank.exchange(config) as exchange:
        layer = model.layer(exchange)
        expected = layer(x, active=active)
        weights, ids = layer.router(x, config.top_k)
        layer.router.weight.fill_(torch.nan)
        given = {"ids": ids, "weights": weights.clone().requires_grad_(), "active": active}
        given = {name: value.unflatten(0, (3, 4)) for name, value in given.items()}
        out = layer(x.view(3, 4, -1), **given)
        assert not out.requires_grad
        assert_same_bits("out", out.flatten(0, 1), expected)
        assert "router.weight" not in without_router(model, exchange).state_dict()
        exchange.check()


@on_ranks(1, 4, transports=("host", "symm_mem"))
@pytest.mark.parametrize("fused", [None, False])
def test_a_bad_id_spoils_only_its_pair_and_is_reported_once(rank, fused):
    config = make_config()
    model, x = Model(config, rank.device), tokens(rank, config, 8)
    ids, weights = routing(config, 8, rank.device)
    ids[5, 1] = -1
    with rank.exchange(config) as exchange:
        layer = without_router(model, exchange, fused=fused)
        expected = layer(x, ids=ids, weights=weights)
        for bad in (13, -2, 2**32 + 1):
            ids[5, 1] = bad
            assert_same_bits("out", layer(x, ids=ids, weights=weights), expected)
            with pytest.raises(epmoe.InputError, match=rf"ids\[5, 1\] = {bad} is outside"):
                exchange.check()
        layer(x, ids=ids, weights=weights, active=ids < 13)
        exchange.check()


def test_routing_that_does_not_fit_is_refused():
    config = make_config()
    model, x = Model(config, "cpu"), torch.ones(5, config.hidden, dtype=config.dtype)
    ids, weights = routing(config, 5, "cpu")
    with epmoe.Exchange(config, device="cpu") as exchange:
        layer = without_router(model, exchange)
        for message, given in [
            ("has no router, so every call needs ids=", {}),
            ("come together, got only ids", {"ids": ids}),
            ("come together, got only weights", {"weights": weights}),
            (r"ids must have shape \[5, 3\], got \[4, 3\]", {"ids": ids[1:], "weights": weights}),
            ("ids must be torch.int32 or", {"ids": weights, "weights": weights}),
            ("weights must be .* got torch.float64", {"ids": ids, "weights": weights.double()}),
            ("weights must be on cpu, got meta", {"ids": ids, "weights": weights.to("meta")}),
        ]:
            with pytest.raises(epmoe.InputError, match=message):
                layer(x, **given)


def test_torch_compile_takes_it(device):
    torch.compiler.reset()
    config = make_config()
    model, (ids, weights) = Model(config, device), routing(config, 5, device)
    x = model.router[:5]
    with epmoe.Exchange(config, device=device) as exchange:
        layer = without_router(model, exchange)
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        given = {"ids": ids, "weights": weights}
        assert_same_bits("out", compiled(x, **given), layer(x, **given))


@NEEDS_HOPPER
@on_ranks(1, 4, transports=["symm_mem"])
def test_no_dtype_costs_a_launch(rank):
    config = make_config()
    x, (ids, weights) = tokens(rank, config, 8), routing(config, 8, rank.device)
    with rank.exchange(config) as exchange:
        layer = without_router(Model(config, rank.device), exchange)
        for i, w in DTYPES:
            given = {"ids": ids.to(i), "weights": weights.to(w)}
            # The experts; among several ranks, dispatch and combine too.
            assert launches(lambda given=given: layer(x, **given)) == 1 + 2 * (rank.size > 1)
        exchange.check()


@pytest.mark.parametrize("count", [5, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_servers_router_chooses_by_rounded_logits(device, dtype, count):
    weight = torch.zeros(16, 64, dtype=dtype, device=device)
    weight[:, 0], weight[:, 1] = 1, torch.arange(16) * 2**-16  # lost in the rounding
    weight[9, 2] = 0.5
    x = torch.ones(count, 64, dtype=dtype, device=device)
    assert epmoe.Router(weight)(x, 3)[1].tolist() == [[9, 15, 14]] * count
    weights, ids = ServerRouter(weight)(x, 3)
    expected = reference.route((x.double() @ weight.double().T).to(dtype), 3)
    assert ids.tolist() == expected[1].tolist() == [[9, 0, 1]] * count
    torch.testing.assert_close(weights, expected[0])
