"""DeepGEMM's Mega MoE: dispatch, FP8 experts and combine in one kernel."""

from collections.abc import Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from epmoe.cli.bench.cells import server_capacity
from epmoe.cli.bench.chain_experts import Share
from epmoe.cli.bench.chains import peer_router
from epmoe.cli.bench.contest import Unavailable, import_peer
from epmoe.cli.bench.entrant import Entrant
from epmoe.cli.bench.ffn import DEEP_GEMM
from epmoe.cli.bench.layer_problem import LayerProblem
from epmoe.cli.bench.weights import Weights
from epmoe.cli.bench.workspace import map_workspace
from epmoe.config import FP8_GROUP

MEGA_MOE = "mega_moe"
_OPERANDS = "fp8xfp8"


class _Kernel:
    def __init__(self, share: Share) -> None:
        self._share, model, team = share, share.model, share.team
        self._library = library = import_peer(DEEP_GEMM, team)
        if torch.cuda.get_device_capability(team.device)[0] != 9:
            raise Unavailable("takes fp32 block scales on Hopper only")
        if model.hidden % FP8_GROUP or model.intermediate % FP8_GROUP:
            raise Unavailable(f"needs H and I to be multiples of {FP8_GROUP}")
        if model.num_experts % team.size:
            raise Unavailable("needs as many experts on each rank")
        if team.ranks_per_device > 1:  # it would spin for 300 s, and then trap
            raise Unavailable("needs a GPU for each rank, as all its blocks must run at once")
        library.get_num_sms()  # sets the library up
        library.set_pdl(True)
        # One rank has no exchange, and epmoe's scratch then follows the call's T as well.
        capacity = server_capacity(share.tokens, team.on_gpu) if team.size > 1 else share.tokens
        self._shape, self.bytes = self.sized_for(capacity)

    def sized_for(self, tokens: int) -> tuple[tuple[int, ...], int]:
        """The shape of a buffer, and its bytes."""
        model, native = self._share.model, self._library._C
        step = native.get_token_alignment_for_mega_moe()
        tokens = -(-tokens // step) * step
        shape = (model.num_experts, tokens, model.top_k, model.hidden, model.intermediate)
        size, _ = native.get_symm_buffer_size_for_mega_moe(
            self._share.team.size, *shape, _OPERANDS, "swiglu", 0
        )
        return shape, size

    def attach(self, own: Tensor, addresses: Sequence[int]) -> None:
        """Its own allocator needs a process group on GPUs, so it is lent memory as a `base`."""
        team = self._share.team
        group = SimpleNamespace(size=lambda: team.size, rank=lambda: team.index)
        handle = SimpleNamespace(buffer_ptrs=list(addresses))
        base = SimpleNamespace(buffer=own, handle=handle, group=group)
        self.buffer = self._library.SymmBuffer(group, *self._shape, mma_type=_OPERANDS, base=base)

    def arrange(self, weights: Weights) -> Any:
        return self._library.transform_weights_for_mega_moe(
            (weights.gate_up, weights.gate_up_scales), (weights.down, weights.down_scales)
        )

    def __call__(self, out: Tensor, arranged: Any) -> Tensor:
        self._library.fp8_fp4_mega_moe(out, *arranged, self.buffer, num_tokens_for_block_m=len(out))
        return out

    def load(self, arranged: Any) -> None:
        """Compile it by capturing a launch that is never made, as that would wait for the peers."""
        share = self._share
        out = self.buffer.x.new_empty((share.tokens, share.model.hidden), dtype=torch.bfloat16)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
            self(out, arranged)


def compile_mega_moe(share: Share) -> None:
    """On one rank alone."""
    kernel, team = _Kernel(share), share.team
    memory = torch.empty(kernel.bytes, dtype=torch.int8, device=team.device)
    kernel.attach(memory, [memory.data_ptr()] * team.size)
    kernel.load(kernel.arrange(Weights.empty(share.model, len(share.local), team.device, fp8=True)))


def mega_moe_entrant(problem: LayerProblem, share: Share, cleanup: ExitStack) -> Entrant:
    kernel, team = _Kernel(share), problem.team
    from epmoe.cli.bench.quantizing import stage

    route = peer_router(problem)
    addresses = [row.data_ptr() for row in map_workspace(kernel.bytes, team, cleanup)]
    # A storage of its own, as the library counts offsets from the start of one.
    storage = torch._C._construct_storage_from_data_pointer(
        addresses[team.index], team.device, kernel.bytes
    )
    own = torch.empty(0, dtype=torch.int8, device=team.device).set_(storage).zero_()
    kernel.attach(own, addresses)
    buffer = kernel.buffer
    inputs = (buffer.x, buffer.x_sf.view(torch.float32), buffer.topk_idx, buffer.topk_weights)
    assert all(tensor.is_contiguous() for tensor in inputs), "its input buffers have gaps"
    arranged = [kernel.arrange(weights) for weights in problem.weight_sets]

    def prepare(x: Tensor) -> None:
        weights, ids = route(x)
        stage(x, ids, weights, inputs)

    def call(number: int) -> Tensor:
        x = problem.x[number]
        prepare(x)
        return kernel(torch.empty_like(x), arranged[number % len(arranged)])

    prepare(problem.x[0])
    kernel.load(arranged[0])
    return Entrant(call, kernel.sized_for(share.tokens)[1], lambda: inputs[:2])
