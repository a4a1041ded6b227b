"""The command under torchrun, and in surroundings that are not a tidy shell's."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness.pools import free_port, rank_environment

from cli.test_command import (
    EPMOE,
    LINUX,
    ROOT,
    SMALL,
    assert_they_end,
    children,
    finish,
    record_in,
    start,
)
from epmoe import ConfigError
from epmoe.cli import main as cli
from epmoe.cli import torchrun
from epmoe.cli.compose import compose
from epmoe.cli.launch import launch_job
from epmoe.cli.run import RunSettings

PLACE = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}


def start_nodes(folder, count, *keys, **variables):
    cluster = {"NODES": str(count), "RANKS_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1"}
    cluster |= {"MASTER_PORT": str(free_port()), **variables}
    command = [ROOT / "launch/multinode.sh", "device=cpu", *SMALL, *keys]
    return [start(command, folder, **cluster, NODE_RANK=str(node)) for node in range(count)]


def wait_until_at_work(node):
    assert any(line.startswith("transport") for line in node.stdout)


@LINUX
def test_two_nodes_restart_after_their_ranks_are_killed(tmp_path):
    nodes = start_nodes(tmp_path, 2, "repeats=100", MAX_RESTARTS="1")
    wait_until_at_work(nodes[0])
    for node in nodes:  # a survivor would end too, but only after 10 s
        os.kill(*children(node.pid), signal.SIGKILL)
    outputs = list(map(finish, nodes))
    assert [output.count("PASSED") for output in outputs] == [1, 0]
    assert "exitcode: -9" in outputs[0]
    assert record_in(tmp_path / "out")["transport"] == "collective"


@LINUX
def test_ranks_do_not_outlive_a_killed_torchrun(tmp_path):
    (node,) = start_nodes(tmp_path, 1, "repeats=100000")
    wait_until_at_work(node)
    ranks = children(node.pid)
    node.kill()
    assert_they_end(ranks)
    finish(node, status=-signal.SIGKILL)


def test_leftover_variables_and_a_narrow_locale(tmp_path):
    leftovers = {"RANK": "3", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8", "MASTER_PORT": "x"}
    leftovers |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "PYTHONIOENCODING": "ascii"}
    command = [*EPMOE, "run", "device=cpu", "ranks=2", "model.name=好", *SMALL]
    assert "\\u597d" in finish(start(command, tmp_path, **leftovers))
    record = record_in(tmp_path / "out")
    assert (record["ranks"], record["model"], record["passed"]) == (2, "好", True)


@pytest.fixture
def launched(monkeypatch):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for name, value in (PLACE | meeting).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("variable", ["RANK=2", "WORLD_SIZE=two", "MASTER_PORT=70000"])
def test_variables_that_describe_no_rank(launched, variable, monkeypatch, capsys):
    monkeypatch.setenv(*variable.split("="))
    assert cli.main(["run", "device=cpu"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert variable in line


def test_a_rank_does_not_wait_for_ever_for_the_others(launched):
    with pytest.raises(ConfigError, match="did not meet at 127.0.0.1"):
        torchrun.fresh_store(0.2)


def test_a_network_interface_that_does_not_exist(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    status, error = launch_job(print, settings=compose("run", RunSettings, ["device=cpu"]), ranks=1)
    assert status == 2 and "absent0" in error and "check GLOO_SOCKET_IFNAME" in error


@LINUX
def test_a_reader_that_has_gone(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*EPMOE, "run", "device=cpu", "ranks=2", *SMALL]
    done = subprocess.run(
        command, cwd=tmp_path, env=rank_environment(), stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@LINUX
def test_output_to_a_full_disk(capsys, monkeypatch):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert cli.main(["--help"]) == 1
    assert capsys.readouterr().err == "epmoe: [Errno 28] No space left on device\n"
