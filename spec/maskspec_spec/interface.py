"""How a model is called, and how its output lines up with its input."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from maskspec_spec.conventions import PadSide
from maskspec_spec.floats import Array
from maskspec_spec.streams import TIME, Stream

OutputAlign = Literal["start", "end"]
OPTIONAL_INPUTS = ("valid", "segment_ids", "position_ids")
"""What a model is given for its time axis, if it names them."""


def valid_name(axis: str | None) -> str:
    """The optional input that tells an axis's real steps from its pads."""
    return "valid" if axis == TIME else f"{axis}_valid"


@dataclass(frozen=True)
class Interface:
    streams: Mapping[str, Stream]
    takes: Mapping[str, object]
    """The optional inputs that it names, with their defaults."""
    step_takes: Collection[str] | None = None
    """The same for its cached form. None if it has none."""
    pad_side: PadSide = "any"
    pinned: Sequence[int] | None = None
    """The only lengths to run, but for a row without its pads."""
    clock: str | None = None
    """The stream whose equal values make several steps one event."""
    valid_as: Collection[str] = ()
    """Other names for `valid` among `takes` and `step_takes`, such as `attention_mask`."""
    ungiven: Collection[str] = ()
    """Streams that the model is not given, as a clock need not be."""
    equal_axes: bool = False
    """Whether every axis must be as long as the time axis."""
    lag: int = 0
    """How many columns fewer than steps the output has."""
    most_columns: int | None = None
    """For an output that stops growing, such as the last few steps."""
    width_at: Callable[[int], int | None] | None = None
    """For any other output, as under a stride: its columns at a length. None if that is refused."""
    pooled: bool = False
    """Whether the output has no time axis. It then counts as one column."""
    align: OutputAlign | None = "end"
    """Which end a shorter output lines up with. None if that is open: both must then be right."""

    @property
    def other_axes(self) -> list[str]:
        return sorted({stream.axis or TIME for stream in self.streams.values()} - {TIME})

    @property
    def packs(self) -> bool:
        return bool(self.takes.keys() & {"segment_ids", "position_ids"})

    @property
    def padded_axes(self) -> list[str]:
        return self._told_of_pads(self.takes) if self.pad_side != "none" else []

    @property
    def step_takes_pads(self) -> bool:
        return set(self.padded_axes) <= set(self._told_of_pads(self.step_takes or ()))

    def _told_of_pads(self, takes: Collection[str]) -> list[str]:
        names = {"valid" if name in self.valid_as else name for name in takes}
        return [axis for axis in (TIME, *self.other_axes) if valid_name(axis) in names]

    @property
    def example_shape(self) -> tuple[int, int | None] | None:
        """The rows of the user's own example, and its steps if it has a time axis."""
        shapes = {s.axis: s.example.shape for s in self.streams.values() if s.example is not None}
        if not shapes:
            return None
        return next(iter(shapes.values()))[0], shapes[TIME][1] if TIME in shapes else None

    def output_steps(self, length: int) -> Array:
        """The step that each output column is about."""
        if self.width_at:
            width = self.width_at(length) or 1
            return np.arange(width) * length // width
        width = 1 if self.pooled else min(length - self.lag, self.most_columns or length)
        return np.arange(width) if self.align == "start" else np.arange(length - width, length)

    def allows(self, length: int) -> bool:
        return (self.pinned is None or length in self.pinned) and self.has_an_output(length)

    def has_an_output(self, length: int) -> bool:
        return length > self.lag and (self.width_at is None or bool(self.width_at(length)))
