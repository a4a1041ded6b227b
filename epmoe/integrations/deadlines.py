"""Deadlines for the integrations' own calls to a process group, whose timeout may be an hour."""

import torch.distributed as dist

from epmoe.errors import PeerError
from epmoe.exchange.eager.handshake import polls


def finish(work: dist.Work, name: str, timeout: float) -> None:
    """A group does not tell which rank is at fault, so the error lists none."""
    try:
        if any(work.is_completed() for _ in polls(timeout)):
            work.wait()
            return
    except RuntimeError as error:
        raise PeerError(f"a peer failed in {name}: {str(error).splitlines()[0]}") from error
    raise PeerError(f"a peer did not join {name} within {timeout:g} s")
