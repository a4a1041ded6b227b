"""Windows in PyTorch's symmetric memory."""

import torch

from epmoe.window.device import DeviceWindow, environment_defaults, require_free_memory
from epmoe.window.team import Team

_SETTINGS = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}  # ranks may share a GPU


def open_window(team: Team, size: int) -> DeviceWindow:
    team.together(lambda: require_free_memory(size, team.device))
    if team.group is None or team.size == 1:  # nobody to map it for
        memory = torch.empty(size, dtype=torch.uint8, device=team.device)
        return DeviceWindow(memory, (memory.data_ptr(),), lambda: None)

    import torch.distributed._symmetric_memory as symmetric

    group = team.group
    with environment_defaults(_SETTINGS):
        memory = team.together(lambda: symmetric.empty(size, dtype=torch.uint8, device=team.device))
        handles = [team.together(lambda: symmetric.rendezvous(memory, group))]
    # A peer's own mapping keeps this memory alive, so letting go of it needs no handshake.
    start = memory.data_ptr() - handles[0].buffer_ptrs[team.rank]
    addresses = tuple(address + start for address in handles[0].buffer_ptrs)
    return DeviceWindow(memory, addresses, handles.clear)
