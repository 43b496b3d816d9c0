"""Writing a report: an existing one is replaced whole, or not at all."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from maskspec_spec.errors import SetupError


def check_writable(*paths: Path | None) -> None:
    """Before a long run, rather than after it."""
    files = [path for path in paths if path is not None and not _is_stream(path)]
    if len({os.path.normcase(path.resolve()) for path in files}) < len(files):
        raise SetupError(f"{files[0]} is named for both reports: give each its own path")
    for path in files:
        _check_folder(path)


def _check_folder(path: Path) -> None:
    if path.suffix == ".py":
        raise SetupError(f"a report would replace {path}: give it a path of its own")
    folder = path.resolve().parent
    if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise SetupError(
            f"cannot write {path}: name a file in a folder that exists and is writable"
        )


def write_whole(path: Path, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    if _is_stream(path):
        try:
            descriptor = _own_descriptor(path)
            # Opening it anew would write from another offset than our own output does.
            with (
                open(path, "ab") if descriptor is None else open(os.dup(descriptor), "wb") as stream
            ):
                stream.write(data)
        except OSError as error:
            raise SetupError(f"cannot write {path}: {error.strerror}") from error
        return
    path = path.resolve()
    partial = path.with_name(f".{uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def _own_descriptor(path: Path) -> int | None:
    """The open descriptor that a path stands for, as /dev/stdout does under `>> log`."""
    numbered = [int(path.name)] if path.parent.name == "fd" and path.name.isdecimal() else []
    for descriptor in (*numbered, 1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _is_stream(path: Path) -> bool:
    """One that must be added to, and never replaced."""
    return path.is_char_device() or path.is_fifo() or _own_descriptor(path) is not None
