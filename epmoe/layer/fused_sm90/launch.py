"""A round in which the experts' kernel, `fused.cu`, takes part in the exchange."""

import functools
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.config import FP8, MoEConfig, payload_dtype
from epmoe.errors import InputError
from epmoe.exchange import Exchange
from epmoe.exchange.arguments import dense_input, is_dense
from epmoe.exchange.cuda import CudaBackend
from epmoe.exchange.cuda.plan import LINK, window_constants
from epmoe.experts import kernel_name
from epmoe.experts.problem import Problem, Scales
from epmoe.experts.sm90 import launch as hopper
from epmoe.experts.sm90.shapes import KEPT_RUNS, SMALL, Shape, choose_shape
from epmoe.labels import labelled
from epmoe.layer.fused_sm90.tilings import gathering
from epmoe.layer.parts import Experts, Router, SharedExperts

_COUNTED_PAIRS = 128  # on one rank, each block counts up to so many, ahead of the dispatch


def fusion_obstacle(exchange: Exchange, experts: Experts) -> str | None:
    """What a fused round needs and does not have here."""
    config, dtype = exchange.config, experts.down.dtype
    if exchange.transport not in ("nvshmem", "symm_mem"):
        return f"the transport 'nvshmem' or 'symm_mem', got {exchange.transport!r}"
    if not kernel_name(exchange.device, dtype).startswith("hopper"):
        found = f"{dtype} on {jit.architecture(exchange.device)}"
        return f"bf16, fp16 or FP8 experts on a Hopper GPU, got {found}"
    if config.combine != "exact":
        return f"combine='exact', got {config.combine!r}"
    if payload_dtype(config) != dtype:
        wanted = "fp8" if dtype == FP8 else None
        return f"quantize={wanted!r} for {dtype} experts, got {config.quantize!r}"
    return None


def _sources(config: MoEConfig, world: int, shape: Shape, profile: bool) -> list[jit.KernelSource]:
    folder, common = Path(__file__).parent, window_constants(config, world) | {"PROFILE": profile}
    constants = common | shape.constants() | {"THREADS": shape.threads()}
    return [
        jit.KernelSource(
            folder / "fused.cu", "fused_experts", constants, (*hopper.PARAMETERS, LINK, "PI")
        ),
    ]


def example_sources(arch: str) -> list[jit.KernelSource]:
    if arch != "sm_90a":
        return []
    large = MoEConfig(num_experts=256, top_k=8, hidden=7168, max_tokens=4096, dtype=torch.bfloat16)
    small = MoEConfig(num_experts=500, top_k=3, hidden=72, max_tokens=7, dtype=torch.float16)
    shape, narrow = Shape(large.dtype, 7168, 2048), Shape(small.dtype, 72, 8, tiling=SMALL)
    variants = [
        (large, 8, gathering(shape, 200, 0.1)),
        (large, 8, gathering(shape, 1024, 2)),
        (large, 8, gathering(shape, 32, 2)),
        (replace(large, quantize="fp8"), 1, gathering(shape._replace(fp8=True), 8, 1)),
        (small, 3, gathering(narrow, 1, 1)),
        (small, 3, gathering(narrow._replace(splits=(2, 1)), 1, 1)),
    ]
    return [source for variant in variants for source in _sources(*variant, variant[0] is small)]


@functools.cache
def _kernels(
    config: MoEConfig, world: int, shape: Shape, profile: bool, device: torch.device
) -> list[jit.Kernel]:
    return jit.load_kernels(_sources(config, world, shape, profile), device)


def _form(experts: Experts | None) -> list[object]:
    """All that the kernels take on trust."""
    if experts is None:
        return []
    tensors = [(name, t) for name, t in experts._parameters.items() if t is not None]
    return [experts.activation, *((n, t.dtype, t.shape, t.device, is_dense(t)) for n, t in tensors)]


