"""Waiting for a GPU without blocking, and set-up in the middle of a graph capture."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch

from epmoe.jit.launcher import checked, driver, primary_context

_SPIN_SECONDS = 0.1  # as a synchronise does; a sleep would add to the time of a server's step
_CONTEXT_EVENTS = 12050  # the first driver with cuCtxRecordEvent


def wait_for_device(device: torch.device, give_up: Callable[[], bool]) -> bool:
    """Whether the work that is queued on the device ended before `give_up()`.

    A plain synchronise would never return behind a collective that waits for a dead rank.
    """
    cuda, start = driver(), time.monotonic()
    with primary_context(device.index) as context:
        flags = cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING
        event = checked(cuda.cuEventCreate(flags), "make an event")
        try:
            if checked(cuda.cuDriverGetVersion(), "tell its version") >= _CONTEXT_EVENTS:
                recorded = cuda.cuCtxRecordEvent(context, event)
            else:  # other streams are left to the synchronise below
                recorded = cuda.cuEventRecord(event, torch.cuda.current_stream(device).cuda_stream)
            checked(recorded, f"wait for {device}")
            while cuda.cuEventQuery(event)[0] == cuda.CUresult.CUDA_ERROR_NOT_READY:
                if give_up():
                    return False
                if time.monotonic() - start > _SPIN_SECONDS:
                    time.sleep(1e-3)
        finally:
            cuda.cuEventDestroy(event)
    torch.cuda.synchronize(device)  # raises what a kernel did wrong
    return True


@contextlib.contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """Allocations, copies and synchronising inside this take no part in a capture under way."""
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        yield
        return
    cuda, action = driver(), "change the capture mode"
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = checked(cuda.cuThreadExchangeStreamCaptureMode(relaxed), action)
    try:
        # PyTorch hands its streams out in turn, so a new one may be the capturing one.
        with torch.cuda.stream(torch.cuda.default_stream(device)):
            yield
    finally:
        checked(cuda.cuThreadExchangeStreamCaptureMode(before), action)
