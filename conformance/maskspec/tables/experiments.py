"""Two calls on a table whose results must agree up to some time, and the cell that breaks that."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from maskspec.reporting.report import Counterexample
from maskspec.tables.columns import chunks, differing, missing, slack_of
from maskspec.tables.outputs import Output, Subject
from maskspec.tables.table import Perturbation
from maskspec_spec.floats import Bools
from maskspec_spec.law import NoEvidence, Violation, require

MOST_CALLS = 60


@dataclass(frozen=True)
class Leak:
    column: Any
    row: int
    values: tuple[Any, Any]
    """On the table as it is, and in the experiment."""
    change: Perturbation | None = None
    """None if later rows were removed."""
    cut: int = 0


@dataclass
class Experiments:
    subject: Subject
    base: Output
    """The result on the table as it is."""
    unjudged: list[Any]
    may_drop_rows: bool = False

    def leak_in(self, other: Output, judged: Bools, kept: Bools | None = None) -> Leak | None:
        """The latest judged row that moved, in the first column where one did.

        `kept` are the rows that `other` was computed from, if not all.
        """
        events, base = self.subject.table.events, self.base
        given = None if kept is None else kept.cumsum(dtype=np.int32) - 1
        names = [n for n in base.columns if n in other.columns and n not in self.unjudged]
        leaks, has_values = [], False
        for name in names:
            ones, others = base.columns[name], other.columns[name]
            slack = slack_of(ones, reshaped=kept is not None)
            for part in chunks(len(judged)):
                rows = part.start + np.flatnonzero(judged[part])
                here, there = base.at(rows), other.at(rows if given is None else given[rows])
                if name in self.passed_on:
                    here = np.where(here < 0, -1, rows)
                moved, both = (here < 0) != (there < 0), (here >= 0) & (there >= 0)
                moved &= not self.may_drop_rows
                if both.any():
                    values = ones[here[both]]
                    moved[both] = differing(values, others[there[both]], slack)
                    is_computed = name not in self.passed_on
                    is_evidence = is_computed or len(self.passed_on) == len(base.columns)
                    has_values = has_values or (is_evidence and not missing(values).all())
                if moved.any():
                    at = np.flatnonzero(moved)[events[rows[moved]].argmax()]
                    cells = _cell(ones, here[at]), _cell(others, there[at])
                    leaks.append(Leak(name, int(rows[at]), cells))
            if leaks:
                return max(leaks, key=lambda leak: int(events[leak.row]))
        require(has_values, "every result that could be judged is missing")
        return None

    @cached_property
    def passed_on(self) -> list[Any]:
        """The outputs that equal an input. For these, `base` holds the table's own column."""
        inputs = self.subject.table.columns
        return [name for name, column in self.base.columns.items() if column is inputs.get(name)]

    def perturbing(self, change: Perturbation, judged: Bools) -> Leak | None:
        other = self.subject.call(partial(self.subject.table.perturbed, change))
        leak = self.leak_in(other, judged)
        return leak and replace(leak, change=change)

    def counterexample(self, leak: Leak, calls: int) -> Counterexample:
        """Narrow a perturbation to one column and one row, if so many `calls` suffice."""
        table, call = self.subject.table, f"{self.subject.request.name}(table)"
        reader = f"output {leak.column!r} at {table.describe(leak.row)}"
        if (change := leak.change) is None:
            following = table.describe(int((table.events == leak.cut + 1).argmax()))
            message = f"{reader} changes when {following} and all later rows are removed"
            details = {"whole": str(leak.values[0]), "cut short": str(leak.values[1])}
            return Counterexample(message, call, details=details, size=table.size)
        judged = np.zeros(table.size, bool)
        judged[leak.row] = True
        alone = replace(self, unjudged=[name for name in self.base.columns if name != leak.column])
        limit, found = self.subject.calls + calls, [leak]

        def moves(narrower: Perturbation) -> bool | None:
            if self.subject.calls >= limit:
                return None
            try:
                other = self.subject.call(partial(table.perturbed, narrower))
                found.extend(filter(None, [again := alone.leak_in(other, judged)]))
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
        return Counterexample(message, call, details=details, size=table.size)


def _cell(column: Any, place: int) -> Any:
    return "no row" if place < 0 else column[int(place)]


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
