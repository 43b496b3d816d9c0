"""The list of a script's changes, on disk, where all its processes add to it and it outlives them.

Each entry is written before the change that it describes, so a process may die at any moment.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import uuid4

from maskspec.undo.paths import State, fingerprint, is_within

Kind = Literal[
    "made",  # Nothing was at the path.
    "set aside",  # What was there has been renamed to `other`.
    "copied",  # It has been copied to `other`, and is changed in place.
    "noted",  # Its state is enough to undo an append, or a change of mode or time.
    "moved",  # It came from `other`.
    "removed folder",
]


@dataclass(eq=False)
class Change:
    id: str
    kind: Kind
    path: str
    other: str = ""
    before: State | None = None
    listing: str = ""
    """Of a folder, before."""
    stays: bool = False
    """Whether it is new in a cache."""
    now: str = ""
    """Where later moves have taken it."""
    left: str = ""
    """The fingerprint that the script left it with."""
    writers: set[str] = field(default_factory=set)
    """Who is still writing to it. Until nobody is, `left` says nothing."""
    inode: int | None = None
    is_undone: bool = False
    moves: "Change | None" = None
    """For a move, the earlier change of the file that it moved."""

    @property
    def is_present(self) -> bool:
        """False if the script itself has removed it again, or never got to make it."""
        return bool(self.writers) or self.left != fingerprint(None)

    @property
    def holds_an_old_file(self) -> bool:
        return self.kind in ("set aside", "copied") and os.path.lexists(self.other)

    @property
    def renames_an_old_file(self) -> bool:
        return self.kind == "moved" and (self.moves is None or self.moves.kind != "made")

    def is_as_left(self, state: State | None) -> bool:
        """False if someone other than the script has changed it."""
        if self.writers:
            return state is None or self.inode in (None, state.inode)
        return fingerprint(state) == self.left


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder, self.file = folder, os.path.join(folder, "journal")
        self.changes: dict[str, Change] = {}
        """By id, the oldest first."""
        self.latest: dict[str, Change] = {}
        """By path, the change that will undo what is there now."""
        self.vacated: set[str] = set()
        """The paths that something old has to return to."""
        self._bytes_read = 0
        self._thread_locks: dict[int, threading.RLock] = {}
        self._holder: tuple[int, int] | None = None

    @property
    def exists(self) -> bool:
        return os.path.exists(self.file)

    @property
    def is_locked_by_this_thread(self) -> bool:
        return self._holder == (os.getpid(), threading.get_ident())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes out, and catch up with what they have added.

        A library's lock will not do: one that logs would write to the script's log from inside.
        """
        # A fork must not share its parent's.
        with self._thread_locks.setdefault(os.getpid(), threading.RLock()), ExitStack() as stack:
            if not self.is_locked_by_this_thread:
                descriptor = os.open(
                    os.path.join(self.folder, "lock"), os.O_RDWR | os.O_CREAT, 0o600
                )
                stack.callback(setattr, self, "_holder", None)
                stack.callback(os.close, descriptor)
                self._holder = os.getpid(), threading.get_ident()
                os.lockf(descriptor, os.F_LOCK, 0)
            self.read()
            yield

    def add(self, kind: Kind, path: str, **details: Any) -> Change:
        name = uuid4().hex
        self._write({"id": name, "kind": kind, "path": path, **details})
        return self.changes[name]

    def start_writing(self, change: Change, writer: str, inode: int | None = None) -> None:
        self._write({"id": change.id, "writer": writer, "inode": inode})

    def finish_writing(self, change: Change, writer: str, state: State | None) -> None:
        self._write({"id": change.id, "writer": writer, "left": fingerprint(state)})

    def mark_undone(self, change: Change) -> None:
        """So that an undo that is cut off can be taken up again."""
        self._write({"id": change.id, "undone": True})

    def _write(self, entry: dict[str, Any]) -> None:
        # The line break comes first too, in case a full disk has cut the last entry short.
        line = f"\n{json.dumps(entry)}\n".encode()
        descriptor = os.open(self.file, os.O_WRONLY | os.O_APPEND)
        try:
            while line:
                line = line[os.write(descriptor, line) :]
        finally:
            os.close(descriptor)
        self.read()

    def read(self) -> None:
        if not self.exists or os.path.getsize(self.file) == self._bytes_read:
            return
        with open(self.file, "rb") as file:
            file.seek(self._bytes_read)
            text = file.read()
        self._bytes_read += len(text)
        for line in text.splitlines():
            if line.endswith(b"}"):
                self._apply(json.loads(line))

    def _apply(self, entry: dict[str, Any]) -> None:
        if "kind" in entry:
            before = entry.pop("before", None)
            self._follow(Change(**entry, before=before and State(*before), now=entry["path"]))
            return
        change = self.changes[entry["id"]]
        if "undone" in entry:
            change.is_undone = True
        elif "left" in entry:
            change.writers.discard(entry["writer"])
            change.left = entry["left"]
        else:
            change.writers.add(entry["writer"])
            change.inode = entry["inode"]

    def _follow(self, change: Change) -> None:
        self.changes[change.id] = change
        change.left = fingerprint(change.before)
        if change.kind in ("made", "copied", "noted"):
            self.latest[change.path] = change
        elif change.kind == "moved":
            self.latest.pop(change.path, None)
            change.moves = self.latest.get(change.other)
            if change.renames_an_old_file:
                self.vacated.add(change.other)
            self._move(change, change.other, change.path)
        else:
            self.vacated.add(change.path)
            self._move(change, change.path, change.other)

    def _move(self, move: Change, source: str, destination: str) -> None:
        is_folder = move.before is not None and move.before.is_folder
        inside = (
            [path for path in self.latest if is_within(path, source)] if is_folder else [source]
        )
        for path in inside:
            if (change := self.latest.pop(path, None)) and destination:
                change.now = destination + path.removeprefix(source)
                change.stays = move.stays and change.kind == "made"
                self.latest[change.now] = change
