"""What the fused rounds of one rank and of several have in common."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from epmoe import jit
from epmoe.errors import InputError
from epmoe.exchange import Exchange
from epmoe.experts.ffn import kernel_family
from epmoe.experts.sm90.launch import GroupedGemms, counter_words, load
from epmoe.experts.sm90.shapes import Shape, choose_shape
from epmoe.layer.parts import Experts, SharedExperts


def fusion_obstacle(exchange: Exchange, experts: Experts) -> str | None:
    """What a fused round needs and does not have here."""
    config, dtype = exchange.config, experts.down.dtype
    if exchange.transport not in ("nvshmem", "symm_mem"):
        return f"the transport 'nvshmem' or 'symm_mem', got {exchange.transport!r}"
    if kernel_family(exchange.device, dtype) != "hopper":
        found = f"{dtype} on {jit.architecture(exchange.device)}"
        return f"bf16, fp16 or FP8 experts on a Hopper GPU, got {found}"
    if config.combine != "exact":
        return f"combine='exact', got {config.combine!r}"
    if config.quantize != (wanted := experts._weights.format.quantize):
        return f"quantize={wanted!r} for {dtype} experts, got {config.quantize!r}"
    return None


def _state(experts: Experts | None) -> tuple[list[object], list[int]]:
    """What the kernels were compiled for, and where the weights lie. It is read in every call."""
    if experts is None:
        return [], []
    form: list[object] = [experts.activation]
    addresses = []
    for tensor in experts._parameters.values():
        if tensor is None:
            form.append(None)
        else:
            addresses.append(address := tensor.data_ptr())
            form += tensor.dtype, tensor.shape, tensor.device, tensor.is_contiguous(), address % 16
    return form, addresses


class FusedRound(ABC):
    """One layer's kernels and counters. Its launches follow the weights if those move."""

    def __init__(
        self,
        exchange: Exchange,
        experts: Experts,
        shared: SharedExperts | None,
        batch_invariant: bool,
    ) -> None:
        self._config, self._device = exchange.config, exchange.device
        self._invariant = batch_invariant
        self._states = _state(experts), _state(shared)
        self._launches: dict[Shape, GroupedGemms] = {}  # of the routed experts
        self._shared_counters: dict[int, Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_launches": {}}  # a kernel cannot be copied

    @abstractmethod
    def run(
        self,
        exchange: Exchange,
        experts: Experts,
        shared: SharedExperts | None,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        active: Tensor | None,
        out: Tensor,
    ) -> None:
        """Tensors are dense and checked."""

    def _follow_weights(self, experts: Experts, shared: SharedExperts | None) -> None:
        states = _state(experts), _state(shared)
        if states == self._states:
            return
        if [form for form, _ in states] != [form for form, _ in self._states]:
            raise InputError(
                "the experts of a fused layer have changed their dtype, shape, device or "
                "activation; build a new MoELayer"
            )
        self._states, self._launches = states, {}

    def _staged_shape(self, experts: Experts, capacity: int) -> Shape:
        """What `expert_ffn` would run."""
        weights, dtype = experts._weights, self._config.dtype
        return choose_shape(weights, dtype, experts.activation, capacity, self._invariant)

    def _zeros(self, words: int) -> Tensor:
        return torch.zeros(words, dtype=torch.int32, device=self._device)

    def _run_shared(
        self, shared: SharedExperts, x: Tensor, quantized: tuple[int, int] | None
    ) -> Tensor:
        """`[S, T, H]`. `quantized` has the addresses of x's quantised copy and of its scales."""
        weights, count, tokens = shared._weights, len(shared.down), len(x)
        operand = quantized if weights.format.quantize else (x.data_ptr(), 0)
        if operand is None or kernel_family(x.device, shared.down.dtype) != "hopper":
            return shared._run_on_all(x, self._invariant)
        rows, scales = operand
        y, capacity = x.new_empty((count, *x.shape)), count * tokens
        shape = self._staged_shape(shared, capacity)
        counters = self._counters_for_shared(counter_words(shape, count, capacity))
        gemms = GroupedGemms(load(shape, x.device)[1], shape, weights)
        gemms.read_rows(rows, tokens, scales, counts=0, out=y.data_ptr())
        scratch = x.new_empty(gemms.scratch_bytes(capacity), dtype=torch.uint8)
        gemms.launch(capacity, counters.data_ptr(), scratch.data_ptr())
        return y

    def _counters_for_shared(self, words: int) -> Tensor:
        """Every size is kept, as a graph may hold on to it."""
        size = 1 << words.bit_length()
        if size not in self._shared_counters:
            zeros = self._zeros(size)
            if torch.cuda.is_current_stream_capturing():
                return zeros  # only a replay fills them
            self._shared_counters[size] = zeros
        return self._shared_counters[size]
