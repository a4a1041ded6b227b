"""The pytest side of the harness: pools of ranks that stay alive from test to test."""

import inspect
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

from harness.rank import TRANSPORTS

TESTS = Path(__file__).parents[1]
WORKERS = 8
POOL_SIZES = (4, WORKERS)
START_TIMEOUT = 180
GRACE = 3  # seconds that other ranks get to report, once one has failed

# TCPStore looks up each connection's host name, and a lost query stalls it for 5 s. So ranks ask no
# name server, and find the Hub's files in its cache.
OFFLINE = {"RES_OPTIONS": "attempts:0", "HF_HUB_OFFLINE": "1"}
# If PyTorch's NCCL watchdog is going to end a rank, it does so at once, and not a minute later.
PROMPT_WATCHDOG = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1"}


class RankFailure(AssertionError):
    pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environment():
    loopback = "lo" if sys.platform == "linux" else "lo0"
    paths = [str(TESTS), str(TESTS.parent), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def _connect(address, count, start, explain):
    """Calls `start`, then waits for `count` processes to connect; returns them by rank."""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen(count)
        server.settimeout(0.2)
        alive, found = start(), {}
        deadline = time.monotonic() + START_TIMEOUT
        while len(found) < count:
            if time.monotonic() > deadline or not alive():
                raise RankFailure(f"only ranks {sorted(found)} started\n{explain()}")
            with suppress(TimeoutError):
                peer, _ = server.accept()
                peer.setblocking(True)
                connection = Connection(peer.detach())
                found[connection.recv()] = connection
    return [found[index] for index in range(count)]


class Pool:
    def __init__(self, address, connections):
        self.connections = connections
        self._logs = [open(f"{address}.{index}.log") for index in range(len(connections))]  # noqa: SIM115

    def run(self, task, timeout, dying):
        results, failures = {}, {}
        waiting = dict(zip(self.connections, range(WORKERS), strict=False))
        self._broadcast(waiting, task)
        deadline = time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for connection in ready:
                index = waiting.pop(connection)
                try:
                    passed, value = pickle.loads(connection.recv_bytes())
                    if passed and index in dying:
                        passed, value = False, "it was meant to die, but returned"
                except (EOFError, OSError):
                    passed, value = (True, None) if index in dying else (False, "it died")
                (results if passed else failures)[index] = value
            if failures:
                deadline = min(deadline, time.monotonic() + GRACE)
        if waiting:
            self._broadcast(waiting, b"")  # asks for their stacks
            time.sleep(0.5)
            failures |= dict.fromkeys(waiting.values(), "still running; its stack is in the output")
        for index, log in enumerate(self._logs):
            for line in log.read().splitlines():
                print(f"[rank {index}] {line}")
        if failures:
            raise RankFailure(_report(failures))
        return [results[index] for index in sorted(results)]

    @staticmethod
    def _broadcast(connections, message):
        for connection in connections:
            with suppress(OSError):  # a dead rank is reported when its answer is read
                connection.send_bytes(message)

    def close(self):
        for resource in (*self.connections, *self._logs):
            resource.close()


def _report(failures):
    """Each distinct traceback once; causes before the PeerErrors that they led to."""
    ranks_of = {}
    for index, text in failures.items():
        ranks_of.setdefault(text, []).append(index)
    texts = sorted(ranks_of, key=lambda text: "PeerError: " in text)
    return "\n".join(f"--- ranks {sorted(ranks_of[text])}: {text}" for text in texts)


class Ranks:
    """One torchrun, started on first use, and the pools that its workers have forked."""

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="ranks-"))
        self._torchrun = None
        self._workers = []
        self._pools = {}
        self._started = 0

    def run(
        self, body, *args, world=4, device="cpu", transport=None, kwargs=None, fresh=False,
        dying=(), timeout=120, mps=True,
    ):  # fmt: skip
        """Calls the module-level function `body(rank, *args, **kwargs)` on `world` ranks.

        Returns their results, which must pickle. `transport` is a key of `TRANSPORTS`; without
        it, `device` picks one. Worlds of 4 and 8 use the default group, and others a subgroup.
        `fresh` ranks serve this call alone, as the default group of any size. The ranks in
        `dying` must exit instead of returning. With `mps` false the ranks avoid any MPS daemon,
        so each sees its whole GPU, and those that share one take turns.
        """
        __tracebackhide__ = True
        fresh = fresh or bool(dying)
        size = world if fresh else min(size for size in POOL_SIZES if size >= world)
        if transport is None:
            on_gpu = "nvshmem" if world == size else "symm_mem"  # NVSHMEM serves one group
            transport = "host" if torch.device(device).type == "cpu" else on_gpu
        transport, device_type, backend = TRANSPORTS[transport]
        key = size, device_type, backend, mps
        pool = (None if fresh else self._pools.pop(key, None)) or self._start_pool(*key)
        folder = str(Path(inspect.getfile(body)).parent)
        arguments = pickle.dumps((args, kwargs or {}))
        task = pickle.dumps((folder, body.__module__, body.__name__, world, transport, arguments))
        try:
            results = pool.run(task, timeout, dying)
        except RankFailure as failure:
            pool.close()
            raise failure.with_traceback(None) from None
        except BaseException:
            pool.close()
            raise
        if fresh:
            pool.close()
        else:
            self._pools[key] = pool
        return results[:world]

    def _start_pool(self, size, device, backend, mps):
        log = self._folder / "torchrun.log"
        if not self._workers:
            address = str(self._folder / f"workers{self._next_number()}")
            self._workers = _connect(
                address, WORKERS, lambda: self._start_torchrun(address, log), log.read_text
            )
        address = str(self._folder / f"pool{self._next_number()}")
        pool = {"address": address, "size": size, "device": device, "backend": backend}
        pool |= {"gpus": torch.cuda.device_count(), "mps": mps}

        def fork():
            for worker in self._workers[:size]:
                worker.send(pool)
            return self._is_alive

        return Pool(address, _connect(address, size, fork, log.read_text))

    def _next_number(self):
        self._started += 1
        return self._started

    def _start_torchrun(self, address, log):
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={WORKERS}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        with log.open("w") as output:
            self._torchrun = subprocess.Popen(
                [*command, str(TESTS / "harness" / "worker.py"), address],
                env=rank_environment() | OFFLINE | PROMPT_WATCHDOG,
                stdout=output,
                stderr=output,
                start_new_session=True,  # on Ctrl-C the ranks leave in good order, by `close`
            )
        return self._is_alive

    def _is_alive(self):
        return self._torchrun.poll() is None

    def close(self):
        for resource in (*self._pools.values(), *self._workers):
            resource.close()
        if self._torchrun is not None:
            try:
                self._torchrun.wait(90)
            except subprocess.TimeoutExpired:
                self._torchrun.terminate()
        shutil.rmtree(self._folder)
