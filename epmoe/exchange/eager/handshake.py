"""How a CPU waits for its peers at one epoch, and whom it blames when they do not come."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from epmoe.exchange.faults import Fault

Faults = Mapping[int, Fault]
_GRACE = 0.8  # seconds


class Call(IntEnum):
    """What a rank does at an epoch. Ranks that differ are out of step."""

    DISPATCH_EXPERT = 1
    DISPATCH_RANK = 2
    COMBINE_EXPERT = 3
    COMBINE_RANK = 4


@dataclass
class Attendance:
    """One look at the peers."""

    missing: set[int] = field(default_factory=set)
    out_of_step: set[int] = field(default_factory=set)
    # For each rank that has stopped, the ranks that it holds at fault.
    notices: dict[int, Faults] = field(default_factory=dict)


def polls(timeout: float) -> Iterator[None]:
    """Yields until `timeout` has passed, and once after it, leaving the CPU to others between."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < timeout:
        yield
        time.sleep(min(waited / 8, 2e-3))
    yield


def wait_for_peers(look: Callable[[], Attendance], timeout: float) -> Faults:
    """The ranks at fault: none when all have arrived, in step."""
    start = time.monotonic()
    for _ in polls(timeout + _GRACE):
        waited = time.monotonic() - start
        seen = look()
        faults = dict.fromkeys(seen.out_of_step, Fault.OUT_OF_STEP)
        if not seen.missing:
            return faults
        reported = {
            culprit: fault
            for rank, notice in seen.notices.items()
            for culprit, fault in notice.items()
            # A rank that closed after its last signal did no harm, and who is out of step is
            # better judged from the signals than from the other side's view of them.
            if rank in seen.missing or fault in (Fault.RAISED, Fault.SILENT)
        }
        if reported:
            return faults | reported
        # A rank that died between two of its signals holds up some ranks, which then hold up this
        # one. They miss fewer ranks, and so get to name it first.
        if waited >= timeout + _GRACE * (1 - 1 / len(seen.missing)):
            break
    return faults | dict.fromkeys(seen.missing, Fault.SILENT)
