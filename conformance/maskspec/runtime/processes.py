"""Ending a process together with all that it has started, detached ones too."""

import os
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic, sleep
from uuid import uuid4

import psutil

_SECONDS_TO_DIE = 10


def marked_environment() -> tuple[str, dict[str, str]]:
    """A new mark, and an environment that holds it. Every descendant of a process inherits that."""
    mark = f"MASKSPEC_STARTED_{uuid4().hex}"
    return mark, {**os.environ, mark: "1"}


def end_family(pid: int, mark: str) -> None:
    """`pid` is a child of ours. Its descendants are known by their parents, or by `mark`."""
    family = []
    with suppress(psutil.Error):
        if (first := psutil.Process(pid)).ppid() == os.getpid():
            family += [first, *first.children(recursive=True)]
    started = psutil.Process().create_time()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.create_time() >= started and mark in process.environ():
                family.append(process)
    end_processes(family)


def end_processes(processes: Sequence[psutil.Process]) -> None:
    """Kill them, and wait until they can write no more. Their parents collect them."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = monotonic() + _SECONDS_TO_DIE
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and monotonic() < deadline:
                sleep(0.005)
