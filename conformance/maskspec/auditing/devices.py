"""What a device has room for, and what it supports."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

CONTROL_GROUP = Path("/sys/fs/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)
"""A container's limit, its use and the parts of that, under versions 2 and 1 of control groups."""


def has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, device=device).to(torch.float64)
    except TypeError:  # As Apple's MPS does.
        return False
    return True


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":  # What torch has cached is free to torch.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    free = int(psutil.virtual_memory().available)
    for names in _MEMORY_FILES:
        with suppress(OSError, ValueError):  # Without a limit, the first holds "max".
            limit, used, parts = ((CONTROL_GROUP / name).read_text() for name in names)
            cached_files = dict(line.split() for line in parts.splitlines()).get("inactive_file", 0)
            free = min(free, int(limit) - int(used) + int(cached_files))
    return free
