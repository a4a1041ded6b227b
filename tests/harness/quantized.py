"""Random weights in the formats that are decoded to the model's dtype, as checkpoints hold them."""

import torch

from epmoe import pack_4bit

DECODED = ("mxfp4", "int4", "fp8_channel")
E2M1 = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def published(kind, shape, dtype, generator):
    """Codes, scales, and the float64 weights that they stand for. A row's norm is about 1."""
    device, size = generator.device, shape[-1] ** -0.5

    def uniform(*grid):
        return torch.rand(grid, generator=generator, device=device)

    if kind == "fp8_channel":
        codes = (uniform(*shape) * 2 - 1) * 448 * torch.exp2(-16 * uniform(*shape) ** 4)
        codes, scales = codes.to(torch.float8_e4m3fn), (uniform(*shape[:-1], 1) + 0.2) * size / 160
        return codes, scales, codes.double() * scales
    codes, spread = (uniform(*shape) * 16).byte(), uniform(*shape[:-1], shape[-1] // 32)
    if kind == "mxfp4":
        scales = (127 + torch.tensor(size).log2().round() - 4 + (spread * 4).floor()).byte()
        values = torch.tensor(E2M1, device=device)[codes.int()]
        weights = values * torch.exp2(scales - 127.0).repeat_interleave(32, -1)
    else:
        scales = ((spread - 0.3) * size / 2).to(dtype)  # compressed-tensors allows either sign
        weights = (codes.to(dtype) - 8) * scales.repeat_interleave(32, -1)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales, weights.double()


def decoded_weights(kind, gate_up_shape, down_shape, dtype, generator):
    """Arguments of `Experts`, and the same weights in float64."""
    stored, plain = {}, {}
    for name, shape in (("gate_up", gate_up_shape), ("down", down_shape)):
        codes, scales, plain[name] = published(kind, tuple(shape), dtype, generator)
        as_taken = (codes, scales) if kind == "fp8_channel" else pack_4bit(codes, scales)
        stored[name], stored[f"{name}_scales"] = as_taken
    return stored, plain
