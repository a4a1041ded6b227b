"""Which kernels serve a config, and with what grids."""

from dataclasses import dataclass, replace
from pathlib import Path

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
from epmoe.jit import KernelSource, dtype_name
from epmoe.placement import map_experts

# `Link` in link.cuh: windows, six pointers, the timeout, this rank, its experts, the most shares.
LINK_FORMAT = f"{MAX_RANKS}P6PQ4i"
LINK = f"{8 * (MAX_RANKS + 9)}s"
# `State` in link.cuh, as int64 words.
BAD_ID = slice(1, 5)
PROGRESS = slice(16, 16 + MAX_SIGNALS)
WAITED = slice(PROGRESS.stop + 256, PROGRESS.stop + 272)
STATE_WORDS = WAITED.stop

_PARAMETERS = {
    "dispatch": (LINK, "i", "5P4i", "48s"),
    "combine": (LINK, "i", "5P2i"),
    "gate": (LINK, "i"),
}
_QUANTIZATIONS = {None: 0, "fp8": 1, "int8": 2}  # `Quantization` in quantize.cuh
# A whole SM at 72 registers a thread, which the fp32 sums need.
_SM_THREADS = 896
# Up to this many arriving bytes per SM, latency counts for more than bytes in flight. Blocks then
# take half an SM, so that the next kernel is already resident in the other half.
_SMALL_BATCH_BYTES = 512 << 10
_PIECE_BYTES = 512  # what a warp moves with one instruction


@dataclass(frozen=True)
class Launch:
    source: KernelSource
    blocks: int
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


def window_constants(config: MoEConfig, world_size: int) -> dict[str, int | str]:
    """What any kernel that includes `step.cuh` needs, but for THREADS and PROFILE."""
    placed = map_experts(config, world_size)
    sizes = [len(experts) for experts in placed.experts_of_rank]
    regions = WindowLayout(config, world_size).regions
    return {
        "WORLD": world_size,
        "MAX_RANKS": MAX_RANKS,
        "MAX_SIGNALS": MAX_SIGNALS,
        "EXPERTS": config.num_experts,
        "TOP_K": config.top_k,
        "PAIRS": pairs_per_token(config),
        "HIDDEN": config.hidden,
        "MAX_TOKENS": config.max_tokens,
        "SHARED_RANKS": config.shared_ranks,
        "MOST_LOCAL": max(sizes),
        "FEWEST_LOCAL": min(size for size in sizes[config.shared_ranks :] if size),
        "CUSTOM_PLACEMENT": config.placement is not None,
        "VALUE": dtype_name(config.dtype),
        "PAYLOAD_BYTES": payload_dtype(config).itemsize,
        "SCALES": scales_per_row(config),
        "FP8_GROUP": FP8_GROUP,
        "STATE_WORDS": STATE_WORDS,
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
    common = window_constants(config, world_size)
    common |= {"THREADS": threads, "RESIDENT": resident, "PROFILE": profile}

    def launch(name: str, blocks: int, **constants: int) -> Launch:
        path = Path(__file__).with_name(f"{name}.cu")
        return Launch(
            KernelSource(path, name, common | constants, _PARAMETERS[name]), blocks, threads
        )

    def step(name: str, send: _Half, receive: _Half, **constants: int) -> Launch:
        # At least two blocks, as dispatch counts in a share of its own.
        blocks = max(2, min(sms, -(-max(send.items, receive.items) // 4), MAX_SIGNALS))
        return launch(
            name, blocks, SEND_UNROLL=send.unroll, RECEIVE_UNROLL=receive.unroll, **constants
        )

    def layout_plan(expert: bool) -> LayoutPlan:
        expand = _Half.cut(arriving if expert else 0, payload_row, sms)

        def dispatch(row_bytes: int, quantize: str | None) -> Launch:
            send, kind = _Half.cut(own, row_bytes, sms), _QUANTIZATIONS[quantize]
            return step("dispatch", send, expand, QUANTIZE=kind, EXPERT_LAYOUT=expert)

        combine = step(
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
