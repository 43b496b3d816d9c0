"""What the laws of a whole model speak of: its interface, batches, cases and experiments."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from maskspec_spec.conventions import PadSide
from maskspec_spec.dependency import Cells, Dependency
from maskspec_spec.floats import Array, Bools
from maskspec_spec.oracle.masks import documents
from maskspec_spec.streams import Stream

OutputAlign = Literal["start", "end"]


@dataclass(frozen=True)
class Interface:
    """How a model is called, and how its output lines up with its input."""

    streams: Mapping[str, Stream]
    takes: Mapping[str, object]
    """The optional inputs that it names, with their defaults."""
    step_takes: Collection[str] | None = None
    """The same for its cached form. None if it has none."""
    pad_side: PadSide = "any"
    pinned: Sequence[int] | None = None
    """The only lengths that may be called."""
    lag: int = 0
    """How many columns fewer than steps the output has."""
    most_columns: int | None = None
    """For an output that stops growing, such as the last few steps."""
    align: OutputAlign | None = "end"
    """Which end a shorter output lines up with. None if that is open: both must then be right."""

    def output_steps(self, length: int) -> range:
        """The step that each output column is about."""
        width = min(length - self.lag, self.most_columns or length)
        return range(width) if self.align == "start" else range(length - width, length)

    def allows(self, length: int) -> bool:
        return length > self.lag and (self.pinned is None or length in self.pinned)


@dataclass(frozen=True, eq=False)
class Batch:
    values: Mapping[str, Array]
    valid: Bools
    segment_ids: Array
    omitted: frozenset[str] = frozenset()
    """Optional inputs that this call leaves out."""

    @property
    def length(self) -> int:
        return int(self.valid.shape[1])

    @property
    def steps(self) -> Array:
        """Each cell's step, as (B, T)."""
        return np.broadcast_to(np.arange(self.length), self.valid.shape)

    def with_rows(self, rows: Any) -> "Batch":
        values = {name: stream[rows] for name, stream in self.values.items()}
        valid, segment_ids = self.valid[rows], self.segment_ids[rows]
        return replace(self, values=values, valid=valid, segment_ids=segment_ids)

    def with_steps(self, steps: Any) -> "Batch":
        """These steps of every row, as one document without pads."""
        values = {name: stream[:, steps] for name, stream in self.values.items()}
        valid = np.ones_like(self.valid[:, steps])
        return replace(self, values=values, valid=valid, segment_ids=np.zeros(valid.shape, int))


@dataclass(frozen=True, eq=False)
class Experiment:
    """Two calls that must agree on the `judged` outputs of the first, which are (B, width)."""

    first: Batch
    second: Batch
    judged: Bools
    change: str = ""
    """How the second call differs. Empty if it differs in stream values alone: an edit."""
    culprit: str = ""
    """For an edit, what its cells are to the judged outputs."""
    moved: int = 0
    """How many columns earlier the judged outputs lie in the second call."""
    reversed_rows: bool = False
    splits: tuple[int, ...] | None = None
    """The second call goes through `step`, in pieces of these lengths."""
    after: tuple[Batch, ...] = ()
    """Calls made before the second, with nothing restored in between."""
    optional: bool = False
    """A right model may refuse the second call."""
    must_be_finite: bool = False
    needs_align: bool = False
    """A difference is a fault under only one of the two ways that the output could line up."""


@dataclass(frozen=True, eq=False)
class ModelCase:
    """A batch, and what a law needs to build experiments on it."""

    interface: Interface
    batch: Batch
    redraw: Callable[[Batch, Cells], Batch]
    """Gives the batch with other values in these cells."""
    seed: int = 0
    training: bool = False
    cuts: Iterable[int | Array] = ()
    """The output columns at which to look for a leak: one, or one for each row as (B, 1)."""
    single_steps: int = 3
    """How many steps a cache is to take one at a time."""

    @cached_property
    def output_steps(self) -> Array:
        return np.array(self.interface.output_steps(self.batch.length), int)

    @property
    def columns(self) -> Array:
        return np.arange(len(self.output_steps))

    @cached_property
    def real(self) -> Bools:
        """The outputs that mean something: no pad or document edge lies within their lag."""
        steps, lag, valid = self.output_steps, self.interface.lag, self.batch.valid
        other = steps + lag if self.interface.align == "start" else steps - lag
        same = self.batch.segment_ids[:, steps] == self.batch.segment_ids[:, other]
        return np.asarray(valid[:, steps] & valid[:, other] & same)

    def in_row(self, row: int) -> Bools:
        """True for one row, as (B, 1)."""
        return np.asarray(np.arange(len(self.batch.valid))[:, None] == row)

    def cells(self, where: Any) -> Cells:
        """The same cells in every stream."""
        return dict.fromkeys(self.batch.values, np.broadcast_to(where, self.batch.valid.shape))

    def readable(self, first: Any = 0, last: Any = None) -> Dependency:
        """One range of output columns for every stream. Left out, all may read everything."""
        width = len(self.columns)
        return Dependency(width, self.cells(first), self.cells(width if last is None else last))

    def sight(self, *, strict: bool = True, from_start: bool = False) -> Dependency:
        """What the streams' `see` allows. Unless `strict`, targets may be read."""
        everything = self.readable()
        own_column = self.batch.steps - (0 if from_start else self.output_steps[0])
        first = {
            "upto": own_column,
            "before": own_column + 1 if strict else own_column,
            "all": np.zeros_like(own_column),
            "never": np.full_like(own_column, everything.width if strict else 0),
        }
        streams = self.interface.streams
        return replace(everything, first={name: first[streams[name].see] for name in streams})

    def within_documents(self) -> Dependency:
        numbers = documents(self.batch.segment_ids)
        first, after = (
            np.array([np.searchsorted(row[self.output_steps], row, side) for row in numbers])
            for side in ("left", "right")
        )
        return self.readable(first, after - 1)

    def edit(self, cells: Cells, judged: Bools, culprit: str, **fields: Any) -> Experiment:
        second = self.redraw(self.batch, cells)
        return Experiment(self.batch, second, judged & self.real, culprit=culprit, **fields)

    def compare(
        self, second: Batch, row: int | None, steps: slice, change: str, to: int = 0, **fields: Any
    ) -> Experiment:
        """`second` holds only `steps` of one row, or of all, and holds them from step `to` on.

        An output is judged if it is still there, and has lost no cell that it may read.
        """
        interface, batch = self.interface, self.batch
        lost = batch.valid & ((batch.steps < steps.start) | (batch.steps >= steps.stop))
        judged = self.real & ~(self.sight() & self.within_documents()).readers(self.cells(lost))
        judged &= replace(self, batch=replace(batch, valid=batch.valid & ~lost)).real
        new_steps = interface.output_steps(second.length)
        moved = int(steps.start - to + new_steps.start - self.output_steps[0])
        judged &= (moved <= self.columns) & (self.columns < moved + len(new_steps))
        if row is not None:
            judged &= self.in_row(row)
        fields["needs_align"] = interface.align is None and interface.most_columns is not None
        return Experiment(batch, second, judged, change, moved=moved, **fields)
