"""Does an experiment show a leak, or only rounding and chance?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from maskspec.auditing.conditions import (
    NO_DROPOUT,
    STEADY_DRAWS,
    Conditions,
    nudged,
)
from maskspec.auditing.model import Model, Output
from maskspec.auditing.observation import largest_score, observed
from maskspec.evidence import Outcome
from maskspec_spec import tolerance
from maskspec_spec.floats import epsilon
from maskspec_spec.law import NoEvidence, Violation, require
from maskspec_spec.models import Batch, Experiment

Baseline = Callable[[Batch, Conditions], Output]
"""Runs the first call of an experiment, which many experiments share."""
_CHUNK = 2**22
_NOTHING_JUDGED = "no output is about a step that it could judge"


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
    conditions: Conditions = ()
    threshold: float = 0.0
    """For a leak, the size that it had to pass."""
    message: str = ""
    """For a fault that is not a difference."""


def _pairs(
    model: Model, first: Output, second: Output, experiment: Experiment
) -> Iterator[tuple[str, int, Tensor, Tensor, Tensor]]:
    """Each path and row, with some judged columns and both calls' values at them."""
    # `step` may name its first array differently from `fn`.
    others = {next(iter(first.values)): next(iter(second.values.values())), **second.values}
    for path, ones in first.values.items():
        other = others.get(path)
        if other is None or (experiment.change and path in model.per_key):
            continue
        if ones.shape[2] != other.shape[2]:
            raise Violation(f"returned {ones.shape[2]} features, and then {other.shape[2]}")
        for row in np.flatnonzero(experiment.judged.any(axis=1)).tolist():
            judged = torch.from_numpy(np.flatnonzero(experiment.judged[row]))
            twin = other[-1 - row if experiment.reversed_rows else row].to(ones.device)
            for columns in judged.split(max(_CHUNK // ones.shape[2], 1)):
                yield (
                    path,
                    row,
                    columns,
                    _at(ones[row], columns),
                    _at(twin, columns - experiment.moved),
                )


def _at(values: Tensor, columns: Tensor) -> Tensor:
    start, stop = int(columns[0]), int(columns[-1]) + 1
    return values[start:stop] if stop - start == len(columns) else values[columns]


def gap_between(model: Model, first: Output, second: Output, experiment: Experiment) -> Gap:
    """Raises NoEvidence if the calls share no judged number."""
    worst, unreadable, compared = Gap(experiment), False, False
    for path, row, columns, a, b in _pairs(model, first, second, experiment):
        if a.dtype == b.dtype and torch.equal(a, b):
            compared = True
            continue
        wide = (
            torch.promote_types(a.dtype, torch.float32) if a.is_floating_point() else torch.float64
        )
        a, b = a.to(wide), b.to(wide)
        # A cell is measured against itself or a typical one. The largest may be a banned logit.
        sizes = (a - b).abs() / a.abs().clamp(min=_typical(a))
        nans = a.isnan() | b.isnan() if not sizes.max().isfinite() else None
        if nans is not None:
            leading = (a.isnan() & b.isnan()).cumprod(0).bool() & (not experiment.must_be_finite)
            unreadable = unreadable or bool((nans & ~leading).any())
            sizes = torch.where(nans | (a == b), 0, sizes.nan_to_num(torch.inf, torch.inf))
        compared = compared or nans is None or not nans.all()
        if (size := float(sizes.max())) > worst.size:
            at, feature = divmod(int(sizes.argmax()), sizes.shape[1])
            values = float(a[at, feature]), float(b[at, feature])
            worst = Gap(experiment, size, path, (row, int(columns[at]), feature), values)
    require(compared or unreadable, _NOTHING_JUDGED)
    return replace(worst, unreadable=unreadable)


def _typical(values: Tensor) -> float:
    sample = values.flatten()[:: values.numel() // 2000 + 1].abs()
    sample = sample[(sample > 0) & (sample < tolerance.BANNED_LOGIT)]
    # A high quantile, since most of a peaked softmax's output is near 0.
    return float(sample.quantile(0.75)) if len(sample) else 1.0


def floor_for(dtype: str, experiment: Experiment) -> float:
    reshaped, moved = bool(experiment.change), bool(experiment.moved)
    return tolerance.rounding_floor(dtype, reshaped=reshaped, moved=moved)


def second_call(model: Model, experiment: Experiment, conditions: Conditions, seed: int) -> Output:
    for number, batch in enumerate(experiment.after):
        model.run(batch, conditions, seed, fresh=not number)
    fresh = not experiment.after
    return model.run(experiment.second, conditions, seed, splits=experiment.splits, fresh=fresh)


def outcome_of(
    model: Model,
    baseline: Baseline,
    experiment: Experiment,
    conditions: Conditions,
    seed: int,
    *,
    exact: bool = False,
    unsteady: bool = False,
) -> tuple[Outcome, str | Gap]:
    """An outcome, with its reason or the gap that fails. Raises Violation or NoEvidence.

    `exact` says that a right model would repeat its output to the last bit.
    """
    again = partial(outcome_of, model, baseline, experiment, seed=seed, unsteady=unsteady)
    require(experiment.judged.any(), _NOTHING_JUDGED)
    first = baseline(experiment.first, conditions)
    reshaped = bool(experiment.change) and not experiment.after
    if reshaped and first.torch_draws and NO_DROPOUT not in conditions:
        return again(conditions=(*conditions, NO_DROPOUT))
    main = next(iter(first.values.values()))
    if main.shape[1] > model.warm_up and main[:, -1].isnan().all() and main.isnan().all():
        return "unsure", "the output is all NaN, which shows nothing"
    second = second_call(model, experiment, conditions, seed)
    gap = replace(gap_between(model, first, second, experiment), conditions=conditions)
    if experiment.after and first.changed_input:
        return "failed", replace(gap, message=f"the call changed {first.changed_input}")
    dtype = first.dtypes.get(gap.path, "float64")
    if gap.size > (0 if exact else floor_for(dtype, experiment)):
        if not experiment.change and first.torch_draws and STEADY_DRAWS not in conditions:
            return again(conditions=(*conditions, STEADY_DRAWS), exact=exact)
        if reshaped and (first.torch_draws or first.other_draws):
            other_seed = model.run(experiment.first, conditions, seed + 1)
            if _differ(model, first, other_seed, experiment) > floor_for(dtype, experiment):
                raise NoEvidence("it draws random numbers, so calls of other shapes do not compare")
        seen = observed(model, experiment.first, conditions, seed)
        if not experiment.change and (first.torch_draws or first.other_draws):
            shapes = observed(model, experiment.second, conditions, seed).draws
            states = {(each.torch_draws, each.other_draws) for each in (first, second)}
            if len(states) > 1 or shapes != seen.draws:
                return "unsteady", "how many random numbers it draws depends on its input"
        dtype = max(dtype, seen.coarsest, key=epsilon) if epsilon(dtype) else dtype
        repeats = (model.run(experiment.first, conditions, seed) for _ in range(2))
        wobble = max(_differ(model, first, repeat, experiment) for repeat in repeats)
        if unsteady or wobble > tolerance.UNSTEADY * tolerance.rounding_floor(dtype):
            if experiment.after:
                return "failed", gap
            return "unsteady", "equal calls give different outputs, so a change shows nothing"
        threshold = tolerance.ABOVE_NOISE * wobble
        if not exact:
            noise = _noise(model, first, second, gap, dtype, seed)
            threshold = max(threshold, tolerance.ABOVE_NOISE * noise, floor_for(dtype, experiment))
        if gap.size > threshold:
            return "failed", replace(gap, threshold=threshold)
    if gap.unreadable:
        return _on_nan(model, first, second, gap, seed)
    if gap.size and not experiment.change:
        if dtype == "float64":
            return "rounding in float64", ""
        if not _twins_agree(model, experiment, conditions, seed):
            words = f"outputs move by {gap.size:.1e} of their size, which {dtype} cannot tell"
            return "rounding", f"{words} from rounding"
    return "held", ""


def _differ(model: Model, one: Output, other: Output, experiment: Experiment) -> float:
    """The gap between two calls on one batch, at an experiment's judged outputs."""
    in_place = replace(experiment, moved=0, reversed_rows=False, change="")
    return gap_between(model, one, other, in_place).size


def _noise(model: Model, first: Output, second: Output, gap: Gap, dtype: str, seed: int) -> float:
    """How far the judged outputs move when every weight moves by one rounding step."""
    experiment = gap.experiment
    if not model.isolation.stand_ins or not epsilon(dtype):
        return tolerance.assumed_noise(dtype)
    peaked = any(condition.scale != 1 for condition in gap.conditions)
    for batch in (experiment.first, experiment.second) if peaked else ():
        if not largest_score(model, batch, gap.conditions, seed) < tolerance.LARGEST_SCORE:
            raise NoEvidence("its scores grow past any trained model's")
    conditions = (*gap.conditions, nudged(dtype, tables_too=bool(experiment.change)))
    noise = _differ(model, first, model.run(experiment.first, conditions, seed), experiment)
    if not experiment.change:  # Outliers in the edit bring their own rounding.
        moved = model.run(experiment.second, conditions, seed)
        noise = max(noise, _differ(model, second, moved, experiment))
    return min(noise, tolerance.largest_noise(dtype, peaked=peaked))


def _twins_agree(model: Model, experiment: Experiment, conditions: Conditions, seed: int) -> bool:
    """Run both inputs in one batch, where experts are given the same tokens for both."""
    a, b = experiment.first, experiment.second
    values = {name: np.concatenate([a.values[name], b.values[name]]) for name in a.values}
    twins = replace(a.with_rows(np.tile(np.arange(len(a.valid)), 2)), values=values)
    try:
        both = model.run(twins, (*conditions, NO_DROPOUT), seed)
    except Violation:
        return False
    one, other = ({p: v.chunk(2)[half] for p, v in both.values.items()} for half in (0, 1))
    return not _differ(model, replace(both, values=one), replace(both, values=other), experiment)


def _on_nan(
    model: Model, first: Output, second: Output, gap: Gap, seed: int
) -> tuple[Outcome, str | Gap]:
    experiment = gap.experiment
    if experiment.must_be_finite:
        plain = model.run(experiment.first.with_steps(slice(None)), gap.conditions, seed)
        if any(values.isnan().any() for values in plain.values.values()):
            lenient = gap_between(model, first, second, replace(experiment, must_be_finite=False))
            if not lenient.unreadable:
                return "held", ""
        else:
            for path, row, columns, a, b in _pairs(model, first, second, experiment):
                for at, feature in (a.isnan() | b.isnan()).nonzero()[:1].tolist():
                    column, values = (
                        int(columns[at]),
                        (float(a[at, feature]), float(b[at, feature])),
                    )
                    step = model.interface.output_steps(experiment.first.length)[column]
                    message = f"real step {step} of row {row} is NaN beside pads"
                    found = replace(gap, path=path, cell=(row, column, feature), values=values)
                    return "failed", replace(found, message=message)
    return "unsure", "the output holds NaN, which shows nothing"
