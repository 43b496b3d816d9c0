"""When a killed watch was last alive, which tells its unfinished writes from a later run's."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SECONDS_BETWEEN_BEATS = 0.1
_NAME = "heartbeat"


@contextmanager
def heartbeat(scratch: str) -> Iterator[None]:
    descriptor = os.open(os.path.join(scratch, _NAME), os.O_WRONLY | os.O_CREAT, 0o600)
    is_over = threading.Event()

    def beat() -> None:
        while not is_over.wait(_SECONDS_BETWEEN_BEATS):
            with suppress(OSError):
                os.pwrite(descriptor, b".", 0)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        os.close(descriptor)


def times_of_death(journal_folder: str) -> list[int]:
    """For each member of the journal, in nanoseconds: when it had missed two beats."""
    missed = round(2 * _SECONDS_BETWEEN_BEATS * 1e9)
    return [path.stat().st_mtime_ns + missed for path in Path(journal_folder).glob(f"*/{_NAME}")]
