"""How a failure reaches the user: once, briefly, and with an exit status."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from epmoe.errors import ConfigError, Error, PeerError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_TURN_SECONDS = 10


def _stop(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Signals unwind the stack, so that daemons stop and peers are told. Handlers are restored."""
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number, handler in handlers.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _is_anothers_to_report(error: Exception) -> bool:
    every_rank_has_it = isinstance(error, ConfigError) and os.environ.get("LOCAL_RANK", "0") != "0"
    return every_rank_has_it or isinstance(error, PeerError)


def exit_status(job: Callable[[], int]) -> int:
    """Run a process's job."""
    try:
        with stopping_on_signals():
            return job()
    except (Error, torch.OutOfMemoryError) as error:
        if _is_anothers_to_report(error):
            time.sleep(_TURN_SECONDS)  # torchrun stops this rank as soon as that one has exited
        is_config = isinstance(error, ConfigError)
        where = f"rank {os.environ['RANK']}: " if "RANK" in os.environ and not is_config else ""
        print(f"epmoe: {where}{error}", file=sys.stderr, flush=True)
        return 2 if is_config else 1
