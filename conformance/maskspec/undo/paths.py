"""What a path is: its state, where a descriptor leads, and whether it is ours or a cache's."""

import os
import stat
import sys
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

import psutil

OWN_PREFIX = ".maskspec-"
"""Starts the name of each folder that maskspec makes for itself. Nothing in one is undone."""
UNDO_PREFIX, WORKER_PREFIX = f"{OWN_PREFIX}undo-", f"{OWN_PREFIX}worker-"

_CACHE_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "HF_ASSETS_CACHE",
    "HF_XET_CACHE",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)


class State(NamedTuple):
    """What `lstat` says of a path. Times are in nanoseconds."""

    mode: int
    size: int
    modified: int
    accessed: int
    owner: int
    group: int
    device: int
    inode: int
    links: int

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)


def state_of(path: str) -> State | None:
    """None if nothing is there. A link is not followed."""
    try:
        s = os.lstat(path)
    except (OSError, ValueError):
        return None
    times, owners = (s.st_mtime_ns, s.st_atime_ns), (s.st_uid, s.st_gid)
    return State(s.st_mode, s.st_size, *times, *owners, s.st_dev, s.st_ino, s.st_nlink)


def fingerprint(state: State | None) -> str:
    """Differs once a path has been written to, replaced or removed."""
    if state is None:
        return "absent"
    return "folder" if state.is_folder else f"{state.size} bytes at {state.modified}"


def listing(folder: str) -> str:
    """A hash of the names in a folder."""
    names = []
    with suppress(OSError):
        names = sorted(name for name in os.listdir(folder) if not name.startswith(OWN_PREFIX))
    return sha256(os.fsencode("/".join(names))).hexdigest()


def open_for_writing() -> set[str]:
    """By this process."""
    return {each.path for each in psutil.Process().open_files() if getattr(each, "mode", "") != "r"}


def is_ours(path: str) -> bool:
    return os.sep + UNDO_PREFIX in path or os.sep + WORKER_PREFIX in path


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def resolved(path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
    """The absolute path that a call of `os` means. Without `follow`, a last link is kept."""
    if isinstance(path, int):
        return _path_of_descriptor(path)
    name = os.fsdecode(path)
    if dir_fd is not None and dir_fd >= 0:
        name = os.path.join(_path_of_descriptor(dir_fd), name)
    folder, last = os.path.split(name.rstrip(os.sep))
    if follow or last in ("", os.curdir, os.pardir):
        return os.path.realpath(name)
    return os.path.join(os.path.realpath(folder), last)


def _path_of_descriptor(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.path.realpath(f"/proc/self/fd/{descriptor}")


def is_cached(path: str, working_folder: str) -> bool:
    """Whether it lies in a cache of Hugging Face, torch or Triton, by today's environment."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    caches = [os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)]
    caches += [os.path.join(shared, name) for name in ("huggingface", "torch", "torch_extensions")]
    caches.append(os.path.join(os.environ.get("TRITON_HOME") or "~", ".triton"))
    folders = (os.path.realpath(os.path.expanduser(cache)) for cache in caches)
    # With HF_HOME=/workspace, all of a project in /workspace would be taken for a cache.
    return any(is_within(path, each) and not is_within(working_folder, each) for each in folders)


def shown(path: str, working_folder: str) -> str:
    return os.path.relpath(path, working_folder) if is_within(path, working_folder) else path
