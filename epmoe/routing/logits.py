"""The router's GEMM."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.checks import is_dense
from epmoe.config import FP8_GROUP, fp8_groups

_THREADS = 512


def few_tokens(experts: int, hidden: int) -> int:
    """The most that `logits.cu` takes. More go to a BLAS.

    It reads x again for every 8 experts. Up to about 12 MB from L2, that beats a BLAS's 5 us.
    """
    return max(32, min(256, 2**21 // (experts * hidden) * 16))


def grid(tokens: int, experts: int, quantized_width: int = 0) -> int:
    """With the width of x, also the CTAs that quantise it."""
    vectors = tokens * fp8_groups(quantized_width) * FP8_GROUP // 8
    return -(-tokens // 16) * -(-experts // 8) + -(-vectors // _THREADS)


def _source(dtype: torch.dtype, result: torch.dtype, experts: int, hidden: int) -> jit.KernelSource:
    constants: jit.Constants = {
        "VALUE": jit.dtype_name(dtype),
        "LOGIT": jit.dtype_name(result),
        "EXPERTS": experts,
        "HIDDEN": hidden,
        "THREADS": _THREADS,
        "FP8_GROUP": FP8_GROUP,
    }
    return jit.KernelSource(Path(__file__).with_suffix(".cu"), "project_few", constants)


def example_sources(arch: str) -> list[jit.KernelSource]:
    return [
        _source(torch.bfloat16, torch.float32, 256, 7168),
        _source(torch.float16, torch.float16, 1, 72),
    ]


@functools.cache
def _kernel(
    dtype: torch.dtype, result: torch.dtype, experts: int, hidden: int, device: torch.device
) -> jit.Kernel:
    return jit.load_kernels([_source(dtype, result, experts, hidden)], device)[0]


def prepare(weight: Tensor, result: torch.dtype) -> jit.Launch:
    """All but x, the logits, the number of tokens and the grid."""
    experts, hidden = weight.shape
    launch = jit.Launch(_kernel(weight.dtype, result, experts, hidden, weight.device), 1, _THREADS)
    launch.args.weight = weight.data_ptr()
    return launch


def _project_16_bits(x: Tensor, weight: Tensor, result: torch.dtype) -> Tensor:
    (tokens, width), (experts, hidden), device = x.shape, weight.shape, x.device
    # Loaded at any size, so that no later batch is the first to need it.
    kernel = None if hidden % 8 else _kernel(x.dtype, result, experts, hidden, device)
    fits = width == hidden and device == weight.device and is_dense(weight)
    if kernel is None or tokens > few_tokens(experts, hidden) or not fits:
        x, weight = x.detach(), weight.detach().T
        return torch.mm(x, weight) if result == x.dtype else torch.mm(x, weight, out_dtype=result)
    if not is_dense(x):
        x = x.clone(memory_format=torch.contiguous_format)
    logits = torch.empty(tokens, experts, dtype=result, device=device)
    addresses = x.data_ptr(), weight.data_ptr(), logits.data_ptr()
    kernel.launch(grid(tokens, experts), _THREADS, *addresses, tokens)
    return logits


def project(
    x: Tensor, weight: Tensor, batch_invariant: bool, result: torch.dtype = torch.float32
) -> Tensor:
    """`x @ weight.T` with no gradient, in fp32 or in the dtype of x.

    A BLAS picks its order of summation by shape, so invariance avoids it.
    """
    native = x.is_cuda and x.dtype == weight.dtype
    if native and x.dtype != torch.float32 and x.shape[0] and not batch_invariant:
        return _project_16_bits(x, weight, result)
    x, weight = (t.detach() if native else t.detach().float() for t in (x, weight))
    return _project_to_fp32(x, weight, batch_invariant).to(result)


def _project_to_fp32(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    logits = x.new_empty((len(x), len(weight)), dtype=torch.float32)
    if not len(x):
        return logits
    if not batch_invariant:
        return torch.mm(x, weight.T, out=logits)
    if x.is_cuda:
        from epmoe.routing.logits_triton import project_in_order

        project_in_order(x.contiguous(), weight.contiguous(), logits)
    else:
        for row, result in zip(x, logits, strict=True):
            torch.sum(weight * row, 1, out=result)
    return logits
