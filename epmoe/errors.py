"""The errors that epmoe raises."""

from collections.abc import Iterable


class Error(Exception):
    """Base of every epmoe error."""


class ConfigError(Error, ValueError):
    """A configuration, or the machine it runs on, cannot work."""


class InputError(Error, ValueError):
    """A call's arguments break the contract."""


class PeerError(Error, RuntimeError):
    """Another rank is silent, gone or out of step. `ranks` lists the ranks at fault."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)
