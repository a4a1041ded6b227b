"""The ranks of an exchange, for the steps of set-up that they take together."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from epmoe.errors import ConfigError, PeerError, exhaustion
from epmoe.exchange.window.meeting import Meeting
from epmoe.exchange.window.store import Board, on_thread

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Failure:
    """A rank's answer to a step that it could not take."""

    cause: str
    final: bool  # otherwise the ranks may go on, and try another way


class _Ended(BaseException):
    """Carries an error that all ranks know of, past any handler that would try another way."""


class Team:
    """A process group, or a world of one that needs none."""

    def __init__(
        self, group: dist.ProcessGroup | None, device: torch.device, alone: bool = False
    ) -> None:
        """`alone` makes a world of one even of a rank that belongs to a larger job."""
        self.device = device
        if group is None and dist.is_initialized() and not alone:
            group = dist.group.WORLD
        if group is None and os.environ.get("WORLD_SIZE", "1") != "1" and not alone:
            raise ConfigError(
                "this process is a rank of a torchrun job but has no process group: "
                "call torch.distributed.init_process_group() first"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ConfigError(f"group must be a process group that holds this rank, got {group!r}")
        self.group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self._meeting: Meeting | None = None

    @contextlib.contextmanager
    def setting_up(self, timeout: float) -> Iterator[None]:
        """Around all steps. Whatever fails in here on one rank is a ConfigError on every rank."""
        in_order = False
        try:
            if self.group is not None and self.size > 1:
                self._meeting = Meeting(self.group, timeout)
                self._meeting.join()
            try:
                yield
            except PeerError:
                raise
            except Exception as error:
                self._end_step(None, error, final=True)
            self.gather(None)
            in_order = True
        except _Ended as ended:
            (known,), in_order = ended.args, True
            raise known from known.__cause__
        finally:
            meeting, self._meeting = self._meeting, None
            if meeting is not None:
                meeting.leave(in_order)

    @property
    def meeting(self) -> Meeting:
        assert self._meeting is not None
        return self._meeting

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. Also a barrier."""
        return self._end_step(value)

    def together(self, action: Callable[[], Result]) -> Result:
        """Run a step on every rank. If it fails on one, all raise, so that none is left waiting."""
        try:
            result = action()
        except PeerError:
            raise
        except Exception as error:
            self._end_step(None, error)
        self.gather(None)
        return result

    def wait_until(self, done: Callable[[], bool]) -> None:
        """Within a step, for something that a failed or silent peer would never bring about."""

        def settled() -> bool:
            if error := _first_failure(self.meeting.answers):
                raise error
            return done()

        self.meeting.wait_until(settled)

    def call_blocking(self, action: Callable[[], Result]) -> Result:
        """Within a step, a library's call that waits for peers and has no deadline.

        It runs on a thread of its own, which is left behind if a peer fails.
        """
        if self.size == 1:
            return action()
        future, thread = on_thread("epmoe-library", action)
        self.wait_until(future.done)
        thread.join()
        return future.result()

    def open_board(self, name: str, keys: Sequence[str]) -> Board:
        """Its keys start empty."""
        group: Any = self.group
        # A connection of its own, so that no other user of the store can hold it up.
        store = self.together(lambda: self.call_blocking(group.get_group_store().clone))
        prefix = f"{self.meeting.name}/{name}"
        for key in keys[self.rank :: self.size]:
            self.meeting.store.tell("set", f"{prefix}/{key}", "")
        self.gather(None)
        return Board(store, f"epmoe/{prefix}", self.size, keys)

    def _end_step(
        self, value: Any, error: Exception | None = None, final: bool = False
    ) -> list[Any]:
        """Every rank's value, unless any has an error."""
        if error is not None:
            if not isinstance(error, ConfigError | Warning):
                raw, error = error, exhaustion(error) or ConfigError(str(error) or repr(error))
                error.__cause__ = raw
            value = _Failure(str(error), final)
        values = [value] if self.size == 1 else self.meeting.gather(value)
        if error := error or _first_failure(dict(enumerate(values))):
            ended = any(isinstance(answer, _Failure) and answer.final for answer in values)
            raise _Ended(error) if ended else error
        return values


def _first_failure(answers: dict[int, Any]) -> ConfigError | None:
    for rank, answer in answers.items():
        if isinstance(answer, _Failure):
            return ConfigError(f"on rank {rank}: {answer.cause}")
    return None
