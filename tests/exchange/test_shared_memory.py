"""The host transport's memory is private, and never outlives its ranks."""

import os
import signal
import stat
import sys
from pathlib import Path

import pytest
from harness import on_ranks
from harness.rounds import SMALL, Round

import epmoe
from epmoe.exchange.window import host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


def mapped_files():
    """The inodes of this process's mappings in shared memory."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {int(line.split()[4]) for line in lines if " /dev/shm/" in line}


def watch_the_file(observe):
    """Calls `observe(path)` at the one moment when the window's file can be opened."""
    original = host._map_file

    def map_file(path, *arguments):
        observe(path)
        return original(path, *arguments)

    host._map_file = map_file


def look_at_the_file(rank):
    seen = []
    watch_the_file(lambda path: seen.append(os.stat(path)))
    with rank.exchange(SMALL):
        _, windows = sorted(seen, key=lambda found: found.st_size)  # the other agrees on rounds
        assert windows.st_size == rank.size * epmoe.window_bytes(SMALL, rank.size)
        for found in seen:
            assert (stat.S_IMODE(found.st_mode), found.st_uid) == (0o600, os.getuid())
            assert found.st_nlink == 0, "it has a name"
            assert found.st_blocks * 512 >= found.st_size, "a missing page would be a bus error"


def test_memory_is_private_unnamed_and_reserved(ranks):
    ranks.run(look_at_the_file, fresh=True)


@on_ranks(4, transports=["host"])
def test_close_unmaps_the_memory_once_no_result_uses_it(rank):
    before = mapped_files()
    with rank.exchange(SMALL) as exchange:
        got = Round.draw(rank, SMALL, 0, "rank").dispatch(exchange)
        ids, opened = got.ids.clone(), mapped_files() - before
    assert len(opened & mapped_files()) == 1 and got.ids.equal(ids)
    del got
    assert not opened & mapped_files()


def kill_everyone(rank, moment, record):
    def die(*_):
        rank.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    def note(path):
        (record / str(os.stat(path).st_ino)).touch()
        if moment == "set-up":
            die()

    watch_the_file(note)
    exchange = rank.exchange(SMALL)
    Round.draw(rank, SMALL).dispatch(exchange)
    die()


@pytest.mark.parametrize("moment", ["set-up", "mid-round"])
def test_nothing_is_left_when_all_ranks_are_killed(ranks, moment, tmp_path):
    ranks.run(kill_everyone, moment, tmp_path, dying=range(4))
    inodes = {int(path.name) for path in tmp_path.iterdir()}
    assert inodes and not inodes & {entry.inode() for entry in os.scandir("/dev/shm")}


def run_out_of_room(rank):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    sys.dont_write_bytecode = True  # the limit would cut a .pyc short
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
    size = rank.size * epmoe.window_bytes(SMALL, rank.size)
    with pytest.raises(epmoe.ConfigError, match=f"need {size} bytes.*/dev/shm refused"):
        rank.exchange(SMALL)


def test_filesystem_that_refuses_the_space_gives_the_size_needed(ranks):
    ranks.run(run_out_of_room, fresh=True)
