"""The survivors of a PeerError exclude its ranks and go on, whatever those do later."""

import os
import time
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from harness import on_ranks
from harness.decorator import marks_for
from harness.pools import free_port
from harness.replay import as_if_captured, capture
from harness.rounds import MODES, SMALL, Round, draw_batches, in_mode, poison
from harness.victims import TIMEOUT, Fate, serve_past_a_failure, strike, strike_at, warmed_up

from epmoe import ConfigError, InputError, PeerError
from epmoe.exchange.window import host

# Each expert is on two neighbouring ranks.
TWICE = replace(SMALL, placement=[[(4 * rank + e) % 16 for e in range(8)] for rank in range(4)])
REUSABLE = ("host", "gloo", "symm_mem")
FOREVER = 20.0


def on(*transports):
    cases = [pytest.param(name, marks=marks_for(name)) for name in transports]
    return pytest.mark.parametrize("transport", cases)


def among_survivors(rank, config, excluded, seed=0, layout="expert"):
    """A round that the reference takes for one in which those ranks have no token and no expert."""
    tokens = [0 if r in excluded else config.max_tokens - r for r in range(rank.size)]
    batches = draw_batches(config, tokens, seed)
    ids = batches[rank.index].ids.to(rank.device, copy=True)
    left = [[] if r in excluded else row for r, row in enumerate(config.placement)]
    lost = sorted(set(range(config.num_experts)).difference(*left))
    left[excluded[0]] = lost  # where no pair goes, as the reference sees them masked
    for batch in batches:
        batch.ids.masked_fill_(torch.isin(batch.ids, torch.tensor(lost)), -1)
    played = Round(rank, replace(config, placement=left), batches, layout)
    played.mine.ids = ids
    return played


def serve_until_struck(rank, mode, how, point):
    config, layout = in_mode(TWICE, mode)
    fate, whole = Fate(rank, 2), Round.draw(rank, config, 0, layout, [16, 3, 16, 9])
    played = [whole, among_survivors(rank, config, [2], 1, layout)]
    with fate, warmed_up(rank, config, layout)[0] as exchange:
        if fate.is_victim:
            with pytest.raises(PeerError):
                whole.play(exchange)
                if point == "dispatch":
                    strike(rank, how)
                elif point == "combine":
                    got = whole.dispatch(exchange)
                    strike(rank, how)
                    whole.combine(exchange, got)
                else:
                    strike_at(rank, how, *point)
                for _ in range(3):
                    whole.play(exchange)
            for call in lambda: exchange.exclude([0, 1, 3]), lambda: whole.play(exchange):
                with pytest.raises(PeerError, match="rank 2"):
                    call()
            return rank.barrier()

        def step():
            try:
                played[0].play(exchange)
            except PeerError:
                del played[0]
                raise

        assert serve_past_a_failure(exchange, step) == [2]
        if how == "stop":
            # It wakes between the survivors' puts and their reads, with a round of other values.
            late = among_survivors(rank, config, [2], 2, layout)
            got = late.dispatch(exchange)
            pending = exchange.start_combine(late.experts(got), got, out=late.out)
            rank.synchronize()
            fate.wake()
            rank.barrier()
            pending.wait()
            exchange.check()
            late.verify()
        played[0].dispatch(exchange)  # uncombined, so the next one waits for releases
        played[0].play(exchange)


def run_with_a_victim(ranks, transport, mode, how, point):
    dying = [2] * (how == "kill")
    ranks.run(serve_until_struck, mode, how, point, transport=transport, fresh=True, dying=dying)


@on("host", "gloo", "nvshmem", "symm_mem", "nccl")
@pytest.mark.parametrize(
    ("mode", "how", "before"), [("exact", "stop", "combine"), ("rank", "kill", "dispatch")]
)
def test_survivors_go_on_without_a_rank_that_left_between_calls(
    ranks, transport, mode, how, before
):
    run_with_a_victim(ranks, transport, mode, how, before)


@pytest.mark.parametrize(
    ("transport", "mode", "how", "point"),
    [
        ("host", "rank", "stop", ("_put", 2)),
        ("host", "exact", "kill", ("_signal", 1, 12)),  # it has signalled only some ranks
        ("host", "exact", "stop", ("_push", 1)),
        ("host", "reduced", "stop", ("_signal", 2, 12)),
        ("host", "reduced", "kill", ("_sum_returns",)),
        ("gloo", "exact", "stop", ("_move", 2)),
        ("gloo", "reduced", "kill", ("_finish", 1)),
        pytest.param("nccl", "exact", "stop", ("_move", 2), marks=marks_for("nccl")),
        pytest.param("nccl", "reduced", "kill", ("_move", 2), marks=marks_for("nccl")),
    ],
    ids=str,
)
def test_survivors_go_on_without_a_rank_that_left_in_mid_call(ranks, transport, mode, how, point):
    run_with_a_victim(ranks, transport, mode, how, point)


