"""Being a rank that a launcher started: its variables, its restarts and its end."""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from epmoe import ConfigError

_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")
VARIABLES = (*_NUMBERS, "MASTER_ADDR")
_POLL_SECONDS = 0.05


def check_variables() -> None:
    """A launcher sets them all. Fewer are left over from another job, and are dropped."""
    if not all(map(os.environ.get, VARIABLES)):
        for name in list(os.environ):
            if name in (*VARIABLES, "GROUP_RANK") or name.startswith("TORCHELASTIC_"):
                del os.environ[name]
        return
    if all(os.environ[name].isdecimal() for name in _NUMBERS):
        rank, world, local_rank, local_ranks, port = (int(os.environ[name]) for name in _NUMBERS)
        if rank < world and local_rank < local_ranks <= world and port < 1 << 16:
            return
    found = " ".join(f"{name}={os.environ[name]}" for name in _NUMBERS)
    raise ConfigError(f"{found} describe no rank; unset them, and epmoe starts its own ranks")


def torchrun_world_size() -> int | None:
    """The number of ranks, if torchrun started this process."""
    return int(os.environ["WORLD_SIZE"]) if all(map(os.environ.get, VARIABLES)) else None


def is_torchrun_itself() -> bool:
    """Whether the launcher is the real one, which lives as long as its ranks."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def may_restart() -> bool:
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def fresh_store(seconds: float) -> dist.Store:
    """A store with no key of an earlier start, once all ranks have reached it.

    torchrun keeps one store over restarts, where Gloo would find the addresses of dead ranks.
    Nodes count restarts differently, so rank 0 names a prefix. A rank deletes its copy of the name
    and then waits for it, and only a living rank 0 writes it again.
    """
    deadline = time.monotonic() + seconds
    try:
        store, rank, world = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
        if rank:
            store.delete_key(f"epmoe-start/{rank}")
            name = store.get(f"epmoe-start/{rank}").decode()
            store.set(f"{name}/joined/{rank}", "")
            return dist.PrefixStore(name, store)
        name, late = uuid.uuid4().hex, list(range(1, world))
        while late := [peer for peer in late if not store.check([f"{name}/joined/{peer}"])]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"ranks {late} did not come")
            for peer in late:
                store.set(f"epmoe-start/{peer}", name)
            time.sleep(_POLL_SECONDS)
        return dist.PrefixStore(name, store)
    except (dist.DistError, TimeoutError) as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise ConfigError(
            f"the ranks did not meet at {place} within {seconds:g} s ({str(error).splitlines()[0]})"
            "; if no launcher started this command, unset LOCAL_WORLD_SIZE"
        ) from None
