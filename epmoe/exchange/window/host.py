"""Windows in memory that the CPU processes of one machine share."""

import errno
import mmap
import os
import shutil
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

from epmoe.errors import ConfigError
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


def map_windows(team: Team, window_size: int) -> list[memoryview]:
    """Every rank's window, zeroed. The memory is freed when its last view on any rank is gone."""
    size = team.size * window_size
    address: tuple[str, int] | None = None
    memory = memoryview(b"")

    with ExitStack() as until_mapped:

        def create() -> None:
            nonlocal address
            if team.rank == 0:
                address = _create_file(size, until_mapped)

        def attach() -> None:
            nonlocal memory
            memory = _map_file(path, inode, size)

        team.together(create)
        path, inode = team.gather(address)[0]
        team.together(attach)
    return [memory[start : start + window_size] for start in range(0, size, window_size)]


def _need(size: int) -> str:
    return f"the windows need {size} bytes ({size / 2**20:.1f} MiB) of shared memory"


def _create_file(size: int, cleanup: ExitStack) -> tuple[str, int]:
    """A file that only this user can open: its path until `cleanup` ends, and its inode."""
    folder = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    need = _need(size)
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
    path = f"/proc/{os.getpid()}/fd/{file.fileno()}" if _LINUX else file.name
    return path, os.fstat(file.fileno()).st_ino


def _map_file(path: str, inode: int, size: int) -> memoryview:
    try:
        found = os.stat(path)
        if (found.st_ino, found.st_size) != (inode, size):
            raise FileNotFoundError(f"{path} is another file here")
        with open(path, "r+b") as file:
            return memoryview(mmap.mmap(file.fileno(), size))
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
