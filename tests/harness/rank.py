"""What a function that runs on a rank is given."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

import epmoe

# A test's name for a transport: (the exchange's transport, device type, group backend).
# Where no backend is named, ranks use NCCL if each has a GPU, and otherwise Gloo.
TRANSPORTS = {
    "host": ("host", "cpu", None),
    "gloo": ("collective", "cpu", None),
    "nvshmem": ("nvshmem", "cuda", None),
    "symm_mem": ("symm_mem", "cuda", None),
    "nccl": ("collective", "cuda", "nccl"),
    "nvshmem_from_nccl": ("nvshmem", "cuda", "nccl"),
}


@dataclass
class Rank:
    index: int
    size: int
    device: torch.device
    transport: str
    group: dist.ProcessGroup | None  # None is the default group
    control: dist.ProcessGroup  # the same ranks on Gloo, for the test's own use

    def exchange(self, config, **options):
        defaults = {"group": self.group, "device": self.device, "transport": self.transport}
        return epmoe.Exchange(config, **{**defaults, "timeout": 30.0, **options})

    def barrier(self):
        """Of the hosts only: queued kernels may still be running."""
        dist.barrier(self.control)

    def gather(self, value):
        values = [None] * self.size
        dist.all_gather_object(values, value, self.control)
        return values

    def synchronize(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
