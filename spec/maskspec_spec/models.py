"""What the laws of a whole model speak of: a case, and the experiments that are built on it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from maskspec_spec.batch import Batch
from maskspec_spec.dependency import Cells, Dependency, ranges_in
from maskspec_spec.floats import Array, Bools
from maskspec_spec.interface import Interface
from maskspec_spec.oracle.masks import documents
from maskspec_spec.streams import TIME, rule_matrix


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
    moved: Array | None = None
    """For each column, how many columns earlier it lies in the second call."""
    reversed_rows: bool = False
    splits: tuple[int, ...] | None = None
    """The second call goes through `step`, in pieces of these lengths."""
    uncut: frozenset[str] = frozenset()
    """Streams on the time axis that each piece is given whole."""
    after: tuple[Batch, ...] = ()
    """Calls made before the second, with nothing restored in between."""
    optional: bool = False
    """A right model may refuse the second call."""
    must_be_finite: bool = False
    must_move: bool = False
    """The calls should differ: the law fails if no such experiment ever shows that."""
    needs_align: bool = False
    """A difference is a fault under only one of the two ways that the output could line up."""
    alternative: "Experiment | None" = None
    """Another reading of the law. It is enough that either holds."""


@dataclass(frozen=True, eq=False)
class ModelCase:
    """A batch, and what a law needs to build experiments on it."""

    interface: Interface
    batch: Batch
    redraw: Callable[[Batch, Cells], Batch]
    """Gives the batch with other values in these cells."""
    seed: int = 0
    is_example: bool = False
    """Whether the batch is the user's own."""
    training: bool = False
    cuts: Iterable[int | Array] = ()
    """The output columns at which to look for a leak: one, or one for each row as (B, 1)."""
    single_steps: int = 3
    """How many steps a cache is to take one at a time."""

    @cached_property
    def output_steps(self) -> Array:
        return self.interface.output_steps(self.batch.length)

    @property
    def columns(self) -> Array:
        return np.arange(len(self.output_steps))

    @cached_property
    def real(self) -> Bools:
        """The (B, width) outputs that mean something, since they are about real steps."""
        interface, steps, valid = self.interface, self.output_steps, self.batch.valid
        if interface.pooled:
            return np.asarray(valid.any(axis=1, keepdims=True))
        if interface.width_at:
            return np.array([self._real_frames(row) for row in valid])
        # No pad and no document edge may lie within an output's lag.
        other = steps + interface.lag if interface.align == "start" else steps - interface.lag
        barriers = self.batch.segment_ids + np.cumsum(~valid, axis=1)
        same = barriers[:, steps] == barriers[:, other]
        return np.asarray(valid[:, steps] & valid[:, other] & same)

    def _real_frames(self, valid: Bools) -> Bools:
        """Under a stride: the columns that a row has alone, or else those that span no pad."""
        count, interface = int(valid.sum()), self.interface
        if valid[:count].all() and interface.allows(count):
            return np.asarray(self.columns < len(interface.output_steps(count)))
        ends = np.append(self.output_steps[1:], len(valid))
        for name, stream in interface.streams.items():
            if stream.has_rule and stream.axis == TIME:
                newest = len(valid) - self._rule(name)[:, ::-1].argmax(axis=1)
                ends = np.maximum(ends, newest)
        pads = np.cumsum(np.append(0, ~valid))
        return np.asarray(valid[self.output_steps] & (pads[ends] == pads[self.output_steps]))

    def in_row(self, row: int) -> Bools:
        """True for one row, as (B, 1)."""
        return np.asarray(np.arange(len(self.batch.valid))[:, None] == row)

    def cells(self, on_time: Any, elsewhere: Any = False) -> Cells:
        """The same cells in every stream on the time axis, and the same in all others."""
        batch = self.batch
        return {
            name: np.broadcast_to(on_time if batch.axes[name] == TIME else elsewhere, v.shape[:2])
            for name, v in batch.values.items()
        }

    def pads(self) -> Cells:
        return {name: ~self.batch.valid_on(axis) for name, axis in self.batch.axes.items()}

    def readable(self, first: Any = 0, last: Any = None) -> Dependency:
        """One range of output columns for the time axis. Left out, all may read everything."""
        width = len(self.columns)
        return Dependency(
            width, self.cells(first, 0), self.cells(width if last is None else last, width)
        )

    def _rule(self, name: str) -> Bools:
        length = self.batch.values[name].shape[1]
        return rule_matrix(name, self.interface.streams[name], len(self.columns), length)

    @cached_property
    def displaced(self) -> Bools:
        """The (B, 1) rows in which a rule's columns could be counted in more than one way.

        A model may count chunks, say, from the first column or from a document's first real step.
        """
        streams, valid = self.interface.streams, self.batch.valid
        rules = [self._rule(name) for name, stream in streams.items() if stream.has_rule]
        slides = all(np.array_equal(rule[1:, 1:], rule[:-1, :-1]) for rule in rules)
        if slides and not self.interface.width_at:
            return np.zeros((len(valid), 1), bool)
        padded = [
            (v[:, 1:] > v[:, :-1]).any(axis=1) for v in (valid, *self.batch.other_valid.values())
        ]
        return np.asarray(np.any([*padded, self.batch.segment_ids.any(axis=1)], axis=0)[:, None])

    def sight(self, *, strict: bool = True, from_start: bool = False) -> Dependency:
        """What the streams' `see` allows. Unless `strict`, targets may be read."""
        everything, interface = self.readable(), self.interface
        width, first, last, gaps = everything.width, {**everything.first}, {**everything.last}, {}
        event_start, event_stop = self.batch.steps, self.batch.steps + 1
        if interface.clock:
            event_start, event_stop = _runs(self.batch.values[interface.clock], slice(None))
        offset = 0 if from_start else self.output_steps[0]
        for name, stream in interface.streams.items():
            if stream.has_rule:
                starts, ends, has_gaps = ranges_in(self._rule(name))
                first[name] = np.where(self.displaced, 0, starts)
                last[name] = np.where(self.displaced, width, ends)
                if has_gaps:
                    gaps[name] = ~self._rule(name) & ~self.displaced[..., None]
            elif stream.is_bound:
                first[name] = (
                    event_stop if strict and stream.see == "before" else event_start
                ) - offset
            elif strict and stream.see == "never":
                first[name] = np.full_like(first[name], width)
        return Dependency(width, first, last, gaps)

    def within_documents(self) -> Dependency:
        first, after = _runs(self.batch.segment_ids, self.output_steps)
        return self.readable(first, after - 1)

    def edit(self, cells: Cells, judged: Bools, culprit: str, **fields: Any) -> Experiment:
        second = self.redraw(self.batch, cells)
        return Experiment(self.batch, second, judged & self.real, culprit=culprit, **fields)

    def compare(
        self, second: Batch, row: int | None, steps: Array, change: str, to: int = 0, **fields: Any
    ) -> Experiment:
        """`second` holds only `steps` of one row, or of all, and holds them from step `to` on.

        An output is judged if it is still there, and has lost no cell that it may read.
        """
        interface, batch = self.interface, self.batch
        lost = batch.valid & ~np.isin(batch.steps, steps)
        judged = self.real & ~(self.sight() & self.within_documents()).readers(self.cells(lost))
        judged &= replace(self, batch=replace(batch, valid=batch.valid & ~lost)).real
        new_steps, new_columns = interface.output_steps(second.length), self.columns
        if not (interface.pooled or interface.width_at):
            new_columns = to + np.searchsorted(steps, self.output_steps) - new_steps[0]
        judged &= (new_columns >= 0) & (new_columns < len(new_steps))
        if row is not None:
            judged &= self.in_row(row)
        shifts = steps - to - np.arange(len(steps))
        has_rule = any(stream.has_rule for stream in interface.streams.values())
        if shifts.any():  # What a rule allows must not change as the steps move.
            judged &= ~(self.displaced | replace(self, batch=second).displaced)
            judged &= not (has_rule and np.ptp(shifts))
        fields["needs_align"] = interface.align is None and interface.most_columns is not None
        moved = np.where(judged.any(axis=0), self.columns - new_columns, 0)
        return Experiment(batch, second, judged, change, moved=moved, **fields)


def _runs(values: Array, among: Any) -> tuple[Array, Array]:
    """For each cell, where its run of equal values starts and stops among some steps of its row."""
    numbers = documents(values)
    start, stop = (
        np.array([np.searchsorted(row[among], row, side) for row in numbers])
        for side in ("left", "right")
    )
    return start, stop
