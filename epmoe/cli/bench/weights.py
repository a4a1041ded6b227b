"""Random weights of a rank's experts, in bf16 or in FP8, and the form of 4-bit ones."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from epmoe import reference
from epmoe.cli.settings import Model
from epmoe.config import FP8, fp8_groups

_CODE_DEVIATION = 110.0  # the largest of a block's values is then about FP8's largest


class Published(NamedTuple):
    """One matrix of each expert in 4 bits, as `pack_4bit` takes it, and its bias."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Weights:
    """Named as the arguments of `expert_ffn` and `Experts`."""

    gate_up: Tensor
    down: Tensor
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None

    @classmethod
    def empty(cls, model: Model, experts: int, device: torch.device, fp8: bool) -> "Weights":
        hidden, inner = model.hidden, model.intermediate
        values = [
            torch.empty(experts, *shape, dtype=FP8 if fp8 else torch.bfloat16, device=device)
            for shape in ((2 * inner, hidden), (hidden, inner))
        ]
        hidden, inner = fp8_groups(hidden), fp8_groups(inner)
        shapes = ((2 * inner, hidden), (hidden, inner)) if fp8 else ()
        return cls(*values, *(torch.empty(experts, *shape, device=device) for shape in shapes))

    @classmethod
    def random(cls, model: Model, experts: int, generator: torch.Generator, fp8: bool) -> "Weights":
        """Each GEMM keeps the size of its input. Scales differ, so that a wrong one shows."""
        made = cls.empty(model, experts, generator.device, fp8)
        for values, scales in ((made.gate_up, made.gate_up_scales), (made.down, made.down_scales)):
            deviation = values.shape[2] ** -0.5
            if scales is None:
                values.normal_(0, deviation, generator=generator)
                continue
            scales.uniform_(0.5, 1.5, generator=generator).mul_(deviation / _CODE_DEVIATION)
            codes, largest = torch.empty_like(values[0], dtype=torch.float32), torch.finfo(FP8).max
            for expert in values:
                codes.normal_(0, _CODE_DEVIATION, generator=generator)
                expert.copy_(codes.clamp_(-largest, largest))
        return made

    def of_expert(self, expert: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The values of its `gate_up` and `down`."""
        gate_up, down = self.gate_up[expert], self.down[expert]
        if self.gate_up_scales is not None and self.down_scales is not None:
            scales = self.gate_up_scales[expert], self.down_scales[expert]
            gate_up, down = reference.dequantize_expert(gate_up, down, *scales)
        return gate_up.to(dtype), down.to(dtype)
