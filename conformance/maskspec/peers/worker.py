"""Check one library, in a process of its own: python -m maskspec.peers.worker LIBRARY FOLDER."""

import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import wraps
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from maskspec.checking.check import check
from maskspec.peers.peer import Peer
from maskspec.peers.survey import Row
from maskspec.reporting.report import Report
from maskspec_spec.errors import SetupError
from maskspec_spec.law import Refused

_SET_ASIDE = {"attention.empty-rows": {"empty_rows": "any"}}
"""Faults that break many laws at once, and the declaration that shows what else is wrong."""


def _refusing(adapter: Callable[..., object], errors: list[str]) -> Callable[..., object]:
    """An error is the library's refusal or our adapter's fault, and never a wrong result."""

    @wraps(adapter)
    def call(*args: object, **kwargs: object) -> object:
        try:
            return adapter(*args, **kwargs)
        except Exception as error:
            errors.append(f"{type(error).__name__}: {' '.join(str(error).split())[:90]}")
            raise Refused(errors[-1]) from error

    return call


def rows_of(library: str, peer: Peer) -> Iterator[Row]:
    name = f"{library} {version(library)}"
    convention = dict(peer.convention)
    while True:
        stated = ", ".join(f"{key}={value!r}" for key, value in convention.items()) or "default"
        errors: list[str] = []
        options: dict[str, Any] = {"examples": 10, **peer.limits, **convention}
        if peer.contract == "attention":  # Each library that groups heads has a row for that.
            options.setdefault("grouped_heads", False)
        try:
            report = check(_refusing(peer.adapter, errors), peer.contract, raises=False, **options)
        except SetupError as error:
            yield Row(name, peer.name, stated, "not run", str(error))
            return
        report = replace(report, subject=f"{name} {peer.name}", replay=f"maskspec peers {library}")
        law = next((each.law for each in report.failures if each.law in _SET_ASIDE), None)
        verdict, detail = _verdict(peer, report, law, errors)
        yield Row(name, peer.name, stated, verdict, detail, report)
        if law is None:
            return
        convention |= _SET_ASIDE[law]


def _verdict(peer: Peer, report: Report, law: str | None, errors: Sequence[str]) -> tuple[str, str]:
    if not report.cases:
        return "not run", errors[0] if errors else "no case was judged"
    if not report.failures:
        left_out = f"{len(errors)} calls raised, and are not judged: {errors[0]}" if errors else ""
        return "conforms" if report.status == "pass" else "inconclusive", left_out
    laws = [failure.law for failure in report.failures]
    law = law or next((each for each in peer.unpromised if each in laws), laws[0])
    found = report.results[law].counterexample
    assert found is not None
    inputs = [
        f"{n}={text}" for n, text in found.inputs.items() if n not in "qkv" and len(text) < 60
    ]
    smallest = ", ".join(
        [f"length {found.size}", *inputs, *filter(None, [found.details.get("with")])]
    )
    detail = f"{law}: {found.message} ({smallest})"
    if law == "call.returns":  # The adapter may be what gave the result its shape.
        return "not run", detail
    if why := peer.unpromised.get(law, peer.outside_its_docs):
        return "differs", f"{detail}; {why}"
    return "BROKEN", detail


def main(library: str, folder: str) -> None:
    warnings.simplefilter("ignore")
    for number, peer in enumerate(import_module(f"maskspec.peers.of_{library}").peers()):
        # A file for each, so that a crash or a hang later on loses nothing.
        rows = list(rows_of(library, peer))
        partial = Path(folder, "partial")
        partial.write_bytes(pickle.dumps(rows))
        partial.replace(Path(folder, f"{number:03}.rows"))


if __name__ == "__main__":
    main(*sys.argv[1:])
