"""A world of one on the CPU."""

import torch
from torch import Tensor

from epmoe.config import payload_dtype
from epmoe.errors import InputError
from epmoe.exchange.eager.backend import as_bytes
from epmoe.exchange.faults import bad_id_error
from epmoe.exchange.local.port import LocalPort
from epmoe.labels import labelled
from epmoe.quantization import quantize


def _pairs_on(ids: Tensor, active: Tensor | None) -> Tensor:
    if active is None:
        return torch.ones_like(ids, dtype=torch.bool)
    return active.view(len(ids), -1).expand_as(ids)


class CpuPort(LocalPort):
    _bad_id: InputError | None = None

    def local_ids(self, ids: Tensor, active: Tensor | None) -> Tensor:
        """-1 for a pair that is masked, has a bad id, or belongs to an expert that is not here."""
        known = _pairs_on(ids, active) & (ids >= 0) & (ids < self.config.num_experts)
        return self.table.arrays["local_of"][ids * known].masked_fill(~known, -1)

    @labelled
    def dispatch(self, x: Tensor, slots: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        tokens, scales = slots.clamp(min=0) // self.config.top_k, None
        if self.config.quantize:
            x, scales = quantize(x, payload_dtype(self.config))
        rows = as_bytes(x)[tokens].view(x.dtype)
        pair_rows = slots.new_empty(len(slots) + 1)  # the last takes the slots of -1
        pair_rows[slots] = torch.arange(len(slots), dtype=slots.dtype, device=slots.device)
        return rows, None if scales is None else scales[tokens], pair_rows[:-1]

    @labelled
    @torch.inference_mode()
    def combine(
        self,
        y: Tensor,
        pair_rows: Tensor,
        ids: Tensor,
        weights: Tensor,
        active: Tensor | None,
        shared: Tensor | None,
        out: Tensor,
    ) -> None:
        config, on, served = self.config, _pairs_on(ids, active), self.local_ids(ids, active) >= 0
        total = torch.zeros_like(out, dtype=torch.float32)
        for k, rows in enumerate(pair_rows.view_as(ids).T):
            tokens = served[:, k]
            total[tokens] += y[rows[tokens]].float() * weights[tokens, k, None].float()
        if config.combine == "reduced":
            total = total.to(config.dtype).float()
        for rows in () if shared is None else shared:
            total[on.any(1)] += rows[on.any(1)]
        out.copy_(total)

        assert self.table.load is not None
        counts = ids[served].bincount(minlength=config.num_experts)
        for load in self._load, self.table.load:
            load += counts
        bad = on & ((ids < -1) | (ids >= config.num_experts))
        if self._bad_id is None and bad.any():
            token, k = bad.nonzero()[0].tolist()
            self._bad_id = bad_id_error(int(ids[token, k]), token, k, config.num_experts)

    def check(self) -> None:
        error, self._bad_id = self._bad_id, None
        if error is not None:
            raise error
