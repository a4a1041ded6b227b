"""NVRTC, behind a disk cache that concurrent ranks share."""

import ctypes
import functools
import hashlib
import os
import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from epmoe.errors import ConfigError, Error
from epmoe.jit.structs import SCALARS, Struct, layout_assertions, structure

INCLUDE = Path(__file__).parent / "include"
_PACKAGE = Path(__file__).parents[1]
_STANDARD = "c++20"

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
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("EPMOE_CACHE_DIR") or Path(base) / "epmoe")


@functools.cache
def _compiler_version() -> str:
    try:
        from cuda.bindings import nvrtc

        return str(nvrtc.nvrtcVersion()[1:])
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
        if nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise Error(f"{name} did not compile for {arch}:\n{log}")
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


def compile_cubin(source: KernelSource, arch: str) -> bytes:
    """Machine code for an `arch` such as "sm_90a", from the cache where it is there."""
    folder = cache_folder()
    cached = folder / f"{source.path.stem}-{_cache_key(source, arch)}.cubin"
    try:
        stored = cached.read_bytes()
        # A checksum leads the file, so that a damaged one is rebuilt and never loaded.
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    except OSError:
        pass
    cubin = _run_nvrtc(source, arch, "CUBIN")
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".part", delete=False) as part:
            part.write(hashlib.sha256(cubin).digest() + cubin)
        os.replace(part.name, cached)
    except OSError as error:
        warnings.warn(
            f"kernels are compiled at every start, because {folder} cannot be written "
            f"({error.strerror}); set EPMOE_CACHE_DIR",
            stacklevel=2,
        )
    return cubin
