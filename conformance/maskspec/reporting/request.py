"""What was asked of `check` or `audit`, and the report that answers it."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic

from maskspec import targets
from maskspec.reporting.report import ConformanceError, Report
from maskspec.reporting.verdict import Tally, selected_laws, verdict
from maskspec_spec.errors import SetupError, check_count

_FLAGS = {"laws": "law", "dtypes": "dtype", "devices": "device", "layouts": "layout"}


@dataclass
class Request:
    """Making one checks the arguments that `check` and `audit` share."""

    fn: object
    contract: str
    raises: bool
    seed: int
    seconds: float | None
    law_ids: Iterable[str] | None
    accept: Mapping[str, str] | None
    started: float = field(default_factory=monotonic)

    def __post_init__(self) -> None:
        if not isinstance(self.law_ids, str | None):
            self.law_ids = list(self.law_ids)
        self.laws = selected_laws(self.contract, self.law_ids, self.accept)
        self.name = targets.name_of(self.fn)
        check_count("seed", self.seed)
        self.seed = int(self.seed)
        if self.seconds is not None and not (
            isinstance(self.seconds, int | float) and self.seconds > 0
        ):
            raise SetupError(f"seconds must be a positive number, not {self.seconds!r}")

    def accepts(self, law_id: str) -> bool:
        return law_id in (self.accept or {})

    def answer(
        self,
        tallies: Iterable[Tally],
        *,
        declared: Mapping[str, object],
        command: Sequence[str] | None,
        call: str,
        cases: int,
        sizes: list[int],
        notes: list[str],
    ) -> Report:
        """`command` starts the replay line, or `call` does if no command can name the subject."""
        __tracebackhide__ = True
        status, results = verdict(tallies, self.accept)
        stated = {name: value for name, value in declared.items() if value is not None}
        effort = {"seconds": self.seconds, "laws": self.law_ids, "accept": self.accept}
        again = (
            stated | {name: value for name, value in effort.items() if value} | {"seed": self.seed}
        )
        keywords = ", ".join(f"{name}={value!r}" for name, value in again.items())
        report = Report(
            status=status,
            subject=self.name,
            location=targets.location_of(self.fn),
            contract=self.contract,
            results=results,
            seed=self.seed,
            options={name: repr(value) for name, value in stated.items()},
            cases=cases,
            sizes=sizes,
            seconds=monotonic() - self.started,
            replay=_command_line(command, again) if command else f"maskspec.{call}, {keywords})",
            notes=notes,
        )
        if self.raises and status != "pass":
            raise ConformanceError(report)
        return report


def _command_line(words: Sequence[str], options: Mapping[str, object]) -> str:
    """Lists and mappings repeat their flag."""
    line = ["maskspec", *words]
    for name, value in options.items():
        flag = "--" + _FLAGS.get(name, name).replace("_", "-")
        if isinstance(value, Mapping):
            value = [f"{key}={text}" for key, text in value.items()]
        for each in value if isinstance(value, list | tuple) else [value]:
            line += [f"{flag}={each}"] if str(each).startswith("-") else [flag, str(each)]
    return shlex.join(line)
