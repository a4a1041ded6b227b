"""A small real exchange on each transport, on ranks of their own.

One job tries the transports in turn. A failure ends that job, and a new one tries the rest.
"""

import json
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from epmoe import Error, Exchange, MoEConfig, PeerError, reference
from epmoe.cli.doctor.finding import Finding, brief
from epmoe.cli.launch import launch_job
from epmoe.cli.ranks import Rank
from epmoe.cli.settings import Common

_CONFIG = MoEConfig(num_experts=16, top_k=4, hidden=256, max_tokens=8, dtype=torch.bfloat16)
_ROUNDS = 3
_START_SECONDS = 120
_REMEDIES = {
    "nvshmem": "run again with NVSHMEM_DEBUG=INFO for the cause; meanwhile use transport=symm_mem",
    "symm_mem": "run all ranks as one user in one container, or use another transport",
    "collective": "run again with NCCL_DEBUG=INFO; check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME",
    "host": "run all ranks as one user in one container, with room in /dev/shm",
}
_START_REMEDY = (
    "see the cause above. Ranks need the loopback interface (GLOO_SOCKET_IFNAME, "
    "NCCL_SOCKET_IFNAME) and, where they use GPUs, free memory on each"
)

Event = dict[str, Any]


def _play(exchange: Exchange, seed: int) -> None:
    """One round, whose experts multiply a row by a factor of its own (source, token, k)."""
    rank, world, device = exchange.rank, exchange.world_size, exchange.device
    generator = torch.Generator().manual_seed(seed)
    tokens, top_k = (world, _CONFIG.max_tokens), _CONFIG.top_k
    xs = torch.randn(*tokens, _CONFIG.hidden, generator=generator).to(_CONFIG.dtype)
    weights, ids = torch.rand(*tokens, _CONFIG.num_experts, generator=generator).topk(top_k)
    factors = torch.randn(*tokens, top_k, 1, generator=generator).to(_CONFIG.dtype)
    rows, origins, counts, _ = reference.dispatch(_CONFIG, rank, list(xs), list(ids))
    _, homes = reference.destinations(_CONFIG, world, rank, ids[rank])
    sums = reference.combine(_CONFIG, xs[rank, :, None] * factors[rank], weights[rank], homes)

    x = xs[rank].to(device)
    got = exchange.dispatch(x, ids[rank].to(device), weights[rank].to(device))
    results = {
        "expand_x": (got.expand_x[: len(rows)].cpu().clone(), rows),
        "assist_info": (got.assist_info[: len(rows)].cpu().clone(), origins),
        "expert_token_nums": (got.expert_token_nums.cpu().clone(), counts),
    }
    got.expand_x[: len(rows)] = (rows * factors[origins.long().unbind(1)]).to(device)
    out = exchange.combine(got.expand_x, got, out=torch.full_like(x, torch.nan))
    exchange.check()
    results["combine"] = (out.cpu(), sums)
    if wrong := [name for name, pair in results.items() if not torch.equal(*pair)]:
        raise Error(f"{', '.join(wrong)} differed from the reference")


def _where(rank: Rank, transport: str) -> str:
    if transport == "host" or rank.device.type == "cpu":
        return "on the CPU"
    place = "with a GPU each"
    if rank.shared_gpu:
        place = f"sharing a GPU {'under' if rank.under_mps else 'without'} MPS"
    return f"{place}, over {rank.backend}" if transport == "collective" else place


def _try_on_rank(rank: Rank, transports: Sequence[str], timeout: float, log: Path) -> int:
    def record(**event: Any) -> None:
        with log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    for transport in transports:
        record(transport=transport)
        group, device = (rank.control, "cpu") if transport == "host" else (None, rank.device)
        try:
            with Exchange(
                _CONFIG, group=group, device=device, transport=transport, timeout=timeout
            ) as exchange:
                for seed in range(_ROUNDS):
                    _play(exchange, seed)
        except Exception as error:
            if isinstance(error, PeerError):
                time.sleep(2)  # the rank at fault may know the cause, and should be heard first
            record(transport=transport, error=f"rank {rank.index}: {brief(error)}")
            raise SystemExit(1) from None
        rank.barrier()
        record(transport=transport, passed=_where(rank, transport))
    return 0


class _Overdue(Exception):
    pass


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """The libraries' own set-up can hang where no timeout of an exchange reaches."""

    def expire(number: int, frame: FrameType | None) -> None:
        raise _Overdue(f"the ranks were stopped after {seconds:g} s without a result")

    handler = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def _run_job(transports: Sequence[str], settings: Common, ranks: int) -> tuple[list[Event], str]:
    """What the ranks recorded, and why the job failed, if it did."""
    with tempfile.TemporaryDirectory(prefix="epmoe-") as folder:
        log = Path(folder, "events")
        log.touch()
        try:
            with _deadline(_START_SECONDS + settings.timeout * len(transports)):
                status, error = launch_job(
                    _try_on_rank, transports, settings.timeout, log, settings=settings, ranks=ranks
                )
            ending = str(error) if status else ""
        except (Error, _Overdue) as refusal:
            ending = brief(refusal)
        return [json.loads(line) for line in log.read_text("utf-8").splitlines()], ending


def try_transports(transports: Sequence[str], settings: Common, ranks: int) -> Iterator[Finding]:
    waiting = list(transports)
    while waiting:
        events, ending = _run_job(waiting, settings, ranks)
        if not events:
            yield Finding("FAIL", "ranks", f"{ranks} ranks did not start: {ending}", _START_REMEDY)
            yield from (Finding("skip", name, "the ranks did not start") for name in waiting)
            return
        while waiting:
            name = waiting.pop(0)
            own = [event for event in events if event["transport"] == name]
            place = next((event["passed"] for event in own if "passed" in event), None)
            if place is None:
                cause = next((event["error"] for event in own if "error" in event), ending)
                yield Finding("FAIL", name, cause, _REMEDIES[name])
                break
            yield Finding("ok", name, f"{ranks} ranks {place}: equal to the reference")
        else:
            if ending:
                yield Finding("FAIL", "ranks", f"they did not end cleanly: {ending}", _START_REMEDY)
