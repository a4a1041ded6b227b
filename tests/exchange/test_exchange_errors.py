"""Mistakes give the errors of the contract, and leave the exchange usable."""

import os
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from harness import EVERY, on_ranks
from harness.rounds import MODES, SMALL, SMALL_REDUCED, Round, draw_batches, in_mode

import epmoe
from epmoe import ConfigError, InputError


@on_ranks(4, transports=EVERY)
def test_refused_dispatch_uses_up_no_round(rank):
    played = Round.draw(rank, SMALL, tokens=[16, 0, 16, 16])
    good = draw_batches(SMALL, [5])[0].to(rank.device)
    over = draw_batches(SMALL, [17])[0].to(rank.device)
    x, ids, weights = good.x, good.ids, good.weights
    mistakes = [
        (vars(over), "17 tokens.*max_tokens=16"),
        ({"x": x[:, :256]}, r"x .*\[5, 264\].*\[5, 256\]"),
        ({"x": x[0]}, r"x .*\[264\]"),
        ({"x": x.half()}, "x .*bfloat16.*float16"),
        ({"x": x.to("meta")}, "x .*meta"),
        ({"x": x.tolist()}, "x .*list"),
        ({"ids": ids[:4]}, r"ids .*\[5, 4\].*\[4, 4\]"),
        ({"ids": ids[:, :3]}, r"ids .*\[5, 3\]"),
        ({"ids": ids.float()}, "ids .*float32"),
        ({"weights": weights.double()}, "weights .*float64"),
        ({"weights": weights[:, :1]}, r"weights .*\[5, 1\]"),
        ({"active": ids}, "active .*bool"),
        ({"active": ids[:3, 0] > 0}, r"active .*\[3\]"),
        ({"scales": weights}, "quantize=None"),
        ({"layout": "token"}, "layout .*'token'"),
    ]
    with rank.exchange(SMALL) as exchange:
        for change, message in mistakes if rank.index == 1 else ():
            with pytest.raises(InputError, match=message):
                exchange.dispatch(**vars(good) | change)
        played.play(exchange)


@on_ranks(4, transports=EVERY)
def test_refused_combine_uses_up_no_round(rank):
    played = Round.draw(rank, SMALL, tokens=[16] * 4)
    with rank.exchange(SMALL) as exchange:
        got = played.dispatch(exchange)
        y, out = played.experts(got), played.out
        mistakes = [
            ({"y": y[:-1]}, "y .*shape"),
            ({"y": y.float()}, "y .*float32"),
            ({"dispatched": None}, "dispatched"),
            ({"weights": played.mine.weights[1:]}, "weights .*shape"),
            ({"out": out[1:]}, "out .*shape"),
            ({"out": out.float()}, "out .*float32"),
            ({"out": out.t().contiguous().t()}, "out .*contiguous"),
            ({"shared": out}, "shared .*shape"),
        ]
        for change, message in mistakes if rank.index == 2 else ():
            with pytest.raises(InputError, match=message):
                exchange.combine(**{"y": y, "dispatched": got} | change)
        exchange.combine(y, got, out=out)
        exchange.check()
        played.verify()


@on_ranks(4)
def test_calls_out_of_order_are_refused(rank):
    played = Round.draw(rank, SMALL)
    with rank.exchange(SMALL) as exchange, rank.exchange(SMALL) as other:
        stale = played.dispatch(exchange)
        pending = played.start_dispatch(exchange)
        with pytest.raises(InputError, match="pending"):
            played.dispatch(exchange)
        got = pending.wait()
        for target, result in ((exchange, stale), (other, got)):
            with pytest.raises(InputError, match="stale"):
                target.combine(got.expand_x, result)
        played.combine(exchange, got)
        with pytest.raises(InputError, match="stale"):
            exchange.combine(got.expand_x, got)
        exchange.check()
        played.verify()
    exchange.close()
    with pytest.raises(InputError, match="closed"):
        played.dispatch(exchange)


@on_ranks(4)
def test_weights_must_come_where_the_mode_needs_them(rank):
    mine = Round.draw(rank, SMALL).mine
    for config in (SMALL, SMALL_REDUCED):
        with rank.exchange(config) as exchange:
            got = exchange.dispatch(mine.x, mine.ids)
            with pytest.raises(InputError, match="no weights"):
                exchange.combine(got.expand_x, got)
            if config.combine == "reduced":
                with pytest.raises(InputError, match="weights go to dispatch"):
                    exchange.combine(got.expand_x, got, mine.weights)
            got = exchange.dispatch(mine.x, mine.ids, layout="rank")
            with pytest.raises(InputError, match="already weighted"):
                exchange.combine(got.y, got, mine.weights)
            exchange.check()


