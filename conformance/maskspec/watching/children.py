"""Watching the Python processes that a script starts: spawned ranks, loader workers and helpers.

Each is guarded as the script is. One that trains judges its own steps, and leaves the judgement in
the scratch folder, where the first process collects it.
"""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from time import monotonic
from typing import Any

import psutil

from maskspec.runtime.patching import when_imported
from maskspec.runtime.processes import end_processes
from maskspec.undo.session import UndoSession
from maskspec.watching.guard import Guard
from maskspec.watching.options import WatchOptions

_VARIABLE = "MASKSPEC_WATCH"
_SECONDS_FOR_SIBLINGS = 30
_WAKE_UP = getattr(signal, "SIGURG", None)
"""A signal that scripts do not use, and that is ignored by default."""

until_exit = ExitStack()
"""Is never closed, so what it holds covers `atexit` handlers too."""
ctypes.pythonapi.Py_IncRef(ctypes.py_object(until_exit))  # Nor collected, as Python shuts down.


class Family:
    """The processes of one watched script, as each of them sees the others."""

    def __init__(self, scratch: str, first_process: int) -> None:
        self._folder, self._first_process = Path(scratch), first_process

    @property
    def is_first_process(self) -> bool:
        return os.getpid() == self._first_process

    @property
    def is_watched(self) -> bool:
        """False once the watch is over, which a loader's persistent workers outlive."""
        return self._folder.exists()

    def options(self) -> WatchOptions:
        options: WatchOptions = pickle.loads((self._folder / "options").read_bytes())
        return options

    def note_training(self) -> None:
        (self._folder / f"training {os.getpid()}").touch()

    def hand_in(self, judgement: object) -> None:
        """None from a rank whose judgement another rank hands in."""
        partial = self._folder / f"partial {os.getpid()}"
        partial.write_bytes(pickle.dumps(judgement))
        partial.rename(self._folder / f"judged {os.getpid()}")
        if _WAKE_UP and judgement is not None:
            with suppress(OSError):
                os.kill(self._first_process, _WAKE_UP)

    def judgements(self) -> list[Any]:
        paths = sorted(self._folder.glob("judged *"), key=_process_id)
        return [found for path in paths if (found := pickle.loads(path.read_bytes())) is not None]

    def still_training(self) -> set[int]:
        began, judged = (self._folder.glob(f"{word} *") for word in ("training", "judged"))
        return set(map(_process_id, began)) - set(map(_process_id, judged))

    def wait_for_the_rest(self) -> None:
        """One child has been judged. The others may be a little behind."""
        children = [each for each in multiprocessing.active_children() if not each.daemon]
        deadline = monotonic() + _SECONDS_FOR_SIBLINGS
        for child in children:
            wait([child.sentinel], max(deadline - monotonic(), 0))

    @contextmanager
    def started(
        self, files: UndoSession, options: WatchOptions, on_judged: Callable[[], None]
    ) -> Iterator[None]:
        """Let new processes join. `on_judged` interrupts a script that only waits for them."""
        (self._folder / "setup").write_bytes(pickle.dumps((files, os.getpid())))
        try:
            pickled = pickle.dumps(options)
        except Exception:  # A child then looks for a tokenizer among its own variables.
            pickled = pickle.dumps(replace(options, tokenizer=None))
        (self._folder / "options").write_bytes(pickled)
        startup = str(Path(__file__).with_name("startup"))
        path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
        older = multiprocessing.active_children()
        with ExitStack() as stack:
            for name, value in {_VARIABLE: str(self._folder), "PYTHONPATH": path}.items():
                stack.callback(_set_variable, name, os.environ.get(name))
                _set_variable(name, value)
            if _WAKE_UP and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, _WAKE_UP, signal.getsignal(_WAKE_UP))
                signal.signal(_WAKE_UP, lambda *_: on_judged())
            stack.callback(self._end_trainers, older)
            yield

    def _end_trainers(self, older: list[Any]) -> None:
        """With those that may yet start to train. A loader's workers are daemons, and go on."""
        if self.is_first_process:
            children = (c for c in multiprocessing.active_children() if c not in older)
            ending = self.still_training() | {child.pid for child in children if not child.daemon}
            descendants = psutil.Process().children(recursive=True) if ending else []
            end_processes([process for process in descendants if process.pid in ending])


def _process_id(path: Path) -> int:
    return int(path.name.partition(" ")[2])


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def join_the_watch() -> None:
    """In a new interpreter. torch is left alone until the program itself imports it."""
    try:
        files, first_process = pickle.loads(Path(os.environ[_VARIABLE], "setup").read_bytes())
    except (KeyError, OSError):  # The watch is over.
        return
    sys.dont_write_bytecode = True
    guard = Guard(files)
    until_exit.enter_context(guard.installed())

    def intercept(_: str) -> None:
        from maskspec.watching.session import WatchedRun

        run = WatchedRun(guard, Family(files.scratch, first_process))
        until_exit.enter_context(run.interception.installed())

    until_exit.enter_context(when_imported(["torch"], intercept))
