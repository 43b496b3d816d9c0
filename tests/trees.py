"""Comparing a tree of files before and after."""

import os
from pathlib import Path


def write_old(folder, *names):
    """Files of an earlier run, each with bytes of its own."""
    for name in names:
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"trained {name}\n")
        path.chmod(0o640)
        os.utime(path, (1e9, 1e9))


def tree(folder):
    """By name, the mode, time and contents of the folder and of all that is in it."""
    found = {}
    for path in (Path(folder), *Path(folder).rglob("*")):
        status = path.lstat()
        contents = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(folder))] = (status.st_mode, status.st_mtime_ns, contents)
    return found
