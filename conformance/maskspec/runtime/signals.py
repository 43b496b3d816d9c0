"""The signals that end a process, and holding them off while it cleans up."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

ENDING_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def signals_handled_by(
    handler: Callable[..., Any] | signal.Handlers, only_unhandled: bool = False
) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in ENDING_SIGNALS:
                previous = signal.getsignal(number)
                if previous == signal.SIG_DFL or not (previous is None or only_unhandled):
                    stack.callback(signal.signal, number, previous)
                    signal.signal(number, handler)
        yield


@contextmanager
def ending_signals_raised() -> Iterator[list[int]]:
    """A signal that would end the process at once raises instead. Gives those that came."""
    caught: list[int] = []
    own_process = os.getpid()

    def interrupt(number: int, _: object) -> None:
        if os.getpid() != own_process:  # A fork is ended as it expects to be.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        caught.append(number)
        raise KeyboardInterrupt

    with signals_handled_by(interrupt, only_unhandled=True):
        yield caught
