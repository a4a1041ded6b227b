"""A placement for each layer, and moving its experts while it serves."""

import copy
import dataclasses
from contextlib import nullcontext, suppress

import pytest
import torch
from harness import EVERY, on_ranks
from harness.rounds import assert_same_bits
from torch.overrides import TorchFunctionMode

import epmoe
from epmoe import ConfigError, InputError, MoELayer, PeerError
from layer.test_fused import Form
from layer.test_layer import make_config, tokens

LINEAR = [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9], [10, 11, 12]]
# With spare_slots=7 a rank has 5 slots. These have replicas, experts that change only their slot,
# ranks that swap experts, and a rank with none.
REPLICATED = [[3, 12, 0, 7], [12, 5, 4, 1, 2], [12, 6, 8], [9, 10, 11, 12, 0]]
LOPSIDED = [[8, 9, 10, 11, 12], [], [4, 3, 2, 1, 0], [7, 6, 5]]
SWAPPED = [[4, 5, 6], [0, 1, 2, 3], [9, 8, 7], [10, 11, 12]]  # needs no spare slot
BOTH_PATHS = None, False


def build(model, exchange, placement=None, **options):
    parts = model.parts(exchange)
    first = exchange.config.shared_ranks
    if placement is not None and exchange.rank >= first:
        parts["experts"] = epmoe.Experts(**model.of(placement[exchange.rank - first]))
    return MoELayer(exchange, **parts, placement=placement, **options)


def paths(rank):
    return BOTH_PATHS if rank.device.type == "cuda" else (None,)


def assert_placed(layer, model, placement):
    """By its attributes, and by the bytes and the metadata of its state."""
    exchange, state = layer.exchange, layer.state_dict()
    assert layer.placement == placement
    if (index := exchange.rank - exchange.config.shared_ranks) >= 0:
        assert layer.local_experts == placement[index]
    assert state._metadata[""]["epmoe_experts"] == layer.local_experts
    for name, expected in model.of(layer.local_experts).items():
        if name != "activation":
            found = state[f"experts.{name}"]
            assert found.shape == expected.shape
            assert found.flatten().view(torch.uint8).equal(expected.flatten().view(torch.uint8))


FORMS = {
    "bf16": ({"shared_experts": 1, "max_tokens": 16}, {"biased": True, "inner": 24}),
    "fp8": ({"quantize": "fp8", "max_tokens": 64}, {}),
    "mxfp4": ({"hidden": 320, "max_tokens": 64}, {"decoded": "mxfp4", "inner": 192}),
    "int4": ({"hidden": 320, "max_tokens": 64}, {"decoded": "int4", "inner": 192}),
}


@on_ranks(4)
@pytest.mark.parametrize("form", FORMS)
def test_a_rebalance_moves_any_format_in_place_and_keeps_every_bit(rank, form):
    changes, options = FORMS[form]
    config = make_config(spare_slots=7, **changes)
    model, x = Form(config, rank.device, **options), tokens(rank, config, [8, 0, 3, 5][rank.index])
    with rank.exchange(config) as exchange:
        for fused in paths(rank):
            layer = build(model, exchange, fused=fused)
            assert_placed(layer, model, LINEAR)
            expected, addresses = layer(x), [t.data_ptr() for t in layer.parameters()]
            model.assert_matches(expected, x)
            for placement in REPLICATED, LOPSIDED:
                layer.rebalance(placement)
                assert_placed(layer, model, placement)
                assert_same_bits("out", layer(x), expected)
            assert [t.data_ptr() for t in layer.parameters()] == addresses
        exchange.check()


@on_ranks(4, transports=EVERY)
def test_layers_of_one_exchange_have_their_own_placement_and_load(rank):
    config = make_config(spare_slots=7, max_tokens=64)
    model, x = Form(config, rank.device, inner=24), tokens(rank, config, 7)
    weights, ids = epmoe.Router(model.router)(x, config.top_k)
    ids[0, 1] = -1
    counts = ids[ids >= 0].bincount(minlength=config.num_experts)
    with rank.exchange(config) as exchange:
        first, second = build(model, exchange), build(model, exchange, REPLICATED)
        assert_placed(second, model, REPLICATED)
        expected = first(x, ids=ids, weights=weights)
        assert_same_bits("out", second(x, ids=ids, weights=weights), expected)
        second.rebalance(LOPSIDED)
        assert_same_bits("out", second(x, ids=ids, weights=weights), expected)
        assert_placed(first, model, LINEAR)

        got = exchange.dispatch(x, ids, weights)  # by the config's placement, and for no layer
        arrived = torch.tensor(rank.gather(counts.tolist())).sum(0)[LINEAR[rank.index]]
        assert got.expert_token_nums.tolist() == arrived.tolist()
        exchange.combine(got.expand_x, got)
        assert first.expert_load.dtype == torch.int64 and first.expert_load.equal(counts)
        assert second.expert_load.equal(2 * counts) and exchange.expert_load.equal(4 * counts)
        exchange.check()


