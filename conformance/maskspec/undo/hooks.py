"""Telling the recorder of each change that Python itself makes to a file."""

import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any
from weakref import WeakSet

from maskspec.runtime.audit_events import listening
from maskspec.runtime.patching import replaced_everywhere
from maskspec.undo.databases import databases_recorded
from maskspec.undo.native_writers import native_writers_recorded
from maskspec.undo.paths import is_ours, resolved
from maskspec.undo.recorder import Recorder, Write, Writing

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGING_CALLS = (
    "close",
    "remove",
    "unlink",
    "rmdir",
    "link",
    "symlink",
    "truncate",
    "chmod",
    "utime",
)


@contextmanager
def changes_recorded(recorder: Recorder) -> Iterator[None]:
    hooks = _Hooks(recorder)
    events: dict[str, Callable[..., object]] = {
        "open": hooks.opening,
        "os.truncate": hooks.truncating,
        "os.remove": lambda path, dir_fd: hooks.removing(path, dir_fd, of_folder=False),
        "os.rmdir": lambda path, dir_fd: hooks.removing(path, dir_fd, of_folder=True),
        "os.rename": hooks.renaming,
        "os.mkdir": lambda path, _, dir_fd: hooks.making(path, dir_fd),
        "os.symlink": lambda _, path, dir_fd: hooks.making(path, dir_fd),
        "os.link": lambda _, path, __, dir_fd: hooks.making(path, dir_fd),
        "os.chmod": hooks.setting_attributes,
        "os.chown": hooks.setting_attributes,
        "os.utime": hooks.setting_attributes,
        "subprocess.Popen": lambda *_: recorder.record_finished_writes(),
        "os.system": lambda *_: recorder.record_finished_writes(),
    }
    changing = [getattr(os, name) for name in _CHANGING_CALLS]
    replacements: list[tuple[Any, Any]] = [
        (io.open, hooks.following_files(io.open)),
        (os.open, _with_whole_paths(os.open)),
        *((call, hooks.noticing_its_end(call)) for call in changing),
    ]
    for old, new in replacements:  # shutil asks what each function supports.
        for known in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            known.update([new] if old in known else [])
    with (
        listening(events),
        replaced_everywhere(replacements),
        native_writers_recorded(recorder),
        databases_recorded(recorder),
    ):
        try:
            yield
        finally:
            for file in list(hooks.open_files):  # Else its buffer would be written after the undo.
                with suppress(OSError, ValueError):
                    file.flush()
            recorder.record_finished_writes()


class _Hooks:
    """The arguments are those of Python's audit events."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.open_files: WeakSet[Any] = WeakSet()

    def opening(self, path: Any, _: object, flags: int) -> None:
        if isinstance(path, int) or not flags & _WRITES or _is_left_alone(path):
            return
        if flags & os.O_EXCL or not flags & (_WRITES & ~os.O_CREAT):
            self.making(path, None)
        elif flags & os.O_CREAT or os.path.exists(path):
            how: Write = "append" if flags & os.O_APPEND else "in place"
            self._recorder.before_write(resolved(path), "replace" if flags & os.O_TRUNC else how)

    def truncating(self, path: Any, length: int) -> None:
        is_emptied = length == 0 and not isinstance(path, int)
        if os.path.exists(path):
            self._recorder.before_write(resolved(path), "replace" if is_emptied else "in place")

    def removing(self, path: Any, dir_fd: int, of_folder: bool) -> None:
        self._recorder.before_removal(resolved(path, dir_fd, follow=False), of_folder)

    def renaming(self, source: Any, target: Any, source_dir_fd: int, target_dir_fd: int) -> None:
        self._recorder.before_move(
            resolved(source, source_dir_fd, follow=False),
            resolved(target, target_dir_fd, follow=False),
        )

    def making(self, path: Any, dir_fd: int | None) -> None:
        self._recorder.before_making(resolved(path, dir_fd, follow=False))

    def setting_attributes(self, path: Any, *arguments: Any) -> None:
        """The event does not say whether a link is followed, so both ends are noted."""
        self._recorder.record_finished_writes()
        with self._recorder.as_one_change():
            for each in {resolved(path, arguments[-1], follow) for follow in (True, False)}:
                self._recorder.before_attributes(each)

    def following_files(self, plain_open: Callable[..., Any]) -> Callable[..., Any]:
        """No audit event tells when a file is closed, and so how the script has left it."""

        @wraps(plain_open)
        def open_and_follow(*args: Any, **kwargs: Any) -> Any:
            file = plain_open(*args, **kwargs)
            raw = getattr(getattr(file, "buffer", file), "raw", None)
            if raw and raw.writable():
                status = os.fstat(raw.fileno())
                if stat.S_ISREG(status.st_mode) and (
                    writing := self._recorder.take_over(status.st_dev, status.st_ino)
                ):
                    self.open_files.add(file)
                    _FollowedFile(self._recorder, raw, writing, status.st_ino)
            return file

        return open_and_follow

    def noticing_its_end(self, call: Callable[..., None]) -> Callable[..., None]:
        @wraps(call)
        def and_record(*args: Any, **kwargs: Any) -> None:
            try:
                call(*args, **kwargs)
            finally:
                if not self._recorder.journal.is_locked_by_this_thread:
                    self._recorder.record_finished_writes()

        return and_record


class _FollowedFile:
    """Takes the place of some methods of an open file's raw stream.

    Each write of an append is a change of its own, so that another process's lines, which may
    come between them, are never cut off with the script's.
    """

    def __init__(self, recorder: Recorder, raw: Any, writing: Writing, inode: int) -> None:
        self._recorder, self._raw, self._inode = recorder, raw, inode
        self._change, self._process = writing.change, os.getpid()
        self._writing: Writing | None = writing
        self._is_shared = False
        """Whether native code has its descriptor, and may write unseen."""
        raw.close, raw.fileno = self.close, self.fileno
        if "a" in raw.mode:
            raw.write, raw.truncate = self.append, self.truncate
            recorder.finish(writing)
            self._writing = None

    def append(self, data: Any) -> int:
        writing = None if self._writing else self._recorder.before_append(self._change, self._inode)
        try:
            return io.FileIO.write(self._raw, data)
        finally:
            if writing:
                self._change = writing.change
                self._recorder.finish(writing)

    def truncate(self, size: int | None = None) -> int:
        self._recorder.before_write(self._change.now, "in place")
        return io.FileIO.truncate(self._raw, size)

    def fileno(self) -> int:
        descriptor = io.FileIO.fileno(self._raw)
        self._is_shared = True
        self._writing = self._writing or self._recorder.before_append(self._change, self._inode)
        return descriptor

    def close(self) -> None:
        io.FileIO.close(self._raw)
        writing, self._writing = self._writing, None
        if writing and self._process == os.getpid():
            (self._recorder.hand_back if self._is_shared else self._recorder.finish)(writing)
        self._recorder.record_finished_writes()


def _with_whole_paths(plain_open: Callable[..., int]) -> Callable[..., int]:
    """The audit event of `os.open` leaves out `dir_fd`."""

    @wraps(plain_open)
    def open_by_path(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if dir_fd is not None and flags & _WRITES:
            return plain_open(resolved(path, dir_fd, follow=False), flags, mode)
        return plain_open(path, flags, mode, dir_fd=dir_fd)

    return open_by_path


def _is_left_alone(path: Any) -> bool:
    """Our own files, and descriptors that were opened for the script, as by `3> log`."""
    name = os.fsdecode(path)
    return is_ours(name) or name.startswith(("/dev/fd/", "/proc/"))
