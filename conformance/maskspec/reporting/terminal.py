"""The terminal: colour and a progress bar, or plain text when it is piped."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from maskspec.reporting.progress import Activity, Lines
from maskspec.reporting.report import Report
from maskspec.reporting.text import printable
from maskspec_spec.errors import SetupError

_STYLES = {
    r"(?m)^PASS\b": "bold green",
    r"(?m)^FAIL  \S+": "bold red",
    r"(?m)^INCONCLUSIVE\b": "bold yellow",
    r"(?m)^  (found|cause|mend) .*": "bold",
    r"(?m)^  (note|not run|not tried|replay) .*": "dim",
    r"(?m)<-$|^ +\^[ ^]*$": "bold red",
}


def show(text: str) -> None:
    """Print to standard output. A closed pipe or a full disk is no verdict on the subject."""
    try:
        print(text, flush=True)
    except OSError as error:
        silence(sys.stdout)
        raise SetupError(f"cannot write to standard output: {error.strerror}") from error


def silence(stream: TextIO) -> None:
    """Else Python would try to flush it again on exit, and change the exit code."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def coloured(report: Report) -> str:
    console, text = Console(soft_wrap=True), Text(str(report))
    for pattern, style in _STYLES.items():
        text.highlight_regex(pattern, style)
    with console.capture() as captured:
        console.print(text, end="")
    return captured.get() if console.is_terminal else text.plain


@contextmanager
def progress_shown(with_bar: bool) -> Iterator[Callable[[Activity], None]]:
    """On standard error."""
    console = Console(stderr=True)
    if not (with_bar and console.is_interactive):
        lines = Lines()
        yield lambda activity: lines(replace(activity, doing=printable(activity.doing)))
        return
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda activity: bar.update(
            task,
            description=printable(activity.doing),
            completed=activity.cases_done,
            total=activity.cases or None,
        )
