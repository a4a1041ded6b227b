"""Load compiled kernels and launch them on PyTorch's current stream."""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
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
def architecture(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise ConfigError(f"{device} has compute capability {major}.{minor}; 8.0 is the lowest")
    return f"sm_{major}{minor}{'a' if (major, minor) in ((9, 0), (10, 0)) else ''}"


@functools.cache
def sm_count(device: torch.device) -> int:
    """The SMs that this process may use, which under MPS can be fewer than the GPU has."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


class Kernel:
    """A kernel loaded on one device.

    Arguments are packed into one reused buffer and launch settings are cached, because a launch
    through `cuda.core` costs the host more than a small exchange takes on the GPU.
    """

    def __init__(self, source: KernelSource, cubin: bytes, device: torch.device) -> None:
        cuda = driver()
        self.name = source.entry
        self._index = device.index
        self._can_overlap = torch.cuda.get_device_capability(device) >= (9, 0)
        self._context = checked(cuda.cuDevicePrimaryCtxRetain(self._index), f"open {device}")
        checked(cuda.cuCtxPushCurrent(self._context), f"select {device}")
        try:
            module = checked(cuda.cuModuleLoadData(cubin), f"load {source.path.name}")
            self._function = checked(
                cuda.cuModuleGetFunction(module, self.name.encode()), f"find {self.name}"
            )
        finally:
            cuda.cuCtxPopCurrent()

        # "0P" aligns the next parameter to 8 bytes.
        formats = [f"{parameter}0P" for parameter in source.parameters]
        packer = struct.Struct("".join(formats))
        self._arguments = ctypes.create_string_buffer(packer.size + 8)
        self._pack = functools.partial(packer.pack_into, self._arguments, 0)
        start = ctypes.addressof(self._arguments)
        self._pointers = (ctypes.c_void_p * len(formats))(
            *(start + struct.calcsize("".join(formats[:i])) for i in range(len(formats)))
        )
        self._pointers_address = ctypes.addressof(self._pointers)
        self._launch = cuda.cuLaunchKernelEx
        self._settings = functools.lru_cache(maxsize=256)(self._make_settings)
        self._shared_limit = 0
        self._lock = threading.Lock()

    def _make_settings(
        self, blocks: int, threads: int, shared: int, overlap: bool, cluster: int, stream: int
    ) -> Any:
        cuda = driver()
        if shared > self._shared_limit:
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(
                cuda.cuFuncSetAttribute(self._function, limit, shared),
                f"give {self.name} {shared} bytes of shared memory",
            )
            self._shared_limit = shared
        kinds, attributes = cuda.CUlaunchAttributeID, []
        if overlap and self._can_overlap:
            attribute = cuda.CUlaunchAttribute()
            attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            attributes.append(attribute)
        if cluster > 1:
            attribute = cuda.CUlaunchAttribute()
            attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = attribute.value.clusterDim
            size.x, size.y, size.z = cluster, 1, 1
            attributes.append(attribute)
        settings = cuda.CUlaunchConfig()
        settings.gridDimX, settings.gridDimY, settings.gridDimZ = blocks, 1, 1
        settings.blockDimX, settings.blockDimY, settings.blockDimZ = threads, 1, 1
        settings.sharedMemBytes = shared
        settings.hStream = cuda.CUstream(stream)
        settings.attrs, settings.numAttrs = attributes, len(attributes)
        return settings

    def launch(
        self,
        blocks: int,
        threads: int,
        *arguments: int | float | bytes,
        shared: int = 0,
        overlap: bool = False,
        cluster: int = 1,
    ) -> None:
        """Queue the kernel. Pointers are ints; `shared` is dynamic shared memory, in bytes.

        `overlap` asks for programmatic dependent launch, where the GPU has it: the kernel may
        start before the previous one ends, so it must call `wait_for_previous_kernel()`.
        """
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        with self._lock:
            settings = self._settings(blocks, threads, shared, overlap, cluster, stream)
            self._pack(*arguments)
            if torch._C._cuda_getDevice() == self._index:
                result = self._launch(settings, self._function, self._pointers_address, 0)
                if not result[0]:
                    return
            # Another device is current, or this thread has no context yet.
            checked(driver().cuCtxPushCurrent(self._context), "select the device")
            result = self._launch(settings, self._function, self._pointers_address, 0)
            driver().cuCtxPopCurrent()
        checked(result, f"launch {self.name}")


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
