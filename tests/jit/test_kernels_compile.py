"""Every kernel compiles for every supported GPU, which needs NVRTC but no GPU."""

import functools
import importlib
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import epmoe
from epmoe import jit
from epmoe.exchange import cuda
from epmoe.layer.fused_sm90 import launch as fused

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


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_signals_are_ordered_at_system_scope(arch):
    sources = cuda.example_sources(arch)
    assert {source.path.stem for source in sources} == {"dispatch", "combine", "gate"}
    for source in sources:
        ptx = jit.compile_ptx(source, arch)
        assert "ld.acquire.sys" in ptx, source.path.name
        assert "st.release.sys" in ptx, source.path.name


def test_the_fused_layer_acquires_at_system_scope():
    for source in fused.example_sources("sm_90a")[-1:]:
        assert "ld.acquire.sys" in jit.compile_ptx(source, "sm_90a"), source.path.name


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_invariant_router_kernel_compiles(capability, dtype):
    import triton
    from triton.backends.compiler import GPUTarget

    from epmoe.routing.logits_triton import project_kernel, tile_for

    constants = {"E": 160, "H": 2880, **tile_for(dtype)}
    pointer = "*fp32" if dtype == torch.float32 else "*bf16"
    signature = {"x": pointer, "weight": pointer, "logits": "*fp32", "tokens": "i32"}
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(project_kernel, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    assert compiled.metadata.shared <= 99 * 1024  # the least that a supported GPU has
