"""Copies between an exchange's layouts and DeepEP's.

They touch only the rows that arrived, and read their number on the device, so a CUDA graph replays
them with new counts. Tensors start on 16-byte boundaries, and all but DeepEP's scales are dense.
"""

from types import ModuleType

import torch
from torch import Tensor

from epmoe.integrations.deep_ep import rows_cpu


def _kernels(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        return rows_cpu
    from epmoe.integrations.deep_ep import rows_triton

    return rows_triton


def _words(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.view(torch.int32)


def to_batches(
    packed: Tensor,
    batches: Tensor,
    packed_scales: Tensor | None,
    batch_scales: Tensor | None,
    counts: Tensor,
) -> None:
    """Each expert's run of `packed` [A, H] to the start of its batch, of [L, room, H].

    Rows beyond the room are left out. `batch_scales` [L, room, columns] is column-major.
    """
    tensors = map(_words, (packed, batches, packed_scales, batch_scales))
    _kernels(packed.device).move_batches(*tensors, counts, True)


def from_batches(packed: Tensor, batches: Tensor, counts: Tensor) -> None:
    """The way back. Rows that were left out become NaN, as their expert never saw them."""
    _kernels(packed.device).move_batches(_words(packed), _words(batches), None, None, counts, False)


def spread(
    window: Tensor,
    rows: Tensor,
    window_scales: Tensor | None,
    row_scales: Tensor | None,
    places: Tensor,
) -> None:
    """Each token of `window` [W, room, H] to its `places` in `rows`.

    `places` is int32 [W, at most room, places per token], with -1 for none.
    """
    tensors = map(_words, (window, rows, window_scales, row_scales))
    _kernels(window.device).spread(*tensors, places)


def collect(window: Tensor, rows: Tensor, places: Tensor) -> None:
    """The way back: the sum of a token's rows, in order and in fp32, rounded once."""
    _kernels(window.device).collect(window, rows, places)