class FusedRound:
    """One layer's kernels and counters. The weights are read afresh in each round."""

    def __init__(
        self,
        exchange: Exchange,
        experts: Experts,
        shared: SharedExperts | None,
        batch_invariant: bool,
    ) -> None:
        config, world, count = exchange.config, exchange.world_size, len(experts.down)
        backend, device = exchange._backend, exchange.device
        assert isinstance(backend, CudaBackend)
        self._invariant, self._forms = batch_invariant, (_form(experts), _form(shared))
        self._capacity = config.max_tokens * world * min(config.top_k, count)
        self._no_counts = torch.empty(0, dtype=torch.int32, device=device)
        self._shared_counters: dict[int, Tensor] = {}
        if not count:
            return
        self._shape = gathering(
            choose_shape(self._routed(backend, experts), self._capacity),
            config.max_tokens * world * config.top_k / config.num_experts,
            count / jit.sm_count(device),
        )
        words = hopper.counter_words(self._shape, count, self._capacity)
        self._counters = self._no_counts.new_zeros(words)
        # Now, because compiling in mid-round would look like silence to the peers.
        _kernels(config, world, self._shape, backend.profile, device)

    def run(
        self,
        exchange: Exchange,
        router: Router,
        experts: Experts,
        shared: SharedExperts | None,
        x: Tensor,
        active: Tensor | None,
        out: Tensor,
    ) -> None:
        if (_form(experts), _form(shared)) != self._forms:
            raise InputError(
                "the experts of a fused layer have changed their dtype, shape, device or "
                "activation; build a new MoELayer"
            )
        config, device = exchange.config, exchange.device
        x = dense_input("x", x, x.shape, (config.dtype,), device)
        active = None if active is None else active.contiguous()
        gates = None if shared is None else shared._gates(x, self._invariant)
        weights, ids = router(x, config.top_k, batch_invariant=self._invariant)
        pairs = (x.shape[0], config.top_k)
        ids = dense_input("ids", ids, pairs, (torch.int32, torch.int64), device)
        weights = dense_input("weights", weights, pairs, (torch.float32,), device)
        shares_fp8 = shared is not None and shared.down.dtype == FP8 == experts.down.dtype
        with exchange._lent_backend() as backend:
            assert isinstance(backend, CudaBackend)
            backend.send_to_experts(x, ids, weights, active, keep_own=shares_fp8)
            shared_rows = None
            if shared is not None and len(x):
                shared_rows = self._run_shared(backend, exchange.rank, shared, x, shares_fp8)
            if self._capacity:
                self.fused_experts(exchange, backend, experts, ids, active is None)
            else:
                backend.receive_dispatch(exchange._buffers("expert"))
            backend.sum_from_experts(out, shared_rows, gates)

    @labelled
    def fused_experts(
        self, exchange: Exchange, backend: CudaBackend, experts: Experts, ids: Tensor, all_on: bool
    ) -> None:
        config, world, device = exchange.config, exchange.world_size, exchange.device
        shape, problem = self._shape, self._routed(backend, experts)
        (kernel,) = _kernels(config, world, shape, backend.profile, device)
        run_pass = functools.partial(
            hopper.launch, kernel, shape, problem, self._capacity, self._counters, backend.link
        )
        pairs = ids.numel()
        known = world == 1 and all_on and config.placement is None and ids.dtype is torch.int32
        known = known and pairs <= _COUNTED_PAIRS and config.num_experts <= KEPT_RUNS
        backend.admit_experts()
        run_pass(ids.data_ptr() if known else 0, pairs)

    def _run_shared(
        self, backend: CudaBackend, rank: int, shared: SharedExperts, x: Tensor, from_window: bool
    ) -> Tensor:
        """`[S, T, H]`. For FP8 weights, dispatch has quantised the rows into this rank's window."""
        rows, scales, count = x, None, len(shared.down)
        if from_window:
            rows, scales = (backend.regions[name][rank, : len(x)] for name in ("rows", "scales"))
        if rows.dtype != shared.down.dtype or rows.dtype == torch.float32:
            return shared._run_on_all(x, self._invariant)
        y = x.new_empty((count, *x.shape))
        problem, capacity = self._problem(shared, rows, scales, y), count * len(x)
        shape = choose_shape(problem, capacity)
        counters = self._counters_for_shared(hopper.counter_words(shape, count, capacity))
        hopper.launch(hopper.load(shape, x.device)[1], shape, problem, capacity, counters)
        return y

    def _counters_for_shared(self, words: int) -> Tensor:
        """Every size is kept, as a graph may hold on to it."""
        size = 1 << words.bit_length()
        if size not in self._shared_counters:
            zeros = self._no_counts.new_zeros(size)
            if torch.cuda.is_current_stream_capturing():
                return zeros  # only a replay fills them
            self._shared_counters[size] = zeros
        return self._shared_counters[size]

    def _routed(self, backend: CudaBackend, experts: Experts) -> Problem:
        window = backend.rank_buffers
        return self._problem(experts, window.x, None, window.y)

    def _problem(self, experts: Experts, x: Tensor, scales: Tensor | None, out: Tensor) -> Problem:
        return Problem(
            x,
            self._no_counts,
            experts.gate_up,
            experts.down,
            out,
            experts.activation,
            experts.gate_up_bias,
            experts.down_bias,
            self._invariant,
            None,
            None,
            Scales(scales, experts.gate_up_scales, experts.down_scales),
        )
