"""One tensor whose row r lies on rank r's GPU, as FlashInfer's all-to-all wants."""

import os
from contextlib import ExitStack
from multiprocessing.reduction import DupFd

import torch
from torch import Tensor

from epmoe.cli.bench.team import Team
from epmoe.jit import checked, driver


def map_workspace(size: int, team: Team, cleanup: ExitStack) -> Tensor:
    """uint8 [W, at least `size`], valid until `cleanup` closes.

    FlashInfer's own allocator takes file descriptors out of other processes, which containers
    forbid by default. Here each rank hands its own over, so all ranks need one
    `multiprocessing` authkey, as the children of one process have.
    """
    cuda = driver()
    by_descriptor = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    kind, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
    kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.requestedHandleTypes = by_descriptor
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (kind.location, access.location):
        location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = team.device.index
    recommended = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    page = checked(cuda.cuMemGetAllocationGranularity(kind, recommended), "find the page size")
    size = -(-size // page) * page
    total = size * team.size

    own = checked(cuda.cuMemCreate(size, kind, 0), f"allocate a workspace of {size} bytes")
    cleanup.callback(cuda.cuMemRelease, own)
    exported = int(checked(cuda.cuMemExportToShareableHandle(own, by_descriptor, 0), "share it"))
    cleanup.callback(os.close, exported)
    tickets = team.gather([None if r == team.index else DupFd(exported) for r in range(team.size)])
    base = int(checked(cuda.cuMemAddressReserve(total, page, 0, 0), "reserve addresses"))
    cleanup.callback(cuda.cuMemAddressFree, base, total)
    for rank, offered in enumerate(tickets):
        memory = own
        if ticket := offered[team.index]:
            descriptor = ticket.detach()
            cleanup.callback(os.close, descriptor)
            imported = cuda.cuMemImportFromShareableHandle(descriptor, by_descriptor)
            memory = checked(imported, f"open the workspace of rank {rank}")
            cleanup.callback(cuda.cuMemRelease, memory)
        checked(cuda.cuMemMap(base + rank * size, size, 0, memory, 0), "map a workspace")
        cleanup.callback(cuda.cuMemUnmap, base + rank * size, size)
    checked(cuda.cuMemSetAccess(base, total, [access], 1), "reach the other ranks' GPUs")
    cleanup.callback(team.synchronize)

    # The public routes would take the device from the first row, which is rank 0's.
    storage = torch._C._construct_storage_from_data_pointer(base, team.device, total)
    return torch.empty(0, dtype=torch.uint8, device=team.device).set_(storage).view(team.size, size)
