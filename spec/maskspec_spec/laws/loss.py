"""Laws of the loss."""

from dataclasses import replace

import numpy as np

from maskspec_spec.floats import Array, Bools, epsilon, lowest, smallest
from maskspec_spec.law import Rank, Violation, expect_equal, law, require
from maskspec_spec.oracle.kernels import softmax
from maskspec_spec.oracle.losses import step_targets
from maskspec_spec.tolerance import VISIBLE_SHARE
from maskspec_spec.trial import Trial, once

_UPSTREAM = -2.0
"""The gradient that reaches the loss. It is not 1, since accumulation and scalers change it."""
_MOST_TRIED = 8
"""Without gradients, each target that is tried costs two calls."""


@once
def _targets(trial: Trial) -> tuple[Array, Bools]:
    case, options = trial.case, trial.options
    targets = step_targets(case["labels"], options.shifted, options.ignore_index, case["loss_mask"])
    return targets, targets != options.ignore_index


def softmax_minus_target(logits: Array, targets: Array) -> Array:
    """The gradient of each step's cross-entropy."""
    is_target = np.arange(logits.shape[-1]) == targets[..., None]
    return np.asarray(softmax(logits, np.ones((), bool)) - is_target)


def _denominator(trial: Trial) -> int:
    return int(trial.case["total_targets"] or _targets(trial)[1].sum())


@once
def _gradient(trial: Trial) -> Array:
    if trial.outcome.detached and not _targets(trial)[1].any():
        return np.zeros(trial.case["logits"].shape)  # A constant 0 needs no graph.
    return trial.outcome.gradients(np.array(_UPSTREAM))["logits"] / _UPSTREAM


@law("loss.scored-only", "loss")
def unscored_logits_move_nothing(trial: Trial) -> None:
    """Logits that have no target do not move the loss.

    If they do, the shift is wrong or an ignored label is scored.
    """
    logits, (_, scored) = trial.case["logits"], _targets(trial)
    require(scored.any() and not scored.all(), "no case has both scored and unscored steps")
    unscored = np.argwhere(~scored)[0]
    peaked = 8 * (np.arange(logits.shape[-1]) == 0).astype(logits.dtype)
    edited = trial.edited(logits=np.where(scored[..., None], logits, peaked))
    what = f"unscored logits change, such as those of step {unscored[1]}"
    message = "the loss moves from {want} to {got} when " + what
    expect_equal(edited.result, trial.result, message, within=trial.tolerance * abs(trial.result))


@law("loss.every-target", "loss")
def each_target_is_scored(trial: Trial) -> None:
    """Among equal logits, a step's own target is the one that the loss singles out.

    This holds under smoothing, caps and weights too. A loss that skips a target, or scores a step
    against another step's label, still falls.
    """
    case, (targets, scored) = trial.case, _targets(trial)
    require(scored.any(), "no case has a target")
    is_tiny = trial.size <= 3 and len(scored) == 1
    require(is_tiny or not trial.options.exact, "the oracle judges larger cases")
    if not np.isfinite(trial.result) and not _is_a_metric_past_its_range(trial):
        raise Violation(f"the loss of {scored.sum()} targets is {trial.result}")
    equal = replace(trial, case=case.but(logits=np.zeros_like(case["logits"])))
    if case.gradients and not trial.outcome.detached:
        gradient = _gradient(equal)
        favoured = np.where(gradient.min(axis=-1) < 0, gradient.argmin(axis=-1), -1)
        for row, step in np.argwhere(scored & (favoured != targets)):
            raise _not_scored(row, step, targets)
        return
    step_size = max(map(epsilon, [case.dtypes["logits"], *trial.outcome.dtypes]))
    require(
        scored.sum() * step_size < VISIBLE_SHARE, "one target is lost in the rounding of the loss"
    )
    places = np.argwhere(scored)
    for row, step in places[np.unique(np.linspace(0, len(places) - 1, _MOST_TRIED).astype(int))]:
        losses = []
        for raised in (targets[row, step], targets[row, step] - 1):
            logits = np.zeros_like(case["logits"])
            logits[row, step, raised] = 4
            losses.append(replace(trial, case=case.but(logits=logits)).result)
        if not abs(losses[1] - losses[0]) > step_size * abs(losses[1]):
            raise _not_scored(row, step, targets)


