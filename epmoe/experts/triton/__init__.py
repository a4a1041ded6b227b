"""The experts in Triton: for fp32, and for every GPU other than Hopper."""

from typing import Any

import triton

from epmoe.errors import ConfigError


def run_kernel(kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **named: Any) -> None:
    """Launch on the current device, with arithmetic that Triton's environment does not change."""
    if arguments[0].is_cuda and not isinstance(kernel, triton.JITFunction):
        raise ConfigError("unset TRITON_INTERPRET: Triton's interpreter gives wrong bf16 results")
    kernel[grid](*arguments, **named, enable_fp_fusion=True)
