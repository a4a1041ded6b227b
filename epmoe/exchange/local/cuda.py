"""A world of one on a GPU: launches `dispatch.cu` and `combine.cu`."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import MoEConfig, payload_dtype, scales_per_row
from epmoe.exchange.cuda.backend import raise_bad_id
from epmoe.exchange.cuda.plan import FLOAT_TYPES, QUANTIZATIONS, BadId, window_constants
from epmoe.exchange.local.port import LocalPort
from epmoe.labels import labelled

_FOLDER = Path(__file__).parent
_WARPS = 4  # so that one token spreads over several SMs
_UNROLL = 2
LocalPairs = jit.declared_struct(_FOLDER / "port.cuh", "LocalPairs")
_Dispatch = jit.declared_struct(_FOLDER / "dispatch.cu", "LocalDispatch")
_Combine = jit.declared_struct(_FOLDER / "combine.cu", "LocalCombine")


def _sources(config: MoEConfig) -> list[jit.KernelSource]:
    # Neither kernel depends on max_tokens, so exchanges of any size share them.
    common = window_constants(replace(config, max_tokens=1), 1, 32 * _WARPS, False)
    dispatch = common | {"QUANTIZE": QUANTIZATIONS[config.quantize], "UNROLL": _UNROLL}
    combine = common | {"REDUCED": config.combine == "reduced"}
    return [
        jit.KernelSource(_FOLDER / "dispatch.cu", "local_dispatch", dispatch, (_Dispatch,)),
        jit.KernelSource(
            _FOLDER / "combine.cu", "local_combine", combine, (LocalPairs, _Combine, BadId)
        ),
    ]


def example_sources(arch: str) -> list[jit.KernelSource]:
    plain = MoEConfig(num_experts=128, top_k=8, hidden=2048, max_tokens=8, dtype=torch.bfloat16)
    odd = replace(plain, hidden=48, dtype=torch.float32, quantize="int8", combine="reduced")
    return [*_sources(plain), _sources(replace(plain, quantize="fp8"))[0], *_sources(odd)]


class CudaPort(LocalPort):
    """Beside the staged calls it has those of a fused layer, which take addresses."""

    def __init__(self, config: MoEConfig, experts: Sequence[int], expert_load: Tensor) -> None:
        super().__init__(config, experts, expert_load)
        self._dispatch, self._combine = jit.load_kernels(_sources(config), self.device)
        self._bad_id = torch.zeros(ctypes.sizeof(BadId), dtype=torch.uint8, device=self.device)
        self._segments = -(-config.hidden * config.dtype.itemsize // 512)
        self._pairs = LocalPairs(
            local_of=jit.address(self._local_of), top_k=config.top_k, experts=config.num_experts
        )
        self._sum = _Combine(expert_load=expert_load.data_ptr(), bad_id=self._bad_id.data_ptr())

    def are_local(self, active: Tensor | None) -> bool:
        """Whether ids can be taken for local experts as they are."""
        return active is None and self._local_of is None

    def pairs(self, ids: Tensor, active: Tensor | None) -> bytes:
        """A packed `LocalPairs`."""
        pairs = self._pairs
        pairs.ids, pairs.count = ids.data_ptr(), ids.numel()
        pairs.ids_are_wide = ids.dtype is torch.int64
        pairs.active = jit.address(active)
        pairs.active_per_pair = active is not None and active.dim() == 2
        return bytes(pairs)

    def copy_rows(
        self, x: Tensor, count: int, rows: int, scales: int, slots: int = 0, pair_rows: int = 0
    ) -> None:
        """Quantised if the config says so. Without `slots`, row i is token i."""
        call = _Dispatch(
            x=x.data_ptr(), slots=slots, rows=rows, scales=scales, pair_rows=pair_rows, count=count
        )
        warps = count * -(-self._segments // _UNROLL)
        self._dispatch.launch(-(-warps // _WARPS), 32 * _WARPS, bytes(call), pdl=True)

    def sum(
        self,
        y: int,
        pair_rows: int,
        pairs: bytes,
        weights: Tensor,
        shared: Tensor | None,
        gates: Tensor | None,
        out: Tensor,
    ) -> None:
        """Without `pair_rows`, y has each pair's row, in order. `gates` [S, T] scale `shared`."""
        call, tokens = self._sum, out.shape[0]
        call.y, call.pair_rows, call.out, call.tokens = y, pair_rows, out.data_ptr(), tokens
        call.weights, call.weight_type = weights.data_ptr(), FLOAT_TYPES[weights.dtype]
        call.shared, call.shared_gates = jit.address(shared), jit.address(gates)
        call.shared_experts = 0 if shared is None else shared.shape[0]
        ctas = -(-tokens * self._segments // _WARPS)
        self._combine.launch(ctas, 32 * _WARPS, pairs, bytes(call), pdl=True)

    @labelled
    def dispatch(self, x: Tensor, slots: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        config, count, scales = self.config, slots.shape[0], None
        rows = x.new_empty((count, config.hidden), dtype=payload_dtype(config))
        if config.quantize:
            scales = x.new_empty((count, scales_per_row(config)), dtype=torch.float32)
        pair_rows = torch.empty_like(slots)
        targets = rows.data_ptr(), jit.address(scales)
        self.copy_rows(x, count, *targets, slots.data_ptr(), pair_rows.data_ptr())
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
        pairs = self.pairs(ids, active)
        self.sum(y.data_ptr(), pair_rows.data_ptr(), pairs, weights, shared, None, out)

    def check(self) -> None:
        raise_bad_id(self._bad_id, self.config.num_experts)
