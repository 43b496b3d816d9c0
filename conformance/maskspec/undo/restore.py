"""Playing a journal backwards, without ever destroying what someone else has written."""

import filecmp
import os
import shutil
import stat
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import psutil

from maskspec.undo.journal import Change, Journal
from maskspec.undo.paths import State, fingerprint, is_ours, is_within, listing, state_of

_CHANGED_BY_ANOTHER = "something else changed it after the script did"


@dataclass
class Restored:
    put_back: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)
    cached: set[str] = field(default_factory=set)
    """New in a cache, and left there."""
    problems: dict[str, str] = field(default_factory=dict)
    """By path, why it is not as it was."""
    second_versions: set[str] = field(default_factory=set)
    remade: set[str] = field(default_factory=set)
    """Folders that were gone, and that something had to go back into."""
    left_open: Collection[str] = ()
    """Opened by the script in this very process, which may still write through them."""
    open_elsewhere: set[str] | None = None


class _NotUndone(Exception):
    """Gives the reason."""


def restore(journal: Journal, left_open: Collection[str] = ()) -> Restored:
    restored = Restored(left_open=left_open)
    for change in reversed([each for each in journal.changes.values() if not each.is_undone]):
        if change.stays and change.path not in restored.remade:
            restored.cached.add(change.now)
            continue
        try:
            _undo(change, restored)
        except (_NotUndone, OSError) as error:
            reason = str(getattr(error, "strerror", None) or error)
            reason = restored.problems.get(change.path, reason)
            if change.kind == "moved":
                restored.problems[change.other] = f"it was moved to {change.path}, and is not back"
            elif os.path.lexists(change.other):
                reason += f"; the old version is {_kept_beside(change, restored)}"
            restored.problems[change.path] = reason
        if not change.holds_an_old_file:
            with suppress(OSError):
                journal.mark_undone(change)
    restored.put_back = set(filter(os.path.lexists, restored.put_back - restored.problems.keys()))
    restored.left_open = {change.now for change in journal.changes.values()} & {*left_open}
    restored.removed = {path for path in restored.removed if not os.path.lexists(path)}
    return restored


def _undo(change: Change, restored: Restored) -> None:
    state = state_of(change.path)
    if change.kind == "made":
        if (
            state
            and state.is_folder
            and change.path in restored.remade
            and not os.listdir(change.path)
        ):
            os.rmdir(change.path)
        elif state and change.is_present:
            _remove(change, state, restored)
    elif change.kind == "set aside":
        if os.path.lexists(change.other):
            _move_back(change.other, change.path, restored)
        elif fingerprint(state) != fingerprint(change.before):
            raise _NotUndone("its old version was removed from where it was kept")
    elif change.kind == "moved":
        _undo_move(change, state, restored)
    elif change.kind == "removed folder":
        if not (state and state.is_folder):
            _remake(change.path, restored)
            restored.put_back.add(change.path)
    elif change.before and change.before.is_folder:
        _restore_folder(change, change.before, state, restored)
    elif change.before:
        _restore_file(change, change.before, state, restored)


def _written_by_others(restored: Restored) -> set[str]:
    """Two writers of one open file cannot be told apart, but the script's have all ended."""
    if restored.open_elsewhere is None:
        own = psutil.Process()
        family = {own, *own.children(recursive=True)}
        others = (each for each in psutil.process_iter(["open_files"]) if each not in family)
        files = (file for process in others for file in process.info["open_files"] or ())
        restored.open_elsewhere = {file.path for file in files if getattr(file, "mode", "r") != "r"}
    return restored.open_elsewhere


def _expect_as_left(change: Change, path: str, restored: Restored) -> None:
    if path in _written_by_others(restored):
        raise _NotUndone("another process has it open for writing")
    if path in restored.problems or not change.is_as_left(state_of(path)):
        raise _NotUndone(_CHANGED_BY_ANOTHER)


def _remove(change: Change, state: State, restored: Restored) -> None:
    if state.is_folder and os.listdir(change.path):
        holds_a_cache = any(is_within(path, change.path) for path in restored.cached)
        # Such as those of a loader's workers, which were ended before they could remove them.
        holds_only_sockets = all(path.is_socket() for path in Path(change.path).iterdir())
        if holds_a_cache or holds_only_sockets or is_ours(change.path):
            return
        if not os.path.lexists(change.now):  # Others know it by the name that it was moved to.
            with suppress(OSError):
                os.rename(change.path, change.now)
        restored.problems[change.now] = "the script made this folder, and others' files are in it"
        return
    if state.is_folder or state.links == 1:  # Else its contents live on under another name.
        _expect_as_left(change, change.path, restored)
    (os.rmdir if state.is_folder else os.unlink)(change.path)
    restored.problems.pop(change.path, None)
    if not is_ours(change.path):
        restored.removed.add(change.now)


