"""Experts in the formats that epmoe decodes, with the configs and names of their checkpoints."""

import torch
from harness.quantized import published

from epmoe import reference

_GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}
_CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel"}
PER_TOKEN = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}


def compressed(format, weights, inputs=None):
    """Only the routed experts are quantised, as in Kimi K2."""
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_expert.*", r"re:.*\.gate$"]
    return {
        "quant_method": "compressed-tensors", "format": format, "ignore": ignore,
        "config_groups": {"group_0": group}, "quantization_status": "compressed",
    }  # fmt: skip


def int4(**changes):
    return compressed("pack-quantized", _GROUPS | {"type": "int"} | changes)


_E2M1 = _GROUPS | {"type": "float", "scale_dtype": "torch.uint8"}
_DEEPSEEK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128] * 2}
# The kind of weights, the config, and the names of values and scales.
CHECKPOINTS = {
    "deepseek_v4": (
        "mxfp4", _DEEPSEEK | {"routed_experts_quant_method": "mxfp4"}, "weight", "weight_scale_inv",
    ),
    "mxfp4": ("mxfp4", compressed("mxfp4-pack-quantized", _E2M1), "weight_packed", "weight_scale"),
    "int4": ("int4", int4(), "weight_packed", "weight_scale"),
    "fp8_dynamic": (
        "fp8_channel", compressed("float-quantized", _CHANNELS, PER_TOKEN),
        "weight", "weight_scale",
    ),
    "fp8_weights": (
        "fp8_channel", compressed("float-quantized", _CHANNELS), "weight", "weight_scale",
    ),
}  # fmt: skip


class QuantizedExperts:
    """The same on every rank. `plain` has the float64 weights that the checkpoint stands for."""

    def __init__(self, kind, experts, hidden, inner, seed=0, bias=False):
        random = torch.Generator().manual_seed(seed)
        self.kind, self.stored, self.plain = kind, {}, {}
        for name, shape in (("gate_up", (2 * inner, hidden)), ("down", (hidden, inner))):
            drawn = published(kind, (experts, *shape), torch.bfloat16, random)
            self.stored[name], self.plain[name] = drawn[:2], drawn[2]
            if bias:
                biases = torch.randn(experts, shape[0], generator=random)
                self.plain[f"{name}_bias"] = (biases / 2).bfloat16()

    def by_expert(self, values_name, scales_name):
        """As `(name, tensor)`, with the names that follow "experts."."""
        for e in range(len(self.plain["down"])):
            halves = zip(*(tensor[e].chunk(2) for tensor in self.stored["gate_up"]), strict=True)
            parts = *halves, [tensor[e] for tensor in self.stored["down"]]
            for part, (values, scales) in zip(("gate", "up", "down"), parts, strict=True):
                if self.kind == "int4":
                    yield f"{e}.{part}_proj.weight_shape", torch.tensor([len(values), 0])
                    values = _as_compressed_tensors_packs(values)
                if scales_name == "weight_scale_inv":
                    values, scales = values.view(torch.int8), scales.view(torch.float8_e8m0fnu)
                yield f"{e}.{part}_proj.{values_name}", values
                yield f"{e}.{part}_proj.{scales_name}", scales

    def as_gpt_oss(self):
        """All experts in one tensor, and gate and up rows in turn."""
        for name, (codes, scales) in self.stored.items():
            ends = {"blocks": codes.unflatten(2, (-1, 16)), "scales": scales}
            for end, tensor in (ends | {"bias": self.plain[f"{name}_bias"]}).items():
                if name == "gate_up":
                    tensor = torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)
                yield f"{name}_proj_{end}", tensor

    def verify(self, out, x, weights, ids, activation="swiglu", fp8_rows=False):
        """Two roundings to bf16, and those of the server's sum over ranks; or two to FP8."""
        wanted = torch.zeros_like(x, dtype=torch.float64)
        for e in ids.unique():
            token, k = (ids == e).nonzero().unbind(1)
            one = {name: tensor[e] for name, tensor in self.plain.items()}
            rows = reference.expert(x[token], activation=activation, **one)
            wanted[token] += rows * weights[token, k, None]
        assert out.shape == x.shape and out.dtype == x.dtype
        error = (out.double() - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert (error < (2 * 2**-4 if fp8_rows else 4 * 2**-8)).all(), error


def _as_compressed_tensors_packs(codes):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    return pack_to_int32(torch.stack([codes & 15, codes >> 4], 2).flatten(1).to(torch.int8) - 8, 4)
