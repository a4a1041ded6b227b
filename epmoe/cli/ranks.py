"""One rank's place in its job: its device and its process groups."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from epmoe import ConfigError, PeerError
from epmoe.cli.settings import LONGEST_WAIT, Common
from epmoe.cli.torchrun import fresh_store
from epmoe.jit import under_mps

Value = TypeVar("Value")
_START_SECONDS = 120  # beyond the timeout: on another node, torch may still be loading


@dataclass(frozen=True)
class Seat:
    device: torch.device
    shared_gpu: bool  # some GPU of this node serves several ranks
    backend: str


def choose_seat(local_rank: int, local_ranks: int, gpus: int, backend: str = "auto") -> Seat:
    """One GPU per rank with NCCL where there are enough, else GPUs in turn, else the CPU."""
    device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
    if backend == "auto":
        backend = "nccl" if gpus >= local_ranks else "gloo"
    return Seat(device, 0 < gpus < local_ranks, backend)


@dataclass(frozen=True)
class Rank(Seat):
    index: int
    world_size: int
    control: Any  # a Gloo group of all ranks, which keeps bookkeeping off the GPU

    @property
    def under_mps(self) -> bool:
        return self.device.type == "cuda" and under_mps(self.device)

    @property
    def hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{platform.machine()} CPU"

    def print(self, *parts: object) -> None:
        if self.index == 0:
            print(*parts, flush=True)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def barrier(self) -> None:
        """Wait until every rank's device is idle."""
        self.synchronize()
        with _meeting():
            dist.barrier(self.control)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's picklable value, on every rank."""
        values = [value] * self.world_size
        with _meeting():
            dist.all_gather_object(values, value, self.control)
        return values


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


@contextmanager
def _meeting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # all that Gloo raises
        raise PeerError(f"another rank is gone: {_first_line(error)}") from None


def _environment(seat: Seat, index: int, one_node: bool) -> dict[str, str]:
    variables = {}
    if one_node:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        for library in ("GLOO_SOCKET", "NCCL_SOCKET", "NVSHMEM_BOOTSTRAP_UID_SOCK"):
            variables[f"{library}_IFNAME"] = loopback
        variables["NVSHMEM_REMOTE_TRANSPORT"] = "none"
    if seat.shared_gpu:
        variables["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        # NCCL refuses two ranks on one GPU unless it takes them for separate hosts.
        variables["NCCL_HOSTID"] = f"epmoe-rank-{index}"
    return variables


def _select(device: torch.device) -> None:
    try:
        torch.cuda.set_device(device)
    except RuntimeError as error:  # such as a driver that is older than torch's CUDA
        cause = _first_line(error)
        raise ConfigError(f"torch cannot use {device} (device=cpu needs no GPU): {cause}") from None


@contextmanager
def join(settings: Common) -> Iterator[Rank]:
    """Select this rank's device and start the default process group."""
    index, world_size, local_rank, local_ranks = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    gpus = torch.cuda.device_count() if settings.on_gpu else 0
    seat = choose_seat(local_rank, local_ranks, gpus, settings.backend)
    for name, value in _environment(seat, index, local_ranks == world_size).items():
        os.environ.setdefault(name, value)
    if gpus:
        _select(seat.device)
    store = fresh_store(_START_SECONDS + min(settings.timeout, LONGEST_WAIT))
    store.set_timeout(dist.default_pg_timeout)
    device_id = seat.device if seat.backend == "nccl" else None
    try:
        dist.init_process_group(
            seat.backend, store=store, rank=index, world_size=world_size, device_id=device_id
        )
        control = dist.group.WORLD if seat.backend == "gloo" else dist.new_group(backend="gloo")
    except RuntimeError as error:
        raise ConfigError(
            f"the ranks could not connect ({_first_line(error)}); "
            "check GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME"
        ) from None
    rank = Rank(seat.device, seat.shared_gpu, seat.backend, index, world_size, control)
    try:
        yield rank
    finally:
        rank.synchronize()  # a client that exits with a kernel in flight blocks its MPS server
    rank.barrier()
    dist.destroy_process_group()
