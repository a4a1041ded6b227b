"""A round in which the experts' kernel, `fused.cu`, takes part in the exchange."""

import functools
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from epmoe import jit
from epmoe.checks import ID_DTYPES, dense_input, is_dense
from epmoe.config import MoEConfig
from epmoe.errors import InputError
from epmoe.exchange import Exchange
from epmoe.exchange.port import CommContext, ExpertPort, port_constants
from epmoe.experts.ffn import kernel_family
from epmoe.experts.problem import Problem
from epmoe.experts.sm90 import launch as sm90
from epmoe.experts.sm90.shapes import CACHED_RUNS, SMALL, Shape, choose_shape
from epmoe.formats import BLOCK_FP8
from epmoe.labels import labelled
from epmoe.layer.fused_sm90.tilings import gathering
from epmoe.layer.parts import Experts, Router, SharedExperts

_FOLDER = Path(__file__).parent
_RouterIds = jit.declared_struct(_FOLDER / "inbox.cuh", "RouterIds")
_COUNTED_PAIRS = 128  # on one rank, each CTA counts up to so many, ahead of the dispatch


def fusion_obstacle(exchange: Exchange, experts: Experts) -> str | None:
    """What a fused round needs and does not have here."""
    config, dtype = exchange.config, experts.down.dtype
    if obstacle := ExpertPort.obstacle(exchange):
        return obstacle
    if kernel_family(exchange.device, dtype) != "hopper":
        found = f"{dtype} on {jit.architecture(exchange.device)}"
        return f"bf16, fp16 or FP8 experts on a Hopper GPU, got {found}"
    if config.quantize != (wanted := experts._weights.format.quantize):
        return f"quantize={wanted!r} for {dtype} experts, got {config.quantize!r}"
    return None


def _source(config: MoEConfig, world: int, shape: Shape, profile: bool) -> jit.KernelSource:
    constants = port_constants(config, world, shape.threads(), profile) | shape.constants()
    structs = sm90.TensorMaps, sm90.Params, CommContext, _RouterIds
    return jit.KernelSource(_FOLDER / "fused.cu", "fused_experts", constants, structs)


def example_sources(arch: str) -> list[jit.KernelSource]:
    if arch != "sm_90a":
        return []
    large = MoEConfig(num_experts=256, top_k=8, hidden=7168, max_tokens=4096, dtype=torch.bfloat16)
    small = MoEConfig(num_experts=500, top_k=3, hidden=264, max_tokens=7, dtype=torch.float16)
    shape, narrow = Shape(large.dtype, 7168, 2048), Shape(small.dtype, 264, 8, tiling=SMALL)
    variants = [
        (large, 8, gathering(shape, 200, 0.1)),
        (large, 8, gathering(shape, 1024, 2)),
        (large, 8, gathering(shape, 32, 2)),
        (replace(large, quantize="fp8"), 1, gathering(shape._replace(format=BLOCK_FP8), 8, 1)),
        (small, 3, gathering(narrow, 1, 1)),
        (small, 3, gathering(narrow._replace(splits=(2, 1)), 1, 1)),
    ]
    return [_source(*variant, variant[0] is small) for variant in variants]


@functools.cache
def _kernel(
    config: MoEConfig, world: int, shape: Shape, profile: bool, device: torch.device
) -> jit.Kernel:
    return jit.load_kernels([_source(config, world, shape, profile)], device)[0]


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
        port, device = ExpertPort(exchange), exchange.device
        self._invariant, self._forms = batch_invariant, (_form(experts), _form(shared))
        self._capacity = config.max_tokens * world * min(config.top_k, count)
        self._no_counts = torch.empty(0, dtype=torch.int32, device=device)
        self._shared_counters: dict[int, Tensor] = {}
        if not count:
            return
        self._shape = gathering(
            choose_shape(self._routed(port, experts), self._capacity),
            config.max_tokens * world * config.top_k / config.num_experts,
            count / jit.sm_count(device),
        )
        words = sm90.counter_words(self._shape, count, self._capacity)
        self._counters = self._no_counts.new_zeros(words)
        # Now, because compiling in mid-round would look like silence to the peers.
        _kernel(config, world, self._shape, port.profile, device)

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
        x = dense_input("x", x, "T, H", x.shape, (config.dtype,), device)
        active = None if active is None else active.contiguous()
        gates = None if shared is None else shared._gates(x, self._invariant)
        weights, ids = router(x, config.top_k, batch_invariant=self._invariant)
        pairs = (x.shape[0], config.top_k)
        ids = dense_input("ids", ids, "T, K", pairs, ID_DTYPES, device)
        weights = dense_input("weights", weights, "T, K", pairs, (torch.float32,), device)
        # Dispatch quantises the rows anyway, so shared experts that want them so take its copy.
        keep_own = shared is not None and shared._weights.format.quantize == config.quantize
        keep_own = keep_own and config.quantize is not None
        port = ExpertPort(exchange)
        with port.round():
            port.send(x, ids, weights, active, keep_own)
            shared_rows = None
            if shared is not None and len(x):
                rows = port.own_rows(len(x)) if keep_own else (x, None)
                shared_rows = self._run_shared(shared, x, *rows)
            if self._capacity:
                self.fused_experts(exchange, port, experts, ids, active is None)
            else:
                port.skip_experts()
            port.sum(out, shared_rows, gates)

    @labelled
    def fused_experts(
        self, exchange: Exchange, port: ExpertPort, experts: Experts, ids: Tensor, all_on: bool
    ) -> None:
        config, world, shape = exchange.config, exchange.world_size, self._shape
        kernel = _kernel(config, world, shape, port.profile, exchange.device)
        known = world == 1 and all_on and config.placement is None and ids.dtype is torch.int32
        known = known and ids.numel() <= _COUNTED_PAIRS and config.num_experts <= CACHED_RUNS
        router = bytes(_RouterIds(ids=ids.data_ptr() if known else 0, pairs=ids.numel()))
        problem = self._routed(port, experts)
        port.admit_experts()
        sm90.launch(kernel, shape, problem, self._capacity, self._counters, port.comm, router)

    def _run_shared(
        self, shared: SharedExperts, x: Tensor, rows: Tensor, scales: Tensor | None
    ) -> Tensor:
        """`[S, T, H]`. `rows` is `x`, or its quantised copy."""
        weights, count = shared._weights, len(shared.down)
        if rows.dtype != weights.format.operand_dtype(x.dtype) or rows.dtype == torch.float32:
            return shared._run_on_all(x, self._invariant)
        y, capacity = x.new_empty((count, *x.shape)), count * len(x)
        problem = self._problem(shared, rows, scales, y)
        shape = choose_shape(problem, capacity)
        counters = self._counters_for_shared(sm90.counter_words(shape, count, capacity))
        sm90.launch(sm90.load(shape, x.device)[1], shape, problem, capacity, counters)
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

    def _routed(self, port: ExpertPort, experts: Experts) -> Problem:
        return self._problem(experts, port.rows, None, port.results)

    def _problem(self, experts: Experts, x: Tensor, scales: Tensor | None, out: Tensor) -> Problem:
        weights, activation = experts._weights, experts.activation
        return Problem(x, self._no_counts, weights, out, activation, scales, self._invariant)
