"""A weight format is one table entry and one checkpoint layout: here, 4-bit integers on the CPU."""

import json

import pytest
import torch
from experts.test_ffn import make_case, run_checked
from safetensors.torch import save_file

import epmoe
from epmoe import formats, reference
from epmoe.layer.checkpoint import layouts

GROUP = 32
INT4 = formats.WeightFormat(
    name="INT4",
    suffix="_int4",
    storage=(torch.uint8,),
    packed=2,
    decode=lambda stored: torch.stack([stored & 15, stored >> 4], -1).flatten(-2).int() - 8,
    block=(1, GROUP),
    scale_dtype=torch.float16,
    size_multiple=GROUP,
    mainloop=formats.PLAIN.mainloop,
)
LAYOUT = layouts.Layout(INT4, {"bits": 4}, "U8", "_scale", ("F16",))
EXPERTS, HIDDEN, INTERMEDIATE = 4, 96, 64


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, INT4])
    monkeypatch.setitem(layouts.LAYOUTS, "int4", LAYOUT)


@pytest.fixture
def weights():
    """As they are stored, and the values that they stand for."""
    random, stored, plain = torch.Generator().manual_seed(0), {}, {}
    shapes = {"gate_up": (2 * INTERMEDIATE, HIDDEN), "down": (HIDDEN, INTERMEDIATE)}
    for name, (rows, columns) in shapes.items():
        codes = torch.randint(16, (EXPERTS, rows, columns), generator=random)
        scales = (torch.rand(EXPERTS, rows, columns // GROUP, generator=random) / 20).half()
        stored[name] = (codes[..., 0::2] | codes[..., 1::2] << 4).byte()
        stored[f"{name}_scales"] = scales
        plain[name] = (codes - 8) * scales.float().repeat_interleave(GROUP, -1)
    return stored, plain


def test_expert_ffn_and_the_reference_take_it(weights):
    stored, plain = weights
    shape = {"hidden": HIDDEN, "inner": INTERMEDIATE, "dtype": torch.float32}
    case = make_case(torch.device("cpu"), [3, 0, 40, 1], **shape)
    assert torch.equal(reference.expert_ffn(**case | stored), reference.expert_ffn(**case | plain))
    run_checked(case | stored)
    with pytest.raises(epmoe.InputError, match=r"down_scales must have shape .* = \[4, 96, 2\]"):
        epmoe.expert_ffn(**case | stored | {"down_scales": stored["gate_up_scales"]})


def test_a_layer_loads_it_from_a_checkpoint(weights, tmp_path):
    stored, plain = weights
    random = torch.Generator().manual_seed(1)
    router, x = (torch.randn(rows, HIDDEN, generator=random) for rows in (EXPERTS, 5))
    tensors = {"gate.weight": router}
    for name, tensor in stored.items():
        matrix = name.removesuffix("_scales")
        tensors[f"experts.{matrix}_proj{'' if matrix == name else '_scale'}"] = tensor
    tensors = {f"model.layers.0.mlp.{name}": tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    model = {"model_type": "mixtral", "num_experts_per_tok": 2}
    model["quantization_config"] = {"quant_method": "int4"}
    (tmp_path / "config.json").write_text(json.dumps(model))

    shape = {"num_experts": EXPERTS, "top_k": 2, "hidden": HIDDEN, "max_tokens": 8}
    with epmoe.Exchange(epmoe.MoEConfig(**shape, dtype=torch.float32), device="cpu") as exchange:
        layer = epmoe.MoELayer.from_pretrained(tmp_path, 0, exchange)
        assert torch.equal(layer.experts.down, stored["down"])
        out = layer(x)
    shares, ids = reference.route(x.double() @ router.double().T, 2)
    expected = reference.layer(x, ids, shares, **plain)
    torch.testing.assert_close(out.double(), expected, atol=1e-5, rtol=1e-5)
