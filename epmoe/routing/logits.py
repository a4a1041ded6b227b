"""The router's GEMM."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.checks import is_dense

THREADS = 512


def few_tokens(experts: int, hidden: int) -> int:
    """The most that `logits.cu` takes. More go to a BLAS.

    It reads x again for every 8 experts. Up to about 12 MB from L2, that beats a BLAS's 5 us.
    """
    return max(32, min(256, 2**21 // (experts * hidden) * 16))


def grid(tokens: int, experts: int) -> int:
    return -(-tokens // 16) * -(-experts // 8)


def _source(dtype: torch.dtype, result: torch.dtype, experts: int, hidden: int) -> jit.KernelSource:
    constants: jit.Constants = {
        "VALUE": jit.dtype_name(dtype),
        "LOGIT": jit.dtype_name(result),
        "EXPERTS": experts,
        "HIDDEN": hidden,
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
    """Also prepares what serves more tokens, so that a graph can capture them."""
    if _takes_blas(dtype, result):
        _open_blas(device)
    return jit.load_kernels([_source(dtype, result, experts, hidden)], device)[0]


def _takes_blas(dtype: torch.dtype, result: torch.dtype) -> bool:
    """A process can tell cuBLAS to sum fp16 in fp16. A server's own gate obeys that too."""
    return dtype == torch.bfloat16 or result == dtype


def _open_blas(device: torch.device) -> None:
    """PyTorch makes a thread's cuBLAS handle on first use, which a capture forbids."""
    with torch.cuda.device(device), jit.outside_capture(device):
        torch.cuda.current_blas_handle()


def load(weight: Tensor, result: torch.dtype) -> None:
    """All that `project` would compile or open for this weight."""
    _kernel(weight.dtype, result, *weight.shape, weight.device)


def _project_16_bits(x: Tensor, weight: Tensor, result: torch.dtype) -> Tensor:
    tokens, (experts, hidden), device = x.shape[0], weight.shape, x.device
    # Loaded at any size, so that no later batch is the first to need it.
    kernel = None if hidden % 8 else _kernel(x.dtype, result, experts, hidden, device)
    if kernel is None or tokens > few_tokens(experts, hidden) or not is_dense(weight):
        x, weight = x.detach(), weight.detach()
        if not _takes_blas(x.dtype, result):
            return _project_in_triton(x, weight, False)
        if torch.cuda.is_current_stream_capturing():
            _open_blas(device)
        if result != x.dtype:
            return torch.mm(x, weight.T, out_dtype=result)
        return torch.mm(x, weight.T, out=x.new_empty((tokens, experts)))  # `out` stops autocast
    if not is_dense(x):
        x = x.clone(memory_format=torch.contiguous_format)
    logits = torch.empty(tokens, experts, dtype=result, device=device)
    addresses = x.data_ptr(), weight.data_ptr(), logits.data_ptr()
    kernel.launch(grid(tokens, experts), THREADS, *addresses, tokens)
    return logits


def _project_in_triton(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    from epmoe.routing.logits_triton import project_in_order

    with torch.cuda.device(x.device):
        return project_in_order(x, weight, batch_invariant, jit.sm_count(x.device))


def _project_on_cpu(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    x, weight = x.double(), weight.double()
    if batch_invariant:
        return torch.stack([torch.mv(weight, row) for row in x]).float()
    return torch.mm(x, weight.T).float()


def project(
    x: Tensor, weight: Tensor, batch_invariant: bool, result: torch.dtype = torch.float32
) -> Tensor:
    """`x @ weight.T` with no gradient, in fp32 or in the dtype of x. The caller has checked both.

    No BLAS multiplies fp32 here, as a setting of the process would let it round to tf32 or bf16.
    A BLAS also picks its order of summation by shape, so invariance avoids it altogether.
    """
    if not x.shape[0]:
        return x.new_empty((0, len(weight)), dtype=result)
    if x.is_cuda and x.dtype == weight.dtype != torch.float32 and not batch_invariant:
        return _project_16_bits(x, weight, result)
    run = _project_in_triton if x.is_cuda else _project_on_cpu
    return run(x.detach(), weight.detach(), batch_invariant).to(result)
