"""Constructing and closing: deadlines, failures on one rank, settings, and what is left behind."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import NO_GPU, on_ranks
from harness.pools import free_port
from harness.rounds import SMALL, Round
from layer.test_layer import Model, make_config, tokens

from epmoe import ConfigError, PeerError
from epmoe.exchange import exchange as exchange_module
from epmoe.exchange import transports
from epmoe.exchange.eager import backend as eager

TIMEOUT = 0.3
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


@contextlib.contextmanager
def in_time():
    start = time.monotonic()
    yield
    assert time.monotonic() - start < TIMEOUT + 2


def assert_usable(rank):
    """The process group, and a new exchange on it."""
    total = torch.ones(1, device=rank.device)
    dist.all_reduce(total, group=rank.group)
    assert total.item() == rank.size
    with rank.exchange(SMALL) as exchange:
        Round.draw(rank, SMALL).play(exchange)


@on_ranks(4, transports=["host"])
@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_constructs_is_named(rank, absent):
    rank.barrier()
    if rank.index != absent:
        with in_time(), pytest.raises(PeerError, match=f"rank {absent} gave no sign") as caught:
            rank.exchange(SMALL, timeout=TIMEOUT)
        assert caught.value.ranks == [absent]
    assert_usable(rank)


@on_ranks(2, transports=["host"])
def test_a_rank_that_works_for_longer_than_the_timeout_is_waited_for(rank):
    """As when it compiles."""
    original = exchange_module.map_experts
    rank.barrier()
    with pytest.MonkeyPatch.context() as patch:
        if rank.index:
            slow = lambda *arguments: time.sleep(TIMEOUT + 1.3) or original(*arguments)  # noqa: E731
            patch.setattr(exchange_module, "map_experts", slow)
        with rank.exchange(SMALL, timeout=TIMEOUT) as exchange:
            assert exchange.transport == "host"


def stop_the_store(rank, port):
    dist.destroy_process_group()
    store = dist.TCPStore("127.0.0.1", port, rank.size, is_master=rank.index == 0)
    dist.init_process_group("gloo", store=store, rank=rank.index, world_size=rank.size)
    rank.control, config = dist.group.WORLD, make_config()
    host = rank.gather(os.getpid())[0]
    called, closed = (rank.exchange(config, timeout=TIMEOUT) for _ in range(2))
    layer = Model(config, "cpu").layer(called)
    rank.barrier()
    if rank.index:
        os.kill(host, signal.SIGSTOP)
        try:
            for wait in (
                lambda: layer(tokens(rank, config, 2)),
                lambda: rank.exchange(config, timeout=TIMEOUT),
            ):
                with in_time(), pytest.raises(PeerError) as caught:
                    wait()
                assert caught.value.ranks == [0]
            for exchange in (called, closed):
                with in_time():
                    exchange.close()
        finally:
            os.kill(host, signal.SIGCONT)
    assert_usable(rank)
    rank.barrier()


def test_a_store_whose_host_has_stopped_holds_nothing_past_the_timeout(ranks):
    ranks.run(stop_the_store, free_port(), world=2, transport="gloo", fresh=True)


@on_ranks(2, transports=["host", "gloo", "symm_mem"])
def test_any_step_that_fails_on_one_rank_is_refused_on_all(rank):
    def broken(*_):
        raise OSError("it broke")

    steps = [(transports, "shares_needlessly"), (exchange_module, "open_agreement")]
    steps += [(eager, "map_experts")] * (rank.device.type == "cpu")
    for number, (module, name) in enumerate(steps):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError, match="it broke"):
            if rank.index == number % 2:
                patch.setattr(module, name, broken)
            rank.exchange(SMALL)
    assert_usable(rank)


@on_ranks(2, transports=["host"])
def test_numpy_numbers_are_options(rank):
    for timeout in (np.int32(30), np.float32(30)):
        with rank.exchange(SMALL, timeout=timeout, max_sms=np.int8(100)) as exchange:
            Round.draw(rank, SMALL).play(exchange)


@LINUX
@on_ranks(2, transports=["host", "gloo", "symm_mem"])
def test_calls_and_exchanges_leave_nothing_behind(rank):
    config, store = make_config(), dist.group.WORLD.get_group_store()
    model, x = Model(config, rank.device), tokens(rank, config, 2)

    def holdings():
        gc.collect()
        rank.barrier()
        found = store.num_keys(), len(os.listdir("/proc/self/fd")), threading.active_count()
        rank.barrier()
        return found

    with rank.exchange(config) as exchange:
        layer = model.layer(exchange)
        model.assert_matches(layer(x), x)
        before = holdings()
        for _ in range(5):
            model.assert_matches(layer(x), x)
        assert holdings() == before
    del exchange, layer
    before = holdings()
    for _ in range(3):
        with rank.exchange(config) as exchange:
            model.layer(exchange)(x)
    with pytest.raises(ConfigError):
        rank.exchange(replace(config, top_k=1 + rank.index % 2))
    assert holdings() == before


def run_out_of_memory(rank):
    import resource

    size = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (size + (2 << 30),) * 2)
    config = replace(SMALL, num_experts=32, top_k=32, hidden=8192, max_tokens=4096)
    with pytest.raises(ConfigError, match=r"need \d+ bytes.* Lower max_tokens"):
        rank.exchange(config, transport="host")
    with rank.exchange(config) as exchange:
        played = Round.draw(rank, config, 0, "rank", [1, 1])
        with pytest.raises(ConfigError, match=rf"lower max_tokens.* {2 << 30} bytes") as caught:
            exchange.dispatch(played.mine.x, played.mine.ids)
        assert isinstance(caught.value, torch.OutOfMemoryError)
        assert played.dispatch(exchange).ids.ge(0).sum() == 32
    assert_usable(rank)


@LINUX
def test_sizes_beyond_the_memory_are_refused_with_their_bytes(ranks):
    ranks.run(run_out_of_memory, world=2, transport="gloo", fresh=True)


@contextlib.contextmanager
def changed(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


@on_ranks(2, transports=["host", "gloo", "symm_mem"])
def test_torchs_global_settings_change_no_bit(rank):
    deterministic = torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    for setting in (
        lambda: torch.device("meta"),
        lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
        lambda: changed(*deterministic, True),
        lambda: torch.autocast(rank.device.type, torch.float16),
        torch.inference_mode,
    ):
        played = Round.draw(rank, SMALL)
        played.mine.weights = played.mine.weights.bfloat16()
        played.batches[rank.index].weights = played.mine.weights.float().cpu()
        with setting():
            exchange = rank.exchange(SMALL)
            got = played.dispatch(exchange)
        with exchange:
            y = played.experts(got)
            with setting():
                exchange.combine(y, got, out=played.out)
                exchange.check()
        played.verify()


def start_nvshmem(rank):
    os.environ["NVSHMEM_DISABLE_P2P"] = str(rank.index)
    with pytest.raises(ConfigError, match="cannot work.*NVSHMEM_DISABLE_P2P=1"):
        rank.exchange(SMALL)
    with pytest.warns(UserWarning, match="takes 'symm_mem'.*NVSHMEM_DISABLE_P2P=1"):
        exchange = rank.exchange(SMALL, transport="auto")
    with exchange:
        assert exchange.transport == "symm_mem"
        Round.draw(rank, SMALL).play(exchange)
    del os.environ["NVSHMEM_DISABLE_P2P"]
    for _ in range(2):  # the second frees the first one's window
        with rank.exchange(SMALL) as exchange:
            Round.draw(rank, SMALL).play(exchange)
    before = time.process_time()
    time.sleep(1)
    assert time.process_time() - before < 0.5, "an idle rank keeps a core busy"


@pytest.mark.gpu
@NO_GPU
def test_nvshmem_neither_ends_the_process_nor_burns_a_core(ranks):
    ranks.run(start_nvshmem, world=2, transport="nvshmem", fresh=True)
