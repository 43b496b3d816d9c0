"""How a new interpreter joins the watch of the script that started it."""

import os
import pickle
import sys
from pathlib import Path

from maskspec.runtime.patching import when_imported
from maskspec.watching.children import FOLDER_VARIABLE, Family, until_exit
from maskspec.watching.guard import Guard


def join_the_watch() -> None:
    """torch is left alone until the program itself imports it."""
    try:
        files, first_process = pickle.loads(Path(os.environ[FOLDER_VARIABLE], "setup").read_bytes())
    except (KeyError, OSError):  # The watch is over.
        return
    sys.dont_write_bytecode = True
    guard, family = Guard(files), Family(files.scratch, first_process)
    until_exit.enter_context(guard.installed())
    until_exit.enter_context(family.passing_the_watch_on())

    def intercept(_: str) -> None:
        from maskspec.watching.session import WatchedRun

        run = WatchedRun(guard, family)
        until_exit.enter_context(run.interception.installed())

    until_exit.enter_context(when_imported(["torch"], intercept))
