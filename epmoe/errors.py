"""The errors that epmoe raises."""

from collections.abc import Iterable

import torch


class Error(Exception):
    """Base of every epmoe error."""


class ConfigError(Error, ValueError):
    """A configuration, or the machine it runs on, cannot work."""


class InputError(Error, ValueError):
    """A call's arguments break the contract."""


class PeerError(Error, RuntimeError):
    """Another rank is silent, gone or out of step. `ranks` lists the ranks at fault."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class MemoryExhausted(ConfigError, torch.OutOfMemoryError):
    """A caller may catch it as either."""


def exhaustion(error: BaseException) -> MemoryExhausted | None:
    """What to raise in place of `error`, if that is an allocator's refusal."""
    message = str(error).partition("\n")[0]
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in message
    if isinstance(error, Error) or not (on_cpu or isinstance(error, torch.OutOfMemoryError)):
        return None
    cause = message.rpartition("DefaultCPUAllocator: ")[2]
    return MemoryExhausted(f"out of memory; lower max_tokens, which sizes the buffers: {cause}")
