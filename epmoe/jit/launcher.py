"""Load compiled kernels and launch them on PyTorch's current stream."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Iterator, Sequence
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


class _LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = [
        *((name, ctypes.c_uint) for name in ("ctas", "y", "z", "threads", "ty", "tz", "shared")),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    ]


# CUlaunchAttribute: an id and up to 64 bytes of value.
_ATTRIBUTE = struct.Struct("I4x3I52x")
_CLUSTER_DIMENSION, _PROGRAMMATIC_LAUNCH = 4, 6


class Kernel:
    """A kernel loaded on one device."""

    def __init__(self, source: KernelSource, cubin: bytes, device: torch.device) -> None:
        cuda = driver()
        self.name, self.parameters, self.index = source.entry, source.parameters(), device.index
        self.has_pdl = torch.cuda.get_device_capability(device) >= (9, 0)
        with primary_context(self.index):
            module = checked(cuda.cuModuleLoadData(cubin), f"load {source.path.name}")
            self.function = checked(
                cuda.cuModuleGetFunction(module, self.name.encode()), f"find {self.name}"
            )
        self._shared_limit = 0
        self._launch: Launch | None = None
        self._lock = threading.Lock()

    def allow_shared(self, size: int) -> None:
        if size > self._shared_limit:
            limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with primary_context(self.index):
                result = driver().cuFuncSetAttribute(self.function, limit, size)
            checked(result, f"give {self.name} {size} bytes of shared memory")
            self._shared_limit = size

    def launch(self, ctas: int, threads: int, *arguments: Any) -> None:
        """A `Launch` for a caller that keeps none. Any thread may make it."""
        with self._lock:
            launch = self._launch = self._launch or Launch(self, ctas, threads)
            launch.config.ctas, launch.config.threads = ctas, threads
            launch.args.__init__(*arguments)
            launch()


class Launch:
    """A kernel's grid and arguments, kept where the driver reads them. It is not thread-safe.

    Change what differs in `config` and `args`, where pointers are ints, and call it. That is
    several times cheaper than building the bindings' objects. It asks for PDL wherever the GPU has
    it, so the kernel must call `pdl_wait()`. `shared` is dynamic shared memory, in bytes.
    """

    def __init__(
        self, kernel: Kernel, ctas: int, threads: int, shared: int = 0, cluster: int = 1
    ) -> None:
        kernel.allow_shared(shared)
        settings = [(_CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1)
        settings += [(_PROGRAMMATIC_LAUNCH, 1, 0, 0)] * kernel.has_pdl
        attributes = b"".join(_ATTRIBUTE.pack(*setting) for setting in settings)
        self._kernel, self._attributes = kernel, ctypes.create_string_buffer(attributes)
        queue = None, ctypes.addressof(self._attributes), len(settings)
        self.config = _LaunchConfig(ctas, 1, 1, threads, 1, 1, shared, *queue)
        self.args = (kind := kernel.parameters)()
        start = ctypes.addressof(self.args)
        places = [start + getattr(kind, name).offset for name, _ in kind._fields_]
        self._call = functools.partial(
            _launch_function(),
            ctypes.byref(self.config),
            ctypes.c_void_p(int(kernel.function)),
            (ctypes.c_void_p * len(places))(*places),
            None,
        )

    def __call__(self, stream: int | None = None) -> None:
        """Queue it on the current stream. A caller that gives that has made the device current."""
        elsewhere = False
        if stream is None:
            stream = torch._C._cuda_getCurrentRawStream(index := self._kernel.index)
            elsewhere = torch._C._cuda_getDevice() != index
        self.config.stream = stream
        # A first try fails where the thread has no context yet.
        if elsewhere or self._call():
            with primary_context(self._kernel.index):
                checked((driver().CUresult(self._call()),), f"launch {self._kernel.name}")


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
