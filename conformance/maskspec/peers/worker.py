"""Check one library, in a process of its own: python -m maskspec.peers.worker LIBRARY FOLDER."""

import pickle
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from maskspec import Report, SetupError, check
from maskspec.peers.peer import Peer
from maskspec.peers.survey import Row

_SET_ASIDE = {"attention.empty-rows": {"empty_rows": "any"}}
"""Faults that break many laws at once, and the declaration that shows what else is wrong."""


def rows_of(library: str, peer: Peer) -> Iterator[Row]:
    name = f"{library} {version(library)}"
    convention = dict(peer.convention)
    while True:
        stated = ", ".join(f"{key}={value!r}" for key, value in convention.items()) or "default"
        try:
            options = {"examples": 30, **peer.limits, **convention}
            report = check(peer.adapter, peer.contract, raises=False, **options)
        except SetupError as error:
            yield Row(name, peer.name, stated, "not run", str(error))
            return
        report = replace(report, subject=f"{name} {peer.name}", replay=f"maskspec peers {library}")
        law = next((each.law for each in report.failures if each.law in _SET_ASIDE), None)
        yield _row(name, peer, stated, report, law)
        if law is None:
            return
        convention |= _SET_ASIDE[law]


def _row(library: str, peer: Peer, convention: str, report: Report, law: str | None = None) -> Row:
    if not report.failures:
        verdict = "conforms" if report.status == "pass" else "inconclusive"
        return Row(library, peer.name, convention, verdict, "", report)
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
    if law in peer.unpromised:
        return Row(
            library, peer.name, convention, "differs", f"{detail}; {peer.unpromised[law]}", report
        )
    return Row(library, peer.name, convention, "BROKEN", detail, report)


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
