"""Writing a report: an existing one is replaced whole, or not at all."""

import os
import shutil
from pathlib import Path
from uuid import uuid4

from maskspec_spec.errors import SetupError


def check_writable(path: Path | None) -> None:
    """Before a long run, rather than after it."""
    if path is None or _is_stream(path):
        return
    folder = path.resolve().parent
    if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise SetupError(
            f"cannot write {path}: name a file in a folder that exists and is writable"
        )


def write_whole(path: Path, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    if _is_stream(path):
        path.write_bytes(data)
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


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which must be written to and never replaced."""
    return path.is_char_device() or path.is_fifo()
