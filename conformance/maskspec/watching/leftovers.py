"""Ending a script that will not end, and waiting for the threads that it leaves running."""

import sys
import threading
from collections.abc import Collection
from itertools import takewhile
from time import monotonic, sleep
from traceback import walk_stack
from types import CodeType
from typing import Any, NoReturn

from maskspec.core.targets import is_ours
from maskspec.watching.guard import Stop

_SECONDS_FOR_THREADS = 15
_WHERE_THREADS_WAIT = ("threading", "queue", "selectors", "concurrent.futures", "multiprocessing")


def stop_past_its_except(attempt: int, top: CodeType) -> NoReturn:
    """For a script that retries on any exception. Stop is raised again inside its `except`.

    Each attempt tries another of the functions inside `top`, since any of them may hold that loop.
    """

    def stop_at_the_next_line(frame: object, event: str, argument: object) -> Any:
        if event == "line":
            raise Stop
        return stop_at_the_next_line

    inner = takewhile(lambda frame: frame.f_code is not top, (each for each, _ in walk_stack(None)))
    frames = [frame for frame in inner if not is_ours(frame.f_code.co_filename)]
    frames[attempt % len(frames)].f_trace = stop_at_the_next_line
    sys.settrace(lambda *_: None)
    raise Stop


def busy_threads(older: Collection[threading.Thread]) -> list[str]:
    """Wait for newer threads, such as a save in the background. Names those still running."""

    def is_busy(thread: threading.Thread) -> bool:
        frame = sys._current_frames().get(thread.ident or 0)
        module = frame.f_globals.get("__name__", "") if frame else "threading"
        return thread not in older and not module.startswith(_WHERE_THREADS_WAIT)

    deadline, quiet_looks = monotonic() + _SECONDS_FOR_THREADS, 0
    while set(threading.enumerate()) - set(older) and quiet_looks < 3 and monotonic() < deadline:
        quiet_looks = 0 if any(map(is_busy, threading.enumerate())) else quiet_looks + 1
        sleep(0.02)
    return [thread.name for thread in threading.enumerate() if is_busy(thread)]
