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
from epmoe.jit import FLOAT_TYPES, Constants, KernelSource, declared_struct, dtype_name
from epmoe.jit.structs import Struct
from epmoe.placement import map_experts, most_slots

_FOLDER = Path(__file__).parent
MAX_WAVES = 32
_LIMITS = {"MAX_RANKS": MAX_RANKS, "MAX_SIGNALS": MAX_SIGNALS, "MAX_WAVES": MAX_WAVES}
CommContext = declared_struct(_FOLDER / "context.cuh", "exchange::CommContext", _LIMITS)
State = declared_struct(_FOLDER / "context.cuh", "exchange::State", _LIMITS)
BadId = declared_struct(_FOLDER / "context.cuh", "exchange::BadId")
DispatchInput = declared_struct(_FOLDER / "pairs.cuh", "exchange::DispatchInput")
DispatchOutput = declared_struct(_FOLDER / "expand.cuh", "exchange::DispatchOutput")
CombineCall = declared_struct(_FOLDER / "combine.cu", "CombineCall")
_ARGUMENTS = {
    "dispatch": (DispatchInput, DispatchOutput),
    "combine": (CombineCall,),
    "gate": (),
    "waves": (),
}

QUANTIZATIONS = {None: 0, "fp8": 1, "int8": 2}  # `Quantization` in quantize.cuh
# A whole SM at 72 registers a thread, which combine's fp32 accumulators need.
_SM_THREADS = 896
# Up to this many arriving bytes per SM, latency counts for more than bytes in flight. CTAs then
# take half an SM, so that the next kernel is already resident in the other half.
_SMALL_BATCH_BYTES = 512 << 10
_CTA_ITEMS = 4  # so that a small batch spreads over many SMs
_WAVE_BYTES = 256 << 10  # of a rank's rows. Each wave costs its senders a round trip of the link
# Beside the kernels for max_tokens: up to so many tokens, those that are tuned for so many.
_SMALL_SIZES = {32: 8, 256: 128}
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
    # The work items for each of this rank's own tokens, if a fused round has no others.
    own_items: int | None = None

    def ctas_for(self, tokens: int) -> int:
        """In a fused round."""
        if self.own_items is None:
            return self.ctas
        return min(self.ctas, 2 + tokens * self.own_items // _CTA_ITEMS)


@dataclass(frozen=True)
class LayoutPlan:
    dispatch: Launch
    dispatch_quantized: Launch  # of rows that arrive with their scales
    combine: Launch


@dataclass(frozen=True)
class Size:
    """Kernels that serve any round, and suit those of up to so many tokens on each rank."""

    tokens: int
    expert: LayoutPlan
    rank: LayoutPlan


@dataclass(frozen=True)
class Plan:
    sizes: tuple[Size, ...]  # ascending, up to max_tokens
    gate: Launch
    waves: Launch | None  # for fused rounds, if max_tokens is large enough

    def size_for(self, tokens: int) -> int:
        return sum(size.tokens < tokens for size in self.sizes)

    def launches(self) -> list[Launch]:
        layouts = [layout for size in self.sizes for layout in (size.expert, size.rank)]
        halves = [launch for layout in layouts for launch in vars(layout).values()]
        return [*halves, self.gate, *([self.waves] if self.waves else [])]


def waves_for(row_bytes: int, local_experts: int) -> int:
    """In how many waves a fused round sends these bytes, to ranks with at most so many experts."""
    wanted = row_bytes // _WAVE_BYTES
    return min(wanted, local_experts - 1, MAX_WAVES) if wanted >= 2 else 0


def _placement_entries(config: MoEConfig, world_size: int) -> dict[str, int]:
    """Multiples of 4, as kernels copy the table 16 bytes at a time."""
    first = config.num_experts + pairs_per_token(config) - config.top_k + 1
    homes = world_size * most_slots(config, world_size)
    return {"FIRST_ENTRIES": -(-first // 4) * 4, "HOME_ENTRIES": -(-homes // 4) * 4}


def sized_structs(config: MoEConfig, world_size: int) -> tuple[Struct, Struct]:
    """`Sent` and `Placement`, whose sizes follow the config."""
    sizes = {
        "MAX_RANKS": MAX_RANKS,
        **_placement_entries(config, world_size),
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
    sizes = map_experts(config, world_size).sizes
    regions = WindowLayout(config, world_size).regions
    return {
        "WORLD": world_size,
        **_LIMITS,
        "EXPERTS": config.num_experts,
        "TOP_K": config.top_k,
        "PAIRS": pairs_per_token(config),
        "HIDDEN": config.hidden,
        "MAX_TOKENS": config.max_tokens,
        "REDUCED": config.combine == "reduced",
        "SHARED_RANKS": config.shared_ranks,
        "MAX_LOCAL_EXPERTS": most_slots(config, world_size),
        "MIN_LOCAL_EXPERTS": min(size for size in sizes[config.shared_ranks :] if size),
        **_placement_entries(config, world_size),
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
    row_items: int
    items: int

    @classmethod
    def cut(cls, rows: int, row_bytes: int, sms: int, most: int = 4) -> "_Half":
        """Items as long as they can be while 16 warps of every SM still get one."""
        pieces, unroll = -(-row_bytes // _PIECE_BYTES), 1
        while unroll < min(most, pieces) and rows * -(-pieces // unroll) > 16 * sms:
            unroll *= 2
        return cls(unroll, row_items := -(-pieces // unroll), rows * row_items)


def make_plan(config: MoEConfig, world_size: int, sms: int, profile: bool = False) -> Plan:
    value_row = config.hidden * config.dtype.itemsize
    payload_row = config.hidden * payload_dtype(config).itemsize
    private = CommContext, State, *sized_structs(config, world_size)

    def source(name: str, threads: int, **constants: int) -> KernelSource:
        common = window_constants(config, world_size, threads, profile)
        structs = *private, *_ARGUMENTS[name]
        return KernelSource(_FOLDER / f"{name}.cu", name, common | constants, structs)

    def resident(own: int) -> int:
        return 2 if own * world_size * value_row <= sms * _SMALL_BATCH_BYTES else 1

    def layout_plan(expert: bool, own: int) -> LayoutPlan:
        """Its kernels serve any batch, and are tuned for `own` tokens on each rank."""
        arriving, threads = own * world_size, _SM_THREADS // resident(own)

        def halves(name: str, send: _Half, receive: _Half, **constants: int) -> Launch:
            # At least two CTAs, as dispatch counts in a chunk of its own.
            ctas = max(2, min(sms, -(-max(send.items, receive.items) // _CTA_ITEMS), MAX_SIGNALS))
            constants |= {"SEND_UNROLL": send.unroll, "RECEIVE_UNROLL": receive.unroll}
            constants |= {"CTAS_PER_SM": resident(own), "EXPERT_LAYOUT": expert}
            own_items: int | None = send.row_items
            if name == "combine":  # a reduced one also sums the rows of the tokens that arrived
                own_items = receive.row_items if config.combine == "exact" else None
            return Launch(source(name, threads, **constants), ctas, threads, own_items)

        def dispatch(row_bytes: int, quantize: str | None) -> Launch:
            expand = _Half.cut(arriving if expert else 0, payload_row, sms)
            send = _Half.cut(own, row_bytes, sms)
            return halves("dispatch", send, expand, QUANTIZE=QUANTIZATIONS[quantize])

        combine = halves(
            "combine",
            _Half.cut(arriving, value_row, sms),
            _Half.cut(own, value_row, sms, most=2),
        )
        return LayoutPlan(
            dispatch(value_row, config.quantize), dispatch(payload_row, None), combine
        )

    most, waves = config.max_tokens, None
    tuned = {limit: own for limit, own in _SMALL_SIZES.items() if limit < most} | {most: most}
    sizes = [Size(n, layout_plan(True, own), layout_plan(False, own)) for n, own in tuned.items()]
    if world_size > 1 and waves_for(most * payload_row, most_slots(config, world_size)):
        # Eight SMs fill the link, and more only take from the GEMMs.
        waves = Launch(source("waves", _SM_THREADS), max(1, min(8, sms // 2)), _SM_THREADS)
    gate_threads = _SM_THREADS // resident(most)
    return Plan(tuple(sizes), Launch(source("gate", gate_threads), 1, gate_threads), waves)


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
    plans = [make_plan(config, world, 132, profile=world == 2) for config, world in configs]
    largest = [replace(plan, sizes=plan.sizes[-1:]) for plan in plans]
    sources = [launch.source for plan in largest for launch in plan.launches()]
    streamed = make_plan(replace(default, max_tokens=256, quantize="fp8"), 8, 132).waves
    sources += [streamed.source] if streamed else []
    return list({source.text(): source for source in sources}.values())
