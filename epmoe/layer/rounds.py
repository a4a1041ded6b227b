"""A batch of any size, as rounds of `max_tokens`."""

from collections.abc import Callable

from epmoe.exchange import Exchange
from epmoe.exchange.port import largest_need, post_need


def run_rounds(
    exchange: Exchange, run_round: Callable[[int], None], rounds: int, agree: bool
) -> None:
    """Run `rounds` rounds or, if all ranks `agree`, as many as any of them needs."""
    agree = agree and exchange.world_size > 1
    if agree:
        post_need(exchange, rounds)
    run_round(0)
    for index in range(1, largest_need(exchange) if agree else rounds):
        run_round(index)