def play_with_bad_ids(rank, config, layout, row, message):
    batches = draw_batches(config, [16] * rank.size)
    batches[2].ids = batches[2].ids.long()
    batches[2].ids[7] = torch.tensor(row)
    with rank.exchange(config) as exchange:
        played = Round(rank, config, batches, layout).queue(exchange)
        clean = Round.draw(rank, config, 1, layout).queue(exchange)  # only check() raises
        if rank.index == 2:
            with pytest.raises(InputError, match=message):
                exchange.check()
        exchange.check()
        played.verify()
        clean.verify()
        Round.draw(rank, config, 2, layout).play(exchange)


@on_ranks(4, transports=EVERY)
@pytest.mark.parametrize(
    ("bad", "mode"), [(16, "exact"), (-2, "reduced"), (2**31 - 1, "rank"), (2**32 + 3, "exact")]
)
def test_id_out_of_range_is_masked_and_reported_by_check(rank, bad, mode):
    message = rf"ids\[7, 1\] = {bad} is outside \[-1, 16\)"
    play_with_bad_ids(rank, *in_mode(SMALL, mode), [0, bad, 5, 10], message)


@on_ranks(4, transports=("host", "nvshmem", "gloo"))
@pytest.mark.parametrize("mode", MODES)
def test_more_repeats_than_a_rank_has_experts_are_bad_ids(rank, mode):
    config, layout = in_mode(replace(SMALL, num_experts=8), mode)
    play_with_bad_ids(rank, config, layout, [2, 3, 0, 2], r"ids\[7, 3\] = 2 gives the token more")


@on_ranks(4, transports=EVERY)
def test_configs_that_differ_are_refused_on_every_rank(rank):
    changes = {
        "num_experts": 32,
        "top_k": 2,
        "hidden": 128,
        "max_tokens": 8,
        "dtype": torch.float16,
        "combine": "reduced",
        "shared_experts": 1,
        "placement": [range(first, 16, 4) for first in range(4)],
    }
    for field, value in changes.items():
        with pytest.raises(ConfigError, match=f"{field}.*rank 3"):
            rank.exchange(replace(SMALL, **{field: value}) if rank.index == 3 else SMALL)


@on_ranks(4)
def test_bad_option_on_one_rank_is_refused_on_every_rank(rank):
    options = [("timeout", 0), ("timeout", float("nan")), ("max_sms", 0), ("transport", "tcp")]
    for name, value in [*options, ("transport", "collective"), ("device", "cuda:99")]:
        with pytest.raises(ConfigError, match=name):
            rank.exchange(SMALL, **{name: value} if rank.index == 1 else {})


@on_ranks(4)
def test_impossible_requests_are_refused_on_every_rank(rank):
    wrong = "nvshmem" if rank.device.type == "cpu" else "host"
    with pytest.raises(ConfigError, match=f"{wrong}.*cannot work"):
        rank.exchange(SMALL, transport=wrong)
    with pytest.raises(ConfigError, match="shared_ranks=4"):
        rank.exchange(replace(SMALL, shared_experts=1, shared_ranks=4))
    with pytest.raises(ConfigError, match="lists 2 ranks"):
        rank.exchange(replace(SMALL, placement=[range(8), range(8, 16)]))


@on_ranks(4, transports=EVERY)
def test_window_beyond_the_free_memory_is_refused_with_the_numbers(rank):
    config = replace(SMALL, hidden=2**17, max_tokens=2**20)
    size = epmoe.window_bytes(config, rank.size)
    size = {"host": size * rank.size, "collective": r"\d{13}"}.get(rank.transport, size)
    with pytest.raises(ConfigError, match=rf"{size} bytes.* has \d+.* free"):
        rank.exchange(config)


@on_ranks(4)
def test_defaults_are_the_world_and_the_current_device(rank):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*set_device")
        exchange = epmoe.Exchange(SMALL)
    with exchange:
        assert (exchange.transport, exchange.device) == (rank.transport, rank.device)
        assert exchange.local_experts == list(range(4 * rank.index, 4 * rank.index + 4))
        Round.draw(rank, SMALL).play(exchange)


def build_without_a_group(rank):
    dist.destroy_process_group()
    with pytest.raises(ConfigError, match="init_process_group"):
        epmoe.Exchange(SMALL)
    for name in ("TORCHELASTIC_RUN_ID", "WORLD_SIZE", "RANK"):
        del os.environ[name]
    with epmoe.Exchange(SMALL) as exchange:
        assert exchange.local_experts == list(range(16))
        Round.draw(replace(rank, index=0, size=1), SMALL).play(exchange)


def test_no_group_is_an_error_under_torchrun_and_a_world_of_one_outside(ranks, device):
    ranks.run(build_without_a_group, world=2, device=device, fresh=True)
