"""Every kernel compiles for every supported GPU, which needs NVRTC but no GPU."""

import ctypes
import functools
import importlib
import re
import resource
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import epmoe
from epmoe import jit
from epmoe.jit import compiler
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


@pytest.mark.filterwarnings("error:NVRTC .* serialises")
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_kernel_compiles(arch):
    """And none spills, or it would be refused."""
    sources = all_sources(arch)
    with ThreadPoolExecutor(4) as pool:
        cubins = list(pool.map(lambda source: jit.compile_cubin(source, arch), sources))
    assert cubins
    for source, cubin in zip(sources, cubins, strict=True):
        assert cubin.startswith(b"\x7fELF")
        assert b".text." + source.entry.encode() in cubin


def hoarding_source(folder, values):
    """A kernel that keeps so many values in a thread's 64 registers."""
    (path := folder / "hoard.cu").write_text("""
extern "C" __global__ void __launch_bounds__(1024, 1) hoard(volatile float* x) {
  float kept[JIT_VALUES];
#pragma unroll
  for (int i = 0; i < JIT_VALUES; ++i) kept[i] = *x;
#pragma unroll
  for (int i = JIT_VALUES; i--;) *x = kept[i];
}""")
    return jit.KernelSource(path, "hoard", {"VALUES": values, "SCALED": True})


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EPMOE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_kernel_that_spills_is_refused(arch, tmp_path, cache):
    assert 0 < compiler.stack_bytes(jit.compile_cubin(hoarding_source(tmp_path, 72), arch)) < 100
    for _ in ("compiled", "cached"):
        with pytest.raises(epmoe.ConfigError, match=r"hoard spill 5\d\d bytes.*CUDA 12.8 or later"):
            jit.compile_cubin(hoarding_source(tmp_path, 200), arch)
        assert len(list(cache.iterdir())) == 2


def test_a_damaged_cache_is_mended(tmp_path, cache):
    source = hoarding_source(tmp_path, 4)
    cubin = jit.compile_cubin(source, "sm_80")
    (path,) = cache.iterdir()
    sound = path.read_bytes()
    for damaged in (b"", sound[:-1], sound[:-1] + b"?"):
        path.write_bytes(damaged)
        assert jit.compile_cubin(source, "sm_80") == cubin and path.read_bytes() == sound


def test_a_full_cache_warns_and_keeps_no_scraps(tmp_path, monkeypatch, cache):
    source, limits = hoarding_source(tmp_path, 4), resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # the limit would cut a .pyc short
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.warns(UserWarning, match="set EPMOE_CACHE_DIR"):
            assert jit.compile_cubin(source, "sm_80").startswith(b"\x7fELF")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(cache.iterdir())


def test_the_cache_folder_follows_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("EPMOE_CACHE_DIR", "~/kernels")
    assert jit.cache_folder() == Path("/home/me/kernels")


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
