"""The router's GEMM. Its result stays in fp32, because rounding would make experts tie."""

import torch
from torch import Tensor


def project(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    """`x @ weight.T`. A BLAS picks its order of summation by shape, so invariance avoids it."""
    if x.dtype != weight.dtype or not x.is_cuda:
        x, weight = x.float(), weight.float()
    if len(x) and x.dtype != torch.float32 and not batch_invariant:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    logits = x.new_empty((len(x), len(weight)), dtype=torch.float32)
    if not len(x):
        return logits
    if not batch_invariant:
        return torch.mm(x, weight.T, out=logits)
    if x.is_cuda:
        from epmoe.layer.logits_triton import project_in_order

        project_in_order(x.contiguous(), weight.contiguous(), logits)
    else:
        for row, result in zip(x, logits, strict=True):
            torch.sum(weight * row, 1, out=result)
    return logits
