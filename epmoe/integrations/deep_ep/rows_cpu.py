"""The CPU's side of `rows.py`."""

import torch
from torch import Tensor


def move_batches(
    packed: Tensor,
    batches: Tensor,
    packed_scales: Tensor | None,
    batch_scales: Tensor | None,
    counts: Tensor,
    to_batches: bool,
) -> None:
    start = 0
    for expert, count in enumerate(counts.tolist()):
        kept = min(count, batches.shape[1])
        run = slice(start, start + kept)
        if to_batches:
            batches[expert, :kept] = packed[run]
        else:
            packed[run] = batches[expert, :kept]
            packed[run.stop : start + count] = -1  # NaN in every floating type
        if packed_scales is not None and batch_scales is not None:
            batch_scales[expert, :kept] = packed_scales[run, : batch_scales.shape[2]]
        start += count


def spread(
    window: Tensor,
    rows: Tensor,
    window_scales: Tensor | None,
    row_scales: Tensor | None,
    places: Tensor,
) -> None:
    source, token, k = (places >= 0).nonzero().unbind(1)
    used = places[source, token, k]
    rows[used] = window[source, token]
    if window_scales is not None and row_scales is not None:
        row_scales[used] = window_scales[source, token, : row_scales.shape[1]]


def collect(window: Tensor, rows: Tensor, places: Tensor) -> None:
    source, token = (places >= 0).any(2).nonzero().unbind(1)
    total = torch.zeros(len(source), window.shape[2], dtype=torch.float32, device=window.device)
    for column in places[source, token].T:
        total[column >= 0] += rows[column[column >= 0]]
    window[source, token] = total.to(window.dtype)
