"""A world of one on a GPU: launches `dispatch.cu` and `combine.cu`."""

import ctypes
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import MoEConfig, payload_dtype, scales_per_row
from epmoe.exchange.cuda.backend import raise_bad_id
from epmoe.exchange.cuda.plan import QUANTIZATIONS, BadId, Routing, window_constants
from epmoe.exchange.local.port import LocalPort
from epmoe.jit.structs import Struct
from epmoe.labels import labelled

_FOLDER = Path(__file__).parent
_WARPS = 4  # so that one token spreads over several SMs
_UNROLL = 2
LocalPairs = jit.declared_struct(_FOLDER / "port.cuh", "LocalPairs")
_Dispatch = jit.declared_struct(_FOLDER / "dispatch.cu", "LocalDispatch")
_Combine = jit.declared_struct(_FOLDER / "sum_port.cuh", "LocalCombine")
LOCAL_STRUCTS = LocalPairs, _Combine, BadId  # of a kernel that includes sum_port.cuh


def local_constants(config: MoEConfig) -> jit.Constants:
    """Of such a kernel. None depends on max_tokens, so exchanges of any size share them."""
    return window_constants(replace(config, max_tokens=1), 1, 32 * _WARPS, False)


def _sources(config: MoEConfig) -> list[jit.KernelSource]:
    common = local_constants(config)
    dispatch = common | {"QUANTIZE": QUANTIZATIONS[config.quantize], "UNROLL": _UNROLL}
    return [
        jit.KernelSource(_FOLDER / "dispatch.cu", "local_dispatch", dispatch, (_Dispatch,)),
        jit.KernelSource(_FOLDER / "combine.cu", "local_combine", common, LOCAL_STRUCTS),
    ]


def example_sources(arch: str) -> list[jit.KernelSource]:
    plain = MoEConfig(num_experts=128, top_k=8, hidden=2048, max_tokens=8, dtype=torch.bfloat16)
    odd = replace(plain, hidden=48, dtype=torch.float32, quantize="int8", combine="reduced")
    return [*_sources(plain), _sources(replace(plain, quantize="fp8"))[0], *_sources(odd)]


class CudaPort(LocalPort):
    """Beside the staged calls it has those of a fused layer, which take addresses."""

    def __init__(self, config: MoEConfig, expert_load: Tensor) -> None:
        super().__init__(config, expert_load)
        kernels = jit.load_kernels(_sources(config), self.device)
        self._dispatch, self._combine = (jit.Launch(kernel, 1, 32 * _WARPS) for kernel in kernels)
        self._bad_id = torch.zeros(ctypes.sizeof(BadId), dtype=torch.uint8, device=self.device)
        self._segments = -(-config.hidden * config.dtype.itemsize // 512)
        self._pairs, self._sum = self._combine.args.pairs, self._combine.args.call
        self._pairs.top_k, self._pairs.experts = config.top_k, config.num_experts
        self._sum.expert_load, self._sum.bad_id = expert_load.data_ptr(), self._bad_id.data_ptr()

    def set_routing(self, routing: Routing, tokens: int, active: Tensor | None) -> Struct:
        """For the `sum` that follows. Returns the round's `LocalPairs`."""
        pairs, call, table = self._pairs, self._sum, self.table
        pairs.local_of = 0 if table.bypassed else table.arrays["local_of"].data_ptr()
        call.layer_load = jit.address(table.load)
        pairs.ids, pairs.ids_are_wide, call.weights, call.weight_type = routing
        call.tokens, pairs.count = tokens, tokens * self.config.top_k
        pairs.active = None if active is None else active.data_ptr()
        pairs.active_per_pair = active is not None and active.dim() == 2
        self._combine.config.ctas = -(-tokens * self._segments // _WARPS)
        return pairs

    def copy_rows(
        self, x: int, count: int, rows: int, scales: int, slots: int = 0, pair_rows: int = 0
    ) -> None:
        """Quantised if the config says so. Without `slots`, row i is token i."""
        call = self._dispatch.args.call
        call.x, call.count, call.rows, call.scales = x, count, rows, scales
        call.slots, call.pair_rows = slots, pair_rows
        warps = count * -(-self._segments // _UNROLL)
        self._dispatch.config.ctas = -(-warps // _WARPS)
        self._dispatch()

    def set_output(self, out: int, shared: Tensor | None, gates: Tensor | None = None) -> Struct:
        """Returns the round's `LocalCombine`. `gates` [S, T] scale `shared`."""
        call = self._sum
        call.out, call.shared_experts = out, 0
        if shared is not None:
            call.shared, call.shared_experts = shared.data_ptr(), shared.shape[0]
            call.shared_gates = jit.address(gates)
        return call

    def sum(self, y: int, pair_rows: int, stream: int | None = None) -> None:
        """Without `pair_rows`, y has each pair's row, in order."""
        self._sum.y, self._sum.pair_rows = y, pair_rows
        self._combine(stream)

    @labelled
    def dispatch(self, x: Tensor, slots: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        config, count, scales = self.config, slots.shape[0], None
        rows = x.new_empty((count, config.hidden), dtype=payload_dtype(config))
        if config.quantize:
            scales = x.new_empty((count, scales_per_row(config)), dtype=torch.float32)
        pair_rows = torch.empty_like(slots)
        targets = rows.data_ptr(), jit.address(scales)
        self.copy_rows(x.data_ptr(), count, *targets, slots.data_ptr(), pair_rows.data_ptr())
        return rows, scales, pair_rows

    @labelled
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
        self.set_routing(Routing.of(ids, weights), ids.shape[0], active)
        self.set_output(out.data_ptr(), shared)
        self.sum(y.data_ptr(), pair_rows.data_ptr())

    def check(self) -> None:
        raise_bad_id(self._bad_id, self.config.num_experts)
