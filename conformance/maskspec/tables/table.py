"""The user's table in events, and the copies of it that a function is given."""

from collections.abc import Hashable
from dataclasses import dataclass
from datetime import date, datetime, timezone
from functools import cache, cached_property
from operator import index
from typing import Any, Literal

import narwhals as nw
import numpy as np

from maskspec.tables.columns import Column, chunks, columns_of, differing, missing, unlike
from maskspec.tables.frame import Frame
from maskspec_spec.errors import SetupError
from maskspec_spec.floats import Array, Bools

Style = Literal["high", "low", "mixed"]
"""New values are a column's highest, its lowest, or those of other rows."""
_UTC_OFFSET = r":\d\d[.\d]* ?[+-][\d:]+$"
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_SCRAMBLE = 2654435761
"""A large prime. A row's new value must not depend on which other rows change."""


@dataclass(frozen=True)
class Perturbation:
    rows: Bools
    columns: tuple[Any, ...]
    style: Style
    goes_past_range: bool = False
    """Floats then pass the column's own highest or lowest, as a running maximum needs."""


class Table:
    def __init__(self, declared: Frame) -> None:
        self.native, self.time, self.before = declared.table, declared.time, declared.before
        self.is_pandas = nw.dependencies.is_pandas_dataframe(self.native)
        self.columns, self.size = columns_of(self.native), len(self.native)
        self.times = self._times()
        self.events = self._events()
        """For each row, the rank of its time among the distinct times."""
        self.last = int(self.events.max(initial=0))
        self.first = self._first_judged(declared.since)
        if self.first >= self.last:
            since = "" if declared.since is None else f" since {declared.since!r}"
            raise SetupError(f"the table needs rows at two times at least{since}")
        self.mutable_columns = [
            name
            for name, column in self.columns.items()
            if self.is_pandas
            and column.to_native().dtype == object
            and not all(isinstance(cell, Hashable) for cell in column.to_native())
        ]
        self.extremes = cache(self._extremes)

    def _times(self) -> Column | None:
        if self.time is None or self.time in self.columns:
            return None if self.time is None else self.columns[self.time]
        level = self.native.index.get_level_values(self.time)
        times: Column = nw.from_native(level.to_series(), series_only=True)
        return times

    def _events(self) -> Array:
        times = self.times
        if times is None or not self.size:
            return np.arange(self.size, dtype=np.int32)
        if missing(times).any():
            raise SetupError(f"the time {self.time!r} has missing values: drop or fill those rows")
        is_text = times.dtype == nw.String or (
            times.dtype == nw.Categorical and not nw.is_ordered_categorical(times)
        )
        if is_text and times.cast(nw.String).str.contains(_UTC_OFFSET).any():
            times, is_text = self._instants(times), False
        if is_text and not _sorts_as_dates(times.cast(nw.String)):
            raise SetupError(
                f"the time {self.time!r} is text or a category, such as {times[0]!r}, which may "
                "not sort in order of time: convert it to dates or numbers"
            )
        try:
            ranks = (times.cast(nw.String) if is_text else times).rank("dense")
        except TypeError as error:
            raise SetupError(f"the time {self.time!r} cannot be sorted: {error}") from error
        return np.asarray(ranks.to_numpy(), np.int32) - 1

    def _instants(self, texts: Column) -> Column:
        """Across a change of the clocks, text with offsets does not sort in order of time."""
        try:
            parsed = map(datetime.fromisoformat, texts)
            seconds = np.fromiter(((time - _EPOCH).total_seconds() for time in parsed), float)
        except (TypeError, ValueError) as error:
            raise SetupError(
                f"convert the time {self.time!r} from text to dates: {error}"
            ) from None
        return nw.new_series("seconds", seconds, backend=texts.implementation)

    def _first_judged(self, since: Any) -> int:
        if since is None:
            return 0
        try:
            if self.times is None:
                is_judged = self.events >= index(since)
            else:
                is_judged = (self.times >= _as_time(since, self.times[0])).to_numpy().astype(bool)
        except Exception as error:  # polars has errors of its own.
            kind = "the number of a row" if self.times is None else f"like {self.times[0]!r}"
            raise SetupError(f"since must be {kind}, not {since!r}: {error}") from error
        return int(self.events.min(where=is_judged, initial=self.last))

    def _extremes(self, name: Any) -> tuple[int, int] | None:
        """The rows of a column's lowest and highest value, or of any two that differ."""
        column, present = self.columns[name], ~missing(self.columns[name])
        if not present.any():
            return None
        if column.dtype.is_numeric() and column.min() != column.max():
            return column.arg_min() or 0, column.arg_max() or 0
        first = int(present.argmax())
        others = unlike(column, first)
        others = others & present if (others & present).any() else others
        return (first, int(others.argmax())) if others.any() else None

    def copy(self, kept: Bools | None = None) -> Any:
        if not self.is_pandas:
            return self.native.clone() if kept is None else self.native.filter(kept)
        if kept is None:
            return self.native.copy()
        count = int(kept.sum())
        is_prefix = kept[:count].all()  # A slice needs no array of row numbers, nor of labels.
        part = (
            self.native.iloc[:count].copy() if is_prefix else self.native.take(np.flatnonzero(kept))
        )
        # A function may rely on rows that are numbered from 0, if the table's are.
        is_numbered = self.native.index.equals(self.native.reset_index(drop=True).index)
        return part.reset_index(drop=True) if is_numbered and not part.index.name else part

    def perturbed(self, change: Perturbation) -> Any:
        """Each column is copied once, and only `change.rows` of it differ."""
        changed = {name: self._perturbed_column(name, change) for name in change.columns}
        if not self.is_pandas:
            return self.native.with_columns(changed.values())
        columns = [changed[n] if n in changed else self.native[n].copy() for n in self.columns]
        given = type(self.native)(dict(enumerate(columns)), copy=False)
        given.columns, given.attrs = self.native.columns, self.native.attrs
        return given

    def _perturbed_column(self, name: Any, change: Perturbation) -> Any:
        library = nw.get_native_namespace(self.columns[name])
        parts = (self._changed(name, part, change).to_native() for part in chunks(self.size))
        if not self.is_pandas:
            return library.concat(parts, rechunk=True)
        # Each part would otherwise hold an array of its labels.
        joined = library.concat([part.reset_index(drop=True) for part in parts], ignore_index=True)
        joined.index = self.native.index
        return joined

    def _changed(self, name: Any, part: slice, change: Perturbation) -> Column:
        column, rows = self.columns[name], np.arange(part.start, part.stop)
        own, stays = column[part], ~change.rows[part]
        if stays.all():
            return own
        mask = nw.new_series("stays", stays, backend=column.implementation)
        if name == self.time:  # Later events keep their order.
            return own.zip_with(mask, (own + self.last_interval).cast(own.dtype))
        low, high = self.extremes(name) or (0, 0)
        if change.goes_past_range and change.style != "mixed" and column.dtype.is_float():
            value = _outside_range(column[low], column[high], change.style)
            if np.isfinite(value):
                zeros = own.fill_nan(None).fill_null(0) * 0  # Of the column's own kind of float.
                return own.zip_with(mask, (zeros + value).cast(own.dtype))
        # Values are taken from the column itself, so that any dtype stays as it is.
        wanted, otherwise = (low, high) if change.style == "low" else (high, low)
        source_rows = (rows * _SCRAMBLE + 1) % self.size
        if change.style != "mixed":
            source_rows[:] = wanted
        for fallback in (wanted, otherwise):
            if not (is_same := ~differing(own, column[source_rows]) & ~stays).any():
                break
            source_rows[is_same] = fallback
        return column[np.where(stays, rows, source_rows)]

    @cached_property
    def last_interval(self) -> Any:
        """By how much later times can be moved on. None if their dtype does not allow it."""
        times = self.columns.get(self.time)
        if times is None or not (times.dtype.is_numeric() or times.dtype.is_temporal()):
            return None
        last, before = (int((self.events == self.last - n).argmax()) for n in (0, 1))
        try:
            interval = times[last] - times[before]
            moved = (times[last : last + 1] + interval).cast(times.dtype)
        except Exception:  # A time of day has no sum, and a small integer may overflow.
            return None
        return interval if moved[0] > times[last] else None

    def describe(self, row: int) -> str:
        parts = [] if self.times is None else [f"{self.time} {self.times[row]}"]
        if self.is_pandas and (self.time is None or self.time in self.columns):
            (label,) = self.native.index[row : row + 1].tolist()
            if label != row:
                parts.append(f"label {label}")
        return f"row {row} ({', '.join(parts)})" if parts else f"row {row}"


def _outside_range(least: Any, most: Any, style: Style) -> float:
    """A value outside a range, which is positive if the range is. NaN if there is none."""
    if least is None or most is None or not isinstance(most - least, float | np.floating):
        return np.nan
    span = float(most - least or abs(most) or 1)
    return float(most + span if style == "high" else least / 2 if least > 0 else least - span)


def _sorts_as_dates(text: Column) -> bool:
    return text.str.len_chars().n_unique() == 1 and bool(text.str.contains(r"^\d{4}").all())


def _as_time(since: Any, time: Any) -> Any:
    """A date may be written as text, and takes the column's time zone if it has none."""
    if isinstance(time, date) and isinstance(since, str | date):
        since = datetime.fromisoformat(str(since))
        if not isinstance(time, datetime):
            return since.date()
        if time.tzinfo:
            return (
                since.astimezone(time.tzinfo) if since.tzinfo else since.replace(tzinfo=time.tzinfo)
            )
    return since
