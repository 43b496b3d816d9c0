"""Columns of pandas or polars, compared a chunk at a time so that no copy of one is made."""

from collections.abc import Iterator
from typing import Any

import narwhals as nw
import numpy as np

from maskspec.core.precision import precision_of, typical_size
from maskspec_spec.floats import Array, Bools, epsilon
from maskspec_spec.tolerance import rounding_floor

Column = nw.Series[Any]
CHUNK = 2**14


def columns_of(table: Any) -> dict[Any, Column]:
    return {name: nw.from_native(table[name], series_only=True) for name in table.columns}


def chunks(count: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, count)) for start in range(0, count, CHUNK))


def missing(column: Column) -> Bools:
    """polars has NaN beside null."""
    gaps = np.asarray(column.is_null().to_numpy(), bool)
    if column.dtype.is_float():
        gaps = gaps | np.asarray(column.is_nan().fill_null(True).to_numpy(), bool)
    return gaps


def holding(column: Column, value: object) -> Bools:
    return np.asarray((column == value).fill_null(False).to_numpy(), bool)


def are_identical(one: Column, other: Column) -> bool:
    return len(one) == len(other) and not any(
        differing(one[part], other[part]).any() for part in chunks(len(one))
    )


def differing(one: Column, other: Column, tolerance: tuple[float, float] = (0, 0)) -> Bools:
    """Missing values are equal. `tolerance` is a relative error and a typical size."""
    ones, others = one.to_native(), other.to_native()
    if hasattr(ones, "array"):  # pandas would compare the labels too.
        ones, others = ones.array, others.array
    if ones.dtype == others.dtype and one.dtype != nw.Object and ones.equals(others):
        return np.zeros(len(one), bool)
    lacks, other_lacks = missing(one), missing(other)
    differs = lacks != other_lacks
    if (both := np.flatnonzero(~(lacks | other_lacks))).size:
        differs[both] = _unequal(one[both].to_numpy(), other[both].to_numpy(), tolerance)
    return np.asarray(differs)


def _unequal(ones: Array, others: Array, tolerance: tuple[float, float]) -> Bools:
    kinds = {ones.dtype.kind, others.dtype.kind}
    if ones.shape != others.shape:
        return np.ones(len(ones), bool)
    if "f" in kinds and kinds <= set("biuf"):
        error, typical = tolerance
        differs = ~np.isclose(others, ones, error, error * typical, equal_nan=True)
    elif "O" in kinds and not all(isinstance(cell, str) for cell in ones):
        pairs = zip(ones, others, strict=True)
        return np.array([_cells_differ(one, other, tolerance) for one, other in pairs])
    else:
        differs = ones != others
    return np.asarray(differs.reshape(len(ones), -1).any(axis=1))


def _cells_differ(one: Any, other: Any, tolerance: tuple[float, float]) -> bool:
    """A cell may hold a list, an array or a record."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() != other.keys() or any(
            _cells_differ(one[k], other[k], tolerance) for k in one
        )
    if isinstance(one, list | tuple | np.ndarray) and isinstance(other, list | tuple | np.ndarray):
        pairs = zip(one, other, strict=False)
        return len(one) != len(other) or any(_cells_differ(a, b, tolerance) for a, b in pairs)
    if isinstance(one, float | np.floating) and isinstance(other, float | np.floating):
        return bool(_unequal(np.array([one]), np.array([other]), tolerance)[0])
    return one is not other and bool(np.any(one != other))


def unlike(column: Column, row: int) -> Bools:
    """The rows whose value differs from that of `row`."""
    same = column[np.full(min(CHUNK, len(column)), row)]
    parts = (column[part] for part in chunks(len(column)))
    return np.concatenate([differing(part, same[: len(part)]) for part in parts])


def tolerance_of(column: Column, reshaped: bool, sources: list[Column]) -> tuple[float, float]:
    """What rounding may explain in an output. Tables of other sizes may sum in another order.

    `sources` are inputs that may be added and taken away again, which leaves their own rounding.
    """
    if not column.dtype.is_float():
        return rounding_floor("float64", reshaped=reshaped), 0
    sample = column.gather_every(len(column) // CHUNK + 1).drop_nulls().to_numpy()
    precision = sample.dtype.name
    # Never narrower than float32 by its values: exact fractions, such as ranks, fit in any format.
    has_float32 = any(source.dtype == nw.Float32 for source in sources)
    if has_float32 or precision_of(sample, precision) != precision:
        precision = max(precision, "float32", key=epsilon)
    error = rounding_floor(precision, reshaped=reshaped and precision == "float64")
    return error, typical_size(sample)
