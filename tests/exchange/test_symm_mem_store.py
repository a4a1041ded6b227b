"""Ranks meet in the rendezvous store, whatever groups each has been in before."""

from datetime import timedelta

import torch.distributed as dist

from epmoe.exchange.window.symm_mem import RenumberedStore


def test_ranks_whose_counters_differ_read_each_others_values():
    shared = dist.HashStore()
    shared.set_timeout(timedelta(seconds=1))
    stores = [RenumberedStore(shared) for _ in range(2)]
    counters = [0, 14]
    for exchange in range(3):
        keys = [f"CUDASymmetricMemory/{counter + exchange}" for counter in counters]
        for rank in range(2):
            stores[rank].set(f"{keys[rank]}/{rank}", bytes([exchange, rank, 0xFF]))
        for rank, peer in ((0, 1), (1, 0)):
            stores[rank].wait([f"{keys[rank]}/{peer}"])
            assert stores[rank].get(f"{keys[rank]}/{peer}") == bytes([exchange, peer, 0xFF])
