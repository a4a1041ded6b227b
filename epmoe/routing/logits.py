"""The router's GEMM. Its result stays in fp32, because rounding would make experts tie."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.checks import is_dense

_FEW_TOKENS = 32  # `logits.cu` reads x again for every 8 experts, so more tokens go to a BLAS
_THREADS = 512


def _source(dtype: torch.dtype, experts: int, hidden: int) -> jit.KernelSource:
    constants: jit.Constants = {
        "VALUE": jit.dtype_name(dtype),
        "EXPERTS": experts,
        "HIDDEN": hidden,
        "THREADS": _THREADS,
    }
    return jit.KernelSource(Path(__file__).with_suffix(".cu"), "project_few", constants)


def example_sources(arch: str) -> list[jit.KernelSource]:
    return [_source(torch.bfloat16, 256, 7168), _source(torch.float16, 1, 72)]


@functools.cache
def _kernel(dtype: torch.dtype, experts: int, hidden: int, device: torch.device) -> jit.Kernel:
    return jit.load_kernels([_source(dtype, experts, hidden)], device)[0]


def _project_16_bits(x: Tensor, weight: Tensor) -> Tensor:
    tokens, (experts, hidden) = x.shape[0], weight.shape
    # Loaded at any size, so that no later batch is the first to need it.
    kernel = None if hidden % 8 else _kernel(x.dtype, experts, hidden, x.device)
    fits = x.shape[1] == hidden and x.device == weight.device and is_dense(weight)
    if kernel is None or tokens > _FEW_TOKENS or not fits:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    if not is_dense(x):
        x = x.clone(memory_format=torch.contiguous_format)
    logits = x.new_empty((tokens, experts), dtype=torch.float32)
    ctas = -(-tokens // 16) * -(-experts // 8)
    addresses = x.data_ptr(), weight.data_ptr(), logits.data_ptr()
    kernel.launch(ctas, _THREADS, *addresses, tokens, pdl=True)
    return logits


def project(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    """`x @ weight.T`. A BLAS picks its order of summation by shape, so invariance avoids it."""
    if x.dtype != weight.dtype or not x.is_cuda:
        x, weight = x.float(), weight.float()
    if len(x) and x.dtype != torch.float32 and not batch_invariant:
        return _project_16_bits(x, weight)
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
