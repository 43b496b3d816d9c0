"""Measuring the difference between an experiment's two calls."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from maskspec.core.arrays import to_numpy
from maskspec.leakage.outputs import Output
from maskspec.leakage.subject import Subject
from maskspec.runtime.variants import Variant
from maskspec_spec import tolerance
from maskspec_spec.floats import Array, Bools
from maskspec_spec.law import Violation, require
from maskspec_spec.models import Experiment

_CHUNK = 2**22
NOTHING_JUDGED = "no output is about a step that it could judge"


@dataclass(frozen=True)
class Gap:
    """The largest relative difference between an experiment's calls, and where it is."""

    experiment: Experiment
    size: float = 0.0
    path: str = ""
    cell: tuple[int, int, int] = (0, 0, 0)
    """The row, column and feature in the first call."""
    values: tuple[float, float] = (0.0, 0.0)
    unreadable: bool = False
    """Whether a NaN, other than leading ones that both calls share, hid some of it."""
    variant: Variant = field(default_factory=Variant)
    threshold: float = 0.0
    """For a leak, the size that it had to pass."""
    by_step: Array | None = None
    """The largest difference at each (B, width) output."""
    message: str = ""
    """For a fault that is not a difference."""


def judged_pairs(
    subject: Subject, first: Output, second: Output, experiment: Experiment
) -> Iterator[tuple[str, int, Tensor, Tensor, Tensor]]:
    """Each path and row, with some judged columns and both calls' values at them."""
    # `step` may name its first array differently from `fn`.
    others = {next(iter(first.values)): next(iter(second.values.values())), **second.values}
    for path, ones in first.values.items():
        other = others.get(path)
        if other is None or (experiment.change and path in subject.layout.per_key):
            continue
        if ones.shape[2] != other.shape[2]:
            raise Violation(f"returned {ones.shape[2]} features, and then {other.shape[2]}")
        for row in np.flatnonzero(experiment.judged.any(axis=1)).tolist():
            judged = torch.from_numpy(np.flatnonzero(experiment.judged[row]))
            twin = other[-1 - row if experiment.reversed_rows else row].to(ones.device)
            for columns in judged.split(max(_CHUNK // ones.shape[2], 1)):
                there = (
                    columns
                    if experiment.moved is None
                    else columns - torch.from_numpy(experiment.moved)[columns]
                )
                yield path, row, columns, _at(ones[row], columns), _at(twin, there)


def _at(values: Tensor, columns: Tensor) -> Tensor:
    start, stop = int(columns[0]), int(columns[-1]) + 1
    return values[start:stop] if stop - start == len(columns) else values[columns]


def gap_between(subject: Subject, first: Output, second: Output, experiment: Experiment) -> Gap:
    """Raises NoEvidence if the calls share no judged number."""
    worst, unreadable, compared = Gap(experiment), False, False
    by_step = np.zeros(experiment.judged.shape)
    for path, row, columns, a, b in judged_pairs(subject, first, second, experiment):
        if a.dtype == b.dtype and torch.equal(a, b):
            compared = True
            continue
        if not a.is_floating_point():  # float32 would merge large whole numbers.
            a, b = (torch.from_numpy(x.numpy(force=True).astype(np.float64)) for x in (a, b))
        wide = torch.promote_types(a.dtype, torch.float32)
        a, b = a.to(wide), b.to(wide)
        # A cell is measured against itself or a typical one. The largest may be a banned logit.
        sizes = (a - b).abs_().div_(a.abs().clamp_(min=_typical(a)))
        nans = a.isnan() | b.isnan() if not sizes.amax().isfinite() else None
        if nans is not None:
            leading = (a.isnan() & b.isnan()).cumprod(0).bool() & (not experiment.must_be_finite)
            if holds_nan(experiment):  # Real data has gaps, so NaN is a value like any other.
                leading = nans = a.isnan() & b.isnan()
            unreadable = unreadable or bool((nans & ~leading).any())
            sizes = torch.where(nans | (a == b), 0, sizes.nan_to_num(torch.inf, torch.inf))
        compared = compared or nans is None or not nans.all()
        largest = sizes.amax(1).numpy(force=True)
        by_step[row, columns.numpy()] = np.maximum(by_step[row, columns.numpy()], largest)
        if (size := float(largest.max())) > worst.size:
            at = int(largest.argmax())
            feature = int(sizes[at].argmax())
            values = float(a[at, feature]), float(b[at, feature])
            worst = Gap(experiment, size, path, (row, int(columns[at]), feature), values)
    require(compared or unreadable, NOTHING_JUDGED)
    return replace(worst, unreadable=unreadable, by_step=by_step)


def holds_nan(experiment: Experiment) -> bool:
    streams = (*experiment.first.values.values(), *experiment.second.values.values())
    return any(np.isnan(values).any() for values in streams)


def least_effect(dtype: str) -> float:
    """The smallest difference that shows an input to be read."""
    return min(tolerance.rounding_floor(dtype), tolerance.LEAST_EFFECT)


def moved_outputs(first: Output, second: Output) -> Bools:
    """The (B, width) outputs at which two calls of one shape differ."""
    moved = []
    for path, a in first.values.items():
        b = second.values.get(path, a)
        limit = least_effect(first.dtypes[path]) * _typical(a) if a.is_floating_point() else 0
        rows = [
            ((x != y) if not limit else (x - y).abs() > limit).any(1)
            for x, y in zip(a, b, strict=True)
        ]
        moved.append(torch.stack(rows).numpy(force=True))
    return np.asarray(np.any(moved, axis=0))


def _typical(values: Tensor) -> float:
    sample = np.abs(to_numpy(values.flatten()[:: values.numel() // 2000 + 1]).astype(np.float64))
    sample = sample[(sample > 0) & (sample < tolerance.BANNED_LOGIT)]
    return (
        float(np.sort(sample)[int(tolerance.TYPICAL_QUANTILE * len(sample))])
        if len(sample)
        else 1.0
    )


def floor_for(dtype: str, experiment: Experiment) -> float:
    reshaped, moved = bool(experiment.change), bool(np.any(experiment.moved))
    return tolerance.rounding_floor(dtype, reshaped=reshaped, moved=moved) * experiment.outlier
