"""How a failure reaches the user: once, briefly, and with an exit status."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from epmoe.errors import ConfigError, Error, PeerError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_TURN_SECONDS = 5


class Ending(NamedTuple):
    status: int
    error: str | None = None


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


def _report(error: Exception, copy: Path | None) -> int:
    # torchrun stops every rank once one has exited. So a rank waits when another is likely to
    # have the same error, or to know its cause.
    is_config = isinstance(error, ConfigError)
    if isinstance(error, PeerError):
        time.sleep(2 * _TURN_SECONDS)
    elif is_config and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_TURN_SECONDS)
    where = f"rank {os.environ['RANK']}: " if "RANK" in os.environ and not is_config else ""
    print(f"epmoe: {where}{error}", file=sys.stderr, flush=True)
    if copy:
        with suppress(OSError), copy.open("x", encoding="utf-8") as file:
            file.write(f"{where}{error}")
    return 2 if is_config else 1


def exit_status(job: Callable[[], int], copy: Path | None = None) -> int:
    """Run a process's job. The first process to report an error also writes it to `copy`."""
    with stopping_on_signals():
        try:
            return job()
        except (Error, torch.OutOfMemoryError) as error:
            return _report(error, copy)
