"""Does an experiment show a leak, or only rounding?"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from maskspec.auditing.model import Model, Refusal, Run
from maskspec.auditing.stand_ins import Nudge
from maskspec_spec.floats import FLOATS, Array, epsilon
from maskspec_spec.law import NoEvidence
from maskspec_spec.models import Batch, Experiment

_CHUNK = 2**20
_ABOVE_NOISE = 30
_LARGEST_SCORE = 1e7  # Far past any trained model's, and near where a fill of -1e9 gives way.


class Doubt(Exception):
    """The experiment ran, and cannot be read either way."""


class Gap(NamedTuple):
    """The largest relative difference between two runs, and where it is in the first."""

    size: float = 0.0
    row: int = 0
    step: int = 0
    nans: bool = False


@dataclass(frozen=True)
class Finding:
    experiment: Experiment
    gap: Gap
    first: Array
    second: Array
    message: str = ""
    """For a fault that is not a difference."""


def gap_between(first: Run, second: Run, experiment: Experiment) -> Gap:
    """Raises NoEvidence if the runs share no judged cell."""
    if first.values.shape[2] != second.values.shape[2]:
        raise Refusal(f"returned shapes {first.shape} and {second.shape}, which do not compare")
    start = max(first.first_step, second.first_step + experiment.moved)
    rows, steps = np.nonzero(experiment.judged[:, start:])
    if not len(rows):
        raise NoEvidence
    steps, worst, nans = steps + start, Gap(), False
    others = second.values[::-1] if experiment.reversed_rows else second.values
    per_chunk = max(_CHUNK // first.values.shape[2], 1)
    for begin in range(0, len(rows), per_chunk):
        row, step = rows[begin : begin + per_chunk], steps[begin : begin + per_chunk]
        a = first.values[row, step - first.first_step]
        b = others[row, step - experiment.moved - second.first_step]
        if np.array_equal(a, b):
            nans = nans or not np.isfinite(a).any(axis=1).all()
            continue
        a, b = (x if x.dtype.kind == "f" else x.astype(np.float64) for x in (a, b))
        # A cell is measured against itself or a typical one. The largest may be a banned logit.
        sizes = np.abs(a - b) / np.maximum(np.abs(a), _typical(a))
        if not np.isfinite(sizes).all():
            unreadable = np.isnan(a) | np.isnan(b)
            nans = nans or bool(unreadable.any())
            sizes = np.where(unreadable | (a == b), 0, np.nan_to_num(sizes, nan=np.inf))
        cell = int(sizes.max(axis=1).argmax())
        worst = max(worst, Gap(float(sizes[cell].max()), int(row[cell]), int(step[cell])))
    return worst._replace(nans=nans)


def _typical(values: Array) -> float:
    sample = np.abs(values.ravel()[:: values.size // 2000 + 1])
    sample = sample[(sample > 0) & (sample < 1e8)]
    # A high quantile, since most of a peaked softmax's output is near 0.
    return float(np.quantile(sample, 0.75)) if len(sample) else 1.0


def rounding_floor(dtype: str, experiment: Experiment) -> float:
    """The gap that rounding may always explain. Other shapes sum in another order."""
    if dtype not in FLOATS:
        return 0.0
    if dtype == "float64":  # Other positions read other rows of tables that were made in float32.
        return 1e-5 if experiment.moved else 1e-9 if experiment.change else 1e-11
    if dtype == "float32":
        return 2e-4 if experiment.change else 1e-5
    return (32 if experiment.change else 8) * epsilon(dtype)


@dataclass
class Judge:
    """Judges experiments in the sandbox's present setting."""

    model: Model
    _kept: tuple[Batch, Run] | None = None
    _random: bool | None = None
    blurred: dict[str, float] = field(default_factory=dict)
    """By dtype, the largest gap of an edit that was put down to rounding."""

    def baseline(self, batch: Batch) -> Run:
        if self._kept is None or self._kept[0] is not batch:
            self._kept = None  # Let it go first: an output can be as large as the weights.
            self._kept = batch, self.model.run(batch)
        return self._kept[1]

    def second_run(self, experiment: Experiment) -> Run:
        for number, batch in enumerate(experiment.after):
            self.model.run(batch, fresh=not number)
        fresh = not experiment.after
        return self.model.run(experiment.second, splits=experiment.splits, fresh=fresh)

    def judge(self, experiment: Experiment) -> Finding | None:
        """None if the law held. Raises Refusal, Doubt, or NoEvidence if the setting cannot tell."""
        setting = self.model.sandbox.setting
        first, second = self.baseline(experiment.first), self.second_run(experiment)
        gap = gap_between(first, second, experiment)
        if setting.scale != 1 and (gap.nans or max(first.peak, second.peak) > _LARGEST_SCORE):
            raise NoEvidence
        if experiment.after and first.changed_input:
            return _finding(
                first, second, experiment, gap, f"the call changed {first.changed_input}"
            )
        if gap.size > rounding_floor(first.dtype, experiment) and self._is_real(
            experiment, first, second, gap
        ):
            return _finding(first, second, experiment, gap)
        if gap.nans:
            return self._on_nan(experiment, first, second)
        is_new = not experiment.change and gap.size > self.blurred.get(first.dtype, 0)
        if is_new and (first.dtype == "float64" or not self._twins_agree(experiment)):
            self.blurred[first.dtype] = gap.size
        return None

    def _is_real(self, experiment: Experiment, first: Run, second: Run, gap: Gap) -> bool:
        if experiment.change and not experiment.after and self._is_random(experiment.first, first):
            raise NoEvidence("it draws random numbers, so calls of other shapes do not compare")
        if not experiment.change and first.drawn != second.drawn:
            raise Doubt("how many random numbers it draws depends on its input")
        same = replace(experiment, moved=0, reversed_rows=False)
        wobble = gap_between(first, self.model.run(experiment.first), same).size
        if wobble > 100 * rounding_floor(first.dtype, replace(same, change="")):
            self.model.is_unsteady = True
        if self.model.is_unsteady:
            if experiment.after:
                return True
            raise Doubt("equal calls give different outputs, so a change shows nothing")
        return gap.size > _ABOVE_NOISE * max(wobble, self._noise(experiment, first, second))

    def _is_random(self, batch: Batch, run: Run) -> bool:
        if self._random is None:
            every = Experiment(batch, batch, batch.valid)
            gap = gap_between(run, self.model.run(batch, seed=500), every)
            self._random = gap.size > rounding_floor(run.dtype, every)
        return self._random

    def _noise(self, experiment: Experiment, first: Run, second: Run) -> float:
        """How far the judged cells move when every weight moves by one rounding step."""
        sandbox, setting = self.model.sandbox, self.model.sandbox.setting
        if first.dtype not in FLOATS:
            return 0.0
        if not any(True for _ in sandbox.tensors()):
            return 0.0 if first.dtype == "float64" else min(30 * epsilon(first.dtype), 0.005)
        in_first = replace(experiment, moved=0, reversed_rows=False)
        sandbox.enter(setting, Nudge(tables_too=bool(experiment.change)))
        try:
            noise = gap_between(first, self.model.run(experiment.first), in_first).size
            if not experiment.change:  # Outliers in the edit bring their own rounding.
                noise = max(noise, gap_between(second, self.second_run(experiment), in_first).size)
        finally:
            sandbox.enter(setting)
        # A routing decision that flips is no measure of rounding.
        return min(noise, 1e5 * epsilon(first.dtype) if setting.scale == 1 else np.inf, 0.01)

    def _twins_agree(self, experiment: Experiment) -> bool:
        """Run both inputs in one batch, where experts are given the same tokens for both."""
        a, b = experiment.first, experiment.second
        values = {name: np.concatenate([a.values[name], b.values[name]]) for name in a.values}
        twins = replace(a.mapped(lambda array: np.concatenate([array, array])), values=values)
        try:
            run = self.model.run(twins)
        except Refusal:
            return False
        one, other = (replace(run, values=half) for half in np.split(run.values, 2))
        return not gap_between(one, other, experiment).size

    def _on_nan(self, experiment: Experiment, first: Run, second: Run) -> Finding:
        if experiment.must_be_finite:
            plain = self.model.run(experiment.first.alone(slice(None)))
            for run in (first, second) if not np.isnan(plain.values).any() else ():
                broken = np.isnan(run.values).any(axis=2) & experiment.judged[:, run.first_step :]
                for row, column in np.argwhere(broken)[:1]:
                    gap = Gap(np.inf, int(row), int(column) + run.first_step)
                    message = f"real step {gap.step} of row {gap.row} is NaN beside pads"
                    return _finding(first, second, experiment, gap, message)
        raise Doubt("the output holds NaN or nothing finite, which shows nothing")


def _finding(
    first: Run, second: Run, experiment: Experiment, gap: Gap, message: str = ""
) -> Finding:
    step = max(gap.step, first.first_step)
    row = len(first.values) - 1 - gap.row if experiment.reversed_rows else gap.row
    outputs = first.at(gap.row, step).copy(), second.at(row, step - experiment.moved).copy()
    return Finding(experiment, gap, *outputs, message)
