"""Runs test code on real ranks. See `on_ranks` and `Ranks.run`."""

from harness.decorator import EVERY, NO_GPU, WINDOWS, on_ranks
from harness.pools import RankFailure, Ranks
from harness.rank import Rank

__all__ = ["EVERY", "NO_GPU", "WINDOWS", "Rank", "RankFailure", "Ranks", "on_ranks"]
