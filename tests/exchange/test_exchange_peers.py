"""Peers that are silent, out of step, gone or dead give PeerError, and never a hang.

On a GPU these run on symm_mem, which a process can use again after a PeerError. The kernels are
the same on NVSHMEM, where the test of a dead rank runs.
"""

import contextlib
import functools
import os
import signal
import time
from dataclasses import replace

import pytest
import torch
from harness import on_ranks, victims
from harness.decorator import marks_for
from harness.pools import free_port
from harness.rounds import MODES, SMALL, Round, in_mode

from epmoe import InputError, PeerError

RECOVERABLE = ("host", "symm_mem", "gloo", "nccl")
TIMEOUT = 1.0
FOREVER = 12.0  # a timeout that a test must not run into
warmed_up = functools.partial(victims.warmed_up, timeout=TIMEOUT)


class Crash(Exception):
    pass


def expect_peer_error(exchange, action, within, match=None):
    """From the call itself on a CPU; from a later call or check() on a GPU."""
    start = time.monotonic()
    with pytest.raises(PeerError, match=match) as caught:
        action()
        assert exchange.device.type == "cuda", "the call did not raise"
        exchange.check()
    assert time.monotonic() - start < within, f"{caught.value} came after more than {within} s"
    return caught.value


@on_ranks(4, transports=RECOVERABLE)
@pytest.mark.parametrize(
    ("mode", "before"), [("exact", "dispatch"), ("exact", "combine"), ("rank", "combine")]
)
def test_silent_rank_is_named_and_the_error_is_permanent(rank, mode, before):
    config, layout = in_mode(SMALL, mode)
    exchange, played = warmed_up(rank, config, layout)
    with exchange:
        got = played.dispatch(exchange) if before == "combine" else None
        if rank.index != 2:
            played.out.zero_()

            def carry_on():
                played.combine(exchange, got) if got else played.queue(exchange)

            error = expect_peer_error(exchange, carry_on, TIMEOUT + 2, "rank 2 was silent")
            assert error.ranks == [2] and isinstance(error, RuntimeError)
            assert not got or played.out.isnan().all()
            for call in (exchange.check, lambda: played.dispatch(exchange)):
                assert expect_peer_error(exchange, call, TIMEOUT).ranks == [2]
        rank.barrier()
        if rank.index == 2:  # when it wakes up, it learns that the others have given it up

            def catch_up():
                if got:
                    played.combine(exchange, got)
                played.queue(exchange)

            if rank.transport != "collective":
                assert expect_peer_error(exchange, catch_up, TIMEOUT + 2).ranks == [2]
    with rank.exchange(config) as exchange:  # the device and the group have survived
        played.play(exchange)


@on_ranks(4, transports=("symm_mem",))
@pytest.mark.parametrize("mode", MODES)
def test_ranks_that_wait_for_a_silent_ones_release_are_not_named(rank, mode):
    config, layout = in_mode(replace(SMALL, max_tokens=1024), mode)  # most CTAs only receive
    exchange, played = warmed_up(rank, config, layout)
    with exchange:
        played.dispatch(exchange)
        exchange.check()
        if rank.index == 0:  # so it waits only for signals, and from a little earlier on
            exchange._backend.regions["releases"][2] = 1 << 62
        rank.barrier()
        time.sleep(0.05 * rank.index)
        if rank.index != 2:
            error = expect_peer_error(exchange, lambda: played.dispatch(exchange), TIMEOUT + 2)
            assert error.ranks == [2]
        rank.barrier()


def die_having_signalled_rank_0(rank, delay):
    fate, (first, played) = victims.Fate(rank, 2), warmed_up(rank, SMALL)
    with first, rank.exchange(SMALL, timeout=TIMEOUT) as second:
        got = played.dispatch(first)
        if rank.index == 2:
            first._backend._flags = {0: first._backend._flags[0]}
        pending = first.start_combine(played.experts(got), got, out=played.out)
        if rank.index == 2:
            os._exit(1)

        def carry_on():
            time.sleep(TIMEOUT * (rank.index > 0 and delay == "late_wait"))
            pending.wait()
            played.queue(second if delay == "other_exchange" else first)

        error = expect_peer_error(first, carry_on, 2 * TIMEOUT + 2)
        fate.wake()  # so that no survivor is named for closing its exchange
        return error.ranks


@pytest.mark.parametrize("delay", ["late_wait", "other_exchange"])
def test_ranks_that_a_partial_signal_holds_up_are_not_named(ranks, delay):
    assert ranks.run(die_having_signalled_rank_0, delay, dying=[2]) == [[2], [2], None, [2]]


@on_ranks(4, transports=("host", "symm_mem", "gloo"))
def test_rank_over_capacity_holds_no_peer_past_the_timeout(rank):
    exchange, played = warmed_up(rank, SMALL)
    with exchange:
        if rank.index == 0:
            with pytest.raises(InputError, match="17 tokens"):
                Round.draw(rank, SMALL, tokens=[17] * rank.size).dispatch(exchange)
        else:
            error = expect_peer_error(exchange, lambda: played.dispatch(exchange), TIMEOUT + 2)
            assert error.ranks == [0]
        rank.barrier()


