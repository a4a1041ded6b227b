"""`Exchange.exclude`: the survivors agree on who they are, and move to new windows.

A rank that was given up may wake in the middle of a put. Nothing can stop that store, so it must
land in memory that nobody reads any more. tests/exchange/exclusion.pml is the model.
"""

import functools
import logging
import weakref
from collections.abc import Callable, Iterable

import torch

from epmoe.checks import whole_number
from epmoe.errors import ConfigError, InputError, PeerError
from epmoe.exchange.backend import Backend
from epmoe.exchange.faults import Fault, peer_error
from epmoe.exchange.polls import Answers, Polls
from epmoe.exchange.rounds import RoundAgreement
from epmoe.exchange.survivors import Survivors, open_socket
from epmoe.exchange.table import Table
from epmoe.exchange.window.store import StoreLost
from epmoe.exchange.window.team import Team

_log = logging.getLogger("epmoe.exchange")

_OBJECTION = 0.5  # seconds that a majority gets to answer before a minority excludes it
_SLACK = 2.0  # seconds by which a survivor may outlast the timeout, as it waits for a dead one


def _unaccused(members: list[int], answers: Answers) -> set[int]:
    """Ranks that are out of step name each other. Those that name fewer are believed."""
    named = {rank: answer["named"] for rank, answer in answers.items()}
    kept = set(members) - {rank for rank in named if rank in named[rank]}
    for rank in sorted(named, key=lambda rank: (len(named[rank]), rank)):
        if rank in kept:
            kept -= set(named[rank])
    return kept


def _survivors(
    members: list[int], timeout: float, answers: Answers, waited: float
) -> set[int] | None:
    kept = _unaccused(members, answers)
    undisputed = 2 * len(kept) > len(members) or len(answers) == len(members)
    if waited >= timeout or (kept <= set(answers) and (undisputed or waited >= _OBJECTION)):
        return kept & set(answers)
    return None


def _present(
    members: list[int], timeout: float, answers: Answers, waited: float
) -> set[int] | None:
    return set(answers) if len(answers) == len(members) or waited >= timeout else None


def _checked_ranks(ranks: Iterable[int], world_size: int) -> set[int]:
    if not isinstance(ranks, Iterable):
        raise InputError(f"ranks must list the ranks to exclude, got {ranks!r}")
    named = {whole_number("a rank to exclude", r, 0, world_size - 1, InputError) for r in ranks}
    if not named:
        raise InputError("ranks must list at least one rank to exclude, got none")
    return named


class Members:
    """Which ranks take part in an exchange, and all that must follow when that changes."""

    def __init__(
        self, team: Team, backend: Backend, agreement: RoundAgreement, timeout: float
    ) -> None:
        self._rank, self._world, self._device = team.rank, team.size, team.device
        self._backend, self._agreement, self._timeout = backend, agreement, timeout
        self._polls = Polls(agreement.log, team.rank, team.size)
        self.excluded: list[int] = []
        self._tables = weakref.WeakSet([backend.default_table])
        self._commits = 0  # that this rank has begun
        self._prepared: tuple[int, Callable[[], None]] | None = None  # a commit and its number

    def follow(self, table: Table) -> None:
        """It will send no pair to an excluded rank."""
        self._tables.add(table)

    def commit(self, handshake: Callable[[], None], action: Callable[[], None]) -> None:
        """All survivors take `action`, if need be in `exclude`, or none does.

        A rank that dies in `handshake` may let some ranks pass it and not others. But if one has
        passed it, all are prepared.
        """
        self._prepared = self._commits + 1, action
        handshake()
        self._commits += 1
        action()
        self._prepared = None

    def exclude(self, ranks: Iterable[int]) -> None:
        named = _checked_ranks(ranks, self._world)
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise InputError("a CUDA graph cannot capture an exclusion")
        self._backend.stop(dict.fromkeys(named, Fault.EXCLUDED))
        joined = self._agree(named)
        self.excluded = self._but(joined)
        self._commits = max(answer["commits"] for answer in joined.values())
        if self._prepared is not None and self._prepared[0] <= self._commits:
            self._prepared[1]()
        self._prepared = None
        for table in self._tables:
            table.write(table.placed.without(self.excluded), table.room)
        self._agreement.resume({rank: answer["call"] for rank, answer in joined.items()})
        self._backend.resume()
        lost = sum(len(t.placed.lost) for t in self._tables if t is not self._backend.default_table)
        cost = f": its layers have lost {lost} experts, whose pairs are masked" if lost else ""
        _log.warning("rank %d goes on without ranks %s%s", self._rank, self.excluded, cost)

    def _but(self, joined: Answers) -> list[int]:
        return [rank for rank in range(self._world) if rank not in joined]

    def _agree(self, named: set[int]) -> Answers:
        """Returns once all survivors have regrouped."""
        try:
            if self._rank in named and self._rank in self._polls.members:
                self._polls.leave({"named": [self._rank]})
            while self._rank in self._polls.members:
                if joined := self._attempt(named):
                    return joined
        except StoreLost as error:
            raise PeerError(
                "the survivors cannot agree: ranks that share no memory need the process group's "
                f"store, which is lost ({error})",
                named,
            ) from error
        raise peer_error({self._rank: Fault.EXCLUDED}, self._timeout)

    def _attempt(self, named: set[int]) -> Answers:
        """Empty if a rank has dropped out on the way."""
        polls, error = self._polls, None
        with open_socket() as own:
            try:
                answer = {"named": sorted(named), "socket": own.getsockname()}
                answer |= {"call": self._agreement.call, "commits": self._commits}
                judge = functools.partial(_survivors, polls.members, self._timeout)
                joined = polls.run(answer, judge, self._timeout)
                if self._rank not in joined:
                    return {}
                addresses = {rank: answer["socket"] for rank, answer in joined.items()}
                survivors = Survivors(self._rank, addresses, self._but(joined), own, self._timeout)
                try:
                    self._backend.regroup(survivors)
                except Exception as cause:
                    error = cause
                patience = self._timeout + _SLACK
                judge = functools.partial(_present, polls.members, patience)
                problems = polls.run(error and (str(error) or repr(error)), judge, patience)
            except BaseException:
                polls.members = []  # the others may have counted on this rank, or not
                raise
        if len(problems) < len(joined):
            return {}
        if failed := [f"on rank {rank}: {text}" for rank, text in problems.items() if text]:
            raise ConfigError(
                f"the survivors could not regroup ({'; '.join(failed)}). The exchange stays "
                "failed: mend that, and call exclude again on all of them"
            ) from error
        return joined
