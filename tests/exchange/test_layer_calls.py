"""Layers on one exchange: ranks out of step, threads, streams, and calls that are made again."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import on_ranks
from harness.rounds import SMALL, Round
from layer.test_layer import Model, make_config, tokens

from epmoe import Experts, InputError, MoELayer, PeerError

CONFIG = make_config()
# On a Hopper GPU, layers on symm_mem are fused unless they are told otherwise.
TRANSPORTS = ("host", "gloo", "symm_mem")


def two_models(rank):
    return [Model(CONFIG, rank.device, seed=seed) for seed in (0, 10)]


def capture(layer, x):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        out = layer(x)
    return graph, out


# Each rank's calls, as (layer, rounds).
SLIPS = {
    "rounds": ([(0, 2), (1, 1)], [(0, 1), (1, 2)]),
    "agreement": ([(0, 1), (1, None)], [(0, None), (1, 1)]),
    "layers": ([(0, 1), (1, 1)], [(1, 1), (0, 1)]),
}


@on_ranks(2, transports=TRANSPORTS)
def test_ranks_out_of_step_between_layers_are_refused(rank):
    models, x = two_models(rank), tokens(rank, CONFIG, 5)
    for slip, calls in SLIPS.items():
        with rank.exchange(CONFIG) as exchange:
            fused = False if slip == "agreement" and rank.index else None
            layers = [model.layer(exchange, fused=fused) for model in models]
            outs = []
            with pytest.raises(PeerError, match="out of step") as caught:
                for index, rounds in calls[rank.index]:
                    outs.append(layers[index](x, rounds=rounds))
                exchange.check()
            assert caught.value.ranks == [1 - rank.index]
            assert all(out.isnan().all() for out in outs)


@on_ranks(2, transports=["symm_mem"])
def test_graphs_of_different_layers_are_refused(rank):
    models, x = two_models(rank), tokens(rank, CONFIG, 5)
    with rank.exchange(CONFIG) as exchange:
        layers = [model.layer(exchange) for model in models]
        for layer in layers:
            layer(x)
        graphs = [capture(layer, x) for layer in layers]
        for model, (graph, out) in zip(models, graphs, strict=True):
            out.fill_(torch.nan)
            graph.replay()
            model.assert_matches(out, x)
        graph, out = graphs[rank.index]
        graph.replay()
        with pytest.raises(PeerError, match="out of step"):
            exchange.check()
        assert out.isnan().all()


@on_ranks(2, transports=TRANSPORTS)
def test_ranks_may_build_and_call_their_layers_each_in_its_own_way(rank):
    models, x = two_models(rank), tokens(rank, CONFIG, 5)
    with rank.exchange(CONFIG) as exchange:
        # In another order, and with weights that come later.
        order = (1, 0) if rank.index else (0, 1)
        blank = Model(CONFIG, rank.device, seed=20 + rank.index)
        layers = {index: blank.layer(exchange) for index in order}
        for index, model in enumerate(models):
            layers[index].load_state_dict(model.layer(exchange).state_dict())
            model.assert_matches(layers[index](x), x)
        # One rank routes for itself, and then makes the exchange's own calls.
        model, parts = models[0], models[0].parts(exchange)
        weights, ids = parts["router"](x, CONFIG.top_k)
        if rank.index:
            bare = MoELayer(exchange, None, parts["experts"])
            model.assert_matches(bare(x, ids=ids, weights=weights), x)
            got = exchange.dispatch(x, ids, weights)
            y = Experts._serve_received(
                parts["experts"], got.expand_x, None, got.expert_token_nums, x.dtype, False
            )
            model.assert_matches(exchange.combine(y, got), x)
        else:
            layer = model.layer(exchange)
            for rounds in (None, 1):
                model.assert_matches(layer(x, rounds=rounds), x)
        exchange.check()


@on_ranks(1, 2, transports=TRANSPORTS)
def test_threads_that_call_one_layer_take_turns(rank):
    model = Model(CONFIG, rank.device)
    batches = [tokens(rank, CONFIG, count, count) for count in (3, 11)]
    with rank.exchange(CONFIG) as exchange:
        layer = model.layer(exchange)
        expected = [layer(x) for x in batches]
        exchange.check()

        def serve(x):
            stream = torch.cuda.Stream(rank.device) if x.is_cuda else None
            with torch.cuda.stream(stream):
                return [layer(x) for _ in range(15)]

        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(serve, batches))
        exchange.check()
    for x, first, outs in zip(batches, expected, results, strict=True):
        model.assert_matches(first, x)
        assert all(torch.equal(out, first) for out in outs)


@on_ranks(2, transports=["host"])
def test_a_dispatch_is_safe_from_other_threads_until_it_is_combined(rank):
    played, other = Round.draw(rank, SMALL), Round.draw(rank, SMALL, 1)
    with rank.exchange(SMALL) as exchange, ThreadPoolExecutor(1) as pool:
        got = played.dispatch(exchange)
        with pytest.raises(InputError, match="another thread has not combined"):
            pool.submit(other.dispatch, exchange).result()
        pool.submit(played.combine, exchange, got).result()
        played.verify()
        ended = threading.Thread(target=played.dispatch, args=(exchange,))
        ended.start()
        ended.join()
        other.play(exchange)


@on_ranks(1, 2, transports=["symm_mem"])
def test_a_call_on_another_stream_follows_the_last_one(rank):
    model, x = Model(CONFIG, rank.device), tokens(rank, CONFIG, 5)
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with rank.exchange(CONFIG) as exchange:
        layer = model.layer(exchange)
        layer(x)
        exchange.check()
        with torch.cuda.stream(first):
            torch.cuda._sleep(200_000_000)
            early, ended = layer(x, rounds=1), first.record_event()
        with torch.cuda.stream(second):
            late = layer(x, rounds=1)
        second.synchronize()
        assert ended.query()
        exchange.check()
        for out in (early, late):
            model.assert_matches(out, x)


@on_ranks(2, transports=TRANSPORTS)
def test_a_call_that_fails_before_it_sends_leaves_no_trace(rank):
    model, x = Model(CONFIG, rank.device), tokens(rank, CONFIG, 20 if rank.index else 2)
    with rank.exchange(CONFIG) as exchange:
        layer = model.layer(exchange)
        pending = exchange.start_dispatch(x[:2], layer.router(x[:2], CONFIG.top_k)[1])
        if rank.index:
            with pytest.raises(InputError, match="pending"):
                layer(x)
        pending.wait()
        for rounds in (None, 3):
            if rank.index:
                hook = layer.router.register_forward_hook(lambda *_: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    layer(x[:1])
                hook.remove()
            model.assert_matches(layer(x, rounds=rounds), x)
        model.assert_matches(layer(x), x)
        exchange.check()


@on_ranks(2, transports=["host"])
def test_a_rank_that_gives_a_call_up_between_its_rounds_is_out_of_step(rank):
    model, x = Model(CONFIG, rank.device), tokens(rank, CONFIG, 12)
    with rank.exchange(CONFIG) as exchange:
        layer = model.layer(exchange)
        if rank.index:  # fails in the second round, which has 4 tokens
            hook = layer.router.register_forward_hook(
                lambda _, x, out: (out, 1 / (len(x[0]) - 4))[0]
            )
            with pytest.raises(ZeroDivisionError):
                layer(x)
            hook.remove()
        with pytest.raises(PeerError, match="out of step"):
            layer(x[:4], rounds=1) if rank.index else layer(x)


@on_ranks(2, transports=["host", "gloo"])
def test_an_interrupted_wait_ends_the_exchange_on_every_rank(rank):
    played = Round.draw(rank, SMALL)
    with rank.exchange(SMALL) as exchange:
        if rank.index:
            handler = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            pending = played.start_dispatch(exchange)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(ZeroDivisionError):
                pending.wait()
            signal.signal(signal.SIGALRM, handler)
        rank.barrier()
        with pytest.raises(PeerError, match="rank 1 left"):
            played.queue(exchange)
