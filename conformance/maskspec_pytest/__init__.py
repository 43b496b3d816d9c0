"""pytest options for maskspec. This loads in every pytest run, so it imports nothing heavy."""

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
