"""A child process as a subject: one line of JSON in, one line out."""

import json
import os
import shlex
import signal
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import TimeoutError as TimedOut
from contextlib import suppress
from inspect import Parameter, Signature
from subprocess import PIPE, Popen
from threading import Thread
from typing import Any

from maskspec.foreign import wire
from maskspec.runtime.processes import end_family, marked_environment
from maskspec_spec.contract import Contract
from maskspec_spec.conventions import Options
from maskspec_spec.errors import SetupError, unknown
from maskspec_spec.law import NoEvidence, Raised, Violation

TIMEOUT = 10.0
LONGEST = 258
"""The default `max_length`: a mask of 2050 would be 30 MB of JSON."""
_LONGEST_LINE = 64 * 2**20
_MOST_DEATHS = 20
"""In a row, without an answer between them."""


class Child:
    """Callable as a function of the contract, on lists. Close it to end the process."""

    is_another_process = True
    """Tells `check` that it shares no memory with us, and is told of every convention."""

    def __init__(
        self,
        command: str,
        contract: Contract,
        options: Options,
        takes: Sequence[str],
        timeout: float = TIMEOUT,
    ) -> None:
        offered = [name for name in contract.optional if name not in ("dtype", "device")]
        for name in takes:
            if name not in offered:
                raise unknown("optional input", name, offered or ["(none)"])
        formals = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in contract.required]
        formals += [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in dict.fromkeys(takes)
        ]
        self.__name__, self.__signature__ = command, Signature(formals)
        self._contract, self._options, self._timeout = contract, options, timeout
        self._process: Popen[bytes] | None = None
        self._errors: deque[bytes] = deque(maxlen=2)
        self._deaths = 0
        self._fatal: Violation | None = None
        self._worker = ThreadPoolExecutor(1)
        self._mark, self._environment = marked_environment()
        self._start()

    def _start(self) -> Popen[bytes]:
        try:
            words = shlex.split(self.__name__)
            # In a session of its own, so that whatever it starts can be ended with it.
            process = Popen(
                words or [""],
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                start_new_session=True,
                env=self._environment,
            )
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot start {self.__name__!r}: {error}; check --command") from error
        self._process = process
        self._errors.clear()
        self._draining = Thread(target=self._drain, args=[process.stderr], daemon=True)
        self._draining.start()
        return process

    def _drain(self, errors: Any) -> None:
        with errors:
            self._errors.extend(iter(lambda: errors.read1(4096), b""))

    def close(self) -> int | None:
        """Returns the exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        end_family(process.pid, self._mark)
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
            os.killpg(process.pid, signal.SIGKILL)
        self._draining.join(1)
        with suppress(OSError), process:
            pass
        return process.wait()

    def __call__(self, *required: Any, **optional: Any) -> Any:
        if self._fatal:
            raise NoEvidence(f"it is not called again, since {self._fatal}")
        inputs = dict(zip(self._contract.required, required, strict=True)) | optional
        request = wire.line(self._contract, self._options, inputs)
        exchange = self._worker.submit(_exchange, self._process or self._start(), request)
        try:
            answer = exchange.result(self._timeout)
        except TimedOut:
            raise self._halt(f"gave no answer in {self._timeout:g} s (does it flush?)") from None
        if len(answer) >= _LONGEST_LINE:
            raise self._halt("flooded its output: one line is past the limit of 64 MiB")
        if not answer:
            raise self._death()
        try:
            reply = json.loads(answer)
            self._deaths = 0
            if "error" in reply and (reply["error"] is not None or "result" not in reply):
                raise Raised(f"answered with an error: {str(reply['error'])[:300]}")
            return wire.numbers(reply["result"])
        except (ValueError, TypeError, KeyError, RecursionError):
            wanted = '{"result": ...} or {"error": ...}'
            raise self._halt(f"printed {answer[:80]!r}, not the JSON {wanted}") from None

    def _halt(self, what: str) -> Violation:
        self.close()
        self._fatal = Violation(f"the child {what}")
        return self._fatal

    def _death(self) -> Violation:
        """One case may crash it, so it is started again, and that case can be shrunk."""
        assert self._process is not None
        with suppress(Exception):
            self._process.wait(1)
        code = self.close()
        said = " ".join(b"".join(self._errors).decode(errors="replace").split())[-300:]
        self._deaths += 1
        saying = f", saying: {said}" if said else ""
        death = Raised(f"the child died with exit code {code}{saying}")
        self._fatal = death if self._deaths >= _MOST_DEATHS else None
        return death


def _exchange(process: Popen[bytes], request: str) -> bytes:
    """The next line that is not blank, or nothing if the child is gone."""
    assert process.stdin is not None and process.stdout is not None
    with suppress(OSError):
        process.stdin.write(request.encode() + b"\n")
        process.stdin.flush()
    with suppress(ValueError):
        while (answer := process.stdout.readline(_LONGEST_LINE)).isspace():
            pass
        return answer
    return b""
