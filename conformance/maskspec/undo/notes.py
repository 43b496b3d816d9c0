"""What a report says about files."""

from collections.abc import Collection, Mapping

from maskspec.undo.journal import Journal
from maskspec.undo.paths import shown
from maskspec.undo.restore import Restored

_MOST_NAMES = 8
_NOT_PUT_BACK, _LEFT_OPEN = "not put back", "left open by the script"
_ABANDONED = "an earlier watch did not put its files back"


def needs_attention(note: str) -> bool:
    """Whether it says that a file may not be as it was."""
    return note.startswith((_NOT_PUT_BACK, _LEFT_OPEN, _ABANDONED))


def of_restoring(restored: Restored, working_folder: str) -> list[str]:
    notes = []
    if restored.put_back:
        notes.append(f"put back: {_names(restored.put_back, working_folder)}")
    if restored.removed:
        notes.append(
            f"removed, as the script made them: {_names(restored.removed, working_folder)}"
        )
    if restored.cached:
        notes.append(f"new in a cache, and left there: {_names(restored.cached, working_folder)}")
    if restored.left_open:
        names = _names(restored.left_open, working_folder)
        notes.append(f"{_LEFT_OPEN}, and to be opened anew before use: {names}")
    return notes + [
        f"{_NOT_PUT_BACK}: {shown(path, working_folder)}: {reason}"
        for path, reason in sorted(restored.problems.items())
    ]


def of_scanning(
    unexplained: Mapping[str, str], is_whole: bool, is_unchanged: bool, working_folder: str
) -> list[str]:
    notes = []
    for how in ("changed", "gone", "new"):
        if paths := sorted(shown(p, working_folder) for p, h in unexplained.items() if h == how):
            cause = "by another program, by native code or through a file that was already open"
            notes.append(f"{_NOT_PUT_BACK}: {how}, {cause}: {', '.join(paths)}")
    if not is_whole:
        notes.append("the working folder is too large or unreadable, and only a part was compared")
    elif is_unchanged:
        notes.append("the working folder is as it was, by each file's size, mode and time")
    return notes


def of_an_abandoned(journal: Journal, working_folder: str, hosts: Collection[str]) -> str:
    kept = [
        f"{shown(change.path, working_folder)} is {change.other}"
        for change in journal.changes.values()
        if change.holds_an_old_file
    ]
    kept += [
        f"{shown(change.other, working_folder)} is {shown(change.path, working_folder)}"
        for change in journal.changes.values()
        if change.renames_an_old_file and not change.is_undone
    ]
    more = f", and {len(kept) - _MOST_NAMES} more" if len(kept) > _MOST_NAMES else ""
    old = f"the old {', the old '.join(kept[:_MOST_NAMES])}{more}; " if kept else ""
    unless = f", unless it is still running on {', '.join(hosts)}" if hosts else ""
    return f"{_ABANDONED}{unless}: {old}run `maskspec undo {journal.folder}`, or delete that folder"


def _names(paths: Collection[str], working_folder: str) -> str:
    """Those of the working folder first."""
    names = sorted((shown(path, working_folder) for path in paths), key=lambda n: (n in paths, n))
    more = f", and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
