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
from maskspec_spec.rules import displaced_rows, however_counted, period_of
from maskspec_spec.streams import TIME, rule_matrix


@dataclass(frozen=True, eq=False)
class Experiment:
    """Two calls that must agree on the `judged` outputs of the first, which are (B, width)."""

    first: Batch
    second: Batch
    judged: Bools
    change: str = ""
    """How the second call differs. Empty if it differs in stream values alone: a perturbation."""
    culprit: str = ""
    """For a perturbation, what its cells are to the judged outputs."""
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
    if_refused: "Callable[[], Experiment] | None" = None
    """Builds one to make in its place, if the model refuses the second call."""
    outlier: float = 1
    """How many times their usual size the new values are. Rounding grows with them."""

    @property
    def is_perturbation(self) -> bool:
        return not self.change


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
    repeats_changes: bool = True
    """Otherwise a law makes each kind of change only once, and several in one call."""
    outlier: float = 1
    """How many times their usual size redrawn real numbers are."""

    @cached_property
    def output_steps(self) -> Array:
        return self.interface.output_steps(self.batch.length)

    @property
    def columns(self) -> Array:
        return np.arange(len(self.output_steps))

    @cached_property
    def real(self) -> Bools:
        """The (B, width) outputs that mean something: those about real steps."""
        interface, steps, valid = self.interface, self.output_steps, self.batch.valid
        if interface.pooled:
            return np.asarray(valid.any(axis=1, keepdims=True))
        if interface.width_at:
            return np.array([self._real_frames(row) for row in valid]) & self._within_a_document()
        # No pad and no document edge may lie within an output's lag.
        other = steps + interface.lag if interface.align == "start" else steps - interface.lag
        barriers = self.batch.segment_ids + np.cumsum(~valid, axis=1)
        same = barriers[:, steps] == barriers[:, other]
        return np.asarray(valid[:, steps] & valid[:, other] & same)

    def _within_a_document(self) -> Bools:
        """Under a stride, the frames whose own steps all lie in one document."""
        length, segment_ids = self.batch.length, self.batch.segment_ids
        if not segment_ids.any():
            return np.ones((1, 1), bool)
        steps, columns = period_of(self.interface, length) or (length, len(self.columns))
        edges = (np.arange(len(self.columns) + 1) * steps // columns).clip(max=length)
        first = np.minimum(edges[:-1], self.output_steps)
        last = np.maximum(edges[1:] - 1, self.output_steps)
        return np.asarray(segment_ids[:, first] == segment_ids[:, last])

    def _real_frames(self, valid: Bools) -> Bools:
        """Under a stride: the columns that a row has alone, or else those that span no pad."""
        count, interface = int(valid.sum()), self.interface
        if valid[:count].all() and interface.width_at and interface.width_at(count):
            return np.asarray(self.columns < len(interface.output_steps(count)))
        ends = np.append(self.output_steps[1:], len(valid))
        for name, stream in interface.streams.items():
            if stream.has_rule and stream.axis == TIME:
                newest = len(valid) - self._rule(name)[:, ::-1].argmax(axis=1)
                ends = np.maximum(ends, newest)
        pads = np.cumsum(np.append(0, ~valid))
        return np.asarray(valid[self.output_steps] & (pads[ends] == pads[self.output_steps]))

    @cached_property
    def stride(self) -> int:
        """The steps from one frame, or chunk of frames, to the next, as the rules show it."""
        if not self.interface.width_at:
            return 1
        rises = [0]
        for name, stream in self.interface.streams.items():
            if stream.has_rule and stream.axis == TIME:
                rule = self._rule(name)
                whole = rule[rule.any(axis=1) & ~rule[:, -1]]  # The row's end cuts others short.
                ends = rule.shape[1] - whole[:, ::-1].argmax(axis=1)
                rises += np.diff(np.unique(ends)).tolist()
        return int(np.gcd.reduce(rises)) or -(-self.batch.length // len(self.columns))

    @cached_property
    def cut_off(self) -> Bools:
        """The output columns that a rule would let read more, if the row went on."""
        found = np.zeros(len(self.columns), bool)
        for name, stream in self.interface.streams.items():
            if stream.has_rule and stream.axis == TIME:
                longer = rule_matrix(name, stream, len(self.columns), self.batch.length + 1)
                found |= longer[:, -1]
        return found & ~found.all()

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
        return displaced_rows(self.interface, self.batch)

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
                rule = self._rule(name)[None]
                if self.displaced.any():
                    rule = however_counted(rule[0], stream.axis, interface, self.batch)
                starts, ends, has_gaps = ranges_in(rule)
                shape = first[name].shape
                first[name], last[name] = (np.broadcast_to(each, shape) for each in (starts, ends))
                if has_gaps:
                    gaps[name] = np.broadcast_to(~rule, (shape[0], width, shape[1]))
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

    def perturbation(self, cells: Cells, judged: Bools, culprit: str, **fields: Any) -> Experiment:
        second = self.redraw(self.batch, cells)
        fields |= {"culprit": culprit, "outlier": self.outlier}
        return Experiment(self.batch, second, judged & self.real, **fields)

    def compare(
        self, second: Batch, row: int | None, steps: Array, change: str, to: int = 0, **fields: Any
    ) -> Experiment:
        """`second` holds only `steps` of one row, or of all, and holds them from step `to` on.

        An output is judged if it is still there, and has lost no cell that it may read.
        """
        interface, batch = self.interface, self.batch
        lost = batch.valid & ~np.isin(batch.steps, steps)
        has_lost_a_cell = (self.sight() & self.within_documents()).readers(self.cells(lost))
        is_still_real = replace(self, batch=replace(batch, valid=batch.valid & ~lost)).real
        new_steps, new_columns = interface.output_steps(second.length), self.columns
        shifts = steps - to - np.arange(len(steps))
        if interface.width_at and (period := period_of(interface, batch.length)):
            new_columns = new_columns - shifts[0] // period[0] * period[1]
        elif not (interface.pooled or interface.width_at):
            new_columns = to + np.searchsorted(steps, self.output_steps) - new_steps[0]
        has_a_column = (new_columns >= 0) & (new_columns < len(new_steps))
        judged = self.real & is_still_real & has_a_column & ~has_lost_a_cell
        if row is not None:
            judged &= self.in_row(row)
        if shifts.any():  # What a rule allows must not change as the steps move.
            judged &= ~(self.displaced | replace(self, batch=second).displaced)
        closes_a_gap = len(set(shifts.tolist())) > 1
        if closes_a_gap and any(stream.has_rule for stream in interface.streams.values()):
            judged = np.zeros_like(judged)  # Steps come closer, so even a window holds others.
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
