"""The checks that `Buffer` and `ElasticBuffer` make of their callers' arguments."""

from typing import Any

import torch
from torch import Tensor

from epmoe.checks import check_tensor, count_argument
from epmoe.config import FP8_GROUP, MAX_EXPERTS, MAX_TOKENS, MoEConfig, fp8_groups, payload_dtype
from epmoe.errors import InputError
from epmoe.integrations.deep_ep.layouts import scales_to_carry
from epmoe.integrations.repeats import merge_repeats, repeats_can_overflow

Rows = Tensor | tuple[Tensor, Tensor]  # values, or FP8 values and their scales
_INTEGERS = (torch.int64, torch.int32)


def refuse(call: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and (isinstance(value, Tensor) or value):
            raise InputError(f"epmoe's {call} does not support {name}")


def local_experts(experts: int, world: int) -> int:
    if (experts := count_argument("num_experts", experts, MAX_EXPERTS)) % world:
        raise InputError(f"num_experts={experts} must be a positive multiple of the {world} ranks")
    return experts // world


def alignment(value: int) -> int:
    return count_argument("expert_alignment", value, MAX_TOKENS)


def check_totals(totals: Tensor | None, local: int, device: torch.device) -> None:
    if totals is not None:
        check_tensor("cumulative_local_expert_recv_stats", totals, "L", (local,), _INTEGERS, device)


def config_of(
    x: Tensor, ids: Tensor, experts: int, room: int, fp8: bool, combine: str
) -> MoEConfig:
    tokens = check_tensor("x", x, "T, H")[0]
    check_tensor("topk_idx", ids, "T, K")
    check_tensor("topk_idx", ids, "T, K", (tokens, ids.shape[1]), _INTEGERS, x.device)
    return MoEConfig(
        num_experts=experts,
        top_k=ids.shape[1],
        hidden=x.shape[1],
        max_tokens=room,
        dtype=torch.bfloat16 if fp8 and x.itemsize == 1 else x.dtype,
        quantize="fp8" if fp8 else None,
        combine=combine,
    )


class Tokens:
    """The checked input of a dispatch in the rank layout.

    It is checked before the ranks communicate, after which a refused call cannot be made again.
    """

    def __init__(
        self, x: Rows, ids: Tensor, weights: Tensor | None, experts: int, room: int, ranks: int
    ) -> None:
        if isinstance(x, tuple) and len(x) != 2:
            raise InputError(f"x must be a tensor or (rows, scales), got a tuple of {len(x)}")
        self.values = x[0] if isinstance(x, tuple) else x
        self.scales = x[1] if isinstance(x, tuple) else None
        self.ids, self.weights = ids, weights
        # The rank layout combines alike in both modes, and "reduced" has the smaller window.
        self.config = config_of(self.values, ids, experts, room, self.scales is not None, "reduced")
        self.device = ids.device
        shape = (len(ids), self.config.hidden)
        check_tensor("x", self.values, "rows, H", shape, (payload_dtype(self.config),), self.device)
        if weights is not None:
            check_tensor("topk_weights", weights, "T, K", ids.shape, (torch.float32,), self.device)
        if self.scales is not None:
            _check_scales(self.scales, *shape, self.device)
        if weights is not None and repeats_can_overflow(self.config, ranks):
            self.ids, self.weights = merge_repeats(ids, weights)

    def carried_scales(self) -> Tensor | None:
        return None if self.scales is None else scales_to_carry(self.scales, self.config.hidden)


def _check_scales(scales: Tensor, tokens: int, hidden: int, device: torch.device) -> None:
    check_tensor("scales", scales, "T, columns")
    columns = scales.shape[1]
    check_tensor(
        "scales", scales, "T, columns", (tokens, columns), (torch.float32, torch.int32), device
    )
    if columns > (room := fp8_groups(hidden)):
        raise InputError(
            f"a row has {columns} scales, above {room}: one for each {FP8_GROUP} values"
        )
