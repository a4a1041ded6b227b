"""Load compiled kernels and launch them on PyTorch's current stream."""

import contextlib
import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from epmoe.errors import ConfigError, Error
from epmoe.jit.compiler import KernelSource, compile_cubin


@functools.cache
def driver() -> Any:
    from cuda.bindings import driver as bindings

    return bindings


def checked(result: tuple[Any, ...], action: str) -> Any:
    """The value of a driver call, or an Error that names the action."""
    if result[0]:
        raise Error(f"CUDA could not {action}: {result[0].name}")
    return result[-1]


@functools.cache
def _retained_context(index: int) -> Any:
    return checked(driver().cuDevicePrimaryCtxRetain(index), f"open GPU {index}")


@contextlib.contextmanager
def primary_context(index: int) -> Iterator[Any]:
    """Makes PyTorch's context on this GPU the current one, for driver calls."""
    context = _retained_context(index)
    checked(driver().cuCtxPushCurrent(context), f"select GPU {index}")
    try:
        yield context
    finally:
        driver().cuCtxPopCurrent()


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.cache
def architecture(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise ConfigError(f"{device} has compute capability {major}.{minor}; 8.0 is the lowest")
    return f"sm_{major}{minor}{'a' if (major, minor) in ((9, 0), (10, 0)) else ''}"


@functools.cache
def sm_count(device: torch.device) -> int:
    """The SMs that this process may use, which under MPS can be fewer than the GPU has."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def under_mps(device: torch.device) -> bool:
    """Whether this process reaches the GPU through MPS, as the driver tells it."""
    attribute = driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MPS_ENABLED
    return bool(checked(driver().cuDeviceGetAttribute(attribute, device.index), "look for MPS"))


@functools.cache
def _launch_function() -> Any:
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


# CUlaunchConfig, in two parts: grid, block and shared memory; stream and attributes.
_SHAPE = struct.Struct("7I0P")
_QUEUE = "2PI0P"
# CUlaunchAttribute: an id and up to 64 bytes of value.
_ATTRIBUTE = struct.Struct("I4x3I52x")
_CLUSTER_DIMENSION, _PROGRAMMATIC_LAUNCH = 4, 6

Launcher = Callable[..., None]


class Kernel:
    """A kernel loaded on one device.

    A launch packs its settings and arguments into a reused buffer and calls the driver on it.
    Building the bindings' objects instead costs the host more than a small exchange takes.
    """

    def __init__(self, source: KernelSource, cubin: bytes, device: torch.device) -> None:
        cuda = driver()
        self.name = source.entry
        self._parameters = source.parameters()
        self._index = device.index
        self._has_pdl = torch.cuda.get_device_capability(device) >= (9, 0)
        with primary_context(self._index):
            module = checked(cuda.cuModuleLoadData(cubin), f"load {source.path.name}")
            self._function = checked(
                cuda.cuModuleGetFunction(module, self.name.encode()), f"find {self.name}"
            )
        self._shared_limit = 0
        self._bound = functools.lru_cache(maxsize=256)(self.bind)
        self._lock = threading.Lock()

    def _allow_shared(self, size: int) -> None:
        limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with primary_context(self._index):
            result = driver().cuFuncSetAttribute(self._function, limit, size)
        checked(result, f"give {self.name} {size} bytes of shared memory")
        self._shared_limit = size

    def bind(self, ctas: int, threads: int, shared: int = 0, cluster: int = 1) -> Launcher:
        """`launch` for one grid, as a function of (pdl, *arguments). Not thread-safe."""
        if shared > self._shared_limit:
            self._allow_shared(shared)
        # "0P" aligns the next parameter to 8 bytes.
        formats = [_QUEUE, *(f"{parameter}0P" for parameter in self._parameters)]
        offsets = list(itertools.accumulate(map(struct.calcsize, formats), initial=_SHAPE.size))
        buffer = ctypes.create_string_buffer(offsets[-1] + 2 * _ATTRIBUTE.size)
        start = ctypes.addressof(buffer)
        _SHAPE.pack_into(buffer, 0, ctas, 1, 1, threads, 1, 1, shared)
        # The driver reads as many attributes as it is told to, so PDL's comes last.
        settings = [(_CLUSTER_DIMENSION, cluster, 1, 1)] if cluster > 1 else []
        counts = (len(settings), len(settings) + self._has_pdl)
        for i, setting in enumerate([*settings, (_PROGRAMMATIC_LAUNCH, 1, 0, 0)]):
            _ATTRIBUTE.pack_into(buffer, offsets[-1] + i * _ATTRIBUTE.size, *setting)
        attributes = start + offsets[-1]
        pointers = (ctypes.c_void_p * len(self._parameters))(*(start + at for at in offsets[1:-1]))
        pack = functools.partial(struct.Struct("".join(formats)).pack_into, buffer, _SHAPE.size)
        function = ctypes.c_void_p(int(self._function))
        call = functools.partial(_launch_function(), buffer, function, pointers, None)
        index = self._index
        current_stream, current_device = (
            torch._C._cuda_getCurrentRawStream,
            torch._C._cuda_getDevice,
        )

        def launch(pdl: bool, *arguments: int | float | bytes) -> None:
            pack(current_stream(index), attributes, counts[pdl], *arguments)
            # A first try fails where the thread has no context yet.
            if current_device() != index or call():
                with primary_context(self._index):
                    checked((driver().CUresult(call()),), f"launch {self.name}")

        return launch

    def launch(
        self,
        ctas: int,
        threads: int,
        *arguments: int | float | bytes,
        shared: int = 0,
        pdl: bool = False,
        cluster: int = 1,
    ) -> None:
        """Queue the kernel. Pointers are ints; `shared` is dynamic shared memory, in bytes.

        `pdl` asks for programmatic dependent launch, where the GPU has it: the kernel may
        start before the previous one ends, so it must call `pdl_wait()`.
        """
        with self._lock:
            self._bound(ctas, threads, shared, cluster)(pdl, *arguments)


_loaded: dict[tuple[object, ...], Kernel] = {}


def load_kernels(sources: Sequence[KernelSource], device: torch.device) -> list[Kernel]:
    """Compile side by side and load, once per process. Too slow to call for every launch."""
    arch = architecture(device)
    keys = [(s.path, s.entry, tuple(sorted(s.constants.items())), device) for s in sources]
    missing = {key: s for key, s in zip(keys, sources, strict=True) if key not in _loaded}
    with ThreadPoolExecutor() as pool:
        cubins = list(pool.map(lambda source: compile_cubin(source, arch), missing.values()))
    for (key, source), cubin in zip(missing.items(), cubins, strict=True):
        _loaded[key] = Kernel(source, cubin, device)
    return [_loaded[key] for key in keys]
