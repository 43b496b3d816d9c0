"""Where to cut a table. A leak may touch few rows, so cuts are aimed at the rows that stand out."""

from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest

import narwhals as nw
import numpy as np

from maskspec.tables.columns import CHUNK, Column, holding, missing
from maskspec.tables.matching import is_hashable, repeated
from maskspec.tables.outputs import Output
from maskspec.tables.table import Table
from maskspec_spec.floats import Bools

_PICKS = 12
_CATEGORIES = (nw.String, nw.Categorical, nw.Enum, nw.Boolean)


class Cuts:
    """A cut is an event. A few are drawn for each kind of row, and used one kind after another."""

    def __init__(self, table: Table, output: Output, seed: int) -> None:
        self.table, self.random = table, np.random.default_rng(seed)
        computed = [c for name, c in output.columns.items() if c is not table.columns.get(name)]
        inputs = [column for name, column in table.columns.items() if name != table.time]
        self.irregular = [self._among(missing(column)) for column in inputs]
        self.extreme = [self._among(rows) for column in inputs for rows in _extreme_rows(column)]
        # A row that was logged late follows one of a later time, which a plain shift reads.
        self.irregular.append(self._among(np.r_[False, table.events[1:] < table.events[:-1]]))
        if output.places is not None:
            self.irregular.append(self._among(output.places < 0))
        for column in computed:
            for rows in (missing(column), *_extreme_rows(column)):
                self.extreme.append(
                    self._among(rows if output.places is None else rows[output.places])
                )

    def _among(self, rows: Bools) -> tuple[int, list[int]]:
        """How many rows are of a kind, and a few of the events that hold one."""
        holds_one = np.zeros(self.table.last + 1, bool)
        holds_one[self.table.events[rows]] = True
        holds_one[: self.table.first] = False
        events = np.flatnonzero(holds_one)
        picked = self.random.choice(events, min(len(events), _PICKS), replace=False)
        return int(rows.sum()), picked.tolist()

    def _chosen(self, count: int, first: int, last: int, *aims: Iterable[int]) -> list[int]:
        if first > last:
            return []
        fixed = [(first + last) // 2, first, last]
        spread = first + self.random.choice(last - first + 1, min(count, last - first + 1), False)
        aimed = (cut for cut in _in_turn([*aims]) if first <= cut <= last)
        leading = list(dict.fromkeys([*fixed, *aimed]))[: count - count // 6]
        return list(dict.fromkeys([*leading, *spread.tolist()]))[:count]

    def of_the_future(self, count: int, first: int = 0) -> list[int]:
        """Later rows are hidden from a cut. An extreme row may read a later one, or be read."""
        first = max(first, self.table.first)
        extreme = (cut - back for cut in _rarest_first(self.extreme) for back in (0, 1))
        return self._chosen(
            count, first, self.table.last - 1, _rarest_first(self.irregular), extreme
        )

    def of_the_target(self, count: int) -> list[int]:
        """Rows of one time that are alike in some column may be one answer, logged twice."""
        table, ties = self.table, []
        if table.times is not None and table.last + 1 < table.size:
            columns = [table.times, *filter(is_hashable, table.columns.values())]
            ties = [self._among(repeated([table.times, column])) for column in columns]
        others = _in_turn([_rarest_first(self.irregular), _rarest_first(self.extreme)])
        return self._chosen(count, table.first, table.last, _rarest_first(ties), others)


def _rarest_first(kinds: list[tuple[int, list[int]]]) -> Iterator[int]:
    return _in_turn([events for _, events in sorted(kinds)])


def _in_turn(kinds: list[Iterable[int]]) -> Iterator[int]:
    return (cut for cut in chain.from_iterable(zip_longest(*kinds)) if cut is not None)


def _extreme_rows(column: Column) -> Iterator[Bools]:
    """Those that hold its lowest, its highest or its rarest value, or 0."""
    values: list[object] = []
    if column.dtype.is_numeric() and not missing(column).all():
        values += [column.min(), column.max(), 0]
    is_key = column.dtype.is_integer() or column.dtype in _CATEGORIES
    # Counting a column of distinct values would take several copies of it.
    if is_key and column.head(CHUNK).n_unique() < CHUNK // 2:
        counts = column.drop_nulls().alias("value").value_counts(sort=True, name="count")
        values += counts.filter(counts["count"] > 0)["value"].tail(1).to_list()
    return (holding(column, value) for value in values)
