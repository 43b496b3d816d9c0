"""Which output may read which input. Perturbations, proofs and pictures all derive from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from maskspec_spec.floats import Array, Bools

Cells = Mapping[str, Bools]
"""Some input cells: for each stream, a (B, steps) array that is True at them."""


@dataclass(frozen=True, eq=False)
class Dependency:
    """For each input cell, the first and last output column of its own row that may read it.

    Both are (B, steps) for each stream. Where the first is past the last, no column may.
    """

    width: int
    first: Mapping[str, Array]
    last: Mapping[str, Array]
    gaps: Mapping[str, Bools] = field(default_factory=dict)
    """For a stream whose readers are no unbroken range: True where a column between may not read.

    Each is (B, width, steps). A trace cannot express these.
    """

    def __and__(self, other: "Dependency") -> "Dependency":
        first = {name: np.maximum(own, other.first[name]) for name, own in self.first.items()}
        last = {name: np.minimum(own, other.last[name]) for name, own in self.last.items()}
        gaps = {name: gap | self.gaps.get(name, False) for name, gap in other.gaps.items()}
        return Dependency(self.width, first, last, {**self.gaps, **gaps})

    def hidden_from(self, column: int | Array) -> Cells:
        """The cells that a column may not read: one column, or one for each row as (B, 1)."""
        hidden = {n: (column < first) | (self.last[n] < column) for n, first in self.first.items()}
        for name, gaps in self.gaps.items():
            hidden[name] |= gaps[np.arange(len(gaps)), np.ravel(column)]
        return hidden

    def newest(self, column: int | Array) -> Cells:
        """In each stream and row, the last cell that a column may read."""
        return {
            name: ~hidden & (np.cumsum(~hidden[:, ::-1], axis=1)[:, ::-1] == 1)
            for name, hidden in self.hidden_from(column).items()
        }

    def readers(self, cells: Cells) -> Bools:
        """The (B, width) outputs that may read any of `cells`."""
        rows = len(next(iter(self.first.values())))
        open_ranges = np.zeros((rows, self.width + 1), np.int64)
        past_gaps, columns = np.zeros((rows, self.width), bool), np.arange(self.width)[:, None]
        for name, where in cells.items():
            first, last = self.first[name].clip(0), self.last[name].clip(max=self.width - 1)
            if name in self.gaps:
                within = (first[:, None] <= columns) & (columns <= last[:, None])
                past_gaps |= (within & ~self.gaps[name] & where[:, None]).any(axis=2)
                continue
            row, step = np.nonzero(where & (first <= last))
            np.add.at(open_ranges, (row, first[row, step]), 1)
            np.add.at(open_ranges, (row, last[row, step] + 1), -1)
        return past_gaps | (open_ranges.cumsum(axis=1)[:, :-1] > 0)


def ranges_in(allowed: Bools) -> tuple[Array, Array, bool]:
    """Of (rows, width, steps): each step's first and last reader, and whether any has a gap."""
    width, is_read = allowed.shape[1], allowed.any(axis=1)
    first = np.where(is_read, allowed.argmax(axis=1), width)
    last = np.where(is_read, width - 1 - allowed[:, ::-1].argmax(axis=1), -1)
    return first, last, bool((allowed.sum(axis=1) < last - first + 1).any())
