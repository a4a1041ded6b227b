"""Why an exchange fails, and how that is told to peers and to the user."""

from collections.abc import Mapping
from enum import IntEnum

from epmoe.errors import InputError, PeerError


class Fault(IntEnum):
    SILENT = 1
    OUT_OF_STEP = 2
    RAISED = 3
    EXCLUDED = 4
    CLOSED = 5


def notice(fault: Fault, rank_mask: int) -> int:
    """The word that a rank leaves in its peers' windows when it stops: a fault and whose it is."""
    return fault << 32 | rank_mask


def peer_error(faults: Mapping[int, Fault], timeout: float) -> PeerError:
    reasons = {
        Fault.SILENT: f"was silent for {timeout:g} s",
        Fault.OUT_OF_STEP: (
            "is out of step (all ranks must make the same calls in one layout, and call the same "
            "layer with the same rounds=, which is 1 beside a rank that replays a graph; on "
            "the collective transport, no rank may have more tokens than another's graph)"
        ),
        Fault.RAISED: "left its exchange by an exception",
        Fault.EXCLUDED: "is excluded",
        Fault.CLOSED: "closed its exchange",
    }
    causes = "; ".join(f"rank {rank} {reasons[fault]}" for rank, fault in sorted(faults.items()))
    return PeerError(f"{causes}. Only ranks that call exclude() together can go on", faults)


def bad_id_error(value: int, token: int, k: int, num_experts: int) -> InputError:
    if 0 <= value < num_experts:
        problem = "gives the token more pairs on one rank than that rank has experts"
    else:
        problem = f"is outside [-1, {num_experts})"
    return InputError(f"ids[{token}, {k}] = {value} {problem}; the pair was treated as masked")
