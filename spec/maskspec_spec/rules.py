"""What a rule means in a row that does not start at column 0.

With pads on the left, or several documents, a model may count its chunks or frames from the first
column, from the first real step, or from each document's. Only what all of these forbid is a leak.
They agree if the steps that are skipped are a multiple of the rule's period.
"""

from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from maskspec_spec.batch import Batch
from maskspec_spec.floats import Array, Bools
from maskspec_spec.interface import Interface
from maskspec_spec.streams import TIME, Stream, rule_matrix

Period = tuple[int, int]
"""So many steps, and so many output columns."""


def period_of(interface: Interface, length: int) -> Period | None:
    """The least shift that leaves every rule as it is: 4 steps and 1 column for a stride of 4."""
    ruled = tuple((name, stream) for name, stream in interface.streams.items() if stream.has_rule)
    if any(stream.axis != TIME for _, stream in ruled):
        return None
    if not (ruled or interface.width_at):
        return 1, 1
    return _period(ruled, len(interface.output_steps(length)), length, bool(interface.width_at))


@lru_cache(64)
def _period(
    ruled: tuple[tuple[str, Stream], ...], width: int, length: int, is_strided: bool
) -> Period | None:
    rules = [rule_matrix(name, stream, width, length) for name, stream in ruled]
    for steps in range(1, max(length // 2, 1) + 1):
        share = steps * width / length
        for columns in sorted({int(share), int(share) + 1}) if is_strided else [steps]:
            # The first row alone rules out most shifts, and is cheap.
            if (
                rules
                and 0 < columns < width
                and all(
                    np.array_equal(rule[columns, steps:], rule[0, :-steps])
                    and np.array_equal(rule[columns:, steps:], rule[:-columns, :-steps])
                    for rule in rules
                )
            ):
                return steps, columns
    return None


def _skipped_steps(batch: Batch) -> tuple[Array, Array]:
    """For each step: the pads before it, and those together with all earlier documents."""
    pads = np.cumsum(~batch.valid, axis=1)
    real_before: Array = np.cumsum(batch.valid, axis=1) - batch.valid
    starts_document = np.diff(batch.segment_ids, prepend=-1) != 0
    return pads, pads + np.maximum.accumulate(np.where(starts_document, real_before, 0), axis=1)


def displaced_rows(interface: Interface, batch: Batch) -> Bools:
    """The (B, 1) rows in which the ways to count may disagree."""
    period = period_of(interface, batch.length)
    rows = [
        ((skipped % period[0] if period else skipped) > 0) & batch.valid
        for skipped in _skipped_steps(batch)
    ]
    if period is None:
        rows += [valid[:, 1:] > valid[:, :-1] for valid in batch.other_valid.values()]
    return np.asarray(np.concatenate(rows, axis=1).any(axis=1, keepdims=True))


def however_counted(rule: Bools, axis: str | None, interface: Interface, batch: Batch) -> Bools:
    """What a (width, steps) rule allows in each row, under any way to count: (B, width, steps)."""
    (width, length), output_steps = rule.shape, interface.output_steps(batch.length)
    steps, (pads, earlier) = np.arange(length), _skipped_steps(batch)
    same_document = batch.segment_ids[:, output_steps, None] == batch.segment_ids[:, None]
    countings: list[tuple[Array, Any]] = [
        (np.zeros_like(pads), True),
        (pads, True),
        (earlier, same_document if axis == TIME else True),
    ]
    # Under a stride, the skipped steps may end inside a frame, which is rounded either way.
    stride = batch.length / width if interface.width_at else 1
    slack = int(np.ceil(stride)) if interface.width_at else 0
    allowed = np.repeat(rule[None], len(batch.valid), axis=0)
    for skipped, applies in countings:
        if axis == TIME:
            counted = [steps - skipped + np.where(skipped, slip, 0) for slip in {-slack, 0, slack}]
        else:
            counted = [steps[None], np.cumsum(batch.valid_on(axis), axis=1) - 1]
        for rounded, s in product((np.floor, np.ceil), counted):
            t = np.arange(width) - rounded(skipped[:, output_steps] / stride).astype(int)
            allowed |= applies & rule[t.clip(0)[:, :, None], s.clip(0, length - 1)[:, None]]
    return np.where(displaced_rows(interface, batch)[..., None], allowed, rule)
