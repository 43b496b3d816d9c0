"""Finding the documents that are packed into a row. An end token alone makes none."""

from collections.abc import Sequence

import numpy as np

from maskspec.reading.markers import Marker
from maskspec.reading.series import is_two_valued
from maskspec_spec.floats import Array, Bools


def documents_in(pads: Bools, markers: Sequence[Marker], scored: Bools) -> tuple[Array, str] | None:
    """Each step's document, and the name of the marker that says so."""
    rows, steps = pads.shape
    follows = ~pads[:, 1:] & ~pads[:, :-1]
    for marker in (each for each in markers if each.values.dtype.kind in "iu"):
        values = marker.values.astype(int)
        readings = [_by_cumulative_lengths(values, pads.shape)] if values.ndim == 1 else []
        for grid in (values, values.T) if values.ndim == 2 else ():
            if len(grid) in (1, rows) and 0 <= grid.shape[1] - steps <= 1:
                grid = np.broadcast_to(grid[:, :steps], pads.shape)
                firsts = grid[np.arange(rows), pads.argmin(axis=1)]
                readings.append(_by_a_count(grid, firsts, follows))
                # A mask of the prompt numbers two segments too.
                is_a_mask = is_two_valued(grid) and len(np.unique(grid[scored])) < 2
                if marker.is_given and not is_a_mask:
                    readings.append(_by_segments(grid, firsts, follows))
        for starts in (each & follows for each in readings if (each & follows).any()):
            return np.pad(starts, ((0, 0), (1, 0))).cumsum(axis=1), marker.name
    return None


def _by_cumulative_lengths(ends: Array, shape: tuple[int, ...]) -> Bools:
    """For each step after the first, whether a document starts there."""
    starts, lengths = np.zeros(shape, bool), np.diff(ends)
    if (
        len(ends) > 2
        and (ends[0], ends[-1]) == (0, starts.size)
        and lengths.min() > 0
        and lengths.max() > 1
    ):
        starts.ravel()[ends[1:-1]] = True
    return starts[:, 1:]


def _by_a_count(grid: Array, firsts: Array, follows: Bools) -> Bools:
    """It starts each row and each document from one number, as the hour of the day does not."""
    restarts = follows & (np.diff(grid, axis=1) != 1)
    is_alike = firsts.max() <= 2 and not np.ptp([*firsts, *grid[:, 1:][restarts]])
    return np.asarray(restarts & bool(is_alike and 2 * restarts.sum() < follows.sum()))


def _by_segments(grid: Array, firsts: Array, follows: Bools) -> Bools:
    changes = np.diff(grid, axis=1)
    is_numbering = firsts.max() <= 1 and np.isin(changes[follows], (0, 1)).all()
    rises = follows & (changes == 1)
    return np.asarray(rises & bool(is_numbering and 2 * rises.sum() < follows.sum()))
