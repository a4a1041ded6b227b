"""A contender for a whole layer, and how it is checked and timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from epmoe.cli.bench.checking import poison, poisoned_allocations
from epmoe.cli.bench.layer_problem import LayerProblem
from epmoe.cli.bench.memory import allocations
from epmoe.cli.bench.timing import Call, Replay, Timing, time_replays


@dataclass(frozen=True)
class Entrant:
    call: Call
    held_bytes: int  # between calls, weights and inputs aside
    buffers: Callable[[], Sequence[Tensor]] = tuple  # what may be filled with NaN between calls
    check: Callable[[], None] = lambda: None  # raises what went wrong on the device


def check(entrant: Entrant, problem: LayerProblem) -> int:
    """Returns the working memory of the rank that needs most.

    A call on other input comes first, so what cannot be filled with NaN holds wrong values.
    """
    team = problem.team
    team.barrier()
    with poisoned_allocations():
        with allocations(team) as usage:
            entrant.call(1)
        team.barrier()
        poison(entrant.buffers())
        team.barrier()
        out = entrant.call(0)
    team.barrier()
    entrant.check()
    problem.verify(out)
    return max(team.gather(entrant.held_bytes + usage.peak))


def check_and_time(entrant: Entrant, problem: LayerProblem, samples: int) -> tuple[Timing, int]:
    """Its time, and its working memory."""
    team, memory = problem.team, check(entrant, problem)
    replay = Replay(entrant.call, problem.rotation, team)
    poison(replay.outputs[-1:])
    (timing,) = time_replays([replay], team, samples)
    entrant.check()  # an exchange that has timed out returns at once, and would look fast
    problem.verify(replay.outputs[-1])
    return timing, memory
