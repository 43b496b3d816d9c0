"""Making sure, before each change to a file, that it can be undone."""

import os
import shutil
import stat
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal, NoReturn
from uuid import uuid4

from maskspec.undo.journal import Change, Journal
from maskspec.undo.paths import (
    UNDO_PREFIX,
    State,
    is_cached,
    is_ours,
    listing,
    open_for_writing,
    shown,
    state_of,
)

LARGEST_COPY = 4 * 2**30

Write = Literal["replace", "append", "in place"]


@dataclass(eq=False)
class Writing:
    """A change that this process has begun, and whose result it has yet to record."""

    change: Change
    thread: threading.Thread | None
    """The thread that is about to make the change. None once it has."""
    id: str = field(default_factory=lambda: uuid4().hex)
    lasts_while_open: Change | None = None
    """For a database's side file, the database."""


class Recorder:
    """Its methods take resolved paths. `refuse` is given the reason if a change must not happen."""

    def __init__(
        self,
        journal: Journal,
        working_folder: str,
        outputs: Collection[tuple[int, int]],
        open_before: Collection[str],
        refuse: Callable[[str], NoReturn],
    ) -> None:
        self._open_before = open_before
        self.journal, self._working_folder, self._refuse = journal, working_folder, refuse
        self._outputs = outputs
        """The device and inode of standard output and error, whose contents are never undone."""
        self._writings: dict[int, set[Writing]] = {}
        self._busy_threads: list[threading.Thread] = []

    @property
    def _unfinished(self) -> set[Writing]:
        """By process, since a fork cannot tell when its parent has finished."""
        return self._writings.setdefault(os.getpid(), set())

    def before_write(self, path: str, how: Write) -> Writing | None:
        with self._changing(path) as is_undone:
            state = state_of(path)
            if not is_undone or (state and not (state.is_file and os.access(path, os.W_OK))):
                return None
            if state and (state.device, state.inode) in self._outputs:
                return None
            # A copy would drop this process's locks on it, and an undo would betray that handle.
            if how == "in place" and path in self._open_before:
                return None
            return self._begin(self._protected(path, state, how))

    def before_renaming_over(self, path: str) -> None:
        """By native code, which a link or a read-only file does not stop."""
        with self._changing(path) as is_undone:
            state = state_of(path)
            if not is_undone or state is None or state.is_folder:
                return
            if not state.is_link:
                self._begin(self._protected(path, state, "replace"))
                return
            target = os.readlink(path)
            if self._set_aside(path, state):
                self._begin(self._made(path))
                os.symlink(target, path)

    def before_append(self, earlier: Change, inode: int) -> Writing | None:
        """Of one write to a file that is held open, while others may be adding to it too."""
        with self._changing() as is_undone:
            state = state_of(earlier.now)
            if not (is_undone and state and state.inode == inode):
                return None
            current = self._current(earlier.now, state)
            return self._begin(current or self._noted(earlier.now, state))

    def before_lasting_writes(self, path: str) -> None:
        """To a file that is not held open between them, so that no end can be seen."""
        if writing := self.before_write(path, "in place"):
            self._unfinished.discard(writing)

    def before_making(self, path: str) -> None:
        """Of a folder, a link or a file that must not exist yet."""
        with self._changing(path) as is_undone:
            if is_undone and not state_of(path):
                self._begin(self._made(path))

    def before_attributes(self, path: str) -> None:
        with self._changing(path) as is_undone:
            state = state_of(path)
            if is_undone and state and (state.device, state.inode) not in self._outputs:
                current = self._current(path, state)
                is_covered = current and (state.is_folder or _covers(current, state, "append"))
                self._begin(current if current and is_covered else self._noted(path, state))

    def before_removal(self, path: str, of_folder: bool) -> None:
        self._keep_our_folders(path)
        with self._changing(path) as is_undone:
            if is_undone and (state := state_of(path)) and state.is_folder == of_folder:
                self._give_up(path, state, leave_empty_file=True)

    def before_move(self, source: str, destination: str) -> None:
        self._keep_our_folders(source)
        with self._changing(source, destination) as is_undone:
            state, replaced = state_of(source), state_of(destination)
            if not (is_undone and state and _can_move(source, state, destination, replaced)):
                return
            if replaced:
                self._give_up(destination, replaced, leave_empty_file=False)
            self._note_folder_of(source)
            self._note_folder_of(destination)
            current = self._current(source, state)
            if current is None and source in self.journal.latest:
                self._noted(source, state)  # Someone else has changed it, so it is not ours.
            stays = current is not None and current.kind == "made" and self._stays(destination)
            self.journal.add("moved", destination, other=source, before=state, stays=stays)

    def found_new(self, path: str) -> None:
        """A native writer has made this path, under a name that could not be known before."""
        with self._changing(path) as is_undone:
            if is_undone:
                self._begin(self._made(path))

    def record_finished_writes(self) -> None:
        """Record how the script has left each file, to tell later if someone else changes it."""
        here = threading.current_thread()
        for each in list(self._unfinished):
            is_past = each.thread is here and here not in self._busy_threads
            if is_past or (each.thread and not each.thread.is_alive()):
                each.thread = None
        begun = [each for each in list(self._unfinished) if each.thread is None]
        if not begun or not self.journal.exists:
            return
        with suppress(OSError), self.journal.locked():
            paths = {each: (each.lasts_while_open or each.change).now for each in begun}
            still_open = open_for_writing() if any(map(os.path.isfile, paths.values())) else ()
            for each in begun:
                if paths[each] not in still_open:
                    self.finish(each)
                elif each.change.inode is None and (state := state_of(each.change.now)):
                    self.journal.start_writing(each.change, each.id, state.inode)

    @contextmanager
    def as_one_change(self) -> Iterator[None]:
        """Inside, a file that is not open is no sign that this thread is done with it."""
        here = threading.current_thread()
        self._busy_threads.append(here)
        try:
            yield
        finally:
            self._busy_threads.remove(here)

    def take_over(self, device: int, inode: int) -> Writing | None:
        """The writing that this thread has just begun. The caller will `finish` or `hand_back`."""
        here = threading.current_thread()
        for each in list(self._unfinished):
            state = state_of(each.change.now) if each.thread is here else None
            if state and (state.device, state.inode) == (device, inode):
                self._unfinished.discard(each)
                with suppress(OSError), self.journal.locked():
                    self.journal.start_writing(each.change, each.id, inode)
                return each
        return None

    def hand_back(self, writing: Writing) -> None:
        writing.thread = None
        self._unfinished.add(writing)

    def finish(self, writing: Writing) -> None:
        self._unfinished.discard(writing)
        if self.journal.exists:
            with suppress(OSError), self.journal.locked():
                state = state_of(writing.change.now)
                self.journal.finish_writing(writing.change, writing.id, state)

    @contextmanager
    def _changing(self, *paths: str) -> Iterator[bool]:
        """Gives whether a change of these paths is one to undo."""
        if not (self.journal.exists and all(map(self._may_touch, paths))):
            yield False
            return
        try:
            with self.journal.locked():
                self.record_finished_writes()
                yield self.journal.exists
        except OSError as error:
            name = shown(paths[-1], self._working_folder) if paths else "a file"
            self._refuse(f"before it changed {name}, which could not have been undone: {error}")

    def _keep_our_folders(self, path: str) -> None:
        """Where a mount or the home folder is the output folder, a script may try to empty it."""
        is_a_store = UNDO_PREFIX in os.path.basename(path) + os.path.basename(os.path.dirname(path))
        if is_a_store and self.journal.exists and not self.journal.is_locked_by_this_thread:
            self._refuse(f"before it removed {path}, where its old files are kept")

    def _may_touch(self, path: str) -> bool:
        if is_ours(path) or path.startswith(("/proc/", "/sys/")):
            return False
        if (state := state_of(path)) is None:
            return os.path.isdir(os.path.dirname(path))
        return state.is_file or state.is_folder or state.is_link

    def _protected(self, path: str, state: State | None, how: Write) -> Change:
        if state is None:
            return self._made(path)
        if (current := self._current(path, state)) and _covers(current, state, how):
            return current
        # An empty file stays where it is, since it is often a lock that others hold.
        if how == "append" or not state.size:
            return self._noted(path, state)
        if how == "replace" and state.links == 1 and self._set_aside(path, state):
            return self._empty_file(path, state)
        return self._copied(path, state)

    def _give_up(self, path: str, state: State, leave_empty_file: bool) -> None:
        """Before a path is removed, or something is moved over it."""
        current = self._current(path, state)
        self._note_folder_of(path)
        if state.is_folder and os.listdir(path):
            return  # The call will fail.
        if current and current.kind == "made":
            if leave_empty_file:
                self._begin(current)
        elif state.is_folder:
            if current is None:
                self._noted(path, state)
            self.journal.add("removed folder", path, before=state)
        elif not self._set_aside(path, state):
            self._begin(self._copied(path, state))
        elif leave_empty_file:  # The call itself cannot be skipped, and needs something to remove.
            self._begin(self._empty_file(path, state))

    def _current(self, path: str, state: State | None) -> Change | None:
        change = self.journal.latest.get(path)
        return change if change and change.is_as_left(state) else None

    def _begin(self, change: Change) -> Writing:
        waiting = (w for w in list(self._unfinished) if w.change is change and w.thread is None)
        writing = next(waiting, None) or Writing(change, None)
        writing.thread = threading.current_thread()
        self.journal.start_writing(change, writing.id)
        self._unfinished.add(writing)
        return writing

    def _made(self, path: str) -> Change:
        latest = self.journal.latest.get(path)
        if latest and latest.kind == "made" and latest.writers and latest.inode is None:
            return latest  # Another rank is about to make it too.
        self._note_folder_of(path)
        return self.journal.add("made", path, stays=self._stays(path))

    def _stays(self, path: str) -> bool:
        return path not in self.journal.vacated and is_cached(path, self._working_folder)

    def _noted(self, path: str, state: State) -> Change:
        names = listing(path) if state.is_folder else ""
        return self.journal.add("noted", path, before=state, listing=names)

    def _note_folder_of(self, path: str) -> None:
        """A folder's time changes with its entries."""
        folder = os.path.dirname(path)
        if folder not in self.journal.latest and (state := state_of(folder)):
            self._noted(folder, state)

    def _empty_file(self, path: str, like: State) -> Change:
        writing = self._begin(self._made(path))
        blank = os.path.join(self._store_beside(path), uuid4().hex)
        Path(blank).touch()
        os.chmod(blank, stat.S_IMODE(like.mode))
        os.rename(blank, path)
        writing.thread = None
        return writing.change

    def _set_aside(self, path: str, state: State) -> bool:
        """False if it cannot be renamed, as when the file is itself a mount point."""
        self._note_folder_of(path)
        try:
            kept = _new_name(self._store_beside(path), path)
        except OSError:
            return False
        self.journal.add("set aside", path, other=kept, before=state)
        with suppress(OSError):
            os.rename(path, kept)
        return os.path.lexists(kept)

    def _copied(self, path: str, state: State) -> Change:
        if state.size > LARGEST_COPY:
            raise OSError(
                f"a write in place needs a copy, and the limit is {LARGEST_COPY / 2**30:g} GiB. "
                "If the script only reads it, open it read-only"
            )
        kept = _new_name(self.journal.folder, path)
        try:
            shutil.copyfile(path, kept, follow_symlinks=False)
            return self.journal.add("copied", path, other=kept, before=state)
        except BaseException:
            Path(kept).unlink(missing_ok=True)
            raise

    def _store_beside(self, path: str) -> str:
        """A folder of ours that `path` can be renamed into, as far as can be from the script."""
        folders = _up_to_the_mount(os.path.dirname(path))
        if folders[-1] == _up_to_the_mount(self.journal.folder)[-1]:
            return self.journal.folder
        highest = next((f for f in reversed(folders) if os.access(f, os.W_OK)), folders[0])
        store = os.path.join(highest, os.path.basename(self.journal.folder))
        if not os.path.isdir(store):
            self._note_folder_of(store)
            self.journal.start_writing(self.journal.add("made", store), "any process")
            os.mkdir(store, 0o700)
        return store


def _covers(change: Change, state: State, how: Write) -> bool:
    """Whether undoing this earlier change will undo a further write as well."""
    if change.kind == "noted":
        return how == "append" or (change.before is not None and not change.before.size)
    return change.kind == "copied" or state.links == 1  # A new link may lead to an old file.


def _can_move(source: str, state: State, destination: str, replaced: State | None) -> bool:
    folders = [os.stat(os.path.dirname(path)) for path in (source, destination)]
    if folders[0].st_dev != folders[1].st_dev or destination.startswith(source + os.sep):
        return False
    if replaced is None:
        return True
    if replaced.is_folder != state.is_folder or replaced.inode == state.inode:
        return False
    return not (replaced.is_folder and os.listdir(destination))


@cache
def _up_to_the_mount(folder: str) -> tuple[str, ...]:
    """A folder, and those above it on the same file system."""
    if os.path.ismount(folder):
        return (folder,)
    return (folder, *_up_to_the_mount(os.path.dirname(folder)))


def _new_name(store: str, path: str) -> str:
    return os.path.join(store, f"{uuid4().hex[:12]}-{os.path.basename(path)[-50:]}")
