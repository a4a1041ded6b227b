"""Every kernel compiles for every supported GPU, which needs NVRTC but no GPU."""

import ctypes
import functools
import importlib
import re
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import epmoe
from epmoe import jit
from epmoe.jit.compiler import INCLUDE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")

PACKAGE = Path(epmoe.__file__).parent
ARCHITECTURES = ("sm_80", "sm_90a", "sm_100a")


@functools.cache
def all_sources(arch):
    sources = {}
    for path in PACKAGE.rglob("*.py"):
        if re.search(r"^def example_sources\(", path.read_text(), re.MULTILINE):
            name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
            module = importlib.import_module(name.removesuffix(".__init__"))
            sources |= {source.text(): source for source in module.example_sources(arch)}
    return list(sources.values())


def test_no_kernel_is_left_out():
    listed = {source.path for arch in ARCHITECTURES for source in all_sources(arch)}
    assert listed == set(PACKAGE.rglob("*.cu"))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_kernel_compiles(arch):
    sources = all_sources(arch)
    with ThreadPoolExecutor(4) as pool:
        cubins = list(pool.map(lambda source: jit.compile_cubin(source, arch), sources))
    assert cubins
    for source, cubin in zip(sources, cubins, strict=True):
        assert cubin.startswith(b"\x7fELF")
        assert b".text." + source.entry.encode() in cubin


def included_text(path, seen):
    """Of a source and of every header that it may include."""
    seen.add(path)
    text = path.read_text()
    for name in re.findall(r'#include "(.*)"', text):
        header = next(
            p for folder in (path.parent, INCLUDE, PACKAGE) if (p := folder / name).exists()
        )
        text += "" if header in seen else included_text(header, seen)
    return text


def test_each_kernel_declares_the_constants_that_it_is_given():
    for source in all_sources("sm_90a"):
        text = included_text(source.path, set())
        declared = re.findall(r"^(?:constexpr|using|#define) .* JIT_(\w+)", text, re.MULTILINE)
        assert set(declared) == set(source.constants), source.path.name


def test_a_struct_that_the_host_misreads_does_not_compile(tmp_path):
    path = tmp_path / "pair.cu"
    text = '#include "ptx.cuh"\nstruct Pair {\n  int first;\n%s  int last;\n};\n'
    text += 'extern "C" __global__ void take(Pair pair, const int* rows, i64 count) {}\n'
    path.write_text(text % "")
    pair = jit.declared_struct(path, "Pair")
    source = jit.KernelSource(path, "take", {}, (pair,))
    assert bytes(pair(first=1, last=2)) == struct.pack("ii", 1, 2)
    fields = [("pair", pair), ("rows", ctypes.c_void_p), ("count", ctypes.c_int64)]
    assert source.parameters()._fields_ == fields
    with pytest.raises(AttributeError):
        pair(middle=3)
    assert jit.compile_ptx(source, "sm_80")
    swapped = (text % "").replace("first;\n  int last", "last;\n  int first")
    for change in (text % "  int middle;\n", swapped):
        path.write_text(change)
        with pytest.raises(epmoe.Error, match="static assertion failed"):
            jit.compile_ptx(source, "sm_80")


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_routers_triton_kernel_compiles(capability, dtype):
    import triton
    from triton.backends.compiler import GPUTarget

    from epmoe.routing.logits_triton import project_kernel, tile_for

    constants = {"E": 160, "H": 2880, **tile_for(dtype != torch.float32, capability == 80)}
    pointer = "*fp32" if dtype == torch.float32 else "*bf16"
    signature = {"x": "*bf16", "weight": pointer, "sums": "*fp32"}
    signature |= {"tokens": "i32", "k_blocks": "i32"}
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(project_kernel, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    assert compiled.metadata.shared <= 99 * 1024  # the least that a supported GPU has
    assert "tf32" not in compiled.asm["ptx"]
