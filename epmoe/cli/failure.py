"""How a failure reaches the user: once, briefly, and with an exit status."""

import io
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import NamedTuple

import torch

from epmoe import ConfigError, Error, PeerError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_TURN_SECONDS = 5


class Ending(NamedTuple):
    status: int
    error: str | None = None


def _stop(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


@contextmanager
def _handling(
    numbers: Iterable[int], handle: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    """A signal that is ignored stays so, and the handlers are restored."""
    handlers = {number: signal.getsignal(number) for number in numbers}
    for number, handler in handlers.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def stopping_on_signals() -> AbstractContextManager[None]:
    """Signals unwind the stack, so that daemons stop and peers are told."""
    return _handling(STOP_SIGNALS, _stop)


@contextmanager
def deferring_signals() -> Iterator[None]:
    """For a clean-up that neither Ctrl-C nor an alarm may cut short."""
    heard: list[int] = []
    try:
        with _handling((*STOP_SIGNALS, signal.SIGALRM), lambda number, _: heard.append(number)):
            yield
    finally:
        for number in heard:
            signal.raise_signal(number)


def _report(error: Exception, tell: Callable[[str], None] | None) -> int:
    # Every rank is stopped once one has failed. So a rank waits when another is likely to
    # have the same error, or to know its cause.
    is_config = isinstance(error, ConfigError)
    if isinstance(error, PeerError):
        time.sleep(2 * _TURN_SECONDS)
    elif is_config and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_TURN_SECONDS)
    where = f"rank {os.environ['RANK']}: " if "RANK" in os.environ and not is_config else ""
    print(f"epmoe: {where}{error}", file=sys.stderr, flush=True)
    if tell:
        tell(f"{where}{error}")
    return 2 if is_config else 1


def _flush() -> None:
    try:
        print(end="", flush=True)
    except OSError:  # Python would try again at exit, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def exit_status(job: Callable[[], int], tell: Callable[[str], None] | None = None) -> int:
    """Run a process's job. An error that it reports is also given to `tell`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    with stopping_on_signals():
        try:
            try:
                return job()
            finally:
                _flush()
        except BrokenPipeError:  # the reader has seen enough, as in `epmoe run | head`
            return 128 + signal.SIGPIPE
        except (Error, OSError, torch.OutOfMemoryError) as error:
            return _report(error, tell)
