"""What a run is doing now, for whoever is waiting for it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import monotonic

_QUIET_SECONDS = 5


@dataclass(frozen=True)
class Activity:
    """A call of the subject, or other work that runs its code."""

    doing: str = "loading it"
    size: int = 0
    in_subject: bool = True
    """False while maskspec does its own work."""
    cases_done: int = 0
    cases: int = 0
    subject: str = ""
    location: str = ""


@dataclass
class Lines:
    """Prints a line to standard error for every five seconds."""

    started: float = field(default_factory=monotonic)
    last_shown: float = field(default_factory=monotonic)

    def __call__(self, activity: Activity) -> None:
        if (now := monotonic()) - self.last_shown > _QUIET_SECONDS:
            self.last_shown = now
            print(
                f"after {now - self.started:.0f} s: {activity.doing}", file=sys.stderr, flush=True
            )


supervisor: Callable[[Activity], None] | None = None
"""Is told of each activity, in a process that the command line has started."""
_activity = Activity()
_lines = Lines()


def start(subject: str, location: str) -> None:
    global _activity, _lines
    _activity, _lines = (
        Activity("preparing", in_subject=False, subject=subject, location=location),
        Lines(),
    )


def count(cases_done: int, cases: int) -> None:
    global _activity
    _activity = replace(_activity, cases_done=cases_done, cases=cases)


def announce(doing: str, size: int = 0) -> None:
    _tell(replace(_activity, doing=doing, size=size))


@contextmanager
def running_the_subject(is_running: bool = True) -> Iterator[None]:
    before = _activity.in_subject
    _tell(replace(_activity, in_subject=is_running))
    try:
        yield
    finally:
        _tell(replace(_activity, in_subject=before))


def _tell(activity: Activity) -> None:
    global _activity
    _activity = activity
    (supervisor or _lines)(activity)
