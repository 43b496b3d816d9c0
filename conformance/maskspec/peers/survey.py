"""Check every library that is installed, and lay the results out as one table."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from maskspec.reporting.page import as_html
from maskspec.reporting.report import FORMAT_VERSION, Report
from maskspec.reporting.text import printable
from maskspec_spec.errors import unknown

LIBRARIES = ("torch", "transformers", "trl", "attn_gym", "jax", "flax", "keras", "onnxruntime")
_SECONDS_EACH, _SECONDS_IN_ALL = 300, 600
_HEADINGS = ("library", "function", "convention", "verdict", "smallest deviation")
_LEGEND = (
    "conforms: every law holds under the convention shown. "
    "differs: a law fails where the library promises nothing. "
    "BROKEN: a law fails on input that its docs admit."
)


@dataclass(frozen=True)
class Row:
    library: str
    function: str
    convention: str
    verdict: str
    detail: str
    report: Report | None = None


def survey(libraries: Sequence[str] = ()) -> list[Row]:
    for library in libraries:
        if library not in LIBRARIES:
            raise unknown("library", library, LIBRARIES)
    deadline = monotonic() + _SECONDS_IN_ALL
    with ThreadPoolExecutor(max(2, min(os.cpu_count() or 1, len(LIBRARIES)))) as pool:
        found = pool.map(lambda name: _library_rows(name, deadline), libraries or LIBRARIES)
        return [row for rows in found for row in rows]


def _library_rows(library: str, deadline: float) -> list[Row]:
    """In its own process, so that one library's crash or hang does not stop the rest."""
    if not find_spec(library):
        return [Row(library, "", "", "not installed", "")]
    with TemporaryDirectory() as folder:
        environment = {"KERAS_BACKEND": "torch", "KERAS_HOME": folder, "OMP_NUM_THREADS": "1"}
        try:
            done = subprocess.run(
                [sys.executable, "-m", "maskspec.peers.worker", library, folder],
                capture_output=True,
                env=os.environ | environment,
                timeout=max(min(_SECONDS_EACH, deadline - monotonic()), 0.1),
                check=False,
            )
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            trouble = f"exit code {done.returncode}: {said[:300]}" if done.returncode else ""
        except subprocess.TimeoutExpired:
            trouble = f"out of time: run `maskspec peers {library}` alone"
        parts = sorted(Path(folder).glob("*.rows"))
        rows = [row for part in parts for row in pickle.loads(part.read_bytes())]
    if trouble:
        rows.append(Row(library, "the rest" if rows else "", "", "not run", trouble))
    return rows


def as_table(rows: Sequence[Row], markdown: bool) -> str:
    cells = map(attrgetter("library", "function", "convention", "verdict", "detail"), rows)
    table = [[printable(cell) for cell in line] for line in (_HEADINGS, *cells)]
    if markdown:
        lines = ["| " + " | ".join(c.replace("|", r"\|") for c in line) + " |" for line in table]
        lines.insert(1, "|---" * len(_HEADINGS) + "|")
    else:
        widths = [max(len(line[column]) for line in table) + 2 for column in range(3)]
        lines = []
        for line in table:
            lines.append("".join(map(str.ljust, line, widths)) + line[3])
            if line[4] and line is not table[0]:
                lines.append(f"    {line[4]}")
    return "\n".join([*lines, "", _LEGEND])


def as_json(rows: Sequence[Row]) -> str:
    return json.dumps({"version": FORMAT_VERSION, "peers": [asdict(r) for r in rows]}, indent=2)


def as_page(rows: Sequence[Row]) -> str:
    return as_html([row.report for row in rows if row.report is not None])
