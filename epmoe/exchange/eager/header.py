"""What a rank tells each other rank ahead of a transfer, once any of them has captured a graph.

A header is five int64 words, the same size in every call, so it crosses safely between ranks that
are out of step. Tensor operations build and judge it, so that a graph's replay does so too.
"""

import torch
from torch import Tensor

from epmoe.exchange.eager.handshake import Call
from epmoe.exchange.stamp import AGREEING, NO_STAMP

# FIXED is 1 from a rank whose transfer has the capacity of its TOKENS. ROWS are those in use.
CALL, STAMP, TOKENS, FIXED, ROWS = range(5)
FAILED = 0  # in place of the call


def headers(call: Call, stamp: int | Tensor, tokens: int, fixed: bool, counts: Tensor) -> Tensor:
    """[W, 5], a row for each rank. Numbers are filled in, as a graph cannot copy a host's list."""
    words = counts.new_empty((len(counts), ROWS + 1))
    if call in (Call.DISPATCH_EXPERT, Call.DISPATCH_RANK):
        stamp = NO_STAMP
    for column, word in enumerate((int(call), stamp, tokens, int(fixed), counts)):
        if isinstance(word, Tensor):
            words[:, column].copy_(word)
        else:
            words[:, column].fill_(word)
    return words


def stamp_on_device(stamp: int, router: Tensor | None) -> int | Tensor:
    """`stamp.with_router`, without a read by the host."""
    if router is None:
        return stamp
    first = router.detach().flatten()[:4].view(torch.uint8)[:4].view(torch.int32).long()
    product = first * (0x9E3779B1 - (1 << 32))  # the same low 32 bits, with no overflow
    return (product >> 21 & 0x7FF) << 10 | stamp


def out_of_step(received: Tensor, rank: int) -> Tensor:
    """bool [W]: the ranks in another call, in another round, or with a batch that does not fit."""
    call, stamp, tokens, fixed, _ = received.unbind(1)
    unfit = (fixed[rank] > 0) & (tokens > tokens[rank]) | (fixed > 0) & (tokens < tokens[rank])
    # As `stamp.clashes`.
    rounds, layers, routers = stamp & 7, stamp >> 3 & 127, stamp >> 10
    named, agreeing, hashed = rounds != NO_STAMP, rounds == AGREEING, routers != 0
    other_round = (rounds != rounds[rank]) & (named & named[rank] | agreeing | agreeing[rank])
    other_layer = (layers != layers[rank]) & (routers != routers[rank]) & hashed & hashed[rank]
    return (call != call[rank]) | (call == FAILED) | unfit | other_round | other_layer
