"""Compile, cache and launch CUDA source. Importing this needs no GPU and no CUDA library."""

from epmoe.jit.compiler import Constants, KernelSource, compile_cubin, compile_ptx, dtype_name
from epmoe.jit.launcher import Kernel, address, architecture, load_kernels, sm_count
from epmoe.jit.structs import declared_struct

__all__ = [
    "Constants",
    "Kernel",
    "KernelSource",
    "address",
    "architecture",
    "compile_cubin",
    "compile_ptx",
    "declared_struct",
    "dtype_name",
    "load_kernels",
    "sm_count",
]
