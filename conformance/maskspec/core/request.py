"""What was asked of `check` or `audit`, and the report that answers it."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from inspect import isfunction
from threading import RLock
from time import monotonic
from typing import Any, ParamSpec, get_args

from maskspec.core import targets
from maskspec.core.findings import Finding, Proof
from maskspec.core.keywords import Mode
from maskspec.core.verdict import verdict
from maskspec.reporting import progress
from maskspec.reporting.report import ConformanceError, Counterexample, Report
from maskspec_spec.errors import SetupError, check_count, unknown
from maskspec_spec.law import Law
from maskspec_spec.laws import laws_of

P = ParamSpec("P")

MODES = get_args(Mode)
SECONDS = 3600
"""The default limit. It is there to end a run that would never finish, not to plan one."""
_FLAGS = {
    "laws": "law",
    "dtypes": "dtype",
    "devices": "device",
    "layouts": "layout",
    "modes": "mode",
}


_running = RLock()


def one_at_a_time(verb: Callable[P, Report]) -> Callable[P, Report]:
    """A run seeds the process's random generators and hooks into torch, so others must wait."""

    @wraps(verb)
    def waiting(*args: P.args, **kwargs: P.kwargs) -> Report:
        __tracebackhide__ = True
        with _running:
            return verb(*args, **kwargs)

    return waiting


def selected_laws(
    contract: str, laws: Iterable[str] | None, accept: Mapping[str, str] | None
) -> list[Law[Any]]:
    known = {law.id: law for law in laws_of(contract)}
    if isinstance(laws, str) or not isinstance(accept, Mapping | None):
        raise SetupError("write laws=[id, ...] and accept={id: reason}")
    wanted = list(known if laws is None else laws)
    # A training script's waiver may be for one loss term, as in "train.target@train.py:12".
    waived = [
        key.partition("@")[0] if contract == "train" else key for key in map(str, accept or {})
    ]
    for law_id in (*wanted, *waived):
        if law_id not in known:
            raise unknown(f"{contract} law", law_id, known)
    for law_id, reason in (accept or {}).items():
        if not isinstance(reason, str) or not reason.strip():
            raise SetupError(f"give a reason for accepting {law_id}")
    return [law for law in known.values() if law.id in wanted]


@dataclass
class Request:
    """Making one checks the arguments that `check` and `audit` share."""

    fn: Any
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
        progress.start(self.name, targets.location_of(self.fn))
        check_count("seed", self.seed)
        self.seed = int(self.seed)
        if self.seconds is not None and not (
            isinstance(self.seconds, int | float) and self.seconds > 0
        ):
            raise SetupError(f"seconds must be a positive number, not {self.seconds!r}")

    def failures(self, findings: Iterable[Finding]) -> list[tuple[Law[Any], Finding]]:
        """Each law that failed, the most telling first, and waived ones last."""
        failed = {each.law: each for each in findings if each.status == "failed"}
        broken = [(law, failed[law.id]) for law in laws_of(self.contract) if law.id in failed]
        return sorted(broken, key=lambda pair: pair[0].id in (self.accept or {}))

    def tick(self, doing: str, size: int = 0) -> None:
        """Before each piece of work: raise TimeoutError past the limit, and show progress."""
        limit = self.seconds or SECONDS
        if monotonic() - self.started > limit:
            raise TimeoutError(f"it reached the limit of {limit:g} s before {doing}: raise seconds")
        progress.announce(doing, size)

    def answer(
        self,
        findings: Sequence[Finding],
        counterexamples: Mapping[str, Counterexample],
        *,
        declared: Mapping[str, object],
        command: Sequence[str] | None,
        call: str,
        cases: int,
        sizes: list[int],
        notes: list[str],
        proofs: Sequence[Proof] = (),
        after_options: Sequence[str] = (),
        waivers: Mapping[str, str] | None = None,
        **more: Any,
    ) -> Report:
        """`command` starts the replay line, or `call` does if no command can name the subject.

        `waivers` stand in for `accept`, by law. `more` are further fields of the report.
        """
        __tracebackhide__ = True
        shown = {law.id for law in self.laws} | counterexamples.keys()
        laws = [law for law in laws_of(self.contract) if law.id in shown]
        accept = self.accept if waivers is None else waivers
        status, results = verdict(laws, findings, proofs, list(self.law_ids or ()), accept)
        for law_id, found in counterexamples.items():
            reason = found.message if results[law_id].status == "failed" else results[law_id].reason
            results[law_id] = replace(results[law_id], reason=reason, counterexample=found)
        stated = {name: value for name, value in declared.items() if value is not None}
        effort = {"seconds": self.seconds, "laws": self.law_ids, "accept": self.accept}
        again = (
            stated | {name: value for name, value in effort.items() if value} | {"seed": self.seed}
        )
        keywords = ", ".join(f"{name}={_written(value)}" for name, value in again.items())
        report = Report(
            status=status,
            subject=self.name,
            location=targets.location_of(self.fn),
            contract=self.contract,
            results=results,
            seed=self.seed,
            options={name: _written(value) for name, value in stated.items()},
            cases=cases,
            sizes=sizes,
            seconds=monotonic() - self.started,
            replay=_command_line(command, again, after_options)
            if command
            else f"maskspec.{call}, {keywords})",
            notes=notes if self.laws else ["laws selects nothing", *notes],
            **more,
        )
        if self.raises and status != "pass":
            raise ConformanceError(report)
        return report


def _written(value: object) -> str:
    """A rule goes by its name, since its repr holds an address that differs from run to run."""
    if isfunction(value):
        return value.__name__ if value.__name__.isidentifier() else "rule"
    return repr(value)


def _command_line(words: Sequence[str], options: Mapping[str, object], last: Sequence[str]) -> str:
    """Lists and mappings repeat their flag."""
    line = ["maskspec", *words]
    for name, value in options.items():
        flag = "--" + _FLAGS.get(name, name).replace("_", "-")
        if name == "evaluation":
            line.append("--no-evaluation")
            continue
        if isinstance(value, Mapping):
            value = [f"{key}={text}" for key, text in value.items()]
        for each in value if isinstance(value, list | tuple) else [value]:
            line += [f"{flag}={each}"] if str(each).startswith("-") else [flag, str(each)]
    return shlex.join([*line, *last])
