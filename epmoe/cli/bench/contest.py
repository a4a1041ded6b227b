"""Check and time a cell's contenders. One that is missing or fails does not stop the rest."""

import importlib
import importlib.util
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from epmoe.cli.bench.checking import WrongResult, poison, poisoned_allocations
from epmoe.cli.bench.team import AnotherRankFailed, Team
from epmoe.cli.bench.timing import SAMPLES, Call, Replay, Rotation, Timing, time_replays

Value = TypeVar("Value")
OURS = "epmoe"


class Unavailable(Exception):
    """A peer cannot run on this machine."""


def import_peer(module: str, team: Team) -> Any:
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise Unavailable(f"not installed: {package}")
    if not team.on_gpu:
        raise Unavailable("needs a GPU")
    return importlib.import_module(module)


def describe(error: Exception) -> str:
    if isinstance(error, Unavailable):
        return str(error)
    if isinstance(error, WrongResult):
        return f"wrong result: {error}"
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


@dataclass(frozen=True)
class Contender:
    """`build()` gives the call to time, and `verify` judges its outputs for input set 0.

    Contenders of one name are one peer at several settings, of which the fastest counts.
    """

    name: str
    build: Callable[[], Call]
    verify: Callable[[Any], None]
    setting: str | None = None
    cached: bool = True  # whether its kernels outlast the process, so that another can compile them


@dataclass
class Outcome:
    timings: dict[str, Timing] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    tracebacks: dict[str, str] = field(default_factory=dict)  # of the problems that were raised
    # The least work, for the floor: "copied", "read" and "linked" bytes, and "operations".
    work: dict[str, float] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # further fields of the record


@dataclass
class Contest:
    """One cell's measurements.

    `announce` hears whose turn it is, so that a crash of the process has a culprit. `ruled_out`
    holds the culprits of earlier crashes, with what happened.
    """

    team: Team
    samples: int = SAMPLES
    announce: Callable[[str | None], None] = lambda name: None
    ruled_out: Mapping[str, str] = field(default_factory=dict)
    outcome: Outcome = field(default_factory=Outcome)

    def attempt(
        self, name: str, action: Callable[[], Value], setting: str | None = None
    ) -> Value | None:
        """The action's value; or None on every rank, and a problem in the outcome."""
        if name in self.ruled_out:
            self.outcome.problems[name] = self.ruled_out[name]
            return None
        self.announce(name)
        key = name if setting is None else f"{name} {setting}"
        value = problem = None
        try:
            value = action()
            self.team.barrier()
        except AnotherRankFailed as error:
            problem = str(error)
        except Exception as error:
            # If the CUDA context is lost this raises again, and the process ends.
            problem = self.team.share_failure(describe(error))
            if isinstance(error, Unavailable):
                key = name
            elif not isinstance(error, WrongResult):
                self.outcome.tracebacks[key] = traceback.format_exc()
        self.announce(None)
        if problem is None:
            return value
        self.outcome.problems[key] = problem
        return None

    def enter(self, name: str, timing: Timing, setting: str | None = None) -> None:
        best = self.outcome.timings.get(name)
        if best is None or timing.median < best.median:
            self.outcome.timings[name] = timing
            if setting is not None:
                self.outcome.settings[name] = setting

    def race(self, contenders: Sequence[Contender], rotation: Rotation) -> dict[str, Timing]:
        """Check and time contenders that run in one process. Returns every setting's time."""
        ready = [
            (contender, replay)
            for contender in contenders
            if (
                replay := self.attempt(
                    contender.name, partial(self._checked, contender, rotation), contender.setting
                )
            )
        ]
        timings = time_replays([replay for _, replay in ready], self.team, self.samples)
        every = {}
        for (contender, _), timing in zip(ready, timings, strict=True):
            self.enter(contender.name, timing, contender.setting)
            every[f"{contender.name} {contender.setting or ''}".strip()] = timing
        return every

    def _checked(self, contender: Contender, rotation: Rotation) -> Replay:
        call = contender.build()
        with poisoned_allocations():
            outputs = call(0)
        contender.verify(outputs)
        del outputs
        replay = Replay(call, rotation, self.team)
        if replay.outputs:  # the graph that is timed must be right as well
            poison(replay.outputs[-1])
        replay()
        contender.verify(replay.outputs[-1])
        return replay
