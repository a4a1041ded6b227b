"""Deadlines for the integrations' own calls to a process group, whose timeout may be an hour."""

import torch.distributed as dist

from epmoe.checks import real_number
from epmoe.errors import ConfigError, PeerError
from epmoe.exchange.eager.handshake import polls

_MAX_SECONDS = 1e9


def seconds(name: str, value: object) -> float:
    """For a timeout that an exchange will be given only in a later call."""
    if not 0 < (number := real_number(value)) <= _MAX_SECONDS:
        raise ConfigError(f"{name} must be above 0 and at most {_MAX_SECONDS:g} s, got {value!r}")
    return number


def finish(work: dist.Work, name: str, timeout: float) -> None:
    """A group does not tell which rank is at fault, so the error lists none."""
    try:
        if any(work.is_completed() for _ in polls(timeout)):
            work.wait()
            return
    except RuntimeError as error:
        raise PeerError(f"a peer failed in {name}: {str(error).splitlines()[0]}") from error
    raise PeerError(f"a peer did not join {name} within {timeout:g} s")
