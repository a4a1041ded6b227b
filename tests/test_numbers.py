"""NumPy's numbers serve wherever Python's do, and never overflow in their own width."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from harness import on_ranks
from layer.test_layer import Model, draw, make_config, tokens

import epmoe
from epmoe import reference

KINDS = [np.uint8, np.int16, np.int32, np.uint64]


def test_a_config_holds_plain_ints():
    shape = {"num_experts": 1024, "top_k": 32, "hidden": 1 << 17, "max_tokens": 1 << 20}
    plain = make_config(**shape, placement=[range(512), range(512, 1024)])
    config = make_config(
        **{name: np.int32(value) for name, value in shape.items()},
        placement=np.arange(1024, dtype=np.int16).reshape(2, -1),
    )
    assert repr(asdict(config)) == repr(asdict(plain))
    assert epmoe.window_bytes(config, np.int8(2)) == epmoe.window_bytes(plain, 2) > 1 << 40


@pytest.mark.parametrize("value", [np.float32(4), np.array([4, 4]), torch.tensor(4.0), np.True_])
def test_what_is_no_integer_is_refused_by_name(value):
    with pytest.raises(epmoe.ConfigError, match="top_k must be an integer"):
        make_config(top_k=value)
    with pytest.raises(epmoe.InputError, match="top_k must be an integer"):
        epmoe.route(torch.zeros(1, 8), value)


@pytest.mark.filterwarnings("error")  # NumPy only warns of an overflow
@pytest.mark.parametrize("kind", KINDS)
def test_routing_and_planning(device, kind):
    logits = torch.randn(300, 240, generator=torch.Generator().manual_seed(0)).to(device)
    options = {"groups": kind(8), "top_groups": kind(4), "scale": np.float16(2.5)}
    weights, ids = epmoe.route(logits, kind(8), **options)
    expected = reference.route(logits, 8, groups=8, top_groups=4, scale=2.5)
    torch.testing.assert_close((weights, ids), expected)
    grouped = epmoe.group_by_expert(ids, kind(255))
    torch.testing.assert_close(grouped, reference.group_by_expert(ids, 255))
    load = np.arange(200, dtype=kind)
    plan = epmoe.plan_placement(load, kind(8), spare_slots=kind(200))
    assert plan == epmoe.plan_placement(range(200), 8, spare_slots=200)


@pytest.mark.parametrize("scale", [np.float32("inf"), np.float64(1e39), 10**400, np.True_])
def test_a_scale_outside_fp32_is_refused(scale):
    with pytest.raises(epmoe.InputError, match="finite in fp32"):
        epmoe.route(torch.zeros(1, 8), 2, scale=scale)


@on_ranks(4)
def test_a_layer(rank):
    config = make_config(num_experts=np.int8(12), max_tokens=np.int8(8))
    plain = {"groups": 3, "top_groups": 2, "scale": 2.5}
    model = Model(config, rank.device, groups=np.int8(3), top_groups=np.int8(2), scale=np.half(2.5))
    with rank.exchange(config) as exchange:
        layer, x = model.layer(exchange), tokens(rank, config, 9 * rank.index)
        model.options = plain
        model.assert_matches(layer(x, rounds=KINDS[rank.index](4)), x)
        exchange.check()


def test_a_compiled_layer():
    config = make_config()
    model, x = Model(config, "cpu"), draw(config, "cpu", 9, 12, config.hidden)
    with epmoe.Exchange(config, device="cpu") as exchange:
        layer = torch.compile(model.layer(exchange), fullgraph=True, backend="eager")
        model.assert_matches(layer(x, rounds=np.int32(2)), x)
