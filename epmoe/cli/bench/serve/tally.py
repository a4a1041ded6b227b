"""What the engines gave for one cell, and the outcome that follows from it."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from epmoe.cli.bench.contest import OURS, Outcome
from epmoe.cli.bench.serve.plan import STOCK, Setup
from epmoe.cli.bench.timing import Timing

_CONTROL_SHARE = 0.5  # rounding gives about a tenth of the control's difference


@dataclass
class Answers:
    """One engine's, named as the requests that gave them."""

    start: str = ""
    check: list[float] = field(default_factory=list)
    control: list[float] = field(default_factory=list)
    wall_times: list[float] = field(default_factory=list)
    busy_times: list[float] = field(default_factory=list)
    problem: str | None = None
    busy_problem: str | None = None  # leaves the wall times valid


def _difference(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))


class Tally:
    def __init__(self) -> None:
        self.of: dict[Setup, Answers] = defaultdict(Answers)
        self._differences: dict[str, float] = {}

    def compare(self) -> None:
        """Hold epmoe's log-probabilities to stock's, once both have given theirs."""
        ours = next((a for s, a in self.of.items() if s.side == OURS and a.check), None)
        stock = next((a for a in self.of.values() if a.check and a.control), None)
        if ours is None or stock is None:
            return
        own, control = (_difference(values, stock.check) for values in (ours.check, stock.control))
        if own <= _CONTROL_SHARE * control:
            self._differences = {"logprob_difference": own, "control_difference": control}
        else:
            ours.problem = (
                f"wrong result: the log-probabilities differ from stock's by {own:.3g}, and by "
                f"{control:.3g} when a third of stock's layers lose their experts"
            )

    def outcome(self) -> Outcome:
        outcome, backends, busy = Outcome(), {}, defaultdict(list)
        for setup, answers in self.of.items():
            if answers.problem is not None:
                outcome.problems[setup.contender] = answers.problem
                continue
            if answers.busy_problem is not None:
                outcome.problems[f"{setup.contender} busy time"] = answers.busy_problem
            elif answers.busy_times:
                busy[setup.side].append(statistics.median(answers.busy_times))
            timing, best = Timing.of(answers.wall_times), outcome.timings.get(setup.side)
            if best is None or timing.median < best.median:
                outcome.timings[setup.side], outcome.settings[setup.side] = timing, answers.start
            if setup.side == STOCK:
                backends[answers.start] = timing.median
        layers = max(setup.layers for setup in self.of)
        outcome.facts = {"layers": layers, "backends_us": backends, **self._differences}
        if OURS in busy:
            outcome.facts["epmoe_busy_us"] = min(busy[OURS])
        if STOCK in busy:
            outcome.facts["peers_busy_us"] = {STOCK: min(busy[STOCK])}
        return outcome
