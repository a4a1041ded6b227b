"""What the providers of GPU windows have in common."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from epmoe.errors import ConfigError


@dataclass(frozen=True)
class DeviceWindow:
    memory: Tensor  # this rank's window, as uint8
    addresses: tuple[int, ...]  # every rank's window, as mapped into this process
    release: Callable[[], None]  # local: it never waits for a peer
    # Its mappings are about to change, so its provider must never hand their addresses out again.
    retire: Callable[[], None] = lambda: None


def require_free_memory(size: int, device: torch.device) -> None:
    if torch.cuda.mem_get_info(device)[0] < size:
        torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    if free < size:
        raise ConfigError(
            f"the window needs {size} bytes ({size / 2**30:.1f} GiB), but {device} has {free} "
            f"({free / 2**30:.1f} GiB) free; lower max_tokens"
        )


@contextlib.contextmanager
def environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    """Set the variables that the user has not set, for the length of a library's start-up."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
