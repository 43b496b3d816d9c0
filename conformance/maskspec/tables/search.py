"""The experiments of each law on a table, one for each cut."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import narwhals as nw
import numpy as np

from maskspec.core.findings import Finding
from maskspec.tables.columns import CHUNK, Column
from maskspec.tables.cuts import Cuts
from maskspec.tables.experiments import Experiments, Leak
from maskspec.tables.table import Perturbation, Style
from maskspec_spec.floats import Bools
from maskspec_spec.law import NoEvidence, Violation


class Search:
    def __init__(self, experiments: Experiments, orders_itself: bool) -> None:
        self.experiments, self.subject = experiments, experiments.subject
        self.table = table = self.subject.table
        self.cuts = Cuts(table, experiments.base, self.subject.request.seed)
        self.may_rely_on_order = orders_itself or bool((np.diff(table.events) < 0).any())
        """In a log that is sorted by user, another user's id breaks what a function may assume."""
        length, target = 12 if self.may_rely_on_order else 7, 12 if table.before else 0
        self.calls = {
            "model.length": length,
            "model.target": target,
            "model.future": 33 + target // 3 - length - target,
        }
        """Probing takes up to 5 more. The rest, and all that a failure spares, locate the leak."""
        self.suspects: list[int] = []
        """Cuts at which removing later rows changed a result."""
        self.tried: set[int] = set()
        self.notes: list[str] = []
        varied = [name for name in table.columns if name != table.time and table.extremes(name)]
        names = sorted(varied, key=self._likeness_to_a_key)
        times = [] if table.last_interval is None else [table.time]
        self.values = [n for n in names if n in table.before or _has_fractions(table.columns[n])]
        """The columns that are surely no keys."""
        self.reaches = [(names + times, True), (names, False), (self.values, False)]
        """The columns to perturb, and whether past their range. A refusal drops the first."""

    def _likeness_to_a_key(self, name: Any) -> tuple[bool, bool, int]:
        """A leak within groups moves with the group's key too, but is blamed on the values."""
        column = self.table.columns[name]
        is_count = column.dtype.is_numeric() or column.dtype == nw.Boolean
        sample = column.gather_every(len(column) // CHUNK + 1)
        distinct = sample.n_unique() if is_count else self.table.size + 1
        return name not in self.table.before, not _has_fractions(column), distinct

    def findings(self, law: str) -> Iterator[Finding]:
        table, count = self.table, self.calls[law]
        if law != "model.target":
            cuts = list(dict.fromkeys(self.suspects + self.cuts.of_the_future(count)))
        elif table.before:
            cuts = self.cuts.of_the_target(count)
            if constant := [name for name in table.before if not table.extremes(name)]:
                yield Finding(law, "unsure", f"{constant[0]!r} has one value: give it two")
        else:
            yield Finding(law, "skipped", "no column is in before")
            return
        if added := self.experiments.base.added:
            why = f"{added} of the result's rows are about no row of the table: drop those"
            yield Finding(law, "unsure", why)
        # A small table has calls to spare, so its cuts come round again with other values.
        styles, limit = get_args(Style), self.subject.calls + count
        rounds = range(1 if law == "model.length" else len(styles))
        for cut, turn in ((cut, at + turn) for turn in rounds for at, cut in enumerate(cuts)):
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
                self.suspects.append(cut)
                return

    def _leak_at(self, law: str, cut: int, style: Style) -> Leak | None:
        table = self.table
        if law == "model.target":
            event = table.events == cut
            # Dropping a row whose answer is missing is no leak.
            experiments = replace(self.experiments, may_drop_rows=True)
            return experiments.perturbing(Perturbation(event, table.before, style), event)
        later = table.events > cut
        judged = ~later & (table.events >= table.first)
        if law == "model.length":
            return self._without(later, judged)
        leak = self._perturbing(later, judged, style)
        if not (leak and leak.change and self.may_rely_on_order):
            return leak
        if self.reaches[0][0] == self.values:
            return leak
        of_values = replace(leak.change, columns=tuple(self.values))
        if self.values and (plainer := self.experiments.perturbing(of_values, judged)):
            return plainer
        if sure := self._without(later, judged):  # Other rows may move only with the order.
            its_row = np.arange(table.size) == sure.row
            return self.experiments.perturbing(leak.change, its_row) or sure
        self._narrow([(self.values, True), (self.values, False)], "fn relies on the rows' order")
        return None

    def _without(self, later: Bools, judged: Bools) -> Leak | None:
        other = self.subject.call(partial(self.table.copy, ~later))
        return self.experiments.leak_in(other, judged, ~later)

    def _perturbing(self, later: Bools, judged: Bools, style: Style) -> Leak | None:
        while True:
            names, goes_past_range = self.reaches[0]
            if not names:  # Removing the rows is all that is left.
                return self._without(later, judged)
            try:
                change = Perturbation(later, tuple(names), style, goes_past_range)
                return self.experiments.perturbing(change, judged)
            except Violation as refusal:
                if len(self.reaches) == 1:
                    raise
                self._narrow(self.reaches[1:], str(refusal))

    def _narrow(self, reaches: list[tuple[list[Any], bool]], why: str) -> None:
        if spared := [name for name in self.reaches[0][0] if name not in reaches[0][0]]:
            self.notes.append(f"not tried: other values of {spared}, since {why}")
        self.reaches = reaches


def _has_fractions(column: Column) -> bool:
    if not column.dtype.is_float():
        return False
    return bool(
        (column.gather_every(len(column) // CHUNK + 1).drop_nulls().to_numpy() % 1 > 0).any()
    )
