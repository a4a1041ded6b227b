"""What a rank's combine says of the layer call that it belongs to. cuda/stamp.cuh is the same.

| bits | field |
| --- | --- |
| 0 to 2 | the round: none, that of an agreement, or else whether it is the first and the last |
| 3 to 9 | the layer's number, in the order in which this rank built its layers |
| 10 to 20 | a hash of the first four bytes of the layer's router, or 0 |

Ranks may build their layers in any order, and build one again. So numbers that differ count only
if the routers differ too. Those are read in each round, which also holds for a graph's replay.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from epmoe.exchange.faults import Fault

NO_STAMP = 0  # of a plain combine, which may stand in for any round but that of an agreement
AGREEING = 1
ROUND, LAST, LATER = 2, 1, 2  # summed


def layer_bits(number: int) -> int:
    return (number & 127) << 3


def with_router(stamp: int, router: Tensor | None) -> int:
    if router is None:
        return stamp
    first = router.detach().flatten()[:4].view(torch.uint8)[:4].tolist()
    return stamp | (int.from_bytes(bytes(first), "little") * 0x9E3779B1 & 0xFFFFFFFF) >> 21 << 10


def _clash(a: int, b: int) -> bool:
    rounds, routers = {a & 7, b & 7}, {a >> 10, b >> 10}
    if len(rounds) == 2 and (NO_STAMP not in rounds or AGREEING in rounds):
        return True
    return bool((a ^ b) >> 3 & 127) and len(routers - {0}) == 2


def clashes(stamps: Mapping[int, int], rank: int) -> dict[int, Fault]:
    """The ranks that are not in the round that `rank` is in."""
    peers = (peer for peer, stamp in stamps.items() if _clash(stamp, stamps[rank]))
    return dict.fromkeys(peers, Fault.OUT_OF_STEP)
