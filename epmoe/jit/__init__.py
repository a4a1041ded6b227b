"""Compile, cache and launch CUDA source. Importing this needs no GPU and no CUDA library."""

from epmoe.jit.compiler import (
    FLOAT_TYPES,
    Constants,
    KernelSource,
    cache_folder,
    compile_cubin,
    compile_ptx,
    dtype_name,
)
from epmoe.jit.launcher import (
    Kernel,
    Launch,
    address,
    architecture,
    checked,
    driver,
    load_kernels,
    sm_count,
    under_mps,
)
from epmoe.jit.streams import outside_capture, wait_for_device
from epmoe.jit.structs import declared_struct

__all__ = [
    "FLOAT_TYPES",
    "Constants",
    "Kernel",
    "KernelSource",
    "Launch",
    "address",
    "architecture",
    "cache_folder",
    "checked",
    "compile_cubin",
    "compile_ptx",
    "declared_struct",
    "driver",
    "dtype_name",
    "load_kernels",
    "outside_capture",
    "sm_count",
    "under_mps",
    "wait_for_device",
]
