"""Which output may read which input. Edits, proofs and pictures all derive from it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from maskspec_spec.floats import Array, Bools

Cells = Mapping[str, Bools]
"""Some input cells: for each stream, a (B, T) array that is True at them."""


@dataclass(frozen=True, eq=False)
class Dependency:
    """For each input cell, the first and last output column of its own row that may read it.

    Both are (B, T) for each stream. Where the first is past the last, no column may.
    """

    width: int
    first: Mapping[str, Array]
    last: Mapping[str, Array]

    def __and__(self, other: "Dependency") -> "Dependency":
        first = {name: np.maximum(own, other.first[name]) for name, own in self.first.items()}
        last = {name: np.minimum(own, other.last[name]) for name, own in self.last.items()}
        return Dependency(self.width, first, last)

    def hidden_from(self, column: int | Array) -> Cells:
        """The cells that a column may not read: one column, or one for each row as (B, 1)."""
        return {
            name: (column < first) | (self.last[name] < column)
            for name, first in self.first.items()
        }

    def readers(self, cells: Cells) -> Bools:
        """The (B, width) outputs that may read any of `cells`."""
        rows = len(next(iter(self.first.values())))
        open_ranges = np.zeros((rows, self.width + 1), np.int64)
        for name, where in cells.items():
            first, last = self.first[name].clip(0), self.last[name].clip(max=self.width - 1)
            row, step = np.nonzero(where & (first <= last))
            np.add.at(open_ranges, (row, first[row, step]), 1)
            np.add.at(open_ranges, (row, last[row, step] + 1), -1)
        return open_ranges.cumsum(axis=1)[:, :-1] > 0