@on_ranks(4, transports=RECOVERABLE)
@pytest.mark.parametrize("how", ["exception", "close"])
def test_rank_that_leaves_fails_its_peers_at_once(rank, how):
    exchange, played = warmed_up(rank, SMALL, timeout=FOREVER)
    if rank.index != 1:
        message = "rank 1 left .* by an exception" if how == "exception" else "rank 1 closed"
        with exchange:
            error = expect_peer_error(
                exchange, lambda: played.queue(exchange), FOREVER / 2, message
            )
        assert error.ranks == [1]
    elif how == "exception":
        with pytest.raises(Crash), exchange:
            raise Crash
    else:
        exchange.close()


@on_ranks(4, transports=("host", "symm_mem"))
@pytest.mark.parametrize("mode", MODES)
def test_rank_that_closes_after_its_last_round_harms_nobody(rank, mode):
    """The others read its rows only after it has closed."""
    config, layout = in_mode(SMALL, mode)
    played = Round.draw(rank, config, 0, layout)
    with rank.exchange(config) as exchange:
        got = played.dispatch(exchange)
        pending = exchange.start_combine(played.experts(got), got, out=played.out)
        del got
        if rank.index == 0:
            pending.wait()
            exchange.close()
        rank.barrier()
        if rank.index != 0:
            pending.wait()
            exchange.check()
    played.verify()


@on_ranks(4, transports=("host", "symm_mem"))
def test_rows_of_a_rank_that_failed_after_sending_are_never_used(rank):
    """In the rank layout they lie in its `got.y`, which it may write over once it has failed."""
    exchange, played = warmed_up(rank, SMALL, "rank", timeout=FOREVER)
    got = played.dispatch(exchange)
    pending = exchange.start_combine(got.y.copy_(played.experts(got)), got, out=played.out.zero_())
    rank.synchronize()
    rank.barrier()
    if rank.index == 1:
        with pytest.raises(Crash), exchange:
            raise Crash
        got.y.fill_(7.0)
        rank.synchronize()
    rank.barrier()
    if rank.index != 1:
        with exchange:
            assert expect_peer_error(exchange, pending.wait, FOREVER / 2).ranks == [1]
        assert played.out.isnan().all()
    rank.barrier()


@on_ranks(4, transports=RECOVERABLE)
@pytest.mark.parametrize("slip", ["other_layout", "skips_combine", "alone_combines"])
def test_rank_out_of_step_fails_every_rank(rank, slip):
    exchange, played = warmed_up(rank, SMALL, timeout=FOREVER)
    odd = rank.index == 3
    got = None if slip == "other_layout" else played.dispatch(exchange)
    rank.synchronize()
    rank.barrier()

    def call():
        if slip == "other_layout":
            played.options["layout"] = "rank" if odd else "expert"
            played.dispatch(exchange)
        elif odd == (slip == "skips_combine"):
            played.dispatch(exchange)
        else:
            played.combine(exchange, got)

    with exchange:
        error = expect_peer_error(exchange, call, FOREVER / 2, "out of step")
    assert error.ranks == ([0, 1, 2] if odd else [3])


@on_ranks(4, transports=["symm_mem"])
@pytest.mark.parametrize("mode", MODES)
def test_graph_of_sixty_layers_times_out_once_and_gives_nan(rank, mode):
    config, layout = in_mode(SMALL, mode)
    exchange, played = warmed_up(rank, config, layout)
    with exchange:
        graph, outs = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(60):
                got = played.dispatch(exchange)
                outs.append(exchange.combine(got.y if layout == "rank" else got.expand_x, got))
        for out in outs:
            out.zero_()
        rank.barrier()
        if rank.index != 0:
            assert expect_peer_error(exchange, graph.replay, 10 * TIMEOUT).ranks == [0]
            assert torch.stack(outs).isnan().all()
        rank.barrier()


def exit_in_mid_step(rank):
    exchange, played = warmed_up(rank, SMALL)
    got = played.dispatch(exchange)
    if rank.index == 1:
        rank.synchronize()  # a kill with a kernel in flight would break an MPS server
        os._exit(1)
    with exchange:
        error = expect_peer_error(exchange, lambda: played.combine(exchange, got), TIMEOUT + 2)
    assert error.ranks == [1] and played.out.isnan().all()


def test_survivors_name_a_dead_rank_and_close(ranks, device):
    ranks.run(exit_in_mid_step, device=device, dying=[1])


def die_on_entering(owner, method, calls):
    """Replaces a method by one that kills this process at its `calls`-th call."""
    original, left = getattr(owner, method), iter(range(calls - 1))

    def deadly(*args, **kwargs):
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, method, deadly)


