"""What a device has room for, and what it supports."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil
import torch

CONTROL_GROUP = Path("/sys/fs/cgroup")
OWN_GROUPS = Path("/proc/self/cgroup")
_MEMORY_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
"""Under versions 2 and 1 of control groups: a folder, a limit, its use and its cache."""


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
    return min([int(psutil.virtual_memory().available), *_room_in_control_groups()])


def _room_in_control_groups() -> Iterator[int]:
    """A container's limit is at the root. Slurm and systemd set theirs further down."""
    lines = OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []
    own = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    groups = {Path(), *own, *(parent for group in own for parent in group.parents)}
    for group, (mount, limit, used, cache) in product(groups, _MEMORY_FILES):
        folder = CONTROL_GROUP / mount / group
        with suppress(OSError, ValueError):  # Without a limit, its file holds "max".
            room = int((folder / limit).read_text()) - int((folder / used).read_text())
            parts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            yield room + int(parts.get(cache, 0))
