"""The report that every verb returns."""

import json
from dataclasses import asdict

from maskspec.reporting.page import as_html
from maskspec.reporting.results import (
    Counterexample,
    LawResult,
    LawStatus,
    Picture,
    Reach,
    RunResult,
    Scored,
    Status,
)
from maskspec.reporting.text import as_text

__all__ = [
    "FORMAT_VERSION",
    "ConformanceError",
    "Counterexample",
    "LawResult",
    "LawStatus",
    "Picture",
    "Reach",
    "Report",
    "Scored",
    "Status",
]

FORMAT_VERSION = 1


class Report(RunResult):
    """What a run found. It is true only for a pass, and prints as the command line does."""

    def __str__(self) -> str:
        return as_text(self)

    def __repr__(self) -> str:
        return f"<Report {self.status}: {self.subject!r} as {self.contract}>"

    def __bool__(self) -> bool:
        return self.status == "pass"

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=2, allow_nan=False)

    def to_html(self) -> str:
        return as_html([self])


class ConformanceError(AssertionError):
    """The verdict was not "pass"."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