@on_ranks(4, transports=REUSABLE)
@pytest.mark.parametrize("mode", MODES)
def test_pairs_of_lost_experts_are_masked_down_to_a_single_rank(rank, mode):
    config, layout = in_mode(TWICE, mode)
    with rank.exchange(config) as exchange:
        for excluded in [1], [0, 1], [0, 1, 2]:
            rank.barrier()  # or a rank's call could fail a peer's last round
            named = set(excluded) - {1} or {1}
            if rank.index in excluded:
                with pytest.raises(PeerError, match=f"rank {rank.index} is excluded"):
                    exchange.exclude(named)
                continue
            assert exchange.exclude(named) == excluded
            played = among_survivors(rank, config, excluded, 0, layout)
            got = played.dispatch(exchange)
            y = played.experts(got)
            if layout == "rank":
                got.ids.fill_(3)  # the caller's to write over, also where no source does so again
            exchange.combine(y, got, out=played.out)
            played.verify()
            played.play(exchange)


@on_ranks(4, transports=("gloo",))
@pytest.mark.parametrize("mode", MODES)
def test_survivors_capture_the_collective_transport_again(rank, mode):
    config, layout = in_mode(TWICE, mode)
    old = Round.draw(rank, config, 0, layout, [4] * 4)
    with rank.exchange(config) as exchange:
        stale = capture(exchange, lambda: old.queue(exchange))
        rank.barrier()
        if rank.index != 1:
            exchange.exclude([1])
            played = among_survivors(rank, config, [1], 0, layout).play(exchange)
            with as_if_captured(exchange) if rank.index == 0 else nullcontext():  # the most tokens
                played.play(exchange)
        stale.replay()
        assert old.out.isnan().all()
        if rank.index != 1:
            with pytest.raises(InputError, match="capture it again"):
                exchange.check()
            played.play(exchange)


def lose_a_rank_beside_a_graph(rank, call):
    whole, left = Round.draw(rank, TWICE, tokens=[4] * 4), among_survivors(rank, TWICE, [2])
    with warmed_up(rank, TWICE)[0] as exchange:
        stale = capture(exchange, lambda: whole.queue(exchange))
        stale.replay()
        exchange.check()
        rank.barrier()
        if rank.index == 2:
            strike_at(rank, "kill", "_move", 2) if call == "eager" else strike(rank, "kill")
        link = exchange._backend._link  # looks late, so that a watchdog would see the death first
        link._finish = lambda work, finish=link._finish: time.sleep(0.3) or finish(work)
        with pytest.raises(PeerError) as caught:
            whole.queue(exchange) if call == "eager" else stale.replay()
            exchange.check()
        del stale
        assert exchange.exclude(caught.value.ranks) == [2]
        left.play(exchange)
        graph = capture(exchange, lambda: left.queue(exchange)) if rank.index == 0 else None
        poison(left.out)
        graph.replay() if graph else left.queue(exchange)
        exchange.check()
        left.verify()


@on("nccl")
@pytest.mark.parametrize("call", ["eager", "replay"])
def test_survivors_capture_again_after_a_death_in_a_transfer(ranks, transport, call):
    ranks.run(lose_a_rank_beside_a_graph, call, transport=transport, dying=[2])


@on_ranks(4, transports=REUSABLE)
def test_one_rank_starts_an_exclusion_and_all_agree_on_what_any_names(rank):
    with rank.exchange(TWICE, timeout=FOREVER) as exchange:
        played = Round.draw(rank, TWICE)
        if rank.index == 0:
            assert exchange.exclude([3]) == [1, 3]
        elif rank.index == 2:
            pending = played.start_dispatch(exchange)
            with pytest.raises(PeerError, match="rank 3 is excluded"):
                pending.wait()
                exchange.check()
            assert exchange.exclude([1]) == [1, 3]
        if rank.index in (0, 2):
            among_survivors(rank, TWICE, [1, 3]).play(exchange)
        rank.barrier()


@on_ranks(4, transports=REUSABLE)
def test_a_rank_that_is_out_of_step_cannot_exclude_the_majority(rank):
    odd = rank.index == 3
    with rank.exchange(TWICE, timeout=FOREVER) as exchange:
        with pytest.raises(PeerError, match="out of step") as caught:
            Round.draw(rank, TWICE, 0, "rank" if odd else "expert").play(exchange)
        rank.barrier()
        if odd:
            with pytest.raises(PeerError, match="rank 3 is excluded"):
                exchange.exclude(caught.value.ranks)
        else:
            time.sleep(0.1)
            assert exchange.exclude(caught.value.ranks) == [3]
            among_survivors(rank, TWICE, [3]).play(exchange)


