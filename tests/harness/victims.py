"""Ranks that are killed or stopped at a chosen point, and what their survivors need."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

import epmoe
from harness.rounds import Round

TIMEOUT = 1.5
_PACKAGE = str(Path(epmoe.__file__).parent)


def warmed_up(rank, config, layout="expert", timeout=TIMEOUT):
    """An exchange that has served a round. Any first-use cost is paid under a long timeout."""
    with rank.exchange(config) as exchange:
        Round.draw(rank, config, 0, layout).play(exchange)
    played = Round.draw(rank, config, 0, layout, [16] * rank.size)
    exchange = rank.exchange(config, timeout=timeout)
    played.play(exchange)
    rank.barrier()
    return exchange, played


def strike(rank, how):
    """`how` is "kill" or "stop"."""
    rank.synchronize()  # a kill with a kernel in flight would break an MPS server
    os.kill(os.getpid(), signal.SIGKILL if how == "kill" else signal.SIGSTOP)


def strike_at(rank, how, function, calls=1, lines=0):
    """So many lines of epmoe after the `calls`-th call of its function with that name has begun."""
    seen = stepped = 0

    def trace(frame, event, _):
        nonlocal seen, stepped
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        seen += event == "call" and frame.f_code.co_name == function
        stepped += event == "line" and seen >= calls
        if stepped > lines:
            sys.settrace(None)
            strike(rank, how)
        return trace

    sys.settrace(trace)


class Fate:
    """Made by all ranks, while all are alive."""

    def __init__(self, rank, victim):
        self.is_victim, self._pid = rank.index == victim, rank.gather(os.getpid())[victim]
        survivors = [index for index in range(rank.size) if index != victim]
        self._group = dist.new_group(survivors, backend="gloo")

    def wake(self):
        """Once all survivors are here."""
        dist.barrier(self._group)
        self.__exit__()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """A test that fails must leave no process stopped."""
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGCONT)


def serve_past_a_failure(exchange, step, steps=20):
    """Steps until one fails, excludes, and steps once more. Returns the excluded ranks."""
    for _ in range(steps):
        start = time.monotonic()
        try:
            step()
        except epmoe.PeerError as error:
            excluded = exchange.exclude(error.ranks)
            step()
            print(f"served again after {(seconds := time.monotonic() - start):.2f} s")
            assert seconds < TIMEOUT + 2
            return excluded
    raise AssertionError("no step has failed")