@on_ranks(4)
def test_a_rank_grows_to_its_share_of_an_uneven_split(rank):
    config = make_config(max_tokens=64)
    model, x = Form(config, rank.device, inner=24), tokens(rank, config, 6)
    with rank.exchange(config) as exchange:
        parts = model.parts(exchange)
        address = parts["experts"].down.data_ptr()
        layer = MoELayer(exchange, **parts)
        assert layer.experts.down.data_ptr() == address
        expected = layer(x)
        layer.rebalance(SWAPPED)
        assert_placed(layer, model, SWAPPED)
        assert_same_bits("out", layer(x), expected)
        exchange.check()


@on_ranks(4)
def test_shared_ranks_keep_their_expert(rank):
    config = make_config(shared_experts=1, shared_ranks=1, spare_slots=2, max_tokens=64)
    model, x = Form(config, rank.device, inner=24), tokens(rank, config, 6)
    placement = [[12, 11, 10, 9, 8], [0, 1, 2, 3, 12], [4, 5, 6, 7, 0]]
    with rank.exchange(config) as exchange:
        layer = build(model, exchange)
        expected = layer(x)
        layer.rebalance(placement)
        assert_placed(layer, model, placement)
        assert_same_bits("out", layer(x), expected)
        exchange.check()


@on_ranks(1, transports=("host", "symm_mem"))
def test_a_world_of_one_reorders_its_experts(rank):
    config = make_config(hidden=128, max_tokens=64)
    model, order = Form(config, rank.device, inner=64), [[*range(12, 3, -1), 0, 1, 2, 3]]
    batches = [tokens(rank, config, count) for count in (1, 8, 64)]  # each has kernels of its own
    with rank.exchange(config) as exchange:
        for fused in paths(rank):
            layer, other = (build(model, exchange, p, fused=fused) for p in (None, order))
            expected = [layer(x) for x in batches]
            once = layer.expert_load.clone()
            assert once.sum() == 73 * config.top_k and not other.expert_load.any()
            layer.rebalance(order)
            assert_placed(layer, model, order)
            for x, out in zip(batches, expected, strict=True):
                assert_same_bits("out", layer(x), out)
                assert_same_bits("out of a layer built so", other(x), out)
            assert layer.expert_load.equal(2 * once) and other.expert_load.equal(once)
        exchange.check()


@on_ranks(4)
def test_a_bad_placement_is_refused_on_all_ranks(rank):
    config = make_config(spare_slots=4, max_tokens=64)
    model, x = Form(config, rank.device, inner=24), tokens(rank, config, 6)
    crowded = [[*row, *range(4, 9 - len(row))] if r != 1 else row for r, row in enumerate(LINEAR)]
    odd = rank.index == 2
    with rank.exchange(config) as exchange:
        layer, other = (
            build(model, exchange),
            build(Form(config, rank.device, 24, seed=1), exchange),
        )
        expected = layer(x)
        for placement, message in (
            ([[*range(6)], [6], [7, 8, 9], [10, 11, 12]], "lists 6 experts, but a rank has 5"),
            (crowded, "fills 5 spare slots, but the config has spare_slots=4"),
            (LINEAR[:3] if odd else SWAPPED, "no rank to experts" if odd else "rank 2 has refused"),
            (None if odd else SWAPPED, "got None" if odd else "rank 2 has refused"),
            (LOPSIDED if odd else SWAPPED, "ranks 0 and 2 disagree on the placement"),
        ):
            with pytest.raises(ConfigError, match=message):
                layer.rebalance(placement)
        with pytest.raises(ConfigError, match="ranks 0 and 2 rebalance different layers"):
            (other if odd else layer).rebalance(SWAPPED)
        with pytest.raises(ConfigError, match="ranks 0 and 2 disagree on the placement"):
            build(model, exchange, LOPSIDED if odd else SWAPPED)
        pending = exchange.start_dispatch(x, torch.zeros_like(x[:, :3], dtype=torch.int32))
        with pytest.raises(InputError, match="pending"):
            layer.rebalance(SWAPPED)
        pending.wait()
        assert_placed(layer, model, LINEAR)
        assert_same_bits("out", layer(x), expected)
        exchange.check()