def lose_a_second_rank(rank, how, function):
    fate = Fate(rank, 1)
    with fate, warmed_up(rank, TWICE)[0] as exchange:
        if fate.is_victim:
            strike_at(rank, how, function)
        if rank.index in (1, 3):
            with pytest.raises(PeerError, match=f"rank {rank.index} is excluded"):
                exchange.exclude([3])
        else:
            assert exchange.exclude([3]) == [1, 3]
            among_survivors(rank, TWICE, [1, 3]).play(exchange)
        if how == "stop" and not fate.is_victim:
            fate.wake()


@pytest.mark.parametrize(
    ("transport", "how", "function"),
    [("host", "stop", "_attempt"), ("host", "kill", "swapping"), ("gloo", "kill", "regroup")],
)
def test_a_rank_that_leaves_during_an_exclusion_is_excluded_too(ranks, transport, how, function):
    dying = [1] * (how == "kill")
    ranks.run(lose_a_second_rank, how, function, transport=transport, fresh=True, dying=dying)


@on_ranks(4, transports=("host",))
def test_an_exclusion_that_one_rank_cannot_make_fails_on_all_and_can_be_made_again(rank):
    with rank.exchange(TWICE, timeout=TIMEOUT) as exchange:
        if rank.index != 3:
            with pytest.MonkeyPatch.context() as patch:
                if rank.index == 1:
                    patch.setattr(host, "available_memory", lambda: 7)
                with pytest.raises(ConfigError, match="rank 1: the windows need .* 7 bytes free"):
                    exchange.exclude([3])
            with pytest.raises(PeerError):
                exchange.check()
            assert exchange.exclude([3]) == [3]
            among_survivors(rank, TWICE, [3]).play(exchange)
        rank.barrier()


def lose_the_store(rank, port):
    """Outside torchrun, rank 0 hosts it."""
    dist.destroy_process_group()
    store = dist.TCPStore("127.0.0.1", port, rank.size, is_master=rank.index == 0)
    dist.init_process_group("gloo", store=store, rank=rank.index, world_size=rank.size)
    rank.control = dist.group.WORLD
    with warmed_up(rank, TWICE)[0] as exchange:
        if rank.index == 0:
            time.sleep(0.5)  # until the others have ended their round
            os._exit(1)
        with pytest.raises(PeerError) as caught:
            Round.draw(rank, TWICE).play(exchange)
        if rank.transport == "collective":
            with pytest.raises(PeerError, match="need the process group's store"):
                exchange.exclude([0])
        else:
            assert exchange.exclude(caught.value.ranks) == [0]
            among_survivors(rank, TWICE, [0]).play(exchange)


@on(*REUSABLE)
def test_only_the_collective_transport_needs_the_store(ranks, transport):
    ranks.run(lose_the_store, free_port(), transport=transport, dying=[0])


@on_ranks(1, 4, transports=("host", "symm_mem"))
def test_bad_calls_around_an_exclusion_are_refused(rank):
    config = TWICE if rank.size > 1 else SMALL
    with rank.exchange(config) as exchange:
        played = Round.draw(rank, config)
        for ranks, message in ([4], "0 to 3, got 4"), ([], "at least one"), (2, "list .* got 2"):
            with pytest.raises(InputError, match=message if rank.size > 1 else "world of one"):
                exchange.exclude(ranks)
        played.play(exchange)
        pending = played.start_dispatch(exchange)
        rank.synchronize()
        rank.barrier()
        if 0 < rank.size - 1 != rank.index:
            exchange.exclude([3])
            with pytest.raises(InputError, match="exclude.. has dropped"):
                pending.wait()
            among_survivors(rank, config, [3]).play(exchange)
        rank.barrier()
    with pytest.raises(InputError, match="closed"):
        exchange.exclude([3])


@on_ranks(4, transports=("symm_mem", "nvshmem"), fresh=True)
@pytest.mark.parametrize("mode", MODES)
def test_a_graph_from_before_an_exclusion_serves_the_survivors(rank, mode):
    config, layout = in_mode(TWICE, mode)
    played = among_survivors(rank, config, [2], 0, layout)
    if rank.index == 2:  # until it is excluded, it has its experts
        played = Round.draw(rank, config, 0, layout, [0] * rank.size)
    wide = replace(TWICE, hidden=4096, max_tokens=2048)  # on NVSHMEM, over several mappings
    with rank.exchange(config) as exchange, rank.exchange(wide) as neighbour:
        played.queue(exchange)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            played.queue(exchange)
        exchange.check()
        rank.barrier()
        if rank.index != 2:
            exchange.exclude([2])
            if rank.transport == "nvshmem":  # whose windows share a mapping
                with pytest.raises(PeerError, match="rank 2 is excluded"):
                    neighbour.check()
            neighbour.exclude([2])
            among_survivors(rank, wide, [2]).play(neighbour)
            graph.replay()
            exchange.check()
            played.verify()
        rank.barrier()
