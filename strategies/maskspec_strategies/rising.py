"""Values that never fall along a row, such as timestamps: making them longer, and changing them."""

import numpy as np

from maskspec_spec.floats import Array, Bools
from maskspec_spec.streams import Stream


def stretched(example: Array, rows: Array, length: int) -> Array:
    """Rows of an example with more steps, over the same range if they can be."""
    steps = example.shape[1]
    places = np.arange(length) * (steps - 1) / (length - 1)
    if _has_ties(example).any():
        return np.asarray(example[rows[:, None], places.astype(int)])
    between = [np.interp(places, np.arange(steps), row) for row in example[rows]]
    found = np.array(between).astype(example.dtype)
    if _has_ties(found).any() and _avoids_ties(example):  # There is no room, so its gaps repeat.
        gaps = np.diff(example[rows])[:, np.arange(length - 1) % (steps - 1)]
        return np.asarray(np.cumsum(np.hstack([example[rows, :1], gaps]), 1, example.dtype))
    return found


def _avoids_ties(example: Array) -> bool:
    """Whole numbers that count up may index a table, so they rather tie than leave their range."""
    counts_up = np.issubdtype(example.dtype, np.integer) and (np.diff(example) == 1).all()
    return not (_has_ties(example).any() or counts_up)


def redrawn(
    stream: Stream, old: Array, new: Array, where: Bools, style: float, is_clock: bool
) -> Array:
    """Other values in the cells `where`. `new` are fresh draws, and `style` is one from 0 to 1."""
    new = _later(stream, old, new, where, is_clock)
    # A row that ends at the highest value has no room there, so its tail also moves back.
    is_stuck = ~(where & (new != old)).any(axis=1) | ((style < 0.5) & (new == old)[:, -1])
    new = np.where((is_stuck & where[:, -1])[:, None], _earlier(stream, old, where, is_clock), new)
    if stream.example is not None and _avoids_ties(stream.example):
        postponed = old + np.diff(stream.example).max() * np.cumsum(_tail(where), 1, old.dtype)
        closer, new = _closer_together(old, where, 0.4 + style / 2), postponed
        is_usable = ~_has_ties(closer) & (closer != old).any(axis=1)
        new = np.where(is_usable[:, None], closer, new)
    return new


def _later(stream: Stream, old: Array, fresh: Array, where: Bools, is_clock: bool) -> Array:
    """Later values that keep a row in order. Only a row's tail has room to move far."""
    tail = _tail(where)
    if stream.example is None:
        unit, highest = 1, stream.high - 1 if stream.kind == "ids" else np.inf
        gaps = np.diff(fresh, prepend=fresh[:, :1]) ** 2  # Squared, so that some are very long.
    else:
        unit, highest = np.diff(np.unique(stream.example)).min(), stream.example.max()
        gaps = np.where(fresh > old, unit, 0)  # The fresh values serve as coin flips.
    next_kept = np.minimum.accumulate(np.where(where, highest, old)[:, ::-1], axis=1)[:, ::-1]
    later = np.minimum(old + unit + np.cumsum(tail * gaps, axis=1), next_kept)
    # A clock's other cells say which steps are one event, which a perturbation must keep.
    return np.asarray(np.where(tail | (not is_clock), later, old), old.dtype)


def _earlier(stream: Stream, old: Array, where: Bools, is_clock: bool) -> Array:
    """Each row's tail, as low as order allows. A clock's tail does not join the event before it."""
    legal = np.unique(old if stream.example is None else stream.example)
    tail = _tail(where)
    last_kept = np.where(tail, legal[0], old).max(axis=1, keepdims=True)
    lowest = np.searchsorted(legal, last_kept, "right" if is_clock else "left")
    return np.where(tail, np.minimum(legal[lowest.clip(max=len(legal) - 1)], old), old)


def _tail(where: Bools) -> Bools:
    """The run of True that ends each row."""
    return np.logical_and.accumulate(where[:, ::-1], axis=1)[:, ::-1]


def _has_ties(rows: Array) -> Bools:
    return np.asarray((rows[:, 1:] <= rows[:, :-1]).any(axis=1))


def _closer_together(old: Array, where: Bools, share: float) -> Array:
    """Values without ties: each run of cells shrinks towards the kept value before it, or after."""
    before = np.maximum.accumulate(np.where(where, -np.inf, old), axis=1)
    after = np.minimum.accumulate(np.where(where, np.inf, old)[:, ::-1], axis=1)[:, ::-1]
    anchor = np.where(np.isfinite(before), before, np.where(np.isfinite(after), after, old.mean()))
    return np.asarray(np.where(where, anchor + (old - anchor) * share, old).astype(old.dtype))
