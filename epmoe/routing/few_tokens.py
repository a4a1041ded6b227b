"""A router's one launch for a decode step, prepared once. It gives the bits of `Router`."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epmoe import jit
from epmoe.checks import is_dense
from epmoe.config import FLOAT_DTYPES, FP8_GROUP, MoEConfig, fp8_groups
from epmoe.exchange.port import Routing
from epmoe.labels import labelled
from epmoe.routing import logits, selection

NO_ROUTING = Routing(0, False, 0, 0)
_PATH = Path(__file__).with_suffix(".cu")
RouterParams = jit.declared_struct(_PATH.with_name("logits.cuh"), "RouterParams")
_COUNTERS = 32  # a cache line; one for every 16 tokens


class RouterTensors(NamedTuple):
    weight: Tensor
    logit_bias: Tensor | None
    bias: Tensor | None

    def serve(self, config: MoEConfig, device: torch.device) -> bool:
        """Whether `FewTokenRouter` takes them."""

        def fits(tensor: Tensor, *shape: int) -> bool:
            return tensor.shape == shape and tensor.device == device and is_dense(tensor)

        for bias in (tensor for tensor in self[1:] if tensor is not None):
            if not (fits(bias, config.num_experts) and bias.dtype in FLOAT_DTYPES):
                return False
        fitting = fits(self.weight, config.num_experts, config.hidden)
        return fitting and self.weight.dtype == config.dtype != torch.float32


def _source(dtype: torch.dtype, hidden: int, rule: jit.Constants) -> jit.KernelSource:
    own: jit.Constants = {"VALUE": jit.dtype_name(dtype), "HIDDEN": hidden, "FP8_GROUP": FP8_GROUP}
    return jit.KernelSource(_PATH, "route_few", rule | own, (RouterParams,))


def example_sources(arch: str) -> list[jit.KernelSource]:
    most = selection.constants_for(1024, 32, torch.float32, torch.zeros(0), groups=4, top_groups=2)
    fewest = selection.constants_for(1, 1, torch.float16, None)
    return [_source(torch.bfloat16, 7168, most), _source(torch.float16, 72, fewest)]


class FewTokenRouter:
    """For up to `max_tokens` tokens. It holds its weights' addresses, not the tensors."""

    @staticmethod
    def first_state(config: MoEConfig, device: torch.device) -> Tensor:
        """What lasts from launch to launch: the counters, then the logits, unwritten."""
        scores = logits.few_tokens(config.num_experts, config.hidden) * config.num_experts
        state = torch.full((_COUNTERS + scores,), -1, dtype=torch.int32, device=device)
        state[:_COUNTERS].zero_()
        return state

    def __init__(
        self,
        tensors: RouterTensors,
        top_k: int,
        logits_dtype: torch.dtype,
        options: dict[str, Any],
        state: Tensor,
        quantizes: bool,
    ) -> None:
        """If it `quantizes`, each launch also leaves x in FP8, and its scales, at `quantized`."""
        weight, logit_bias, bias = tensors
        experts, hidden = weight.shape
        rule = {name: value for name, value in options.items() if name != "scale"}
        # These two also serve a kernel that routes for itself.
        self.constants = selection.constants_for(experts, top_k, logits_dtype, bias, **rule)
        self.params = RouterParams(
            weight=weight.data_ptr(),
            logit_bias=jit.address(logit_bias),
            bias=jit.address(bias),
            scale=options["scale"],
            logit_bias_type=0 if logit_bias is None else jit.FLOAT_TYPES[logit_bias.dtype],
        )
        (kernel,) = jit.load_kernels([_source(weight.dtype, hidden, self.constants)], weight.device)
        self._launch = jit.Launch(kernel, 1, logits.THREADS, 16 * experts * logits_dtype.itemsize)
        args, start = self._launch.args, state.data_ptr()
        args.router, args.started, args.scores = self.params, start, start + 4 * _COUNTERS
        # More tokens go through `Router`, perhaps first while a graph is captured.
        logits.load(weight, logits_dtype if logit_bias is None else torch.float32)
        selection.load(experts, top_k, logits_dtype, bias, weight.device, **rule)
        self.max_tokens = most = logits.few_tokens(experts, hidden)
        self._experts = experts
        self._quantized_vectors = quantizes * fp8_groups(hidden) * FP8_GROUP // 8
        self.quantized: tuple[int, int] | None = None
        # In scratch memory: the weights, the ids, x in FP8, and its scales.
        sizes = 4 * top_k, 4 * top_k, hidden * quantizes, 4 * fp8_groups(hidden)
        *self._starts, self.scratch_bytes = itertools.accumulate(
            -(-most * size // 256) * 256 for size in sizes
        )
        self._prepared_for, self._routing = (0, 0), NO_ROUTING

    @labelled
    def route(self, x: int, tokens: int, scratch: int, stream: int, launches: bool) -> Routing:
        """Unless it `launches`, the experts' kernel routes, and the result is NO_ROUTING."""
        if not launches:
            return NO_ROUTING
        launch, args = self._launch, self._launch.args
        if (tokens, scratch) != self._prepared_for:
            self._prepared_for = tokens, scratch
            ids, codes, scales = (scratch + start for start in self._starts)
            args.tokens, args.weights, args.ids = tokens, scratch, ids
            if self._quantized_vectors:
                args.codes, args.scales = self.quantized = codes, scales
            quantizing = -(-tokens * self._quantized_vectors // logits.THREADS)
            launch.config.ctas = logits.grid(tokens, self._experts) + quantizing
            self._routing = Routing(ids, False, scratch, 0)
        args.x = x
        launch(stream)
        return self._routing