def _remake(folder: str, restored: Restored) -> None:
    if not os.path.isdir(folder):
        _remake(os.path.dirname(folder), restored)
        os.mkdir(folder)
        restored.remade.add(folder)


def _move_back(source: str, destination: str, restored: Restored) -> None:
    if os.path.lexists(destination):
        raise _NotUndone("something else is in its place")
    _remake(os.path.dirname(destination), restored)
    os.rename(source, destination)
    restored.put_back.add(destination)


def _undo_move(change: Change, state: State | None, restored: Restored) -> None:
    source, moved = state_of(change.other), change.moves
    if source and change.before and source.inode == change.before.inode:
        return  # The move itself failed.
    is_the_scripts_own = moved is not None and moved.kind == "made"
    if state is None:
        if is_the_scripts_own:
            return
        raise _NotUndone("something else removed it")
    if change.path in restored.remade and state.is_folder:
        restored.remade.add(change.other)
    elif moved and is_the_scripts_own and not moved.is_as_left(state):
        restored.problems[change.path] = _CHANGED_BY_ANOTHER
        return
    if not state.is_folder:
        _expect_as_left(moved or change, change.path, restored)
    _move_back(change.path, change.other, restored)
    if is_the_scripts_own:
        restored.put_back.discard(change.other)


def _restore_folder(change: Change, before: State, state: State | None, restored: Restored) -> None:
    if state is None:  # A native writer has removed it, along with files that are back already.
        _remake(change.path, restored)
    with suppress(OSError):  # A shared folder such as /tmp is not ours to set.
        _restore_attributes(change.path, before, with_times=listing(change.path) == change.listing)


def _restore_file(change: Change, before: State, state: State | None, restored: Restored) -> None:
    copy, path = change.other, change.path
    is_same = fingerprint(state) == fingerprint(before)
    if is_same and copy and before.is_file:
        is_same = filecmp.cmp(copy, path, shallow=False)
    if not is_same:
        _expect_as_left(change, path, restored)
        if copy:
            _remake(os.path.dirname(path), restored)
            if state and state.is_file:
                _restore_attributes(path, before, with_times=False)  # It may be read-only now.
            shutil.copyfile(copy, path, follow_symlinks=False)
        elif state is None and not before.size:
            open(path, "xb").close()
        elif state is None or state.size < before.size:
            raise _NotUndone("it was cut short in a way that could not be seen")
        elif state.size > before.size:
            _restore_attributes(path, before, with_times=False)
            os.truncate(path, before.size)
    if not is_same or (state and state.mode != before.mode):
        restored.put_back.add(path)
    is_detached = bool(copy) and path in restored.left_open
    if is_detached:
        _replace_by_a_new_file(path, copy)
    _restore_attributes(path, before, with_times=is_detached or not is_same)
    if copy:
        os.unlink(copy)


def _replace_by_a_new_file(path: str, contents: str) -> None:
    """Else a handle that is closed later, as HDF5's or SQLite's, would write into the old one."""
    folder = os.path.dirname(path)
    before = os.stat(folder)
    os.unlink(path)
    shutil.copyfile(contents, path)
    with suppress(OSError):
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))


def _restore_attributes(path: str, before: State, with_times: bool) -> None:
    state = state_of(path)
    if state is None or stat.S_IFMT(state.mode) != stat.S_IFMT(before.mode):
        return
    if (state.owner, state.group) != (before.owner, before.group):
        os.chown(path, before.owner, before.group, follow_symlinks=False)
    if state.mode != before.mode and not state.is_link:
        os.chmod(path, stat.S_IMODE(before.mode))
    if with_times and state.modified != before.modified:
        os.utime(path, ns=(before.accessed, before.modified), follow_symlinks=not state.is_link)


def _kept_beside(change: Change, restored: Restored) -> str:
    """Give the old version a name beside its own. If that fails, it stays where it is kept."""
    names = (f"{change.path}.before-watch{number or ''}" for number in count())
    name = next(name for name in names if not os.path.lexists(name))
    try:
        shutil.move(change.other, name)
    except OSError:
        return change.other
    restored.second_versions.add(name)
    with suppress(OSError):
        assert change.before is not None
        _restore_attributes(name, change.before, with_times=True)
    return name
