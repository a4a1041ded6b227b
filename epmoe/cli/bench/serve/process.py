"""An engine in a process of its own, which answers one request at a time."""

import faulthandler
import os
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from epmoe.cli import torchrun
from epmoe.cli.bench.checking import WrongResult
from epmoe.cli.bench.contest import OURS, describe
from epmoe.cli.bench.serve.engine import Engine
from epmoe.cli.bench.serve.plan import Setup
from epmoe.cli.processes import EXIT_SECONDS, start_ranks
from epmoe.cli.settings import Common

_LOG_LINES, _LOG_WIDTH = 25, 240
_LEAVING_SECONDS = 2  # for an idle engine to end by itself
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    # Lets stock's Triton experts activate and quantise in one kernel.
    "VLLM_USE_DEEP_GEMM_E8M0": "0",
}


class EngineFailure(Exception):
    """A request has failed. `lost` tells that the engine can take no other."""

    def __init__(self, problem: str, lost: bool) -> None:
        super().__init__(problem)
        self.lost = lost


class EngineProcess:
    """Requests name methods of `Engine`. They may be sent ahead, and are answered in order."""

    def __init__(self, setup: Setup, settings: Common, logs: Path) -> None:
        self.setup, self.log = setup, logs / f"serve-{setup.name.replace(' ', '-')}.log"
        variables = _VARIABLES | {"EPMOE_VLLM": str(int(setup.side == OURS))}
        # Left unset, torch.compile would give each engine a Triton cache of its own.
        if "TRITON_CACHE_DIR" not in os.environ:
            variables["TRITON_CACHE_DIR"] = os.path.expanduser("~/.triton/cache")
        with ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="epmoe-")))
            arguments = (setup, settings.seed, folder, self.log)
            alone = replace(settings, mps=False)
            self._processes = cleanup.enter_context(
                start_ranks(_work, *arguments, settings=alone, ranks=1, variables=variables)
            )
            self._cleanup = cleanup.pop_all()
        self.pipe = self._processes.pipes[0]

    def send(self, method: str, *arguments: Any) -> None:
        with suppress(OSError):  # `receive` tells of a process that is gone
            self.pipe.send((method, arguments))

    def receive(self, deadline: float) -> Any:
        """The next answer, which is due by that value of `time.monotonic()`."""
        try:
            if not self.pipe.poll(max(0, deadline - time.monotonic())):
                raise EngineFailure(
                    "failed: no answer in time; raise timeout= to wait longer", True
                )
            answer = self.pipe.recv()
        except (EOFError, OSError):
            self._processes.wait_for_exit(EXIT_SECONDS)
            status = self._processes.ranks[0].exitcode
            raise EngineFailure(f"failed: its process ended with status {status}", True) from None
        value, problem, lost = answer
        if problem is not None:
            raise EngineFailure(problem, lost)
        return value

    def log_tail(self) -> list[str]:
        text = self.log.read_text(errors="replace") if self.log.exists() else ""
        return [line[:_LOG_WIDTH] for line in text.splitlines() if line.strip()][-_LOG_LINES:]

    def dismiss(self) -> None:
        """Tell it to end, without waiting for it."""
        self._processes.close_pipes()

    def stop(self) -> None:
        self.dismiss()
        self._processes.wait_for_exit(_LEAVING_SECONDS)
        self._cleanup.close()


def _work(pipe: Connection, setup: Setup, seed: int, folder: Path, log: Path) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    for name in torchrun.VARIABLES:  # vLLM makes its own group
        del os.environ[name]
    try:
        _answer(pipe, Engine(setup, seed, folder))
    except (EOFError, ConnectionError):
        pass  # dismissed
    except SystemExit:
        traceback.print_exc()  # where it was when it was stopped
    except Exception as error:
        _tell(pipe, error, lost=True)
    finally:
        with suppress(Exception, SystemExit):
            sys.stdout.flush()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        os._exit(0)  # vLLM's own shutdown is slow, and has no deadline


def _answer(pipe: Connection, engine: Engine) -> None:
    while True:
        method, arguments = pipe.recv()
        try:
            value = getattr(engine, method)(*arguments)
        except WrongResult as error:
            _tell(pipe, error, lost=method == "start")
        except Exception as error:
            _tell(pipe, error, lost=True)
            return
        else:
            pipe.send((value, None, False))


def _tell(pipe: Connection, error: Exception, lost: bool) -> None:
    sys.stdout.flush()
    traceback.print_exception(error)
    with suppress(OSError):
        pipe.send((None, describe(error), lost))
