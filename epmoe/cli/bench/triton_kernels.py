"""vLLM's copy of triton_kernels on MXFP4 weights: two GEMMs, of which the first also activates."""

import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from epmoe import Activation
from epmoe.cli.bench.timing import Call
from epmoe.cli.bench.weights import Published

_NAME = "triton_kernels"
_TILE_GROUPS = 4  # it reads a tile's scales without a mask, so each row has a multiple of these


def _module(name: str) -> Any:
    return import_module(f"{_NAME}.{name}")


@triton.jit
def _epilogue(tile, alpha, beta, limit):  # type: ignore[no-untyped-def]
    gate, up = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    if limit is not None:
        gate = tl.minimum(gate, limit)
        up = tl.maximum(tl.minimum(up, limit), -limit) + beta
        return gate * tl.sigmoid(alpha * gate) * up
    else:
        return gate * tl.sigmoid(gate) * up


def _fused(activation: Activation) -> Any:
    """Its own function is gpt-oss's, which adds 1 to `up`."""
    function, names = _epilogue, ["alpha", "beta", "limit"]
    if activation.beta == 1:
        function, names = _module("swiglu").swiglu_fn, ["alpha", "limit"]
    library = _module("matmul_ogs")
    specs = library.FnSpecs(function.__name__, function, tuple(names))
    return library.FusedActivation(specs, tuple(getattr(activation, name) for name in names), 2)


def _interleaved(gate_up: Published) -> Published:
    """Gate rows and up rows in turns."""

    def rows(tensor: Tensor) -> Tensor:
        return torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)

    codes, scales, bias = gate_up
    return Published(rows(codes), rows(scales), None if bias is None else rows(bias))


class _Matrix:
    def __init__(self, matrix: Published) -> None:
        tensor, layouts = _module("tensor"), _module("tensor_details.layout")
        layout, options = layouts.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        codes = tensor.wrap_torch_tensor(matrix.codes.mT, dtype=tensor.FP4)
        self.codes = tensor.convert_layout(codes, layout, **options)
        self.bias = None if matrix.bias is None else matrix.bias.float()
        self._scales = F.pad(matrix.scales, (0, -matrix.scales.shape[2] % _TILE_GROUPS))

    def precision(self, warps: int) -> Any:
        """The scales' layout sets the kernel's warps, and with them a tile's columns."""
        tensor, layouts = _module("tensor"), _module("tensor_details.layout")
        layout, options = layouts.make_default_matmul_mxfp4_w_scale_layout(1, num_warps=warps)
        scales = tensor.convert_layout(tensor.wrap_torch_tensor(self._scales.mT), layout, **options)
        return _module("matmul_ogs").PrecisionConfig(weight_scale=scales)


class TritonExperts:
    def __init__(
        self,
        library: ModuleType,
        counts: Tensor,
        published: Sequence[tuple[Published, Published]],
        activation: Activation,
    ) -> None:
        sys.modules[_NAME] = library  # its modules import each other by this name
        routing, experts = _module("routing"), len(counts)
        tiles = routing.compute_expt_data_torch(counts, experts, int(counts.sum()))
        self._routing = routing.RoutingData(None, counts, experts, 1, tiles)
        self._sets = [(_Matrix(_interleaved(up)), _Matrix(down)) for up, down in published]
        self._activation = _fused(activation)

    def call(self, inputs: Sequence[Tensor], tile_rows: int, warps: int) -> Call:
        library = _module("matmul_ogs")
        precisions = [[matrix.precision(warps) for matrix in pair] for pair in self._sets]

        def call(number: int) -> Tensor:
            library.update_opt_flags_constraints({"block_m": tile_rows, "split_k": 1})
            rows = inputs[number]
            steps = self._sets[number], precisions[number], (self._activation, None)
            for matrix, precision, activation in zip(*steps, strict=True):
                options = {"precision_config": precision, "fused_activation": activation}
                rows = library.matmul_ogs(rows, matrix.codes, matrix.bias, self._routing, **options)
            return rows

        return call
