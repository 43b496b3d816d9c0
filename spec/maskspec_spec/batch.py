"""The inputs of one call of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from maskspec_spec.floats import Array, Bools
from maskspec_spec.streams import TIME


@dataclass(frozen=True, eq=False)
class Batch:
    values: Mapping[str, Array]
    """Each stream as (B, steps, ...). One without an axis has one step."""
    axes: Mapping[str, str | None]
    """Each stream's axis."""
    valid: Bools
    segment_ids: Array
    other_valid: Mapping[str, Bools] = field(default_factory=dict)
    """What `valid` is to the time axis, for each other axis."""
    omitted: frozenset[str] = frozenset()
    """Optional inputs that this call leaves out."""

    @property
    def length(self) -> int:
        return int(self.valid.shape[1])

    @property
    def steps(self) -> Array:
        """Each cell's step on the time axis, as (B, T)."""
        return np.broadcast_to(np.arange(self.length), self.valid.shape)

    @property
    def has_pads(self) -> bool:
        return not all(valid.all() for valid in (self.valid, *self.other_valid.values()))

    @property
    def is_plain(self) -> bool:
        return not (self.has_pads or self.segment_ids.any())

    def valid_on(self, axis: str | None) -> Bools:
        if axis is None:
            return np.ones((len(self.valid), 1), bool)
        return self.valid if axis == TIME else self.other_valid[axis]

    def with_rows(self, rows: Any) -> "Batch":
        return replace(
            self,
            values={name: stream[rows] for name, stream in self.values.items()},
            valid=self.valid[rows],
            segment_ids=self.segment_ids[rows],
            other_valid={axis: valid[rows] for axis, valid in self.other_valid.items()},
        )

    def with_steps(self, steps: Any, axis: str = TIME) -> "Batch":
        """These steps of one axis in every row, as one document without pads."""
        values = {n: v[:, steps] if self.axes[n] == axis else v for n, v in self.values.items()}
        valid = np.ones_like(self.valid_on(axis)[:, steps])
        if axis != TIME:
            return replace(self, values=values, other_valid={**self.other_valid, axis: valid})
        return replace(self, values=values, valid=valid, segment_ids=np.zeros(valid.shape, int))

    def placed(self, steps: Array, start: int, length: int | None = None) -> "Batch":
        """Every row with `steps` side by side from `start` on, and pads around them."""
        place = np.arange(length or self.length) - start
        valid = np.broadcast_to((place >= 0) & (place < len(steps)), (len(self.valid), len(place)))
        return replace(self.with_steps(steps[place.clip(0, len(steps) - 1)]), valid=valid)
