"""DeepEP's events. Every call runs on the caller's stream, so they are plain CUDA events."""

from typing import Self

import torch

from epmoe.errors import InputError


class EventOverlap:
    """A point in a stream. `event` is None where there is nothing to wait for."""

    def __init__(self, event: torch.cuda.Event | None = None) -> None:
        self.event = event

    def current_stream_wait(self) -> None:
        if self.event is not None:
            self.event.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait()


def event_now(wanted: bool, device: torch.device) -> EventOverlap:
    if wanted and device.type == "cuda":
        return EventOverlap(torch.cuda.current_stream(device).record_event())
    return EventOverlap()


def wait_for(event: EventOverlap | None) -> None:
    if event is not None:
        event.current_stream_wait()


def check_event(name: str, event: object) -> None:
    """For one that is awaited after the ranks have communicated."""
    if event is not None and not hasattr(event, "current_stream_wait"):
        raise InputError(f"{name} must be an event of this API, got {type(event).__name__}")
