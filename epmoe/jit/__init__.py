"""Compile, cache and launch CUDA source. Importing this needs no GPU and no CUDA library."""

from epmoe.jit.compiler import KernelSource, compile_cubin, compile_ptx, dtype_name
from epmoe.jit.launcher import Kernel, architecture, load_kernels, sm_count

__all__ = [
    "Kernel",
    "KernelSource",
    "architecture",
    "compile_cubin",
    "compile_ptx",
    "dtype_name",
    "load_kernels",
    "sm_count",
]
