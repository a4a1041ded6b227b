"""Spin explores every interleaving of protocol.pml."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODEL = Path(__file__).with_name("protocol.pml")
pytestmark = pytest.mark.skipif(
    not shutil.which("spin") and not os.environ.get("CI"), reason="needs Spin and a C compiler"
)


def verify(folder, *defines):
    shutil.copy(MODEL, folder)
    for command in (
        ["spin", *defines, "-a", MODEL.name],
        ["cc", "-O1", "-w", "-DSAFETY", "-o", "pan", "pan.c"],
        ["./pan", "-m500000"],
    ):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    return done.stdout


@pytest.mark.parametrize("defines", [(), ("-DFUSED",), ("-DFUSED", "-DREDUCED")], ids="".join)
def test_no_deadlock_overwrite_or_stale_read(tmp_path, defines):
    report = verify(tmp_path, *defines)
    assert "errors: 0" in report
    assert not re.search("Search not completed|depth too small|out of memory", report)
    # Every statement is reached, but for the end of the endless loop.
    assert re.findall(r'protocol\.pml:\d+, state \d+, "(.*)"', report) == ["-end-"]


@pytest.mark.parametrize(
    ("mutant", "failure"),
    [
        ("NO_RELEASE", r"assertion violated .*rows.*==4"),  # an overwrite before the read
        ("EARLY_SIGNAL", r"assertion violated .*==epoch"),  # a stale read
        ("ONE_SIGNAL_SET", r"pan:1: invalid end state"),  # a deadlock
        ("FUSED NO_WAVE_WAIT", r"assertion violated .*late.*==epoch"),
    ],
)
def test_model_fails_without_each_safeguard(tmp_path, mutant, failure):
    assert re.search(failure, verify(tmp_path, *(f"-D{name}" for name in mutant.split())))
