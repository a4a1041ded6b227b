"""DeepEP's API, in the call sequences of vLLM and SGLang. Needs neither of them."""

import contextlib
import logging.handlers
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import on_ranks

from epmoe import ConfigError, InputError, MoEConfig, reference
from epmoe.integrations import deep_ep
from epmoe.integrations.deep_ep import Buffer

EXPERTS, ROOM, UNEVEN = 12, 8, (8, 0, 3, 5)
ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def open_buffer(rank):
    group = rank.group or torch.distributed.group.WORLD
    buffer = Buffer(group, 1 << 30, 0, low_latency_mode=True, num_qps_per_rank=3)
    try:
        yield buffer
        buffer.check()
        rank.barrier()
    finally:
        buffer.destroy()


def same_bits(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    kind = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[got.itemsize]
    assert torch.equal(got.cpu().view(kind), wanted.view(kind))


def expert_outputs(rows, experts):
    """A different function for each expert, with the same bits on every device."""
    return (rows.float() * (experts[..., None] + 1)).bfloat16()


def dequantize(rows, scales):
    if scales.dtype == torch.int32:
        exponents = scales.new_empty(scales.shape).copy_(scales).view(torch.uint8)
        scales = (exponents.int() << 23).view(torch.float32)
    return rows.float() * scales.repeat_interleave(128, -1)[..., : rows.shape[-1]]


def power_of_two_fp8(x, packed):
    groups = x.double().unflatten(1, (-1, 128))
    exponents = (groups.abs().amax(2).clamp(min=1e-4) / 448).log2().ceil()
    rows = (groups / exponents.exp2()[..., None]).flatten(1).to(torch.float8_e4m3fn)
    if not packed:
        return rows, exponents.exp2().float()
    biased = (exponents.long() + 127).unflatten(1, (-1, 4))
    return rows, (biased << torch.tensor([0, 8, 16, 24])).sum(2).int()


QUANTIZERS = {
    "bf16": (None, {"use_fp8": False}),
    "fp8": (lambda x: reference.quantize(x, "fp8"), {}),
    "rounded": (lambda x: power_of_two_fp8(x, False), {"round_scale": True}),
    "ue8m0": (lambda x: power_of_two_fp8(x, True), {"round_scale": True, "use_ue8m0": True}),
}


class Batch:
    """Every rank's tokens, on the CPU, and this rank's on its device."""

    def __init__(
        self, rank, seed, kind="bf16", hidden=512, top_k=5, tokens=UNEVEN, experts=EXPERTS
    ):
        random = torch.Generator().manual_seed(seed)
        self.rank, self.kind, self.local = rank, kind, EXPERTS // rank.size
        self.config = MoEConfig(
            num_experts=EXPERTS, top_k=top_k, hidden=hidden, max_tokens=ROOM, dtype=torch.bfloat16
        )
        self.xs, self.all_ids, self.all_weights = [], [], []
        for count in tokens:
            self.xs.append(torch.randn(count, hidden, generator=random).bfloat16())
            ids = torch.rand(count, experts, generator=random).argsort(1)[:, :top_k]
            self.all_ids.append(ids.masked_fill(torch.rand(ids.shape, generator=random) < 0.2, -1))
            self.all_weights.append(torch.rand(count, top_k, generator=random))
        self.x, self.ids, self.weights = (
            each[rank.index].to(rank.device, copy=True)
            for each in (self.xs, self.all_ids, self.all_weights)
        )
        quantize, self.options = QUANTIZERS[kind]
        self.sent = [quantize(x) if quantize else (x,) for x in self.xs]
        self.values = [dequantize(*sent) if quantize else sent[0] for sent in self.sent]
        self.mine = torch.arange(self.local, device=rank.device) + rank.index * self.local

    def parts(self, rows):
        assert isinstance(rows, tuple) == (self.kind != "bf16")
        return rows if isinstance(rows, tuple) else (rows,)

    def widen(self, rows):
        return rows if self.kind == "bf16" else dequantize(*rows)

    def dispatch(self, buffer, alignment=1):
        event = Buffer.capture()
        per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
            self.ids, EXPERTS, previous_event=event, async_finish=True, allocate_on_comm_stream=True
        )
        ids = self.all_ids[self.rank.index]
        homes = (ids[:, :, None] // self.local == torch.arange(self.rank.size)).any(1)
        same_bits(in_rank, homes)
        same_bits(per_rank, homes.sum(0).int())
        same_bits(per_expert, reference.group_by_expert(ids, EXPERTS)[0])
        sent = tuple(part.to(self.rank.device) for part in self.sent[self.rank.index])
        self.rows, self.local_ids, self.local_weights, counts, self.handle, event = buffer.dispatch(
            sent[0] if self.kind == "bf16" else sent,
            topk_idx=self.ids,
            topk_weights=self.weights,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            expert_alignment=alignment,
            config=Buffer.get_dispatch_config(self.rank.size),
            previous_event=event,
            async_finish=True,
        )
        assert (event.event is not None) == (self.rank.device.type == "cuda")
        event.current_stream_wait()
        ids = torch.cat(self.all_ids)
        served = ids // self.local == self.rank.index
        here = served.any(1)
        for index, part in enumerate(self.parts(self.rows)):
            same_bits(part, torch.cat([sent[index] for sent in self.sent])[here])
        same_bits(self.local_ids, torch.where(served, ids % self.local, -1)[here])
        same_bits(self.local_weights, (torch.cat(self.all_weights) * served)[here])
        wanted = reference.dispatch(self.config, self.rank.index, self.xs, self.all_ids)[2]
        assert counts == ((wanted + alignment - 1) // alignment * alignment).tolist()

    def combine(self, buffer):
        rows = self.widen(self.rows)
        y = torch.zeros_like(rows, dtype=torch.float32)
        for ids, weights in zip(self.local_ids.T, self.local_weights.T, strict=True):
            y += expert_outputs(rows, ids + self.mine[0]).float() * weights[:, None]
        self.out, no_weights, event = buffer.combine(
            y.bfloat16(), self.handle, async_finish=True, previous_event=Buffer.capture()
        )
        event.current_stream_wait()
        assert no_weights is None
        self.verify_out("reduced")

    def send(self, buffer, hooked=True, **options):
        self.rows, self.counts, self.handle, self.event, self.hook = buffer.low_latency_dispatch(
            self.x, self.ids, ROOM, EXPERTS, async_finish=not hooked, return_recv_hook=hooked,
            **self.options, **options,
        )  # fmt: skip

    def wait(self):
        self.hook() if self.hook else self.event.current_stream_wait()

    def send_back(self, buffer, hooked=True):
        y = expert_outputs(self.widen(self.rows), self.mine[:, None])
        unused = torch.arange(y.shape[1], device=y.device) >= self.counts[:, None]
        out = torch.full_like(self.x, torch.nan) if hooked else None
        self.out, self.event, self.hook = buffer.low_latency_combine(
            y.masked_fill(unused[..., None], torch.nan), self.ids, self.weights, self.handle,
            async_finish=not hooked, zero_copy=False, return_recv_hook=hooked, out=out,
        )  # fmt: skip
        assert out is None or self.out is out

    def verify_low_latency(self):
        for index, part in enumerate(self.parts(self.rows)):
            sent = [sent[index] for sent in self.sent]
            rows, _, counts, _ = reference.dispatch(
                self.config, self.rank.index, sent, self.all_ids
            )
            same_bits(self.counts, counts)
            assert part.shape == (self.local, ROOM * self.rank.size, rows.shape[1])
            assert (part.mT if index else part).is_contiguous()
            for batch, wanted in zip(part.cpu(), rows.split(counts.tolist()), strict=True):
                same_bits(batch[: len(wanted)], wanted)
        self.verify_out("exact")

    def verify_out(self, mode):
        me = self.rank.index
        config = MoEConfig(**vars(self.config) | {"combine": mode})
        experts, homes = reference.destinations(config, self.rank.size, me, self.all_ids[me])
        rows = expert_outputs(self.values[me][:, None], experts)
        same_bits(self.out, reference.combine(config, rows, self.all_weights[me], homes))


def two_in_flight(buffer, first, second):
    """The order of vLLM's and SGLang's two-batch overlap."""
    first.send(buffer)
    second.send(buffer)
    first.wait()
    first.send_back(buffer)
    second.wait()
    second.send_back(buffer)
    first.wait()
    second.wait()


@on_ranks(4)
@pytest.mark.parametrize("kind", ["bf16", "fp8", "ue8m0"])
def test_normal_mode(rank, kind):
    with open_buffer(rank) as buffer:
        for seed, options in enumerate([{}, {"experts": 5}, {"tokens": (0, 0, 0, 0)}]):
            batch = Batch(rank, seed, kind, **options)
            batch.dispatch(buffer, alignment=(1, 4, 128)[seed])
            batch.combine(buffer)


@on_ranks(4)
@pytest.mark.parametrize("kind", QUANTIZERS)
def test_low_latency_mode(rank, kind):
    totals, wanted = torch.zeros(3, dtype=torch.int32, device=rank.device), 0
    with open_buffer(rank) as buffer:
        for seed, options in enumerate([{}, {"experts": 5, "tokens": (8, 8, 8, 8)}, {}]):
            batch, hooked = Batch(rank, seed, kind, **options), seed != 0
            batch.send(buffer, hooked, cumulative_local_expert_recv_stats=totals)
            batch.wait()
            batch.send_back(buffer, hooked)
            batch.wait()
            batch.verify_low_latency()
            wanted += batch.counts.cpu()
        same_bits(totals, wanted)
        assert len(list(buffer._lanes)) == 1  # a second exchange would slow the first


@on_ranks(4)
@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_low_latency_mode_leaves_unused_rows_alone(rank, kind):
    with open_buffer(rank) as buffer:
        batch = Batch(rank, 0, kind)
        batch.send(buffer)
        for part in batch.parts(batch.rows):
            part.view(torch.int32).fill_(-1)  # NaN in every type
        batch.wait()
        batch.send_back(buffer)
        batch.wait()
        batch.verify_low_latency()
        for part in batch.parts(batch.rows):
            for rows, count in zip(part.view(torch.int32), batch.counts.tolist(), strict=True):
                assert count < len(rows) and (rows[count:] == -1).all()


@on_ranks(4)
def test_two_results_live_and_modes_take_turns(rank):
    with open_buffer(rank) as buffer:
        for seed in (0, 10):
            first, second = Batch(rank, seed), Batch(rank, seed + 1)
            first.dispatch(buffer)
            second.dispatch(buffer)
            first.combine(buffer)
            second.combine(buffer)
            buffer.clean_low_latency_buffer(ROOM, 512, EXPERTS)
            two_in_flight(buffer, first, second)
            first.verify_low_latency()
            second.verify_low_latency()


@contextlib.contextmanager
def watch_compilers(rank, folder):
    """Gives a function that lists the shapes of exchange opened so far, and the kernels compiled.

    Use a hidden size of your own, or the ranks may hold its kernels from an earlier test.
    """
    log, logger = logging.handlers.BufferingHandler(100), logging.getLogger("epmoe")
    level = logger.level

    def made():
        rank.synchronize()
        rank.barrier()
        shapes = {record.getMessage() for record in log.buffer if "DeepEP" in record.msg}
        kernels = set(folder.rglob("*.cubin"))
        rank.barrier()
        return shapes, kernels

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EPMOE_CACHE_DIR", str(folder / "nvrtc"))
        patch.setenv("TRITON_CACHE_DIR", str(folder / "triton"))
        logger.setLevel(logging.INFO)
        logger.addHandler(log)
        try:
            yield made
        finally:
            logger.removeHandler(log)
            logger.setLevel(level)


@on_ranks(4)
@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_normal_mode_compiles_nothing_after_its_first_batch(rank, kind, tmp_path):
    """The room is 1024, so the later batches take up to three rounds."""
    sizes = [(1, 0, 300, 2), (1024, 16, 0, 1), (1025, 1, 0, 1024), (1100, 2049, 0, 7), UNEVEN]
    with watch_compilers(rank, tmp_path) as made, open_buffer(rank) as buffer:
        first = Batch(rank, 0, kind, hidden=144)
        first.dispatch(buffer)
        first.combine(buffer)
        shapes, kernels = warm = made()
        assert len(shapes) == 1 and bool(kernels) == (rank.device.type == "cuda")
        batches = [Batch(rank, 1, kind, hidden=144, tokens=tokens) for tokens in sizes]
        for batch, alignment in zip(batches, (1, 16, 128, 3, 1), strict=True):
            batch.dispatch(buffer, alignment)
            batch.combine(buffer)
        for batch in batches[2:4]:  # two in flight, whose ids the caller then reuses
            batch.dispatch(buffer)
            batch.ids.fill_(0)
        for batch in batches[2:4]:
            batch.combine(buffer)
        assert made() == warm


@on_ranks(4, transports=["host"])
def test_the_first_batch_sets_the_room_of_normal_mode(rank):
    with open_buffer(rank) as buffer:
        batch = Batch(rank, 0, hidden=8, tokens=(0, 1500, 3, 0))
        batch.dispatch(buffer)
        batch.combine(buffer)
        assert [lane.exchange.config.max_tokens for lane in buffer._lanes] == [2048]


@on_ranks(4, transports=["host"])
@pytest.mark.parametrize(("kind", "hidden", "top_k"), [("bf16", 8, 1), ("fp8", 2880, 12)])
def test_sizes_that_deep_ep_lacks(rank, kind, hidden, top_k):
    with open_buffer(rank) as buffer:
        first, second = (Batch(rank, seed, kind, hidden, top_k) for seed in (0, 1))
        first.dispatch(buffer)
        first.combine(buffer)
        two_in_flight(buffer, first, second)
        first.verify_low_latency()


@on_ranks(4, transports=["nvshmem"])
@pytest.mark.parametrize("kind", ["fp8", "ue8m0"])
def test_low_latency_mode_replays_in_a_graph(rank, kind):
    """Capture fails if any call waits for the device."""
    with open_buffer(rank) as buffer:
        captured = Batch(rank, 0, kind), Batch(rank, 1, kind)
        two_in_flight(buffer, *captured)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            two_in_flight(buffer, *captured)
        for seed in (2, 4):
            fresh = Batch(rank, seed, kind), Batch(rank, seed + 1, kind, experts=6)
            for old, new in zip(captured, fresh, strict=True):
                for name in ("x", "ids", "weights"):
                    getattr(old, name).copy_(getattr(new, name))
                new.rows, new.counts, new.out = old.rows, old.counts, old.out
            graph.replay()
            for new in fresh:
                new.verify_low_latency()


@on_ranks(4, transports=["host"])
def test_refusals_leave_the_buffer_usable(rank):
    with pytest.raises(ConfigError, match="enable_shrink"):
        Buffer(rank.control, enable_shrink=True)
    with open_buffer(rank) as buffer:
        batch = Batch(rank, 0)
        x, ids, counts = batch.x, batch.ids, torch.zeros(EXPERTS)
        for name, value in [("use_nvfp4", True), ("x_global_scale", torch.ones(1))]:
            with pytest.raises(InputError, match=f"does not support {name}"):
                batch.send(buffer, **{name: value})
        with pytest.raises(InputError, match="num_worst_tokens"):
            buffer.dispatch(x, topk_idx=ids, num_tokens_per_expert=counts, num_worst_tokens=32)
        with pytest.raises(InputError, match="num_experts=10 .* 4 ranks"):
            buffer.low_latency_dispatch(x, ids, ROOM, 10)
        with pytest.raises(InputError, match="9 tokens, above max_tokens=8"):
            Batch(rank, 0, tokens=(9, 9, 9, 9)).send(buffer)
        batch.send(buffer)
        with pytest.raises(InputError, match="call its hook first"):
            buffer.low_latency_combine(batch.rows, ids, batch.weights, batch.handle)
        batch.wait()
        with pytest.raises(InputError, match="does not support overlap"):
            buffer.low_latency_combine(batch.rows, ids, batch.weights, batch.handle, overlap=True)
        with pytest.raises(InputError, match="must come from this Buffer's dispatch"):
            buffer.combine(x, batch.handle)
        batch.send_back(buffer)
        batch.wait()
        batch.verify_low_latency()
        with pytest.raises(InputError, match="stale"):
            batch.send_back(buffer)
    with pytest.raises(InputError, match="destroyed"):
        batch.send(buffer)


@on_ranks(4, transports=["host"])
def test_a_third_dispatch_ends_the_oldest(rank):
    with open_buffer(rank) as buffer:
        oldest, *others = (Batch(rank, seed) for seed in range(3))
        for batch in (oldest, *others):
            batch.dispatch(buffer)
        with pytest.raises(InputError, match="stale"):
            oldest.combine(buffer)
        for batch in others:
            batch.combine(buffer)


def test_import_deep_ep_is_epmoe_only_when_asked(tmp_path):
    def python(*arguments, first=()):
        path = os.pathsep.join(map(str, [*first, tmp_path, ROOT]))
        environment = os.environ | {"PYTHONPATH": path}
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    (tmp_path / "deep_ep.py").write_text("class Buffer: ...")
    whose = "import epmoe.integrations.deep_ep, deep_ep; print(deep_ep.Buffer.__module__)"
    names = "import deep_ep; print(deep_ep.__all__)"
    assert python("-c", whose) == "deep_ep\n"
    folder = python("-m", "epmoe.integrations.deep_ep").strip()
    assert python("-c", whose, first=[folder]) == Buffer.__module__ + "\n"
    assert python("-c", names, first=[folder]) == f"{deep_ep.__all__}\n"