class InterruptedWrite(TorchFunctionMode):
    """As Ctrl-C, just before the first copy into a tensor's memory."""

    def __init__(self, tensor):
        super().__init__()
        self.address = tensor.untyped_storage().data_ptr()

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ == "copy_":
            if arguments[0].untyped_storage().data_ptr() == self.address:
                raise KeyboardInterrupt
        return function(*arguments, **options or {})


@on_ranks(1, 4, transports=("host", "symm_mem"))
def test_a_rebalance_that_fails_midway_leaves_nothing_that_runs(rank):
    config = make_config(spare_slots=7, max_tokens=64)
    model, x = Form(config, rank.device, inner=24), tokens(rank, config, 6)
    placement, fails = LOPSIDED if rank.size > 1 else [[*range(12, -1, -1)]], rank.index == 0
    with rank.exchange(config) as exchange:
        layer = build(model, exchange)
        # By then gate_up has been written.
        with pytest.raises(KeyboardInterrupt) if fails else suppress(PeerError):
            with InterruptedWrite(layer.experts.down) if fails else nullcontext():
                layer.rebalance(placement)
        rank.barrier()
        with pytest.raises(PeerError if rank.size > 1 else InputError, match="rank 0|midway"):
            layer(x, rounds=1)
            exchange.check()
        rank.barrier()


@on_ranks(4)
def test_states_and_copies_follow_a_rebalance(rank):
    config = make_config(spare_slots=7, max_tokens=64)
    model, x = Form(config, rank.device, inner=24), tokens(rank, config, 6)
    with rank.exchange(dataclasses.replace(config, spare_slots=0)) as exchange:
        released = build(model, exchange).state_dict()
    with rank.exchange(config) as exchange:
        layer = build(model, exchange)
        expected, twin = layer(x), copy.deepcopy(layer)
        sharer = MoELayer(exchange, layer.router, layer.experts)
        layer.rebalance(LOPSIDED)
        with pytest.raises(InputError, match="experts"):
            sharer(x)
        with pytest.raises(InputError, match="saved with experts"):
            layer.load_state_dict(released)
        blank = build(Form(config, rank.device, 24, seed=1), exchange, LOPSIDED)
        blank.load_state_dict(layer.state_dict())
        twin.experts.down.zero_()
        twin.load_state_dict(dict(released), assign=True)
        assert_placed(twin, model, LINEAR)
        for loaded in blank, twin:
            assert_same_bits("out", loaded(x), expected)
        exchange.check()


@on_ranks(1, 4, transports=("symm_mem",))
def test_a_graph_is_replayed_across_a_rebalance(rank):
    config = make_config(spare_slots=7, hidden=128, max_tokens=64)
    model = Form(config, rank.device, inner=64)
    batches = [tokens(rank, config, count) for count in (1, 8, 64)]
    alone = [[*range(12, -1, -1)]], [[*range(13)]]
    with rank.exchange(config) as exchange:
        for fused in BOTH_PATHS:
            layer = build(model, exchange, fused=fused)
            expected = [layer(x) for x in batches]
            once = layer.expert_load.clone()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                outs = [layer(x) for x in batches]
            for placement in (REPLICATED, LOPSIDED) if rank.size > 1 else alone:
                graph.replay()  # still queued as the rebalance begins
                layer.rebalance(placement)
                for out in outs:
                    out.fill_(torch.nan)
                graph.replay()
                for out, wanted in zip(outs, expected, strict=True):
                    assert_same_bits("out", out, wanted)
            assert layer.expert_load.equal(5 * once)
        exchange.check()


@on_ranks(1, 4, transports=("symm_mem",))
def test_a_captured_layer_that_reserved_nothing_keeps_its_launches(rank):
    config = make_config(max_tokens=64)
    model, x = Form(config, rank.device, inner=24), tokens(rank, config, 6)
    with rank.exchange(config) as exchange:
        layer = build(model, exchange)
        expected = layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = layer(x)
        refuses = rank.index == 1 or rank.size == 1
        with pytest.raises(ConfigError, match="CUDA graph" if refuses else "rank 1 has"):
            layer.rebalance(SWAPPED if rank.size > 1 else [[*range(12, -1, -1)]])
        graph.replay()
        assert_same_bits("out", out, expected)
        exchange.check()
