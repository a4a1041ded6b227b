"""The checks that need no ranks. None of them makes a CUDA context."""

import ctypes
import itertools
import os
import platform
import shutil
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch

from epmoe import Error, experts, jit, routing
from epmoe.cli import mps
from epmoe.cli.doctor.finding import Finding, brief
from epmoe.jit import cache_folder

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_ROOMY_BYTES = 1 << 30
_CUDA_TORCH = "install a CUDA build of torch (https://pytorch.org/get-started/locally/)"


def check_versions() -> Finding:
    own = next((f"epmoe {p.version}, " for p in metadata.distributions(name="epmoe")), "")
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU build"
    return Finding(
        "ok",
        "versions",
        f"{own}Python {platform.python_version()}, torch {torch.__version__} ({build})",
    )


def ask_driver() -> tuple[int, int] | None:
    """Its CUDA version and cuInit's status. By ctypes, as a CPU build of torch has no bindings."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value, library.cuInit(0)


def check_driver(answer: tuple[int, int] | None, torch_cuda: str | None, required: bool) -> Finding:
    if answer is None or answer[1] == _NO_DEVICE:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        detail = "it sees no GPU" if answer else "there is no NVIDIA driver (libcuda.so.1)"
        remedy = "install the NVIDIA driver; start a container with --gpus all"
        if answer and visible is not None:
            detail += f" with CUDA_VISIBLE_DEVICES={visible!r}"
            remedy = "unset CUDA_VISIBLE_DEVICES, or list GPUs that exist"
        if required:
            return Finding("FAIL", "driver", detail, remedy)
        return Finding("warn", "driver", f"{detail}, so epmoe runs on the CPU", remedy)
    version, status = answer
    major = version // 1000
    serves = f"serves CUDA {major}.{version % 1000 // 10}"
    if status:
        return Finding(
            "FAIL",
            "driver",
            f"does not start: cuInit gives error {status}",
            "see what nvidia-smi says. Reboot after a driver update, and on a machine with "
            "NVSwitch start nvidia-fabricmanager",
        )
    if torch_cuda is None:
        return Finding("FAIL", "driver", f"{serves}, but torch is a CPU build", _CUDA_TORCH)
    if int(torch_cuda.partition(".")[0]) > major:
        return Finding(
            "FAIL",
            "driver",
            f"{serves}, but torch needs CUDA {torch_cuda}",
            f"update the driver, or install a build of torch for CUDA {major}",
        )
    return Finding("ok", "driver", serves)


def visible_gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def check_gpus() -> Finding:
    kinds: Counter[str] = Counter()
    try:
        torch.cuda.init()
        for gpu in visible_gpus():
            about = torch.cuda.get_device_properties(gpu)
            size = f"{about.total_memory / 2**30:.0f} GiB"
            kinds[f"{about.name} ({jit.architecture(gpu)}, {size})"] += 1
    except (Error, RuntimeError) as error:
        remedy = "list only working GPUs of compute capability 8.0 or later in CUDA_VISIBLE_DEVICES"
        return Finding("FAIL", "GPUs", brief(error), remedy)
    return Finding("ok", "GPUs", ", ".join(f"{count} x {kind}" for kind, count in kinds.items()))


def blocked_pairs(gpus: int) -> list[tuple[int, int]]:
    reaches = torch.cuda.can_device_access_peer
    pairs = itertools.combinations(range(gpus), 2)
    return [(a, b) for a, b in pairs if not (reaches(a, b) and reaches(b, a))]


def check_peer_access(gpus: int, blocked: Sequence[tuple[int, int]]) -> Finding:
    if gpus < 2:
        return Finding("skip", "peer access", "the ranks use one GPU")
    if not blocked:
        return Finding("ok", "peer access", f"between all {gpus} GPUs")
    return Finding(
        "warn",
        "peer access",
        f"none between GPUs {', '.join(f'{a}-{b}' for a, b in blocked)}, "
        "which leaves only the slower collective transport",
        "put GPUs that `nvidia-smi topo -p2p r` shows as OK in CUDA_VISIBLE_DEVICES",
    )


def check_nvrtc(arch: str) -> Finding:
    try:
        jit.compile_ptx(routing.example_sources(arch)[0], arch)  # never served from the cache
    except Error as error:
        remedy = f"{_CUDA_TORCH} that supports {arch}; it brings NVRTC and cuda-bindings"
        return Finding("FAIL", "NVRTC", brief(error), remedy)
    try:
        for source in experts.example_sources(arch):
            if source.constants.get("SCALED"):  # the FP8 experts need the most registers
                jit.compile_cubin(source, arch)
    except Error as error:
        return Finding("FAIL", "NVRTC", *brief(error).split("; ", 1))
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return Finding("ok", "NVRTC", f"{major}.{minor} compiled a kernel for {arch}")


def check_triton() -> Finding:
    try:
        import triton
    except ImportError as error:
        return Finding("FAIL", "Triton", brief(error), f"{_CUDA_TORCH}; it brings Triton")
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        detail = f"it builds its launchers with {' or '.join(compilers)}, which is not on PATH"
        return Finding("FAIL", "Triton", detail, "install gcc, or name a C compiler in CC")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        detail = "it builds its launchers with Python.h, which was not found"
        return Finding("warn", "Triton", detail, "install Python's headers (python3-dev)")
    return Finding("ok", "Triton", f"{triton.__version__}, with a C compiler")


def check_cache() -> Finding:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        detail = f"{folder} cannot be written ({error.strerror}), so every start compiles"
        return Finding("warn", "kernel cache", detail, "set EPMOE_CACHE_DIR to a folder of yours")
    return Finding("ok", "kernel cache", str(folder))


def check_nvshmem() -> Finding:
    """Only loads it: a process can start NVSHMEM for one group, which is left to the ranks."""
    try:
        import nvshmem.core

        version = nvshmem.core.get_version()
    except Exception as error:
        extra = f"cu{(torch.version.cuda or '13').partition('.')[0]}"
        detail = f"nvshmem4py did not load ({brief(error)}); symm_mem takes its place"
        return Finding("warn", "NVSHMEM", detail, f"install epmoe with its extra [{extra}]")
    detail = f"{version.libnvshmem_version}, with nvshmem4py {version.nvshmem4py_version}"
    return Finding("ok", "NVSHMEM", detail)


def check_mps(ranks_share_a_gpu: bool) -> Finding:
    if mps.is_running():
        return Finding("ok", "MPS", "a daemon is running")
    if mps.is_installed():
        return Finding("ok", "MPS", "installed; epmoe starts a daemon for ranks that share a GPU")
    if not ranks_share_a_gpu:
        return Finding("skip", "MPS", "not installed, and not needed with a GPU for each rank")
    return Finding(
        "warn",
        "MPS",
        "not installed, so ranks that share a GPU take turns and a round lasts milliseconds",
        f"put {mps.CONTROL}, which comes with the driver's compute utilities, on PATH",
    )


def check_shared_memory() -> Finding:
    folder = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    remedy = f"make {folder} writable and larger (in a container: --shm-size=8g)"
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Finding("FAIL", "shared memory", f"{folder}: {error.strerror}", remedy)
    free = shutil.disk_usage(folder).free
    detail = f"{folder} has {free / 2**20:,.0f} MiB free"
    if free < _ROOMY_BYTES:
        detail += ", which limits max_tokens on the host transport"
        return Finding("warn", "shared memory", detail, remedy)
    return Finding("ok", "shared memory", detail)
