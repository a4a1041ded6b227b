"""`epmoe doctor`: what this machine can do, and how to mend what it cannot."""

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch

from epmoe import ConfigError, jit
from epmoe.checks import whole_number
from epmoe.cli.doctor import machine
from epmoe.cli.doctor.finding import Finding
from epmoe.cli.doctor.trial import try_transports
from epmoe.cli.settings import Common
from epmoe.cli.torchrun import torchrun_world_size
from epmoe.config import MAX_RANKS

_MAX_TIMEOUT = 3600


@dataclass(kw_only=True)
class DoctorSettings:
    """`configs/doctor.yaml`."""

    device: str
    ranks: int | None
    mps: bool | None
    timeout: float

    def __post_init__(self) -> None:
        self.for_ranks(self.device)
        if self.ranks is not None:
            whole_number("ranks", self.ranks, 2, MAX_RANKS)
        if self.timeout > _MAX_TIMEOUT:
            raise ConfigError(f"timeout must be at most {_MAX_TIMEOUT} s, got {self.timeout:g}")

    def for_ranks(self, device: str) -> Common:
        return Common(
            device=device,
            backend="auto",
            transport="auto",
            mps=self.mps,
            timeout=self.timeout,
            seed=0,
            output=None,
        )


def _find_gpus(device: str) -> Generator[Finding, None, list[torch.device]]:
    if device == "cpu":
        yield Finding("skip", "GPUs", "device=cpu")
        return []
    driver = machine.check_driver(machine.ask_driver(), torch.version.cuda, device == "cuda")
    yield driver
    if driver.status != "ok":
        return []
    gpus = machine.check_gpus()
    yield gpus
    return machine.visible_gpus() if gpus.status == "ok" else []


def _check_gpu_tools(gpus: list[torch.device], ranks: int) -> Generator[Finding, None, list[str]]:
    """Also gives the GPU transports that are worth a try."""
    blocked = machine.blocked_pairs(len(gpus))
    yield machine.check_peer_access(len(gpus), blocked)
    compilers = [machine.check_nvrtc(arch) for arch in sorted(set(map(jit.architecture, gpus)))]
    yield from compilers
    yield machine.check_triton()
    yield machine.check_cache()
    nvshmem = machine.check_nvshmem()
    yield nvshmem
    yield machine.check_mps(ranks > len(gpus))
    if blocked or any(compiler.status != "ok" for compiler in compilers):
        return []
    return ["nvshmem", "symm_mem"] if nvshmem.status == "ok" else ["symm_mem"]


def examine(settings: DoctorSettings) -> Iterator[Finding]:
    yield machine.check_versions()
    gpus = yield from _find_gpus(settings.device)
    ranks = settings.ranks or min(max(2, len(gpus)), MAX_RANKS)
    windows = (yield from _check_gpu_tools(gpus[:ranks], ranks)) if gpus else []
    yield machine.check_shared_memory()
    for name, needs in (("nvshmem", "NVSHMEM, NVRTC"), ("symm_mem", "NVRTC")):
        if name not in windows:
            yield Finding("skip", name, f"needs {needs} and peer access" if gpus else "needs a GPU")
    job = settings.for_ranks("cuda" if gpus else "cpu")
    yield from try_transports([*windows, "collective", "host"], job, ranks)


def main(arguments: list[str]) -> int:
    from epmoe.cli.compose import load_settings  # the ranks have no use for Hydra

    settings = load_settings("doctor", DoctorSettings, arguments)
    if torchrun_world_size():
        raise ConfigError("epmoe doctor starts its own ranks; run it without torchrun")
    statuses: Counter[str] = Counter()
    for finding in examine(settings):
        print(finding.text(), flush=True)
        statuses[finding.status] += 1
    print(f"\n{statuses['ok']} passed, {statuses['warn']} warned, {statuses['FAIL']} failed")
    return 1 if statuses["FAIL"] else 0
