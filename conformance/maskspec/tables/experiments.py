"""Two calls on a table whose results must agree up to some time, and the cell that breaks that."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import narwhals as nw
import numpy as np

from maskspec.reporting.report import Counterexample
from maskspec.tables.columns import (
    chunks,
    differing,
    missing,
    tolerance_of,
    unlike,
)
from maskspec.tables.outputs import Output, Subject
from maskspec.tables.table import Perturbation
from maskspec_spec.floats import Array, Bools
from maskspec_spec.law import NoEvidence, Violation, require

MOST_CALLS = 60
_NO_ROW = "no row"


@dataclass(frozen=True)
class Leak:
    column: Any
    row: int
    values: tuple[Any, Any]
    """On the table as it is, and in the experiment."""
    change: Perturbation | None = None
    """None if later rows were removed."""
    cut: int = 0
    judged: Bools | None = None
    """The rows that show it, if a whole column comes or goes."""


@dataclass
class Experiments:
    subject: Subject
    base: Output
    """The result on the table as it is."""
    unjudged: list[Any]

    def leak_in(
        self,
        other: Output,
        judged: Bools,
        kept: Bools | None = None,
        unanswered: Bools | None = None,
    ) -> Leak | None:
        """The latest judged row that moved, in the first column where one did.

        `kept` are the rows that `other` was computed from, if not all. `unanswered` is given if the
        judged rows' own answers were changed, and marks those that lack one in either call.
        """
        table, base = self.subject.table, self.base
        events, given = table.events, None if kept is None else _places_among(kept)
        answers = [] if unanswered is None else [table.columns[name] for name in table.before]
        names = [n for n in base.columns if n in other.columns and n not in self.unjudged]
        leaks, has_values = [], False
        for name in names:
            ones, others = base.columns[name], other.columns[name]
            tolerance = tolerance_of(ones, kept is not None, answers)
            for part in chunks(len(judged)):
                rows = part.start + np.flatnonzero(judged[part])
                here, there = base.at(rows), other.at(rows if given is None else given[rows])
                if name in self.unchanged_columns:
                    here = np.where(here < 0, -1, rows)
                moved, both = (here < 0) != (there < 0), (here >= 0) & (there >= 0)
                if unanswered is not None:  # Dropping a row for a missing answer is no leak.
                    moved &= ~unanswered[rows]
                if both.any():
                    values = ones[here[both]]
                    moved[both] = differing(values, others[there[both]], tolerance)
                    is_computed = name not in self.unchanged_columns
                    is_evidence = is_computed or len(self.unchanged_columns) == len(base.columns)
                    has_values = has_values or (is_evidence and not missing(values).all())
                if moved.any():
                    at = np.flatnonzero(moved)[events[rows[moved]].argmax()]
                    cells = _cell(ones, here[at]), _cell(others, there[at])
                    leaks.append(Leak(name, int(rows[at]), cells))
            if leaks:
                return max(leaks, key=lambda leak: int(events[leak.row]))
        if leak := self._column_in_one_only(other, judged, given):
            return leak
        require(has_values, "every result that could be judged is missing")
        return None

    def _column_in_one_only(self, other: Output, judged: Bools, given: Array | None) -> Leak | None:
        """A constant one says nothing, as that of `get_dummies` for a later category."""
        names = (self.base.columns.keys() ^ other.columns.keys()) - {*self.unjudged}
        for name in sorted(names, key=str):
            rows, is_gone = np.flatnonzero(judged), name in self.base.columns
            result = self.base if is_gone else other
            places = result.at(rows if is_gone or given is None else given[rows])
            values = result.columns[name][places[places >= 0]]
            if len(values) and unlike(values, 0).any():
                cells = ("a column", "no column") if is_gone else ("no column", "a column")
                latest = rows[self.subject.table.events[rows].argmax()]
                return Leak(name, int(latest), cells, judged=judged)
        return None

    @cached_property
    def unchanged_columns(self) -> list[Any]:
        """The outputs that equal an input. For these, `base` holds the table's own column."""
        inputs = self.subject.table.columns
        return [name for name, column in self.base.columns.items() if column is inputs.get(name)]

    def perturbing(self, change: Perturbation, judged: Bools) -> Leak | None:
        table, changes_answers = self.subject.table, bool((change.rows & judged).any())
        unanswered = np.zeros(table.size, bool)

        def perturbed() -> Any:
            given = table.perturbed(change)
            for name in table.before if changes_answers else ():
                answers = nw.from_native(given[name], series_only=True)
                unanswered[missing(table.columns[name]) | missing(answers)] = True
            return given

        leak = self.leak_in(
            self.subject.call(perturbed), judged, None, unanswered if changes_answers else None
        )
        return leak and replace(leak, change=change)

    def counterexample(self, leak: Leak, calls: int) -> Counterexample:
        """Narrow a perturbation to one column and one row, if so many `calls` suffice."""
        table, call = self.subject.table, f"{self.subject.request.name}(table)"
        reader = f"output {leak.column!r} at {table.describe(leak.row)}"
        if any(value is _NO_ROW for value in leak.values):
            reader = f"whether the result keeps {table.describe(leak.row)}"
        elif leak.judged is not None:
            reader = (
                f"whether the result has a column {leak.column!r}, at {table.describe(leak.row)},"
            )
        if (change := leak.change) is None:
            following = table.describe(int((table.events == leak.cut + 1).argmax()))
            message = f"{reader} changes when {following} and all later rows are removed"
            details = {"whole": str(leak.values[0]), "cut short": str(leak.values[1])}
            return Counterexample(message, call, details=details, size=table.size)
        judged = np.zeros(table.size, bool) if leak.judged is None else leak.judged
        judged[leak.row] = True
        alone = replace(self, unjudged=[name for name in self.base.columns if name != leak.column])
        limit, found = self.subject.calls + calls, [leak]

        def moves(narrower: Perturbation) -> bool | None:
            if self.subject.calls >= limit:
                return None
            try:
                found.extend(filter(None, [again := alone.perturbing(narrower, judged)]))
            except (Violation, TimeoutError):
                return None
            except NoEvidence:  # It is missing, as it was.
                return False
            return again is not None

        # The row's own answer first, and then the nearest in time.
        rows = np.flatnonzero(change.rows).astype(np.int32)
        rows = rows[np.where(rows == leak.row, -1, table.events[rows]).argsort(kind="stable")]

        def narrowed(columns: int, count: int = len(rows)) -> bool | None:
            nearest = np.zeros(table.size, bool)
            nearest[rows[:count]] = True
            return moves(replace(change, columns=change.columns[:columns], rows=nearest))

        start, stop = _shortest_prefix(len(change.columns), narrowed)
        low, high = _shortest_prefix(len(rows), partial(narrowed, stop))
        source = table.describe(int(rows[high - 1]))
        if high - low > 1:
            source = f"a row from {table.describe(int(rows[low]))} to {source}"
        message = (
            f"{reader} reads input {' or '.join(map(repr, change.columns[start:stop]))} at {source}"
        )
        was, becomes = found[-1].values
        details = {"moves": f"from {was} to {becomes}"}
        if leak.column in table.before and leak.column in self.unchanged_columns:
            details["mend"] = f"if {leak.column!r} is only the label, leave it out of the result"
        return Counterexample(message, call, details=details, size=table.size)


def _places_among(kept: Bools) -> Array:
    places = kept.astype(np.int32)
    np.cumsum(places, out=places)
    places -= 1
    return places


def _cell(column: Any, place: int) -> Any:
    return _NO_ROW if place < 0 else column[int(place)]


def _shortest_prefix(count: int, moves: Callable[[int], bool | None]) -> tuple[int, int]:
    """The lengths of a prefix that moves nothing and of one that does, as close as can be found.

    Most leaks are near, so a wide range is halved in its logarithm. None ends the search.
    """
    low, high = 0, count
    while high - low > 1:
        middle = round((low * high) ** 0.5) if high > 4 * low else (low + high) // 2
        middle = max(middle, low + 1)
        if (moved := moves(middle)) is None:
            break
        low, high = (low, middle) if moved else (middle, high)
    return low, high
