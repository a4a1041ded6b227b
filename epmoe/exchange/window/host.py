"""Windows in memory that the CPU processes of one machine share."""

import errno
import mmap
import os
import shutil
import sys
import tempfile
import threading
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import IO

from epmoe.errors import ConfigError
from epmoe.exchange.survivors import Survivors, shared_folder
from epmoe.exchange.window.team import Team

_LINUX = sys.platform == "linux"


def fence() -> None:
    """Order this thread's earlier memory accesses before its later ones.

    Python has no fence of its own. Releasing a lock and then acquiring it is one, on x86 and on
    ARMv8, where a load-acquire may not overtake an earlier store-release.
    """
    lock = threading.Lock()
    with lock:
        pass
    with lock:
        pass


def share_file(team: Team, size: int) -> tuple[FileIO, memoryview]:
    """One file for all ranks, open for appending, and its first `size` bytes, which are zero."""
    address: tuple[str, int] | None = None

    with ExitStack() as until_mapped, ExitStack() as on_failure:

        def create() -> None:
            nonlocal address
            if team.rank == 0:
                file = _create_file(size, until_mapped)
                path = f"/proc/{os.getpid()}/fd/{file.fileno()}" if _LINUX else file.name
                address = path, os.fstat(file.fileno()).st_ino

        team.together(create)
        path, inode = team.gather(address)[0]
        shared = team.together(lambda: _map_file(path, inode, size, on_failure))
        on_failure.pop_all()
    return shared


def map_windows(team: Team, window_size: int) -> list[memoryview]:
    """Every rank's window, zeroed. The memory is freed when its last view on any rank is gone."""
    file, memory = share_file(team, team.size * window_size)
    file.close()
    return [memory[start : start + window_size] for start in range(0, len(memory), window_size)]


def map_new_windows(survivors: Survivors, size: int) -> dict[int, memoryview]:
    """Likewise for the survivors alone, by rank. Each makes its own, as any of them may die."""
    with ExitStack() as until_mapped:
        own = [_create_file(size, until_mapped).fileno()]
        files = {survivors.rank: own} | until_mapped.enter_context(survivors.swapping(own))
        return {rank: memoryview(mmap.mmap(files[rank][0], size)) for rank in survivors.ranks}


def _need(size: int) -> str:
    return f"the windows need {size} bytes ({size / 2**20:.1f} MiB) of shared memory"


def _create_file(size: int, cleanup: ExitStack) -> IO[bytes]:
    """A file that only this user can open, until `cleanup` ends."""
    folder, need = shared_folder(), _need(size)
    remedy = "Lower max_tokens, or make room (in a container: --shm-size)"
    if size > (free := shutil.disk_usage(folder).free):
        raise ConfigError(f"{need}, but {folder} has {free} bytes free. {remedy}")
    if size > (available := available_memory()):
        raise ConfigError(f"{need}, but the machine has {available} bytes free. Lower max_tokens")
    try:
        # On Linux the file never has a name, so no kill, at any moment, can leave it behind.
        opener = tempfile.TemporaryFile if _LINUX else tempfile.NamedTemporaryFile
        file = cleanup.enter_context(opener(prefix="epmoe-", dir=folder))
        file.truncate(size)
        mmap.mmap(
            file.fileno(), size
        ).close()  # a limit on addresses refuses before pages are taken
        if hasattr(os, "posix_fallocate"):  # a page found missing later would be a bus error
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        raise ConfigError(f"{need}, but {folder} refused: {error.strerror}. {remedy}") from error
    return file


def _map_file(path: str, inode: int, size: int, cleanup: ExitStack) -> tuple[FileIO, memoryview]:
    try:
        found = os.stat(path)
        if (found.st_ino, found.st_size) != (inode, size):
            raise FileNotFoundError(f"{path} is another file here")
        file = cleanup.enter_context(FileIO(os.open(path, os.O_RDWR | os.O_APPEND), "r+"))
        return file, memoryview(mmap.mmap(file.fileno(), size))
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise ConfigError(
                f"{_need(size)}, which this process may not map (ulimit -v). Lower max_tokens"
            ) from error
        raise ConfigError(
            f"cannot map rank 0's shared memory ({error}). The host transport needs all ranks to "
            "run as one user in one container; otherwise pass transport='collective'"
        ) from error


def _container_limit() -> int:
    """Past it the system kills the process, and refuses no allocation."""
    try:
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return sys.maxsize


def available_memory() -> int:
    """The bytes of main memory that can still be had, as far as the system tells."""
    if _LINUX:
        for line in Path("/proc/meminfo").read_text().splitlines():
            if line.startswith("MemAvailable:"):
                return min(int(line.split()[1]) * 1024, _container_limit())
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
