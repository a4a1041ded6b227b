"""The ranks that go on after an exclusion, and how they hand each other their new windows."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


def shared_folder() -> str:
    return "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()


@contextmanager
def open_socket() -> Iterator[socket.socket]:
    """In a folder that only this user can enter."""
    with (
        tempfile.TemporaryDirectory(prefix="epmoe-", dir=shared_folder()) as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as own,
    ):
        own.bind(os.path.join(folder, "s"))
        yield own


@dataclass(frozen=True)
class Survivors:
    rank: int  # this one
    addresses: Mapping[int, str]  # of each one's socket
    excluded: Sequence[int]  # all other ranks, ascending
    socket: socket.socket
    timeout: float

    @property
    def ranks(self) -> list[int]:
        return sorted(self.addresses)

    @contextmanager
    def swapping(self, descriptors: Sequence[int]) -> Iterator[dict[int, list[int]]]:
        """Gives the others these file descriptors. Yields theirs, by rank, and then closes them."""
        deadline, others = time.monotonic() + self.timeout, set(self.addresses) - {self.rank}
        for rank in others:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(self.timeout)
                sender.connect(self.addresses[rank])
                socket.send_fds(sender, [bytes([self.rank])], descriptors)
        received: dict[int, list[int]] = {}
        with ExitStack() as cleanup:
            while len(received) < len(others):
                self.socket.settimeout(max(deadline - time.monotonic(), 1e-3))
                (rank,), received[rank], _, _ = socket.recv_fds(self.socket, 1, len(descriptors))
                for descriptor in received[rank]:
                    cleanup.callback(os.close, descriptor)
            yield received
