"""Agreement between ranks at construction, and the choice of a transport."""

import dataclasses
import os
import socket
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from epmoe.config import MAX_RANKS, MoEConfig
from epmoe.errors import ConfigError
from epmoe.exchange.backend import Backend
from epmoe.exchange.cuda import CudaBackend
from epmoe.exchange.window import nvshmem, symm_mem
from epmoe.exchange.window.team import Team

TRANSPORTS = ("auto", "nvshmem", "symm_mem", "host", "collective")


@dataclass(frozen=True)
class Seat:
    """Where a rank runs."""

    node: tuple[str, str]
    gpu: str | None  # a UUID, because ranks may number their GPUs differently


def require_agreement(team: Team, config: MoEConfig, transport: str) -> None:
    mine = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    first, *others = team.gather(mine | {"transport": transport, "device type": team.device.type})
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs.get(name) != value:
                raise ConfigError(
                    f"ranks disagree on {name}: rank 0 has {value!r}, "
                    f"rank {rank} has {theirs.get(name)!r}"
                )


def _visible_gpus() -> list[str]:
    return [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]


def shares_needlessly(seats: Sequence[Seat], rank: int, visible_gpus: int) -> bool:
    """Whether this rank shares its GPU while another on its node stands free."""
    taken = [seat.gpu for seat in seats if seat.node == seats[rank].node]
    return taken.count(seats[rank].gpu) > 1 and len(set(taken)) < visible_gpus


def _window_obstacle(team: Team) -> str | None:
    """Why these ranks cannot map each other's memory, as far as this rank can see."""
    gpus = _visible_gpus() if team.device.type == "cuda" else []
    node = (socket.gethostname(), os.environ.get("GROUP_RANK", ""))
    seats = team.gather(Seat(node, gpus[team.device.index] if gpus else None))
    if shares_needlessly(seats, team.rank, len(gpus)):
        warnings.warn(
            f"several ranks share {team.device} while another GPU stands free: call "
            "torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before making the Exchange",
            stacklevel=5,
        )
    if (nodes := len({seat.node for seat in seats})) > 1:
        return f"the ranks span {nodes} nodes"
    if team.size > MAX_RANKS:
        return f"there are {team.size} ranks, and windows serve at most {MAX_RANKS}"
    for rank, seat in enumerate(seats):
        peer = gpus.index(seat.gpu) if seat.gpu in gpus else team.device.index
        if peer != team.device.index and not torch.cuda.can_device_access_peer(team.device, peer):
            return f"rank {team.rank} has no peer access to the GPU of rank {rank}"
    return None


def _start_nvshmem(team: Team) -> str | None:
    """Why it did not start, if so, which is then so on every rank."""
    try:
        nvshmem.start(team)
    except ConfigError as error:
        return str(error)
    return None


def choose_transport(team: Team, wanted: str) -> str:
    """The same answer, or the same error, on every rank."""

    def on_any_rank(obstacle: str | None) -> str | None:
        return next(filter(None, team.gather(obstacle)), None)

    on_gpu = team.device.type == "cuda"
    no_window = on_any_rank(_window_obstacle(team))
    if wanted == "collective" or (wanted == "auto" and no_window):
        return "collective"
    if wanted == "auto":
        if not on_gpu:
            return "host"
        # NVSHMEM serves one group for good, which a world of one should not use up.
        if team.size == 1 or on_any_rank(nvshmem.obstacle(team)):
            return "symm_mem"
        if obstacle := _start_nvshmem(team):
            warnings.warn(f"the exchange takes 'symm_mem', not 'nvshmem': {obstacle}", stacklevel=4)
        return "symm_mem" if obstacle else "nvshmem"
    obstacle = no_window
    if on_gpu == (wanted == "host"):
        obstacle = f"it needs {'the CPU' if on_gpu else 'a CUDA device'}, and got {team.device}"
    elif wanted == "nvshmem":
        obstacle = no_window or on_any_rank(nvshmem.obstacle(team)) or _start_nvshmem(team)
    if obstacle:
        raise ConfigError(f"transport {wanted!r} cannot work: {obstacle}")
    return wanted


def open_backend(
    transport: str,
    config: MoEConfig,
    team: Team,
    timeout: float,
    max_sms: int | None,
    profile: bool,
    expert_load: torch.Tensor,
) -> Backend:
    if transport == "host":
        from epmoe.exchange.eager.host import HostBackend

        return HostBackend(config, team, timeout, expert_load)
    if transport == "collective":
        from epmoe.exchange.eager.collective_fixed import CapturableBackend

        return CapturableBackend(config, team, timeout, expert_load)
    provider = nvshmem if transport == "nvshmem" else symm_mem
    with torch.cuda.device(team.device):
        return CudaBackend(
            config, team, provider.open_window, timeout, max_sms, profile, expert_load
        )
