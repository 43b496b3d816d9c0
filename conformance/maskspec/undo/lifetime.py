"""A journal's life: made before the script starts, and undone once nobody can write any more."""

import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import count
from pathlib import Path
from time import monotonic, sleep
from uuid import uuid4

import psutil

from maskspec.reporting.text import printable
from maskspec.runtime.signals import ending_signals_raised, signals_handled_by
from maskspec.undo import notes
from maskspec.undo.heartbeat import heartbeat, times_of_death
from maskspec.undo.journal import Journal
from maskspec.undo.paths import (
    UNDO_PREFIX,
    is_cached,
    is_ours,
    is_within,
    listing,
    open_for_writing,
    state_of,
)
from maskspec.undo.restore import Restored, restore
from maskspec.undo.scan import Scan, differences, scan
from maskspec_spec.errors import SetupError

_SECONDS_FOR_OTHER_RANKS = 30


@dataclass
class UndoSession:
    journal_folder: str
    working_folder: str
    outputs: list[tuple[int, int]]
    """The device and inode of standard output and error, whose contents are never undone."""
    open_before: set[str]
    """The files that the caller already had open for writing."""
    scratch: str
    """A folder that lasts as long as the journal, and is this session's alone."""
    notes: list[str] = field(default_factory=list)
    """Filled once the files are back."""


@contextmanager
def files_put_back() -> Iterator[UndoSession]:
    """Whoever writes inside must record its changes, and must have stopped by the end."""
    working_folder = os.path.realpath(os.getcwd())
    earlier = [
        notes.of_an_abandoned(journal, working_folder, _other_hosts(journal))
        for journal in _abandoned()
    ]
    for note in earlier:
        print(f"maskspec: {printable(note)}", file=sys.stderr)
    before = scan(working_folder)
    try:
        journal, scratch = _joined()
    except OSError as error:
        raise SetupError(f"the script's changes to files could not be undone: {error}") from error
    session = UndoSession(journal.folder, working_folder, _outputs(), open_for_writing(), scratch)
    is_finished = False
    try:
        with ending_signals_raised() as caught, heartbeat(scratch):
            yield session
        is_finished = True
    finally:
        with signals_handled_by(signal.SIG_IGN):
            restored = _leave(journal, scratch, open_for_writing() - session.open_before)
            session.notes = [*_notes(restored, before, session), *earlier]
        if not is_finished and restored:  # There will be no report to say so.
            with suppress(OSError):
                for note in notes.of_restoring(restored, working_folder):
                    print(f"maskspec: {printable(note)}", file=sys.stderr)
        for number in caught[:1]:
            signal.raise_signal(number)


def undo_abandoned(folder: Path) -> tuple[list[str], bool]:
    """What was put back for a watch that was killed, and whether that is everything."""
    journal = Journal(str(folder.resolve()))
    if not (folder.name.startswith(UNDO_PREFIX) and journal.exists):
        raise SetupError(f"{folder} is not a folder that a watch has left behind")
    if _members(journal):
        raise SetupError(f"the watch that owns {folder} is still running")
    with signals_handled_by(signal.SIG_IGN), journal.locked():
        killed_by = max([os.stat(journal.file).st_mtime_ns, *times_of_death(journal.folder)])
        for change in journal.changes.values():
            # What was being written at the kill may have been written again since, by a real run.
            state = state_of(change.now)
            if change.writers and state and state.is_file and state.modified > killed_by:
                change.writers.clear()
                change.left = "unknown"
        restored = restore(journal)
        _remove_if_spent(journal)
    return notes.of_restoring(restored, os.getcwd()), not restored.problems


def _homes() -> list[str]:
    """The home folder comes first, since a restart may empty the temporary one."""
    folders = [os.path.realpath(each) for each in (os.path.expanduser("~"), tempfile.gettempdir())]
    return [folder for folder in folders if os.access(folder, os.W_OK)]


def _joined() -> tuple[Journal, str]:
    """The ranks of one job write to the same files, so on one machine they share a journal."""
    job = uuid4().hex
    if "MASTER_PORT" in os.environ and "RANK" in os.environ:
        job = f"{socket.gethostname()} {os.environ.get('MASTER_ADDR')} {os.environ['MASTER_PORT']}"
    home = _homes()[0]
    names = (UNDO_PREFIX + sha256(f"{job} {n}".encode()).hexdigest()[:12] for n in count())
    journals = (Journal(os.path.join(home, name)) for name in names)
    journal = next(each for each in journals if not _is_abandoned(each))
    home_before = state_of(home)
    os.makedirs(journal.folder, 0o700, exist_ok=True)
    with journal.locked():
        member = (
            f"member {socket.gethostname()} {os.getpid()} {_started(os.getpid())} {uuid4().hex}"
        )
        os.mkdir(scratch := os.path.join(journal.folder, member))
        if not journal.exists:
            Path(journal.file).touch()
            journal.add("noted", home, before=home_before, listing=listing(home))
    return journal, scratch


