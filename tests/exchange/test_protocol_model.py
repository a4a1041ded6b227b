"""Spin explores every interleaving of protocol.pml and exclusion.pml."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not shutil.which("spin") and not os.environ.get("CI"), reason="needs Spin and a C compiler"
)


def verify(folder, case):
    """`case` is a model's name and the macros to define."""
    model, *defines = case.split()
    shutil.copy(Path(__file__).with_name(f"{model}.pml"), folder)
    for command in (
        ["spin", *(f"-D{name}" for name in defines), "-a", f"{model}.pml"],
        ["cc", "-O1", "-w", "-DSAFETY", "-o", "pan", "pan.c"],
        ["./pan", "-m500000"],
    ):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    return done.stdout


@pytest.mark.parametrize(
    "case", ["protocol", "protocol FUSED", "protocol FUSED REDUCED", "exclusion"]
)
def test_no_deadlock_overwrite_or_stale_read(tmp_path, case):
    report = verify(tmp_path, case)
    assert "errors: 0" in report
    assert not re.search("Search not completed|depth too small|out of memory", report)
    # Every statement is reached, but for the end of the endless loop.
    unreached = re.findall(r'\.pml:\d+, state \d+, "(.*)"', report)
    assert unreached == ([] if case == "exclusion" else ["-end-"])


@pytest.mark.parametrize(
    ("mutant", "failure"),
    [
        ("protocol NO_RELEASE", r"assertion violated .*rows.*==4"),  # an overwrite before the read
        ("protocol EARLY_SIGNAL", r"assertion violated .*==epoch"),  # a stale read
        ("protocol ONE_SIGNAL_SET", r"pan:1: invalid end state"),  # a deadlock
        ("protocol FUSED NO_WAVE_WAIT", r"assertion violated .*late.*==epoch"),
        ("exclusion SAME_WINDOWS", r"assertion violated .*returns"),  # a late store is summed
        ("exclusion OWN_VERDICT", r"assertion violated .*\.members==members"),
        ("exclusion ONE_POLL", r"assertion violated .*opened"),
        ("exclusion NO_CATCH_UP", r"assertion violated .*returns"),  # from another placement
    ],
)
def test_model_fails_without_each_safeguard(tmp_path, mutant, failure):
    assert re.search(failure, verify(tmp_path, mutant))
