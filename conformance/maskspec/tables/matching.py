"""Finding the rows of a table in a result that is sorted, or that lacks some of them."""

from typing import Any

import narwhals as nw
import numpy as np

from maskspec.tables.columns import Column, chunks
from maskspec_spec.floats import Array, Bools

Matched = tuple[Array | None, int]
"""Each given row's place in the result or -1, and how many further rows the result has."""


def by_labels(given: Any, labels: Any) -> Matched | None:
    """None if a label repeats. The places are None if no row has moved."""
    if given.equals(labels):
        return None, 0
    if not given.is_unique:
        return None
    places, known = np.full(len(given), -1, np.int32), 0
    for part in chunks(len(labels)):
        rows = given.get_indexer(labels[part])
        places[rows[rows >= 0]] = part.start + np.flatnonzero(rows >= 0)
        known += int((rows >= 0).sum())
    return (places, len(labels) - known) if known == (places >= 0).sum() else None


def by_keys(inputs: dict[Any, Column], outputs: dict[Any, Column], keys: list[Any]) -> Matched:
    """Rows with equal keys are taken to keep their order. A join would take several copies."""
    given, rows = _sorted_hashes([inputs[key] for key in keys])
    found, positions = _sorted_hashes([outputs[key] for key in keys])
    places = np.full(len(given), -1, np.int32)
    for part in chunks(len(found)):
        repeats = np.arange(part.start, part.stop) - found.searchsorted(found[part])
        at = given.searchsorted(found[part]) + repeats
        is_known = at < given.searchsorted(found[part], side="right")
        places[rows[at[is_known]]] = positions[part][is_known]
    return places, len(found) - int((places >= 0).sum())


def has_no_new_value(given: Column, returned: Column) -> bool:
    known, _ = _sorted_hashes([given])
    parts = (_hashes(returned[part]) for part in chunks(len(returned)))
    return all((known.take(known.searchsorted(part), mode="clip") == part).all() for part in parts)


def repeated(columns: list[Column]) -> Bools:
    """The rows that equal an earlier one in all of `columns`."""
    hashes, rows = _sorted_hashes(columns)
    is_repeat = np.zeros(len(rows), bool)
    is_repeat[rows[1:]] = hashes[1:] == hashes[:-1]
    return is_repeat


def is_hashable(column: Column) -> bool:
    return not (column.dtype.is_nested() or column.dtype in (nw.Object, nw.Unknown))


def _sorted_hashes(columns: list[Column]) -> tuple[Array, Array]:
    """A hash of each row, and the row that each is of."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for part in chunks(len(hashes)):
        for column in columns:
            hashes[part] = hashes[part] * np.uint64(1_000_003) + _hashes(column[part])
    rows = hashes.argsort(kind="stable").astype(np.int32)
    hashes.sort()
    return hashes, rows


def _hashes(column: Column) -> Array:
    native = (column.cast(nw.String) if column.dtype == nw.Categorical else column).to_native()
    if column.implementation.is_polars():
        return np.asarray(native.hash())
    return np.asarray(nw.get_native_namespace(column).util.hash_pandas_object(native, index=False))