def _is_a_metric_past_its_range(trial: Trial) -> bool:
    """A perplexity is rightly infinite where the exponential of the loss is past its dtype."""
    if trial.options.no_targets != "any" or trial.options.exact or trial.result != np.inf:
        return False
    logits, (targets, scored) = trial.case["logits"].astype(np.float64), _targets(trial)
    logits, targets = logits[scored], targets[scored]
    losses = np.logaddexp.reduce(logits, axis=-1) - logits[np.arange(len(targets)), targets]
    largest = min(-lowest(dtype) for dtype in trial.outcome.dtypes)
    return bool(losses.mean() > np.log(largest) - 1)


def _not_scored(row: int, step: int, targets: Array) -> Violation:
    return Violation(f"step {step} of row {row} is not scored on its target, {targets[row, step]}")


@law("loss.no-targets", "loss")
def nothing_to_score_is_zero(trial: Trial) -> None:
    """A loss with no targets is 0.

    The mean of nothing is NaN, and one such batch spoils every weight. A metric, which trains
    nothing, may declare `no_targets="any"`.
    """
    require(trial.options.no_targets == "zero", "no_targets is any")
    trial.require_exact()
    require(not _targets(trial)[1].any(), "every case has a target")
    expect_equal(trial.result, 0, "with no target, the loss is {got}")


@law("loss.split", "loss", rank=Rank.DETAIL)
def splitting_changes_nothing(trial: Trial) -> None:
    """Loss and gradient do not depend on how a batch is split.

    With `total_targets` the parts add up, and without it they weigh in by their counts. A mean of
    means gives a short row's tokens more weight than a long row's.
    """
    case = trial.case
    trial.require_exact()
    require(len(case["labels"]) > 1 and _targets(trial)[1].any(), "no case has two rows")
    halves = (slice(1), slice(1, None))
    by_row = [name for name in ("logits", "labels", "loss_mask") if name in case.inputs]
    parts = [trial.but(**{name: case[name][rows] for name in by_row}) for rows in halves]
    shares = [_denominator(part) / _denominator(trial) for part in parts]
    total = sum(share * part.result for share, part in zip(shares, parts, strict=True) if share)
    message = "row 0 and the other rows give {got} apart, and {want} together"
    expect_equal(total, trial.result, message, within=2 * trial.tolerance * (np.abs(total) + 0.1))
    detached = (each.outcome.detached and _targets(each)[1].any() for each in (trial, *parts))
    if case.gradients and not any(detached):  # A missing gradient is for loss.gradient to report.
        apart = [share * _gradient(part) for share, part in zip(shares, parts, strict=True)]
        within = 2 * trial.tolerance / _denominator(trial)
        expect_equal(np.concatenate(apart), _gradient(trial), "gradient: " + message, within=within)


@law("loss.gradient", "loss", rank=Rank.DETAIL)
def gradient_is_softmax_minus_target(trial: Trial) -> None:
    """A scored step's gradient is softmax minus target, over the count. Any other's is exactly 0.

    The printed loss can be right while the gradient that trains the model is not.
    """
    logits, (targets, scored) = trial.case["logits"].astype(np.float64), _targets(trial)
    require(trial.options.exact or scored.any(), "no case has a target")
    gradient = _gradient(trial)
    count = max(_denominator(trial), 1)
    expected = softmax_minus_target(logits, targets) * scored[..., None] / count
    message = "step {step} gets gradient {got}, not {want}"
    error = trial.tolerance / count if trial.options.exact else np.inf
    within = np.where(scored[..., None], max(error, smallest(trial.case.dtypes["logits"])), 0)
    expect_equal(gradient, expected, message, within=within, axes=("step", "id"))
