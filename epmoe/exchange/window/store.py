"""A process group's key-value store, with a deadline on every request.

A store's own timeout does not cover a host that has stopped: the request then blocks for good. So a
thread of its own makes the requests, and the caller waits for that thread.
"""

import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import torch.distributed as dist

_LEAST_WAIT = 0.5  # seconds that a request gets, even past its deadline


class StoreLost(RuntimeError):
    """The store's host is gone, or does not answer."""


def _fulfil(future: Future[Any], action: Callable[..., Any], *arguments: Any) -> None:
    try:
        future.set_result(action(*arguments))
    except Exception as error:
        future.set_exception(error)


def on_thread(name: str, action: Callable[[], Any]) -> tuple[Future[Any], threading.Thread]:
    """On a daemon thread, which can be left behind if the action never ends."""
    future: Future[Any] = Future()
    thread = threading.Thread(target=_fulfil, args=(future, action), name=name, daemon=True)
    thread.start()
    return future, thread


def _serve(requests: queue.SimpleQueue[Any]) -> None:
    while request := requests.get():
        _fulfil(*request)
        del request  # so that the store is never destroyed on this thread


class TimedStore:
    """The keys under `prefix`. Requests name a method of `dist.Store`, and are made in order."""

    def __init__(self, store: dist.Store, prefix: str) -> None:
        self._store = dist.PrefixStore(prefix, store)
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._overdue: Future[Any] | None = None
        self._thread = threading.Thread(
            target=_serve, args=(self._requests,), name="epmoe-store", daemon=True
        )
        self._thread.start()
        self._stop = weakref.finalize(self, self._requests.put, None)
        self._stop.atexit = False

    def tell(self, method: str, *arguments: Any) -> Future[Any]:
        """Queue a request, and wait for nothing."""
        future: Future[Any] = Future()
        self._requests.put((future, getattr(self._store, method), *arguments))
        return future

    def ask(self, deadline: float, method: str, *arguments: Any) -> Any:
        """The answer, by `deadline` on `time.monotonic()`."""
        future = self.tell(method, *arguments)
        if not self._is_stuck():
            wait([future], max(deadline - time.monotonic(), 0) + _LEAST_WAIT)
        if not future.done():
            self._overdue = future
            raise StoreLost("it does not answer")
        if error := future.exception():
            raise StoreLost(str(error).partition("\n")[0]) from error
        return future.result()

    def peek(self, deadline: float, key: str) -> bytes:
        """A key's value, or none if it is not there, where `get` would wait for it."""
        return self.ask(deadline, "compare_set", key, "?", "?").removeprefix(b"?")

    def _is_stuck(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def close(self) -> None:
        """Queued requests are still made, but get only a moment to end."""
        self._stop()
        self._thread.join(0 if self._is_stuck() else _LEAST_WAIT)


class Board(TimedStore):
    """Keys that last as long as an exchange. The last rank to close it removes them."""

    def __init__(self, store: dist.Store, prefix: str, ranks: int, keys: Sequence[str]) -> None:
        super().__init__(store, prefix)
        self._ranks, self._keys = ranks, keys

    def close(self) -> None:
        with suppress(StoreLost):
            if self.ask(0, "add", "closed", 1) == self._ranks:
                for key in (*self._keys, "closed"):
                    self.tell("delete_key", key)
        super().close()
