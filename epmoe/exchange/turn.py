"""Calls on one exchange take turns: threads on the host, and streams on the GPU."""

import threading
from types import TracebackType

import torch

from epmoe.errors import InputError, exhaustion


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


class Turn:
    """A context around each call. Calls may nest, as those of a layer do."""

    __slots__ = ("_device", "_gpu", "_handle", "_stream", "_timeout", "lock")

    def __init__(self, device: torch.device, timeout: float) -> None:
        self._device, self._timeout, self.lock = device, timeout, threading.RLock()
        self._gpu = device.index if device.type == "cuda" else None
        self._stream: torch.cuda.Stream | None = None  # of the latest call
        self._handle = -1

    def __reduce__(self) -> tuple[object, ...]:
        return Turn, (self._device, self._timeout)

    def wait(self) -> None:
        """Take `lock`."""
        if not self.lock.acquire(timeout=self._timeout):
            raise InputError(
                f"another thread has kept this exchange busy for {self._timeout:g} s: "
                "it serves one call at a time"
            )

    def __enter__(self) -> None:
        if not self.lock.acquire(False):
            self.wait()
        if self._gpu is not None and torch._C._cuda_getCurrentRawStream(self._gpu) != self._handle:
            try:
                self._change_stream()
            except BaseException:
                self.lock.release()
                raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.lock.release()
        if error is not None and (named := exhaustion(error)):
            raise named from error

    def _change_stream(self) -> None:
        """Kernels share the window, scratch memory and counters, so they must not overlap."""
        stream, last = torch.cuda.current_stream(self._device), self._stream
        # A graph cannot wait for work outside it, nor be waited for before it is replayed.
        if last is not None and _is_capturing(last) == _is_capturing(stream):
            stream.wait_stream(last)
        self._stream, self._handle = stream, stream.cuda_stream
