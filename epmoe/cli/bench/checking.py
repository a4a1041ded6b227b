"""Make a wrong or unwritten result show."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

CHUNK_ROWS = 8192  # bounds the fp32 copies of tensors that take gigabytes


class WrongResult(Exception):
    """A contender's output differs from the reference."""


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Fill every `torch.empty`, a library's own included, with NaN or the largest integer."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public switch for this mode also imports Inductor, which takes seconds in each rank.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


def poison(tensors: Tensor | Iterable[Tensor]) -> None:
    for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
        tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)


def require(holds: Tensor | bool, failure: str) -> None:
    if not torch.as_tensor(holds).all():
        raise WrongResult(failure)


def require_close_rows(got: Tensor, expected: Tensor, tolerance: float) -> None:
    """Each row on its own, so that one skipped tile is not lost in the norm of the whole."""
    require(got.shape == expected.shape, f"the shape is {tuple(got.shape)}")
    for rows, wanted in zip(got.split(CHUNK_ROWS), expected.split(CHUNK_ROWS), strict=True):
        errors = (rows.float() - wanted).norm(dim=1) / wanted.norm(dim=1)
        if not (errors <= tolerance).all():
            raise WrongResult(f"a row's relative error is {errors.max():.3g}, above {tolerance}")
