"""Which kernels serve a config, and with what grids."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from epmoe.config import (
    FP8_GROUP,
    MAX_RANKS,
    MoEConfig,
    pairs_per_token,
    payload_dtype,
    scales_per_row,
)
from epmoe.exchange.faults import Fault
from epmoe.exchange.window.layout import MAX_SIGNALS, WindowLayout
from epmoe.jit import Constants, KernelSource, declared_struct, dtype_name
from epmoe.jit.structs import Struct
from epmoe.placement import map_experts

_FOLDER = Path(__file__).parent
_LIMITS = {"MAX_RANKS": MAX_RANKS, "MAX_SIGNALS": MAX_SIGNALS}
CommContext = declared_struct(_FOLDER / "context.cuh", "exchange::CommContext", _LIMITS)
State = declared_struct(_FOLDER / "context.cuh", "exchange::State", _LIMITS)
BadId = declared_struct(_FOLDER / "context.cuh", "exchange::BadId")
DispatchInput = declared_struct(_FOLDER / "pairs.cuh", "exchange::DispatchInput")
DispatchOutput = declared_struct(_FOLDER / "expand.cuh", "exchange::DispatchOutput")
CombineCall = declared_struct(_FOLDER / "combine.cu", "CombineCall")
_ARGUMENTS = {"dispatch": (DispatchInput, DispatchOutput), "combine": (CombineCall,), "gate": ()}

FLOAT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # `FloatType` in values.cuh
QUANTIZATIONS = {None: 0, "fp8": 1, "int8": 2}  # `Quantization` in quantize.cuh
# A whole SM at 72 registers a thread, which combine's fp32 accumulators need.
_SM_THREADS = 896
# Up to this many arriving bytes per SM, latency counts for more than bytes in flight. CTAs then
# take half an SM, so that the next kernel is already resident in the other half.
_SMALL_BATCH_BYTES = 512 << 10
_PIECE_BYTES = 512  # what a warp moves with one instruction


class Call:
    """As in signal.cuh. The expert layout adds 1."""

    RELEASE, DISPATCH, COMBINE = 0, 2, 4


class Halves:
    """As in signal.cuh."""

    SENDING, RECEIVING, BOTH, OPEN = 1, 2, 3, 4


class Routing(NamedTuple):
    """Where the ids and weights of a round lie, and their types."""

    ids: int
    ids_are_wide: bool
    weights: int
    weight_type: int

    @classmethod
    def of(cls, ids: torch.Tensor, weights: torch.Tensor) -> "Routing":
        wide, kind = ids.dtype is torch.int64, FLOAT_TYPES[weights.dtype]
        return cls(ids.data_ptr(), wide, weights.data_ptr(), kind)


@dataclass(frozen=True)
class Launch:
    source: KernelSource
    ctas: int
    threads: int


@dataclass(frozen=True)
class LayoutPlan:
    dispatch: Launch
    dispatch_quantized: Launch  # of rows that arrive with their scales
    combine: Launch


@dataclass(frozen=True)
class Plan:
    expert: LayoutPlan
    rank: LayoutPlan
    gate: Launch

    def launches(self) -> list[Launch]:
        return [*vars(self.expert).values(), *vars(self.rank).values(), self.gate]


def sized_structs(config: MoEConfig, world_size: int) -> tuple[Struct, Struct]:
    """`Sent` and `Placement`, whose sizes follow the config."""
    sizes = {
        "WORLD": world_size,
        "EXPERTS": config.num_experts,
        "MAX_TOKENS": config.max_tokens,
        "PAIRS": pairs_per_token(config),
    }
    header = _FOLDER / "context.cuh"
    return (
        declared_struct(header, "exchange::Sent", sizes),
        declared_struct(header, "exchange::Placement", sizes),
    )


def window_constants(config: MoEConfig, world_size: int, threads: int, profile: bool) -> Constants:
    """Those of constants.cuh."""
    placed = map_experts(config, world_size)
    sizes = [len(experts) for experts in placed.experts_of_rank]
    regions = WindowLayout(config, world_size).regions
    return {
        "WORLD": world_size,
        **_LIMITS,
        "EXPERTS": config.num_experts,
        "TOP_K": config.top_k,
        "PAIRS": pairs_per_token(config),
        "HIDDEN": config.hidden,
        "MAX_TOKENS": config.max_tokens,
        "SHARED_RANKS": config.shared_ranks,
        "MAX_LOCAL_EXPERTS": max(sizes),
        "MIN_LOCAL_EXPERTS": min(size for size in sizes[config.shared_ranks :] if size),
        "CUSTOM_PLACEMENT": config.placement is not None,
        "VALUE": dtype_name(config.dtype),
        "PAYLOAD_BYTES": payload_dtype(config).itemsize,
        "SCALES": scales_per_row(config),
        "FP8_GROUP": FP8_GROUP,
        "THREADS": threads,
        "PROFILE": profile,
        **{f"{name.upper()}_OFFSET": f"{region.offset}ull" for name, region in regions.items()},
        **{f"FAULT_{fault.name}": fault.value for fault in Fault},
    }


@dataclass(frozen=True)
class _Half:
    """How a sending or receiving half cuts its rows into items of `unroll` pieces."""

    unroll: int
    items: int

    @classmethod
    def cut(cls, rows: int, row_bytes: int, sms: int, most: int = 4) -> "_Half":
        """Items as long as they can be while 16 warps of every SM still get one."""
        pieces, unroll = -(-row_bytes // _PIECE_BYTES), 1
        while unroll < min(most, pieces) and rows * -(-pieces // unroll) > 16 * sms:
            unroll *= 2
        return cls(unroll, rows * -(-pieces // unroll))


def make_plan(config: MoEConfig, world_size: int, sms: int, profile: bool = False) -> Plan:
    own, arriving = config.max_tokens, config.max_tokens * world_size
    value_row = config.hidden * config.dtype.itemsize
    payload_row = config.hidden * payload_dtype(config).itemsize
    resident = 2 if arriving * value_row <= sms * _SMALL_BATCH_BYTES else 1
    threads = _SM_THREADS // resident
    common = window_constants(config, world_size, threads, profile)
    private = CommContext, State, *sized_structs(config, world_size)

    def launch(name: str, ctas: int, **constants: int) -> Launch:
        structs = *private, *_ARGUMENTS[name]
        source = KernelSource(_FOLDER / f"{name}.cu", name, common | constants, structs)
        return Launch(source, ctas, threads)

    def halves(name: str, send: _Half, receive: _Half, **constants: int) -> Launch:
        # At least two CTAs, as dispatch counts in a chunk of its own.
        ctas = max(2, min(sms, -(-max(send.items, receive.items) // 4), MAX_SIGNALS))
        return launch(
            name,
            ctas,
            CTAS_PER_SM=resident,
            SEND_UNROLL=send.unroll,
            RECEIVE_UNROLL=receive.unroll,
            **constants,
        )

    def layout_plan(expert: bool) -> LayoutPlan:
        expand = _Half.cut(arriving if expert else 0, payload_row, sms)

        def dispatch(row_bytes: int, quantize: str | None) -> Launch:
            send, kind = _Half.cut(own, row_bytes, sms), QUANTIZATIONS[quantize]
            return halves("dispatch", send, expand, QUANTIZE=kind, EXPERT_LAYOUT=expert)

        combine = halves(
            "combine",
            _Half.cut(arriving, value_row, sms),
            _Half.cut(own, value_row, sms, most=2),
            PUSH=expert and config.combine == "exact",
            EXPERT_LAYOUT=expert,
        )
        return LayoutPlan(
            dispatch(value_row, config.quantize), dispatch(payload_row, None), combine
        )

    return Plan(layout_plan(True), layout_plan(False), launch("gate", 1))


def example_sources(arch: str) -> list[KernelSource]:
    """Variants that between them take every compile-time branch."""
    default = MoEConfig(num_experts=160, top_k=8, hidden=5120, max_tokens=8, dtype=torch.bfloat16)
    configs = [
        (default, 8),
        (
            replace(
                default,
                max_tokens=4096,
                combine="reduced",
                quantize="fp8",
                shared_experts=1,
                shared_ranks=1,
            ),
            4,
        ),
        (
            MoEConfig(
                num_experts=3,
                top_k=3,
                hidden=48,
                max_tokens=5,
                dtype=torch.float32,
                quantize="int8",
                placement=[[0, 1], [1, 2]],
            ),
            2,
        ),
    ]
    sources = [
        launch.source
        for config, world in configs
        for launch in make_plan(config, world, 132, profile=world == 2).launches()
    ]
    return list({source.text(): source for source in sources}.values())