def _started(pid: int) -> int:
    return round(psutil.Process(pid).create_time() - psutil.boot_time())


def _members(journal: Journal) -> list[Path]:
    """Those that are alive on this machine."""

    def is_alive(member: Path) -> bool:
        _, host, pid, started, _ = member.name.split(" ")
        with suppress(psutil.Error):
            return host == socket.gethostname() and (
                abs(_started(int(pid)) - int(started)) <= 1
                and psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
            )
        return False

    with suppress(OSError):
        return [member for member in Path(journal.folder).glob("member *") if is_alive(member)]
    return []


def _other_hosts(journal: Journal) -> list[str]:
    """Those that share this home folder. Whether their members are alive cannot be told."""
    hosts = {member.name.split(" ")[1] for member in Path(journal.folder).glob("member *")}
    return sorted(hosts - {socket.gethostname()})


def _is_abandoned(journal: Journal) -> bool:
    return journal.exists and not _members(journal)


def _abandoned() -> list[Journal]:
    found = []
    for folder in (
        each for home in _homes() for each in sorted(Path(home).glob(f"{UNDO_PREFIX}*"))
    ):
        with suppress(OSError):
            if _is_abandoned(journal := Journal(str(folder))):
                with journal.locked():
                    # Its last member may just have left, or a new one may have joined.
                    if _is_abandoned(journal) and len(journal.changes) > 1:
                        found.append(journal)
                    elif not (_members(journal) or _other_hosts(journal)):
                        _remove_if_spent(journal)
    return found


def _leave(journal: Journal, scratch: str, left_open: set[str]) -> Restored | None:
    """The last member to leave undoes the changes. That is the first rank, which reports."""
    if os.environ.get("LOCAL_RANK", os.environ.get("RANK")) == "0":
        _wait_until(lambda: len(_members(journal)) <= 1)
    os.makedirs(journal.folder, 0o700, exist_ok=True)  # Another program may have removed it.
    with journal.locked():
        shutil.rmtree(scratch, ignore_errors=True)
        if not _members(journal):
            restored = restore(journal, left_open)
            _remove_if_spent(journal)
            return restored
    _wait_until(lambda: not journal.exists)
    return None


def _wait_until(is_done: Callable[[], bool]) -> None:
    deadline = monotonic() + _SECONDS_FOR_OTHER_RANKS
    while not is_done() and monotonic() < deadline:
        sleep(0.02)


def _remove_if_spent(journal: Journal) -> None:
    """The folder stays if it holds an old file that could not go back."""
    if any(change.holds_an_old_file for change in journal.changes.values()):
        return
    shutil.rmtree(journal.folder, ignore_errors=True)
    home = next(iter(journal.changes.values()), None)
    if home and home.before and listing(home.path) == home.listing:
        with suppress(OSError):
            os.utime(home.path, ns=(home.before.accessed, home.before.modified))


def _outputs() -> list[tuple[int, int]]:
    found = []
    for descriptor in (1, 2):
        with suppress(OSError):
            status = os.fstat(descriptor)
            found.append((status.st_dev, status.st_ino))
    return found


def _notes(restored: Restored | None, before: Scan, session: UndoSession) -> list[str]:
    if restored is None:
        return ["files are put back by the last rank on this machine to end"]
    folder, after = session.working_folder, scan(session.working_folder)

    def is_expected(path: str, how: str) -> bool:
        state = state_of(path)
        if is_ours(path) or (state and (state.device, state.inode) in session.outputs):
            return True
        is_in_a_cache = path in restored.cached or is_cached(path, folder)
        return how == "new" and (is_in_a_cache or any(is_within(c, path) for c in restored.cached))

    changed = {p: how for p, how in differences(before, after).items() if not is_expected(p, how)}
    named = restored.problems.keys() | restored.second_versions
    unexplained = {path: how for path, how in changed.items() if path not in named}
    is_whole = before.is_whole and after.is_whole
    return [
        *notes.of_restoring(restored, folder),
        *notes.of_scanning(unexplained, is_whole, not changed, folder),
    ]
