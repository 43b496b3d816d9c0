"""The audit of a table: a few calls to learn the function, and then one for each cut."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import narwhals as nw
import numpy as np

from maskspec.core.findings import Finding
from maskspec.core.request import Request
from maskspec.core.targets import optional_inputs
from maskspec.reporting.report import Report
from maskspec.runtime.randomness import random_state_kept
from maskspec.tables.cuts import Cuts
from maskspec.tables.experiments import MOST_CALLS, Experiments, Leak
from maskspec.tables.frame import Frame
from maskspec.tables.probe import probed
from maskspec.tables.table import Perturbation, Style, Table
from maskspec_spec.errors import SetupError
from maskspec_spec.law import NoEvidence, Unsure, Violation

_CUTS = {"model.length": 7, "model.target": 12, "model.future": 20}
"""Probing takes up to 5 more calls. The rest, and all that a failure spares, locate the leak."""


def audit_table(request: Request, declared: Frame) -> Report:
    __tracebackhide__ = True
    optional_inputs(request.fn, ("table",), ())
    table, findings, shown, notes = Table(declared), [], {}, []
    with random_state_kept(), np.errstate(all="ignore"):
        try:
            experiments, moves_with_keys = probed(request, table)
            examination = Examination(experiments, moves_with_keys)
            for law in (law for law in _CUTS if any(law == each.id for each in request.laws)):
                findings += examination.findings(law)
            notes = examination.notes
            if (untried := table.last - table.first - len(examination.tried)) > 0:
                notes.append(f"not tried: a cut after {untried} of its {table.last + 1} times")
        except (NoEvidence, TimeoutError) as doubt:
            findings += [Finding(law.id, "unsure", str(doubt)) for law in request.laws]
        except Violation as error:
            raise SetupError(f"on the table as it is, {error}") from error.__cause__
        for law, failure in request.failures(findings):
            left = MOST_CALLS - experiments.subject.calls
            shown[law.id] = experiments.counterexample(failure.detail, left)
    return request.answer(
        findings,
        shown,
        declared={},
        command=None,
        call=f"audit(fn, {declared!r}",
        cases=sum(each.status in ("held", "failed") for each in findings),
        sizes=[table.size],
        notes=notes,
    )


class Examination:
    def __init__(self, experiments: Experiments, moves_with_keys: bool) -> None:
        self.experiments, self.subject = experiments, experiments.subject
        self.table = table = self.subject.table
        self.cuts = Cuts(table, experiments.base, self.subject.request.seed)
        self.suspects: list[int] = []
        """Cuts at which removing later rows changed a result."""
        self.tried: set[int] = set()
        self.notes: list[str] = []
        varied = [name for name in table.columns if name != table.time and table.extremes(name)]
        names = sorted(varied, key=self._likeness_to_a_key)
        values = [n for n in names if n in table.before or table.columns[n].dtype.is_float()]
        times = table.columns.get(table.time)
        has_intervals = times is not None and (
            times.dtype.is_numeric() or times.dtype.is_temporal()
        )
        self.reaches = [
            (names + [table.time] * has_intervals, True),
            (names, False),
            (values, False),
        ]
        """The columns to perturb, and whether past their range. A refusal drops the first."""
        if moves_with_keys:
            self.reaches = [(values, True), (values, False)]

    def _likeness_to_a_key(self, name: Any) -> tuple[bool, bool, int]:
        """A leak within groups moves with the group's key too, but is blamed on the values."""
        column = self.table.columns[name]
        is_count = column.dtype.is_integer() or column.dtype == nw.Boolean
        distinct = column.head(1000).n_unique() if is_count else self.table.size
        return name not in self.table.before, not column.dtype.is_float(), distinct

    def findings(self, law: str) -> Iterator[Finding]:
        table, base, count = self.table, self.experiments.base, _CUTS[law]
        if law == "model.target":
            if not table.before:
                yield Finding(law, "skipped", "no column is in before")
                return
            if constant := [name for name in table.before if not table.extremes(name)]:
                yield Finding(law, "unsure", f"{constant[0]!r} has one value: give it two")
            cuts = self.cuts.of_the_target(count)
        elif law == "model.future":
            count += 0 if table.before else _CUTS["model.target"] // 2
            cuts = list(dict.fromkeys(self.suspects + self.cuts.of_the_future(count)))[:count]
        else:
            cuts = self.cuts.of_the_future(count)
        if base.added:
            why = f"{base.added} rows of the result are about no row of the table: drop them"
            yield Finding(law, "unsure", why)
        # A small table has calls to spare, so its cuts come round again with other values.
        rounds = 1 if law == "model.length" else len(get_args(Style))
        trials = [(cut, at + turn) for turn in range(rounds) for at, cut in enumerate(cuts)]
        styles, limit = get_args(Style), self.subject.calls + count
        for cut, turn in trials:
            if self.subject.calls >= limit:
                return
            self.tried.add(cut)
            try:
                leak = self._leak_at(law, cut, styles[turn % len(styles)])
            except (Violation, NoEvidence) as why:
                yield Finding(law, "skipped", f"with the table changed, {why}", applies=True)
                continue
            yield Finding(law, "failed" if leak else "held", detail=leak and replace(leak, cut=cut))
            if leak:
                return

    def _leak_at(self, law: str, cut: int, style: Style) -> Leak | None:
        table, experiments = self.table, self.experiments
        kept = table.events <= cut
        judged = kept & (table.events >= table.first)
        if law == "model.length":
            other = self.subject.call(partial(table.copy, kept))
            leak = experiments.leak_in(other, judged, kept)
            self.suspects += [cut] if leak else []
            return leak
        if law == "model.target":
            judged = table.events == cut
            change = Perturbation(np.flatnonzero(judged), table.before, style)
            return experiments.perturbing(change, judged)
        rows = np.flatnonzero(~kept).astype(np.int32)
        while True:
            names, goes_past_range = self.reaches[0]
            try:
                change = Perturbation(rows, tuple(names), style, goes_past_range)
                return experiments.perturbing(change, judged)
            except Violation as refusal:
                if len(self.reaches) == 1:
                    raise
                del self.reaches[0]
                if spared := [name for name in names if name not in self.reaches[0][0]]:
                    self.notes.append(f"not tried: other values of {spared}, since {refusal}")
