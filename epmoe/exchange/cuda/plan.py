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
from epmoe.jit import KernelSource, dtype_name
from epmoe.placement import map_experts
from epmoe.window.layout import MAX_SIGNALS, WindowLayout

# `Link` in link.cuh: windows, six pointers, the timeout, this rank, its experts, its signals.
LINK_FORMAT = f"{MAX_RANKS}P6PQ4i"
_LINK = f"{8 * (MAX_RANKS + 9)}s"
_PARAMETERS = {
    "dispatch_send": (_LINK, "5P3i"),
    "dispatch_receive": (_LINK, "5Pq"),
    "combine_send": (_LINK, "P", "i"),
    "combine_receive": (_LINK, "3P2i"),
    "gate": (_LINK, "i"),
}
THREADS = 512
TUNE: dict[str, int] = {}


@dataclass(frozen=True)
class Launch:
    source: KernelSource
    blocks: int
    threads: int


@dataclass(frozen=True)
class LayoutPlan:
    dispatch_send: Launch
    dispatch_send_quantized: Launch  # of rows that arrive with their scales
    dispatch_receive: Launch
    combine_send: Launch
    combine_receive: Launch


@dataclass(frozen=True)
class Plan:
    expert: LayoutPlan
    rank: LayoutPlan
    gate: Launch
    signals: int

    def launches(self) -> list[Launch]:
        return [self.gate, *vars(self.expert).values(), *vars(self.rank).values()]


def _constants(config: MoEConfig, world_size: int) -> dict[str, int | str]:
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
        "TICKET": TUNE.get("ticket", 0),
        **{f"{name.upper()}_OFFSET": f"{region.offset}ull" for name, region in regions.items()},
        **{f"FAULT_{fault.name}": fault.value for fault in Fault},
    }


def make_plan(config: MoEConfig, world_size: int, sms: int) -> Plan:
    """The same on every rank: a rank waits for as many signals as it sends."""
    common = _constants(config, world_size)
    threads = TUNE.get("threads", THREADS)
    warps = threads // 32
    value_bytes, payload_bytes = config.dtype.itemsize, payload_dtype(config).itemsize

    def launch(name: str, rows: int, itemsize: int, widest: int, **constants: int) -> Launch:
        """A warp moves `unroll` times 512 bytes at once: no more than keeps all warps busy."""
        pieces = -(-config.hidden * itemsize // 512)
        unroll = 1
        while unroll < min(widest, pieces) and rows * -(-pieces // unroll) > sms * warps:
            unroll *= 2
        unroll = TUNE.get(f"{name}_unroll", unroll)
        items = rows * -(-pieces // unroll)
        per_sm = TUNE.get(f"{name}_per_sm", 1024 // threads if items > 2 * sms * warps else 1)
        blocks = max(1, min(sms * per_sm, -(-items // TUNE.get("spread", 4)), MAX_SIGNALS))
        batch = TUNE.get(f"{name}_batch", max(1, (8 if name == "combine_receive" else 4) // unroll))
        constants |= {"UNROLL": unroll, "THREADS": threads, "BATCH": batch}
        constants |= {"RESIDENT": TUNE.get("resident", 1024) // threads}
        path = Path(__file__).with_name(f"{name}.cu")
        source = KernelSource(path, name, common | constants, _PARAMETERS[name])
        return Launch(source, blocks, threads)

    own, arriving = config.max_tokens, config.max_tokens * world_size

    def layout_plan(expert: bool) -> LayoutPlan:
        flags = {"EXPERT_LAYOUT": expert}
        push = flags | {"PUSH": expert and config.combine == "exact"}
        quantize = {None: 0, "fp8": 1, "int8": 2}[config.quantize]
        receive = launch("dispatch_receive", arriving, payload_bytes, 4, **flags)
        if not expert:  # it only waits, and masks the unused rows
            needed = -(-arriving * pairs_per_token(config) // (16 * threads))
            receive = replace(receive, blocks=min(sms, needed))
        return LayoutPlan(
            launch("dispatch_send", own, value_bytes, 4, QUANTIZE=quantize, **flags),
            launch("dispatch_send", own, payload_bytes, 4, QUANTIZE=0, **flags),
            receive,
            launch("combine_send", arriving, value_bytes, 4, **push),
            launch("combine_receive", own, value_bytes, 2, **push),
        )

    expert, rank = layout_plan(True), layout_plan(False)
    signals = max(2, expert.dispatch_send.blocks, expert.combine_send.blocks)
    return Plan(expert, rank, launch("gate", 1, 1, 1), signals)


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
        for launch in make_plan(config, world, 132).launches()
    ]
    return list({source.text(): source for source in sources}.values())