def kill_in_phase(rank, method, calls):
    exchange, played = warmed_up(rank, SMALL)
    if rank.index == 2:
        backend = exchange._backend
        owners = [backend, getattr(backend, "_link", None), torch.distributed]
        die_on_entering(next(o for o in owners if hasattr(o, method)), method, calls)

    def rounds():
        played.dispatch(exchange)
        for _ in range(2):
            played.queue(exchange)

    with exchange:
        return expect_peer_error(exchange, rounds, TIMEOUT + 2).ranks


@pytest.mark.parametrize(
    ("transport", "method", "calls"),
    [
        pytest.param("host", "_put", 3, id="host-send"),
        pytest.param("host", "_signal", 1, id="host-count"),
        pytest.param("host", "_prefix_sum", 1, id="host-cumsum"),
        pytest.param("host", "_expand", 2, id="host-receive"),
        pytest.param("host", "_wait", 2, id="host-release"),
        pytest.param("host", "_push", 3, id="host-combine_send"),
        pytest.param("host", "_sum_returns", 1, id="host-combine_receive"),
        pytest.param("gloo", "_meet", 1, id="gloo-send"),
        pytest.param("gloo", "all_to_all_single", 1, id="gloo-dispatch_transfer"),
        pytest.param("gloo", "_expand", 2, id="gloo-receive"),
        pytest.param("gloo", "all_to_all_single", 3, id="gloo-combine_transfer"),
    ],
)
def test_rank_killed_in_any_phase_is_named_by_every_survivor(ranks, transport, method, calls):
    blamed = ranks.run(kill_in_phase, method, calls, transport=transport, dying=[2])
    assert blamed == [[2], [2], None, [2]]


def die_late_in_a_transfer(rank, busy):
    """Rank 0 has its rows, and is busy or in its next call, while 1 and 3 never get theirs."""
    exchange, played = warmed_up(rank, SMALL)
    link = exchange._backend._link
    if rank.index == 2:
        die_on_entering(link, "_note_done", 1)
    elif rank.index:
        link._finish = lambda work: work.wait() and time.sleep(0 if busy else TIMEOUT)
    with exchange:
        if rank.index == 0:
            played.dispatch(exchange)
            time.sleep(2 * busy)
        return expect_peer_error(exchange, lambda: played.dispatch(exchange), TIMEOUT + 2).ranks


@pytest.mark.parametrize("busy", [True, False])
def test_collective_blames_no_live_rank_for_a_transfer_that_only_some_finish(ranks, busy):
    blamed = ranks.run(die_late_in_a_transfer, busy, transport="gloo", dying=[2])
    assert blamed == [[2], [2], None, [2]]


@on_ranks(4, transports=("gloo",), fresh=True)
def test_collective_names_only_the_rank_that_wakes_during_the_roll_call(rank):
    exchange, played = warmed_up(rank, SMALL)
    if rank.index == 2:
        link, move = exchange._backend._link, exchange._backend._link._move
        link._move = lambda *arguments: time.sleep(TIMEOUT + 0.5) or move(*arguments)
    with exchange:
        error = expect_peer_error(exchange, lambda: played.queue(exchange), TIMEOUT + 3)
    assert error.ranks == [2]


def stall_before_the_transfer(rank):
    exchange, played = warmed_up(rank, SMALL)
    if rank.index == 2:

        def stall(*_, **__):
            rank.barrier()
            os._exit(1)

        torch.distributed.all_to_all_single = stall
        played.dispatch(exchange)
    with exchange:
        error = expect_peer_error(exchange, lambda: played.dispatch(exchange), TIMEOUT + 4)
    rank.synchronize()  # no kernel of the collective is left waiting
    with contextlib.suppress(RuntimeError):  # the stalled rank leaves as soon as it can
        rank.barrier()
    assert error.ranks == [2]


@pytest.mark.parametrize("transport", ["gloo", pytest.param("nccl", marks=marks_for("nccl"))])
def test_collective_that_a_live_rank_never_enters_is_given_up(ranks, transport):
    ranks.run(stall_before_the_transfer, transport=transport, dying=[2])


def lose_the_store(rank, port):
    """Outside torchrun, rank 0 hosts the store through which the collective transport signals."""
    torch.distributed.destroy_process_group()
    store = torch.distributed.TCPStore("127.0.0.1", port, rank.size, is_master=rank.index == 0)
    torch.distributed.init_process_group("gloo", store=store, rank=rank.index, world_size=rank.size)
    rank.control = torch.distributed.group.WORLD
    exchange, played = warmed_up(rank, SMALL, timeout=FOREVER)
    if rank.index == 0:
        os._exit(1)
    with exchange:
        assert 0 in expect_peer_error(exchange, lambda: played.queue(exchange), FOREVER / 2).ranks


def test_collective_survives_the_loss_of_its_store(ranks):
    ranks.run(lose_the_store, free_port(), transport="gloo", dying=[0])
