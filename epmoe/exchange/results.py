"""What an exchange's calls return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from epmoe.exchange.turn import Turn

Result = TypeVar("Result")


class Dispatched:
    """The result of a dispatch, valid until its combine or the next dispatch.

    Fields that belong to the other layout are None.
    """

    layout: str
    # layout="expert"
    expand_x: Tensor = None  # type: ignore[assignment]
    assist_info: Tensor = None  # type: ignore[assignment]
    expert_token_nums: Tensor = None  # type: ignore[assignment]
    recv_count: Tensor = None  # type: ignore[assignment]
    # layout="rank"
    x: Tensor = None  # type: ignore[assignment]
    ids: Tensor = None  # type: ignore[assignment]
    weights: Tensor | None = None
    y: Tensor = None  # type: ignore[assignment]
    # Either layout, when the config quantises: the scales of each row of `expand_x` or `x`.
    scales: Tensor | None = None


@dataclass(eq=False)
class Pending(Generic[Result]):
    """A call whose sending half is queued."""

    _turn: Turn
    _receive: Callable[[], Result]
    _result: Result | None = None

    def wait(self) -> Result:
        """Queue the receiving half and return the result. On a GPU the host does not block."""
        if self._result is None:
            with self._turn:
                if self._result is None:  # or another thread has been quicker
                    self._result = self._receive()
        return self._result
