"""Every release, acquire, fence and PDL wait that a kernel needs is in its PTX, at full strength.

Ranks on one GPU pass every other test with these weakened. Ranks across NVLink would not.
"""

import re
import shutil
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from epmoe import jit
from epmoe.jit import compiler
from jit.test_kernels_compile import ARCHITECTURES, PACKAGE, all_sources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")

RELEASE, ACQUIRE, PDL_WAIT = "st.release.sys", "ld.acquire.sys", "griddepcontrol.wait"
# As (the function that must have it, the instruction).
WAIT = [("wait_for_all", ACQUIRE), ("read_notice", ACQUIRE), ("publish_failure", RELEASE)]
SIGNAL = [("signal_all", RELEASE)]
SEE_RELEASE = [("has_released", ACQUIRE)]
RELEASE_SLOTS = [("release_if_uncombined", RELEASE), ("release_if_uncombined", ACQUIRE)]
BETWEEN_GEMMS = [
    ("publish_tile", "fence.proxy.async.global"),
    ("publish_tile", "red.release.gpu"),
    ("load_rows", "ld.acquire.gpu"),
    ("load_rows", "fence.proxy.async.global"),
]
EXCHANGE_KERNELS = ("dispatch", "waves", "combine", "gate")

# How to weaken each call.
WEAKER = {
    r"\bst_release_sys\(": "st_relaxed_sys(",
    r"\bld_acquire_sys\(": "ld_relaxed_sys(",
    r"\bld_acquire_gpu\(": "ld_relaxed_gpu(",
    r"\batom_acq_rel_gpu_inc\(": "atomicInc(",
    r"\bred_release_gpu_add\(": "atomicAdd(",
    r"\b(fence_proxy_\w+|fence_mbarrier_init|__threadfence)\(\)": "void()",
}
ORDERING = re.compile(
    r"(?<!wgmma\.)\b(?:fence|membar)\.[\w.:]+|\b(?:ld|st|red|atom)\.(?:acquire|release|acq_rel)\.\w+"
    r"|griddepcontrol\.wait"
)


def required(source, arch):
    constants, kernel = source.constants, source.entry
    pdl = [] if arch == "sm_80" else [(kernel, PDL_WAIT)]
    if kernel in ("dispatch", "gate"):
        return WAIT + SEE_RELEASE + RELEASE_SLOTS + SIGNAL * (kernel == "dispatch") + pdl
    if kernel == "combine":  # its PDL wait puts a fused layer's stores before its release
        return WAIT + SEE_RELEASE + SIGNAL + pdl
    if kernel == "waves":
        return SIGNAL + [("finish_wave", "atom.acq_rel.gpu"), ("finish_wave", RELEASE)] + pdl
    if kernel == "route_few":
        return pdl
    if kernel == "one_token":
        return [("show_operand_to_wgmma", "fence.proxy.async.shared::cta"), *pdl]
    needs = list(BETWEEN_GEMMS)
    if constants["GEMM1_SPLIT_K"] > 1 or constants["GEMM2_SPLIT_K"] > 1:
        needs += [("deposit", "membar.gl")] * 2
    if constants["CLUSTER"] > 1:
        needs += [("prepare_cta", "fence.mbarrier_init.release.cluster")]
    if constants["GATHERED"] and not constants["TOKENS_ARE_A"]:  # wgmma reads what cp.async wrote
        needs += [("multiply", "fence.proxy.async.shared::cta")]
    if constants["GATHERED"] and constants["TOKENS_ARE_A"]:
        loops = ["fetch"] + ["decode_mainloop"] * (constants["BOX_M"] == 16)
        needs += [(name, "fence.proxy.async.shared::cta") for name in loops]
    if kernel == "fused_experts":
        return (
            needs
            + WAIT
            + [("has_landed", ACQUIRE), ("wait_for_dispatch", PDL_WAIT), ("leave", PDL_WAIT)]
        )
    if kernel == "local_experts" and constants["LOCAL_EXPERTS"] <= constants["CACHED_RUNS"]:
        needs += [("sum_results", "red.release.gpu"), ("sum_results", "ld.acquire.gpu")]
    return needs + pdl


def function_at(path, line):
    """The last one that is defined above this line."""
    above = "\n".join(Path(path).read_text().splitlines()[:line])
    heads = r"(?:DEVICE|__noinline__) [^(=;]*?(\w+)\(|__launch_bounds__\(.*\)\n\s*(\w+)\("
    return "".join(re.findall(heads, above)[-1])


def found(source, arch):
    """An entry for each call in the source, however often it is inlined or unrolled."""
    ptx = jit.compile_ptx(source, arch)
    names = re.findall(r'\.file\s+(\d+) "(.*?)"', ptx)
    files = {n: source.path if name.endswith(".cu") else Path(name) for n, name in names}
    calls, sites = set(), []
    for line in ptx.splitlines():
        if ".loc" in line:  # the instruction's own line, then where its function was inlined
            sites = re.findall(r"(?:\.loc|inlined_at)\s+(\d+) (\d+)", line)
        elif match := ORDERING.search(line):
            callers = (site for site in sites if compiler.INCLUDE not in files[site[0]].parents)
            calls.add((*next(callers), match[0]))
    return [(function_at(files[file], int(line)), instruction) for file, line, instruction in calls]


def ordered_sources(arch):
    experts = ("expert_ffn", "fused_experts", "local_experts", "one_token")
    kernels = (*EXCHANGE_KERNELS, *experts, "route_few")
    return [source for source in all_sources(arch) if source.entry in kernels]


def assert_ordered(source, arch):
    assert Counter(found(source, arch)) == Counter(required(source, arch)), source.path.name


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_signals_are_ordered_at_system_scope(arch):
    sources = ordered_sources(arch)
    assert set(EXCHANGE_KERNELS) <= {source.entry for source in sources}
    for source in sources:
        assert_ordered(source, arch)


def weakenings():
    for path in sorted(PACKAGE.rglob("*.cu*")):
        if compiler.INCLUDE not in path.parents:
            text = path.read_text()
            for strong, weak in WEAKER.items():
                for call in re.finditer(strong, text):
                    line = text.count("\n", 0, call.start()) + 1
                    weakened = text[: call.start()] + weak + text[call.end() :]
                    yield pytest.param(path, line, weakened, id=f"{path.name}:{line}")


@pytest.mark.parametrize(("path", "line", "weakened"), list(weakenings()))
def test_weakening_any_call_fails_that_check(tmp_path, monkeypatch, path, line, weakened):
    copy = tmp_path / "epmoe"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    (copy / path.relative_to(PACKAGE)).write_text(weakened)
    monkeypatch.setattr(compiler, "_PACKAGE", copy)
    function = function_at(path, line)
    users = [s for s in ordered_sources("sm_90a") if function in dict(required(s, "sm_90a"))]
    if path.name.startswith("mainloop_"):  # several have a function of the same name
        users = [s for s in users if path.name in s.constants["MAINLOOP_HEADER"]]
    assert users, f"no kernel is required to have the ordering in {function}"
    for source in {source.entry: source for source in users}.values():
        with pytest.raises(AssertionError, match=source.path.name):
            assert_ordered(replace(source, path=copy / source.path.relative_to(PACKAGE)), "sm_90a")
