"""Calling the function, and finding which row of the table each row of its result is about."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np

from maskspec.core.arrays import is_tensor, to_numpy
from maskspec.core.request import Request
from maskspec.core.targets import describe_error
from maskspec.reporting import progress
from maskspec.runtime.randomness import reseed
from maskspec.tables.columns import Column, are_identical, columns_of, missing
from maskspec.tables.matching import by_keys, by_labels, has_no_new_value, is_hashable
from maskspec.tables.table import Table
from maskspec_spec.floats import Array
from maskspec_spec.law import Raised, Violation

_KEEP_ROWS = (
    "keep the table's index or its order of rows, or return its time and key columns "
    "with their names and dtypes unchanged"
)
SORTS_WITHOUT_KEYS = (
    f"fn seems to sort its rows, and returns nothing to match them by: {_KEEP_ROWS}"
)


@dataclass(frozen=True)
class Output:
    columns: dict[Any, Column]
    places: Array | None
    """For each row that was given, its row in the result, or -1. None if they are the same."""
    added: int = 0
    """How many of its rows are about no row that was given."""

    def at(self, rows: Array) -> Array:
        return rows if self.places is None else self.places[rows]


@dataclass
class Subject:
    request: Request
    table: Table
    calls: int = 0
    keeps_labels: bool = True
    keys: list[Any] | None = None
    """The input columns that its first result holds too, by which rows can be found."""

    def run(self, given: Any) -> Any:
        self.request.tick(f"a table of {len(given)} rows", len(given))
        self.calls += 1
        for name in self.table.mutable_columns:  # A copy of a frame shares the lists in its cells.
            given[name] = given[name].map(deepcopy)
        reseed(self.request.seed * 64 + self.calls)
        try:
            with progress.running_the_subject():
                result = self.request.fn(given)
                result = type(given)(result) if isinstance(result, dict) else result
                return result.collect() if nw.dependencies.is_polars_lazyframe(result) else result
        except (Exception, SystemExit) as error:
            raise Raised(f"fn {describe_error(error)}") from error

    def call(self, make: Callable[[], Any]) -> Output:
        """`make` builds the table to give. Raises Violation if there is no usable result."""
        given = make()
        # A shallow copy keeps the rows as they were, if the function sorts or drops in place.
        result = self.run(given.copy(deep=False) if self.table.is_pandas else given.clone())
        result, labels = self._unlabelled(result)
        if labels is not None:  # Else each part of a column would copy its labels too.
            result = result.set_axis(range(len(result)))
        columns = _columns(result, self.table)
        count = len(next(iter(columns.values())))
        is_labelled = labels is not None and self.keeps_labels
        if is_labelled and (matched := by_labels(given.index, labels)):
            return Output(columns, *matched)
        inputs = columns_of(given)
        if self.table.time is not None and self.table.time not in inputs:
            inputs |= columns_of(given.index.to_frame(index=False))
        if self.keys is None:
            self.keys = self._key_columns(inputs, columns)
        if self.keys and set(self.keys) <= columns.keys():
            if all(are_identical(inputs[key], columns[key]) for key in self.keys):
                return Output(columns, None)
            return Output(columns, *by_keys(inputs, columns, self.keys))
        if is_labelled and given.index.is_unique:
            raise Violation("fn repeats labels of the index: return at most one row for each")
        if is_labelled:
            raise Violation(
                "the index has repeated labels, and fn sorts or drops rows, so they cannot be "
                "matched: give the table reset_index(drop=True)"
            )
        if count != len(given):
            raise Violation(f"fn returned {count} rows for {len(given)}: {_KEEP_ROWS}")
        return Output(columns, None)

    def _unlabelled(self, result: Any) -> tuple[Any, Any]:
        """The result, and those levels of its index that are the table's own, if it has them."""
        is_labelled = nw.dependencies.is_pandas_dataframe(result) or (
            nw.dependencies.is_pandas_series(result)
        )
        if not (self.table.is_pandas and is_labelled):
            return result, None
        index, own = result.index, list(self.table.native.index.names)
        groups = [n for n in index.names if n in self.table.columns and n not in own]
        if index.nlevels - len(groups) == len(own):  # As after groupby().rolling().
            return result, index.droplevel(groups) if groups else index
        result = result.to_frame() if result.ndim == 1 else result
        return result.reset_index([n for n in groups if n not in result.columns]), None

    def _key_columns(self, inputs: dict[Any, Column], outputs: dict[Any, Column]) -> list[Any]:
        """Those that keep their values, in any order. A feature may reuse an input's name."""
        time = self.table.time
        shared = [
            name
            for name, column in outputs.items()
            if name in inputs
            and name not in self.table.before
            and column.dtype == inputs[name].dtype
            and is_hashable(column)
            and not (missing(inputs[name]).any() or missing(column).any())
        ]
        keys = [name for name in shared if are_identical(inputs[name], outputs[name])]
        permuted = [n for n in shared if n in keys or has_no_new_value(inputs[n], outputs[n])]
        # One column of few values, such as a lagged answer, may be a permutation by chance.
        identifies_rows = len(permuted) > 1 or any(
            n == time or inputs[n].is_unique().all() for n in permuted
        )
        if permuted != keys and identifies_rows and not by_keys(inputs, outputs, permuted)[1]:
            if time is not None and time not in permuted and len(permuted) > 1:
                raise Violation(SORTS_WITHOUT_KEYS)
            keys = permuted
        elif time in shared and len(outputs[time]) != len(inputs[time]):
            keys = list(dict.fromkeys([time, *permuted]))
        are_enough = len(keys) < len(outputs) if time is None else time in keys
        return keys if are_enough else []


def _columns(result: Any, table: Table) -> dict[Any, Column]:
    if isinstance(series := nw.from_native(result, series_only=True, pass_through=True), nw.Series):
        return {series.name or "result": series}
    if hasattr(result, "columns"):
        if 0 < len(set(result.columns)) == len(result.columns):
            return columns_of(result)
        raise Violation(f"fn must return columns of distinct names, not {list(result.columns)}")
    result = result.toarray() if hasattr(result, "toarray") else result
    result = to_numpy(result) if is_tensor(result) else result
    array = np.asarray(None if isinstance(result, tuple) else result)
    if not array.ndim or not array.size:
        raise Violation(f"fn must return a frame, a series or an array, not {result!r:.60}")
    backend = nw.get_native_namespace(next(iter(table.columns.values())))
    cells = array.reshape(len(array), -1).T
    names = ["result"] if array.ndim == 1 else [f"result[:, {at}]" for at in range(len(cells))]
    return {n: nw.new_series(n, c, backend=backend) for n, c in zip(names, cells, strict=True)}
