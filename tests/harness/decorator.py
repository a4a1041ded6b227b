import functools
import inspect

import pytest
import torch

from harness.pools import POOL_SIZES
from harness.rank import TRANSPORTS

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
WINDOWS = ("host", "nvshmem")
EVERY = (*WINDOWS, "gloo", "nccl")


def on_ranks(*worlds, transports=WINDOWS, **options):
    """Runs a test's body on every rank, for each world size and transport.

    The body's first argument is a `Rank`. Its others are parameters or fixtures that pickle.
    `options` go to `Ranks.run`. NVSHMEM serves one group in a process, so it is left out for
    worlds that would be a subgroup.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(ranks, world, transport, **arguments):
            ranks.run(body, world=world, transport=transport, kwargs=arguments, **options)

        names = ["ranks", "world", "transport", *list(inspect.signature(body).parameters)[1:]]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        cases = [
            pytest.param(name, world, id=f"{name}-w{world}", marks=marks_for(name))
            for name in transports
            for world in worlds
            if TRANSPORTS[name][0] != "nvshmem" or world in POOL_SIZES or options.get("fresh")
        ]
        return pytest.mark.parametrize(("transport", "world"), cases)(test)

    return decorate


def marks_for(transport):
    return [pytest.mark.gpu, NO_GPU] if TRANSPORTS[transport][1] == "cuda" else []
