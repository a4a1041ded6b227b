"""The host's side of port.cuh."""

import torch
from torch import Tensor

from epmoe.exchange.cuda.backend import CudaBackend
from epmoe.exchange.cuda.plan import Call, Halves, Routing, waves_for
from epmoe.exchange.table import Table
from epmoe.jit import address


class ExpertPort:
    """A round in which an experts' kernel is dispatch's receiving half and combine's put.

    The calls are `send`, then that kernel after `admit_experts`, then `sum`. Tensors are dense and
    checked, and `stream` is the current one.
    """

    def __init__(self, backend: CudaBackend) -> None:
        self._backend, self.comm = backend, backend.comm
        plan = backend.plan
        self._sizes = [
            (layout, backend.prepare(layout.dispatch), backend.prepare(layout.combine))
            for layout in (size.expert for size in plan.sizes)
        ]
        self._waves = None if plan.waves is None else backend.prepare(plan.waves)
        self._tokens = -1
        regions, rank = backend.regions, self.comm.rank
        self._row_bytes, self._experts = regions["rows"][0, 0].nbytes, regions["counts"].shape[1]
        # Of this rank's tokens as dispatch quantised them, and of their scales.
        self.own_rows = regions["rows"][rank].data_ptr(), regions["scales"][rank].data_ptr()

    def _size_for(self, tokens: int) -> None:
        layout, self._dispatch, self._combine = self._sizes[self._backend.plan.size_for(tokens)]
        self._dispatch.config.ctas = layout.dispatch.ctas_for(tokens)
        self._combine.config.ctas = layout.combine.ctas_for(tokens)
        self._input, self._call = self._dispatch.args.input, self._combine.args.call
        self._tokens, self._wave_count = tokens, waves_for(tokens * self._row_bytes, self._experts)

    def send(
        self,
        x: int,
        tokens: int,
        routing: Routing,
        table: Table,
        active: Tensor | None,
        keep_own: bool,
        stream: int,
    ) -> bool:
        """With `keep_own`, every row also goes to `own_rows`.

        Returns whether the rows go in waves. The experts' kernel must then be the next launch.
        """
        if tokens != self._tokens:
            self._size_for(tokens)
        backend, given = self._backend, self._input
        has_gate = backend.capped or backend.gated
        count = 0 if has_gate else self._wave_count
        waves = self._waves if count else None
        given.x, given.tokens, given.waves = x, tokens, count
        given.keeps_own = keep_own or waves is not None
        given.ids, given.ids_are_wide, given.weights, given.weight_type = routing
        given.active = None if active is None else active.data_ptr()
        given.active_per_pair = active is not None and active.dim() == 2
        given.placement, given.layer_load = table.arrays["struct"].data_ptr(), address(table.load)
        if backend.gated:
            backend.gate(Call.RELEASE)
        self._dispatch.args.halves = Halves.SENDING if has_gate else Halves.SENDING | Halves.OPEN
        self._dispatch(stream)
        if waves is not None:
            waves.args.tokens, waves.args.count = tokens, count
            waves(stream)
        return waves is not None

    def admit_experts(self) -> None:
        """Ahead of a kernel that takes every SM and then waits for a dispatch."""
        if self._backend.capped or self._backend.gated:
            self._backend.gate(Call.DISPATCH + 1)

    def sum(
        self,
        results: int,
        out: int,
        tokens: int,
        shared: Tensor | None,
        gates: Tensor | None,
        stream: int,
    ) -> None:
        """Combine. `shared` [S, T, H] is added last, scaled by `gates` [S, T].

        `results` is 0, unless the experts have left rows there for a reduced combine.
        """
        call, combine, halves = self._call, self._combine, Halves.BOTH
        if results and not torch.cuda.is_current_stream_capturing():
            combine = self._sizes[-1][2]  # it may have to sum a peer's prefill
            call = combine.args.call
        call.y, call.y_by_pair = results, True
        call.out, call.tokens, call.shared_experts = out, tokens, 0
        call.stamp, call.router = self._backend.stamp, address(self._backend.router)
        if shared is not None:
            call.shared, call.shared_experts = shared.data_ptr(), shared.shape[0]
            call.shared_gates = address(gates)
        if self._backend.gated:
            combine.args.halves, halves = Halves.SENDING, Halves.RECEIVING
            combine(stream)
            self._backend.gate(Call.COMBINE + 1)
        combine.args.halves = halves
        combine(stream)
