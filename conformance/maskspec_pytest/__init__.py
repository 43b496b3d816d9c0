"""pytest options for maskspec. This loads in every pytest run, so it imports nothing heavy."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("maskspec")
    group.addoption("--maskspec-seed", type=int, metavar="N", help="seed for checks and audits")
    group.addoption(
        "--maskspec-examples", type=int, metavar="N", help="random cases for each check"
    )
    group.addoption("--maskspec-seconds", type=float, metavar="S", help="a limit on each run")
    group.addoption(
        "--maskspec-devices",
        type=lambda names: names.split(","),
        metavar="cpu,cuda",
        help="devices for each check; one that is absent fails",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "maskspec: one law of a maskspec check or audit")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """A test may pass, and leave a file that could not be put back."""
    reports = (report for reports in terminalreporter.stats.values() for report in reports)
    lines = [
        f"{report.nodeid.partition('[')[0]}: {note}"
        for report in reports
        if isinstance(report, pytest.TestReport) and report.when == "call"
        for name, note in report.user_properties
        if name == "maskspec"
    ]
    if lines:
        terminalreporter.section("maskspec: files", yellow=True)
        terminalreporter.write_line("\n".join(lines))
