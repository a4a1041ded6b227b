"""The exchange as CUDA kernels that put, signal and wait on the device."""

from epmoe.exchange.cuda.backend import CudaBackend
from epmoe.exchange.cuda.plan import example_sources

__all__ = ["CudaBackend", "example_sources"]
