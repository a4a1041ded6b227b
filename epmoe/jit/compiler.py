"""NVRTC, behind a disk cache that concurrent ranks share."""

import ctypes
import functools
import hashlib
import os
import re
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from epmoe.errors import ConfigError, Error
from epmoe.jit.cubin import stack_bytes
from epmoe.jit.structs import SCALARS, Struct, layout_assertions, structure

INCLUDE = Path(__file__).parent / "include"
_PACKAGE = Path(__file__).parents[1]
_STANDARD = "c++20"
# A thread's stack. Sound kernels spill up to 32 bytes. NVRTC 12.6 ignores the registers that
# setmaxnreg grants, so it spills over 1300 bytes of accumulators and serialises wgmma.
MAX_STACK_BYTES = 256

FLOAT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # `FloatType` in values.cuh
Constants = dict[str, int | str]


@dataclass(frozen=True)
class KernelSource:
    """One `extern "C"` kernel of a `.cu` file.

    Each of `constants` becomes the macro JIT_<name>, from which the source declares a constant.
    `structs` are those that the host fills in or reads, the kernel's parameters among them.
    """

    path: Path
    entry: str
    constants: Constants
    structs: tuple[Struct, ...] = ()

    def text(self) -> str:
        lines = [
            f"#define JIT_{name} {value if isinstance(value, str) else int(value)}"
            for name, value in sorted(self.constants.items())
        ]
        lines += [f'#line 1 "{self.path.name}"', self.path.read_text()]
        lines += [line for struct in self.structs for line in layout_assertions(struct)]
        return "\n".join(lines)

    def parameters(self) -> Struct:
        """A structure with a field for each parameter in the kernel's signature."""
        (signature,) = re.findall(rf"\s{self.entry}\(([^)]*)\) {{", self.path.read_text())
        kinds = SCALARS | {struct.__name__.rpartition("::")[2]: struct for struct in self.structs}
        words = [parameter.split() for parameter in signature.split(",")]
        fields = [
            (name, ctypes.c_void_p if "*" in kind else kinds[kind]) for *_, kind, name in words
        ]
        return structure(self.entry, fields)


def dtype_name(dtype: torch.dtype) -> str:
    """The type in `values.cuh` that stands for a dtype."""
    return {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "float"}[dtype]


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    name = os.path.expanduser(os.environ.get("EPMOE_CACHE_DIR") or os.path.join(base, "epmoe"))
    return Path(re.sub("^~/", "/", name))  # a container's user may have no home


@functools.cache
def _compiler_version() -> str:
    try:
        from cuda.bindings import nvrtc

        return "{}.{}".format(*nvrtc.nvrtcVersion()[1:])
    except (ImportError, OSError, RuntimeError) as error:
        raise ConfigError(
            f"CUDA kernels need NVRTC, which a CUDA build of torch installs: {error}"
        ) from error


def _run_nvrtc(source: KernelSource, arch: str, target: str, *options: str) -> bytes:
    """The "PTX" or the "CUBIN". The bindings give both with no driver; cuda.core does not."""
    _compiler_version()
    from cuda.bindings import nvrtc

    flags = [f"-arch={arch}", f"-std={_STANDARD}", *options]
    flags += [f"-I{folder}" for folder in (source.path.parent, INCLUDE, _PACKAGE)]
    name = source.path.name
    _, program = nvrtc.nvrtcCreateProgram(source.text().encode(), name.encode(), 0, [], [])

    def fetch(part: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, content)
        return bytes(content)

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise Error(f"{name} did not compile for {arch}:\n{log}")
        if "wgmma.mma_async instructions are serialized" in log:
            version = _compiler_version()
            warnings.warn(f"NVRTC {version} serialises {name}'s wgmmas, slowing it", stacklevel=1)
        return fetch(target)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_ptx(source: KernelSource, arch: str) -> str:
    """With the source line of each instruction."""
    virtual = arch.replace("sm_", "compute_")
    return _run_nvrtc(source, virtual, "PTX", "-lineinfo").rstrip(b"\0").decode()


@functools.cache
def _package_headers() -> list[Path]:
    return list(_PACKAGE.rglob("*.cuh"))


def _cache_key(source: KernelSource, arch: str) -> str:
    headers = sorted({*_package_headers(), *source.path.parent.glob("*.cuh")})
    parts = [_compiler_version(), _STANDARD, arch, source.text(), *map(Path.read_text, headers)]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def _store(cached: Path, cubin: bytes) -> None:
    try:
        cached.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(".part", dir=cached.parent) as drafts:
            draft = Path(drafts, cached.name)
            # A checksum leads the file, so that a damaged one is rebuilt and never loaded.
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(cached)
    except OSError as error:
        warnings.warn(
            f"kernels are compiled at every start, because {cached.parent} cannot be written "
            f"({error.strerror}); set EPMOE_CACHE_DIR",
            stacklevel=1,
        )


def _cached_cubin(source: KernelSource, arch: str) -> bytes:
    cached = cache_folder() / f"{source.path.stem}-{_cache_key(source, arch)}.cubin"
    with suppress(OSError):
        stored = cached.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    cubin = _run_nvrtc(source, arch, "CUBIN", "--ptxas-options=-v")
    _store(cached, cubin)
    return cubin


def compile_cubin(source: KernelSource, arch: str) -> bytes:
    """Machine code for an `arch` such as "sm_90a", from the cache where it is there."""
    cubin = _cached_cubin(source, arch)
    if (spilled := stack_bytes(cubin)) > MAX_STACK_BYTES:
        raise ConfigError(
            f"NVRTC {_compiler_version()} makes the kernel {source.entry} spill {spilled} bytes "
            f"a thread on {arch}, above the limit of {MAX_STACK_BYTES}, so it would run many "
            "times slower; install a build of torch for CUDA 12.8 or later, which brings its NVRTC"
        )
    return cubin
