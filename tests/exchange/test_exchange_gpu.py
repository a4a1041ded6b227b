"""What only a GPU can show: CUDA graphs, and the sizes of a prefill."""

import gc
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from harness import on_ranks
from harness.rounds import (
    LARGE,
    MODES,
    SMALL,
    Round,
    apply_experts,
    assert_same_bits,
    in_mode,
    poison,
    uneven,
)

from epmoe import reference


def capture(action):
    """Capture fails if anything in `action` waits for the device."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        action()
    return graph


def replay_with(graph, captured, fresh):
    for name in ("x", "ids", "weights"):
        getattr(captured.mine, name).copy_(getattr(fresh.mine, name))
    poison(captured.out)
    graph.replay()
    fresh.seen, fresh.out = captured.seen, captured.out


@on_ranks(4, 8, transports=["nvshmem"])
@pytest.mark.parametrize("mode", MODES)
def test_graph_replays_with_new_routing(rank, mode):
    config, layout = in_mode(SMALL, mode)
    tokens = uneven(config, rank.size)
    with rank.exchange(config) as exchange:
        captured = Round.draw(rank, config, 0, layout, tokens).play(exchange)
        graph = capture(lambda: captured.queue(exchange))
        for seed in range(1, 5):
            fresh = Round.draw(rank, config, seed, layout, tokens, masked=0.2, skew=seed / 2)
            replay_with(graph, captured, fresh)
            exchange.check()
            fresh.verify()
            if seed == 2:  # an eager dispatch, never combined, between two replays
                Round.draw(rank, config, 9, layout).dispatch(exchange)


@on_ranks(4, 8, transports=["nvshmem"])
@pytest.mark.parametrize("mode", MODES)
def test_graphs_of_every_size_meet_each_other(rank, mode):
    """A captured round takes kernels for its own T. The largest is counted in several parts."""
    config, layout = in_mode(replace(SMALL, max_tokens=1700), mode)
    with rank.exchange(config) as exchange:
        for seed, sizes in enumerate([(8,), (1700, 3, 200, 0, 1025), (100,), (2,)]):
            tokens = [sizes[index % len(sizes)] for index in range(rank.size)]
            captured = Round.draw(rank, config, seed, layout, tokens).play(exchange)
            fresh = Round.draw(rank, config, 9, layout, tokens, masked=0.1, skew=1.0)
            replay_with(capture(partial(captured.queue, exchange)), captured, fresh)
            exchange.check()
            fresh.verify()


@on_ranks(4, transports=["nvshmem"])
@pytest.mark.parametrize("cause", ["more_tokens", "expert_layout", "no_combine", "torch", "kernel"])
def test_unused_rows_are_masked_again_after(rank, cause):
    config = replace(SMALL, max_tokens=1700)
    few, many = (Round.draw(rank, config, n, "rank", [n] * rank.size) for n in (3, 900))
    with rank.exchange(config) as exchange:
        few.play(exchange)
        if cause == "more_tokens":
            many.play(exchange)
        elif cause == "expert_layout":
            Round.draw(rank, config, 0, "expert", [900] * rank.size).play(exchange)
        elif cause == "no_combine":
            many.dispatch(exchange)
        else:
            got = few.dispatch(exchange)
            if cause == "torch":
                got.ids[700, 1], got.weights[701, 1] = 5, 1.0
            else:  # PyTorch does not see a write through `data`
                got.ids.data[:, 1].add_(1)
            exchange.combine(got.y, got)
        few.play(exchange)
        assert not few.seen["weights"][few.seen["ids"] < 0].any()


@on_ranks(4, transports=["nvshmem", "symm_mem"])
def test_a_closed_exchange_may_be_collected_during_a_capture(rank):
    with rank.exchange(SMALL) as exchange:
        cycle = [exchange._backend, Round.draw(rank, SMALL, 0, "rank").dispatch(exchange)]
    cycle.append(cycle)
    backend, ones = weakref.ref(cycle[0]), torch.ones(3, device=rank.device)
    del exchange
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        del cycle
        gc.collect()
        assert backend() is None
        ones += 1
    graph.replay()
    assert ones.tolist() == [2, 2, 2]
    with rank.exchange(SMALL) as exchange:
        played = Round.draw(rank, SMALL, 1, "rank").play(exchange)
        exchange.check()
        played.verify()


@on_ranks(4, transports=["nvshmem"])
def test_graph_of_a_dispatch_alone_replays(rank):
    """Whether a dispatch must first release the slots is decided on the device."""
    tokens = [16] * rank.size
    with rank.exchange(SMALL) as exchange:
        captured = Round.draw(rank, SMALL, tokens=tokens).play(exchange)
        graph = capture(lambda: captured.experts(captured.dispatch(exchange)))
        rounds = [Round.draw(rank, SMALL, seed, tokens=tokens) for seed in range(1, 9)]
        for seed, fresh in enumerate(rounds):
            if seed % rank.size == rank.index:
                torch.cuda._sleep(2_000_000)
            replay_with(graph, captured, fresh)
            fresh.seen = {name: value.clone() for name, value in fresh.seen.items()}
        exchange.check()
    for fresh in rounds:
        fresh.verify_dispatch()


@on_ranks(4, transports=["nvshmem"])
@pytest.mark.parametrize("mode", MODES)
def test_eager_calls_never_wait_for_the_device(rank, mode):
    config, layout = in_mode(SMALL, mode)
    with rank.exchange(config) as exchange:
        played = Round.draw(rank, config, 0, layout).play(exchange)
        if rank.index == 0:  # it queues a whole round before its peers start theirs
            played.queue(exchange)
        rank.barrier()
        if rank.index != 0:
            played.queue(exchange)
        exchange.check()
        played.verify()


@on_ranks(4, transports=["nvshmem"])
@pytest.mark.parametrize("mode", MODES)
def test_waits_of_one_exchange_never_starve_another(rank, mode):
    """Each could fill the GPU, and their streams start in a different order on odd ranks."""
    config, layout = in_mode(LARGE, mode)
    streams = [torch.cuda.Stream() for _ in range(2)]
    rounds = [Round.draw(rank, config, seed, layout, [512] * rank.size) for seed in range(2)]
    first, second = (rank.exchange(config, timeout=10.0) for _ in range(2))
    with first, second:
        rank.synchronize()
        for late in (None, rank.index % 2, 1 - rank.index % 2):  # the first pass warms up
            for n, exchange in enumerate((first, second)):
                with torch.cuda.stream(streams[n]):
                    poison(rounds[n].out)
                    if n == late:
                        torch.cuda._sleep(20_000_000)
                    rounds[n].queue(exchange)
            rank.synchronize()
            first.check()
            second.check()
            for played in rounds:
                played.verify()


@on_ranks(4, 8, transports=["nvshmem"])
@pytest.mark.parametrize("combine", ["exact", "reduced"])
def test_deepseek_prefill(rank, combine):
    """Compared in chunks, so that eight ranks fit one 80 GB card."""
    tokens, chunk, device = 4096, 512, rank.device
    config = replace(SMALL, num_experts=256, top_k=8, hidden=7168, max_tokens=tokens)
    config = replace(config, combine=combine)
    random = torch.Generator(device).manual_seed(0)
    shape = (rank.size, tokens)
    xs = torch.randn(*shape, config.hidden, generator=random, device=device, dtype=config.dtype)
    ids = torch.rand(*shape, 256, generator=random, device=device).topk(8).indices.int()
    weights = torch.rand(tokens, 8, generator=random, device=device)
    numbers = torch.arange(rank.size * tokens).view(*shape, 1)  # each stands for its row
    origins, info, counts, total = reference.dispatch(config, rank.index, numbers, ids.cpu())
    x, my_ids = xs[rank.index], ids[rank.index]

    with rank.exchange(config) as exchange:
        got = exchange.dispatch(x, my_ids, weights)  # only to fill the results with NaN
        poison(got.expand_x[: int(total)])
        got = exchange.dispatch(x, my_ids, weights)
        exchange.check()
        assert_same_bits("expert_token_nums", got.expert_token_nums, counts)
        assert_same_bits("recv_count", got.recv_count, total)
        assert_same_bits("assist_info", got.assist_info[: len(info)], info)
        experts = torch.tensor(list(exchange.local_experts)).repeat_interleave(counts).to(device)
        pieces = (got.expand_x[: len(info)], origins[:, 0].to(device), experts)
        for rows, origin, expert in zip(*(t.split(8 * chunk) for t in pieces), strict=True):
            assert_same_bits("expand_x", rows, xs.flatten(0, 1)[origin])
            rows.copy_(apply_experts(config, rows, None, expert))
        out = exchange.combine(got.expand_x, got, out=poison(torch.empty_like(x)))
        exchange.check()

    experts, ranks = reference.destinations(config, rank.size, rank.index, my_ids)
    for start in range(0, tokens, chunk):
        part = slice(start, start + chunk)
        outputs = apply_experts(config, x[part, None], None, experts[part])
        expected = reference.combine(config, outputs, weights[part], ranks[part])
        assert_same_bits(f"combine's result from token {start}", out[part], expected)
