"""What the fused rounds of one rank and of several have in common."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from epmoe import jit
from epmoe.checks import is_dense
from epmoe.errors import InputError
from epmoe.exchange import Exchange
from epmoe.exchange.port import Routing
from epmoe.experts.ffn import kernel_family
from epmoe.experts.sm90.launch import GroupedGemms, aligned, counter_words, load
from epmoe.experts.sm90.shapes import Shape, choose_shape
from epmoe.layer.parts import Experts, Router, ServerRouter, SharedExperts
from epmoe.layer.rounds import Given, Parts, Round
from epmoe.routing.few_tokens import FewTokenRouter, RouterTensors


def fusion_obstacle(exchange: Exchange, experts: Experts) -> str | None:
    """What a fused round needs and does not have here."""
    config = exchange.config
    format = experts._weights.format.for_rows(config.quantize)
    if exchange.transport not in ("nvshmem", "symm_mem"):
        return f"the transport 'nvshmem' or 'symm_mem', got {exchange.transport!r}"
    if kernel_family(exchange.device, config.dtype, format) != "hopper":
        found = f"{format.operand_dtype(config.dtype)} on {jit.architecture(exchange.device)}"
        return f"bf16, fp16 or FP8 rows on a Hopper GPU, got {found}"
    if config.quantize != format.quantize:
        kind = experts.down.dtype if format.is_plain else format.name
        return f"quantize={format.quantize!r} for {kind} experts, got {config.quantize!r}"
    return None


def _form(experts: Experts | None) -> list[object]:
    """What the kernels were compiled for."""
    if experts is None:
        return []
    tensors = [(name, t) for name, t in experts._parameters.items() if t is not None]
    return [experts.activation, *((n, t.dtype, t.shape, t.device, is_dense(t)) for n, t in tensors)]


def _fingerprint(parts: Parts) -> list[object]:
    """Differs if the prepared launches are out of date. It is taken in every call."""
    marks: list[object] = []
    for part in parts.values():
        if part is not None:
            own = part.__dict__
            marks += type(part), own.get("activation"), own.get("_options")
            for tensor in part._parameters.values():
                if tensor is not None:
                    marks += tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.is_contiguous()
    return marks


def _must_be_called(router: nn.Module) -> bool:
    """Whether it has hooks, or plain attributes that its prepared launches would not see."""
    hooks = router._forward_hooks or router._forward_pre_hooks
    if hooks or modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return True
    own = router.__dict__
    biased = own.get("bias") is not None or own.get("logit_bias") is not None
    return biased or "forward" in own or bool(router._buffers)


class FusedRound(Round):
    """One layer's launches, prepared so that a call only fills in addresses and sizes.

    The launches follow the weights if those move. A call takes one block of scratch memory
    straight from PyTorch's allocator, as making a tensor costs the host about as much as a launch.
    """

    _gemms: GroupedGemms  # for rounds of the latest size
    _prepared_for: object  # what its arguments were last set for
    _selects = False  # whether the experts' kernel for that size can route

    def __init__(self, exchange: Exchange, parts: Parts, batch_invariant: bool) -> None:
        super().__init__(exchange, parts, batch_invariant)
        self._wants_fp8_x = exchange.world_size == 1 and exchange.config.quantize == "fp8"
        self._forms = _form(parts["experts"]), _form(parts.get("shared"))
        self._router_state = FewTokenRouter.first_state(self._config, self._device)
        self._shared_counters: dict[int, Tensor] = {}
        self._follow_weights(parts)

    def __getstate__(self) -> dict[str, Any]:
        # A launch cannot be copied. The next call prepares new ones.
        return vars(self) | {
            "_marks": None,
            "_router": None,
            "_launches": {},
            "_gemms": None,
            "_prepared_for": (),
        }

    def _follow_weights(self, parts: Parts) -> None:
        if (_form(parts["experts"]), _form(parts.get("shared"))) != self._forms:
            raise InputError(
                "the experts of a fused layer have changed their dtype, shape, device or "
                "activation; build a new MoELayer"
            )
        self._launches: dict[Shape, GroupedGemms] = {}  # of the routed experts
        self._router, self._router_bytes = None, 0
        self._sized_for, self._bytes = -1, 0
        config, router = self._config, parts.get("router")
        if router is not None and type(router) in (Router, ServerRouter):
            # The fingerprint follows only parameters.
            tensors = RouterTensors(router.weight, router.logit_bias, router.bias)
            followed = all(isinstance(t, nn.Parameter | None) for t in tensors)
            if followed and not self._invariant and tensors.serve(config, self._device):
                form = config.top_k, router._logits_dtype(config.dtype), router._options
                memory = self._router_state, self._wants_fp8_x
                self._router = FewTokenRouter(tensors, *form, *memory)
                self._router_bytes = aligned(self._router.scratch_bytes)
        self._marks = _fingerprint(parts)

    def run(
        self,
        exchange: Exchange,
        parts: Parts,
        x: Tensor,
        given: Given,
        active: Tensor | None,
        out: Tensor,
    ) -> None:
        index = self._device.index
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return self.run(exchange, parts, x, given, active, out)
        if _fingerprint(parts) != self._marks:
            self._follow_weights(parts)
        tokens, router = x.shape[0], self._router
        if tokens != self._sized_for:
            self._bytes = self._router_bytes + self._size_for(exchange, parts["experts"], tokens)
            self._sized_for = tokens
        stream = torch._C._cuda_getCurrentRawStream(index)
        scratch = torch._C._cuda_cudaCachingAllocator_raw_alloc(self._bytes or 1, stream)
        try:
            few = router if given is None and router and 0 < tokens <= router.max_tokens else None
            if few and not _must_be_called(parts["router"]):
                routing = few.route(x.data_ptr(), tokens, scratch, stream, not self._selects)
                quantized = None if self._selects else few.quantized
            else:
                tensors = self._routing(parts, x, given)  # alive until the last launch is queued
                routing, quantized = Routing.of(*tensors), None
            rest = scratch + self._router_bytes
            self._launch(
                exchange,
                parts.get("shared"),
                x,
                quantized,
                tokens,
                routing,
                active,
                out,
                rest,
                stream,
            )
        finally:
            torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)

    @abstractmethod
    def _size_for(self, exchange: Exchange, experts: Experts, tokens: int) -> int:
        """Get ready for rounds of so many tokens, and return the bytes of their scratch memory."""

    @abstractmethod
    def _launch(
        self,
        exchange: Exchange,
        shared: SharedExperts | None,
        x: Tensor,
        quantized: tuple[int, int] | None,
        tokens: int,
        routing: Routing,
        active: Tensor | None,
        out: Tensor,
        scratch: int,
        stream: int,
    ) -> None:
        """`quantized` has the addresses of x in FP8 and of its scales, if the router made them."""

    def _staged_shape(self, experts: Experts, capacity: int) -> Shape:
        """What `expert_ffn` would run."""
        weights, dtype = experts._weights, self._config.dtype
        # Shared experts get x itself, where the others get what a dispatch would bring.
        quantize = None if isinstance(experts, SharedExperts) else self._config.quantize
        form = weights.format.for_rows(quantize), dtype, experts.activation
        return choose_shape(weights, *form, capacity, self._invariant)

    def _zeros(self, words: int) -> Tensor:
        return torch.zeros(words, dtype=torch.int32, device=self._device)

    def _run_shared(
        self, shared: SharedExperts, x: Tensor, quantized: tuple[int, int] | None
    ) -> Tensor:
        """`[S, T, H]`. `quantized` has the addresses of x's quantised copy and of its scales."""
        weights, count, tokens = shared._weights, len(shared.down), len(x)
        operand = quantized if weights.format.quantize else (x.data_ptr(), 0)
        if operand is None or kernel_family(x.device, x.dtype, weights.format) != "hopper":
            return shared._run_on_all(x.detach(), self._invariant)
        rows, scales = operand
        y, capacity = x.new_empty((count, *x.shape)), count * tokens
        shape = self._staged_shape(shared, capacity)
        counters = self._counters_for_shared(counter_words(shape, count, capacity))
        gemms = GroupedGemms(load(shape, x.device)[1], shape, weights)
        gemms.read_rows(rows, tokens, scales, counts=0, out=y.data_ptr())
        scratch = x.new_empty(gemms.scratch_bytes(capacity), dtype=torch.uint8)
        gemms.use_memory(capacity, counters.data_ptr(), scratch.data_ptr())
        gemms.launch()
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
