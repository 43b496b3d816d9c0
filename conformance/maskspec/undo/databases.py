"""Telling the recorder of SQLite's files, which it writes in place and from C."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from maskspec.runtime.audit_events import listening
from maskspec.runtime.patching import replaced_everywhere, when_imported
from maskspec.undo.paths import resolved
from maskspec.undo.recorder import Recorder


@contextmanager
def databases_recorded(recorder: Recorder) -> Iterator[None]:
    with ExitStack() as patches:

        def follow_attachments(module: str) -> None:
            sqlite3 = sys.modules[module]
            plain_connect = sqlite3.connect

            def authorize(action: int, name: str | None, *_: object) -> Any:
                if action == sqlite3.SQLITE_ATTACH and name:  # VACUUM INTO attaches too.
                    _before_opening(recorder, name)
                return sqlite3.SQLITE_OK

            @wraps(plain_connect)
            def connect(*args: Any, **kwargs: Any) -> Any:
                connection = plain_connect(*args, **kwargs)
                connection.set_authorizer(authorize)
                return connection

            patches.enter_context(replaced_everywhere([(plain_connect, connect)]))

        opening = {"sqlite3.connect": partial(_before_opening, recorder)}
        with listening(opening), when_imported(["sqlite3"], follow_attachments):
            yield


def _before_opening(recorder: Recorder, database: Any) -> None:
    name = os.fsdecode(database)
    if name.startswith("file:"):
        address = urlsplit(name)
        options = parse_qs(address.query)
        is_written = options.get("mode", ["rwc"])[0].startswith("rw")
        name = unquote(address.path) if is_written and "immutable" not in options else ""
    if name in ("", ":memory:"):
        return
    path = resolved(name)
    recorder.record_finished_writes()
    with recorder.as_one_change():
        if main := recorder.before_write(path, "in place"):
            for suffix in ("-journal", "-wal", "-shm"):
                if side := recorder.before_write(path + suffix, "in place"):
                    side.lasts_while_open = main.change
