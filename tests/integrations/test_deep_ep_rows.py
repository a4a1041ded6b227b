"""The copies behind DeepEP's layouts: PyTorch's on the CPU, and Triton's on any machine."""

import pytest
import torch
from experts.test_ffn_kernels import INTERPRETED, TRITON_DEVICE, interpret, runs_triton

from epmoe import MoEConfig, reference
from epmoe.integrations.deep_ep import rows_cpu

triton = pytest.importorskip("triton")

from epmoe.integrations.deep_ep import rows_triton  # noqa: E402

WORDS = 2052  # more than a block
UNTOUCHED = -1  # NaN in every floating type


def words(*shape, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randint(1 << 30, shape, dtype=torch.int32, generator=random)


def untouched(*shape, device="cpu"):
    return torch.full(shape, UNTOUCHED, dtype=torch.int32, device=device)


def check_batches(kernels, device):
    """The third expert is overfull, and 6 packed rows are not in use."""
    counts, room = [2, 0, 7, 5, 1], 5
    packed, scales = words(21, WORDS), words(21, 3, seed=1)
    wanted, wanted_scales = untouched(5, room, WORDS), untouched(5, room, 2)
    wanted_back, row = untouched(21, WORDS), 0
    for expert, count in enumerate(counts):
        for position in range(min(count, room)):
            wanted[expert, position] = wanted_back[row + position] = packed[row + position]
            wanted_scales[expert, position] = scales[row + position, :2]
        row += count
    counts = torch.tensor(counts, dtype=torch.int32, device=device)
    batches = untouched(5, room, WORDS, device=device)
    batch_scales = untouched(5, 2, room, device=device).mT
    kernels.move_batches(packed.to(device), batches, scales.to(device), batch_scales, counts, True)
    assert torch.equal(batches.cpu(), wanted) and torch.equal(batch_scales.cpu(), wanted_scales)
    back = untouched(21, WORDS, device=device)
    back[7:9] = 7  # those beyond the room must become NaN
    batches.masked_fill_(batches == UNTOUCHED, 7)  # would show if an unused row were copied
    kernels.move_batches(back, batches, None, None, counts, False)
    assert torch.equal(back.cpu(), wanted_back)


def check_places(kernels, device):
    places = [[[4, -1, 0], [-1, -1, -1]], [[-1, 6, -1], [1, 7, 3]]]
    places = torch.tensor(places, dtype=torch.int32)
    window, scales = words(2, 3, WORDS), words(2, 3, 3, seed=1)
    wanted, wanted_scales = untouched(9, WORDS), untouched(9, 2)
    for source, token, k in (places >= 0).nonzero():
        wanted[places[source, token, k]] = window[source, token]
        wanted_scales[places[source, token, k]] = scales[source, token, :2]
    for row_scales in (untouched(9, 2, device=device), untouched(2, 12, device=device).T[:9]):
        rows = untouched(9, WORDS, device=device)
        kernels.spread(window.to(device), rows, scales.to(device), row_scales, places.to(device))
        assert torch.equal(rows.cpu(), wanted) and torch.equal(row_scales.cpu(), wanted_scales)

    dtype = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter lacks bf16
    y = torch.randn(9, 2056, generator=torch.Generator().manual_seed(0)).to(dtype)
    y[[2, 5, 8]] = torch.nan
    sums = torch.full((2, 3, 2056), torch.nan, dtype=dtype, device=device)
    kernels.collect(sums, y.to(device), places.to(device))
    config = MoEConfig(num_experts=3, top_k=3, hidden=2056, max_tokens=4, dtype=dtype)
    pairs = places.flatten(0, 1)
    wanted = torch.full_like(sums, torch.nan, device="cpu")
    wanted[:, :2] = reference.combine(config, y[pairs], torch.ones(4, 3), pairs).view(2, 2, -1)
    wanted[0, 1] = torch.nan
    torch.testing.assert_close(sums.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("check", [check_batches, check_places])
def test_pytorch_moves_only_rows_in_use(check):
    check(rows_cpu, "cpu")


@runs_triton
@pytest.mark.parametrize("check", [check_batches, check_places])
def test_triton_moves_only_rows_in_use(check):
    check(rows_triton, TRITON_DEVICE)


@runs_triton
def test_triton_moves_more_rows_than_it_has_programs():
    counts = torch.tensor([1020, 10], dtype=torch.int32, device=TRITON_DEVICE)
    packed, batches = words(1100, 4).to(TRITON_DEVICE), untouched(2, 1024, 4, device=TRITON_DEVICE)
    rows_triton.move_batches(packed, batches, None, None, counts, True)
    assert torch.equal(batches[batches[..., 0] != UNTOUCHED], packed[:1030])


def test_triton_in_its_interpreter():
    interpret(__file__, "test_triton_moves", passes=3)


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize(
    ("name", "scales"),
    [("move_batches", 0), ("move_batches", 56), ("spread", 0), ("spread", 56), ("collect", 0)],
)
def test_triton_compiles_once_for_all_calls(capability, name, scales):
    from triton.backends.compiler import GPUTarget

    kernel = getattr(rows_triton, f"{name}_kernel")
    fixed = {"ROOM": 1024, "WORDS": 3584, "HIDDEN": 7168, "BLOCK": 2048, "MOST_FAN": 32}
    fixed |= {"EXPERTS": 20, "EXPERT_BLOCK": 32, "TO_BATCHES": scales > 0}
    fixed |= {"SCALES": scales, "SCALE_BLOCK": 64 if scales else 1}
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        if parameter.is_constexpr or (parameter.name.endswith("scales") and not scales):
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = fixed.get(parameter.name)
        elif "int32" in parameter.annotation or parameter.annotation == "i32":
            assert parameter.do_not_specialize, parameter.name
            signature[parameter.name] = "i32"
        else:
            values = name == "collect" and parameter.name != "places"
            signature[parameter.name] = "*bf16" if values else "*i32"
            aligned[(index,)] = [["tt.divisibility", 16]]
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", capability, 32),
    )
    assert "st.global.v4" in compiled.asm["ptx"]
