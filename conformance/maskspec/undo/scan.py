"""Comparing the working folder before and after, which shows what the journal has missed."""

import os
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from maskspec.undo.paths import OWN_PREFIX

MOST_ENTRIES = 200_000


@dataclass(frozen=True)
class Scan:
    folders: dict[str, dict[str, tuple[int, ...]]]
    """For each folder that was read whole, the mode of each entry, with a file's size and time."""
    is_whole: bool


def scan(top: str) -> Scan:
    """The shallowest folders first, so that a large data set does not hide the checkpoints."""
    folders: dict[str, dict[str, tuple[int, ...]]] = {}
    waiting, room, is_whole = deque([top]), MOST_ENTRIES, True
    while waiting:
        folder = waiting.popleft()
        if folder in folders:
            continue
        try:
            entries = [each for each in os.scandir(folder) if not each.name.startswith(OWN_PREFIX)]
        except OSError:
            is_whole = False
            continue
        if len(entries) > room:
            return Scan(folders, is_whole=False)
        room -= len(entries)
        folders[folder] = {}
        for entry in entries:
            with suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                folders[folder][entry.path] = (status.st_mode,)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                elif entry.is_symlink() or entry.is_file():
                    folders[folder][entry.path] += (status.st_size, status.st_mtime_ns)
                if entry.is_symlink() and entry.is_dir():  # Outputs often lie on another disk.
                    waiting.append(os.path.realpath(entry.path))
    return Scan(folders, is_whole)


def differences(before: Scan, after: Scan) -> dict[str, str]:
    """By path, whether it is "new", "gone" or "changed"."""
    found = {}
    both_whole = before.is_whole and after.is_whole
    folders = before.folders.keys() | after.folders.keys()
    for folder in folders if both_whole else before.folders.keys() & after.folders.keys():
        old, new = before.folders.get(folder, {}), after.folders.get(folder, {})
        for path in old.keys() | new.keys() if old != new else ():
            if old.get(path) != new.get(path):
                found[path] = "new" if path not in old else "gone" if path not in new else "changed"
    return found
