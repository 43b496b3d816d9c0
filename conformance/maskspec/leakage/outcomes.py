"""Does an experiment show a leak, or only chance and rounding?"""

from dataclasses import replace

import numpy as np

from maskspec.core.findings import Outcome
from maskspec.leakage.calls import Calls
from maskspec.leakage.comparison import (
    NOTHING_JUDGED,
    Gap,
    floor_for,
    gap_between,
    holds_nan,
    judged_pairs,
    least_effect,
)
from maskspec.leakage.observation import Observation, largest_score, observed
from maskspec.leakage.subject import Output
from maskspec.runtime.variants import (
    FLOAT64,
    NO_DROPOUT,
    STEADY_DRAWS,
    Condition,
    Conditions,
    nudged,
    shaken,
)
from maskspec_spec import tolerance
from maskspec_spec.floats import epsilon
from maskspec_spec.law import NoEvidence, Violation, require
from maskspec_spec.models import Experiment

Finding = tuple[Outcome, str, Gap | None]
"""An outcome, its reason, and the gap if that is what failed."""

_SHAKES = 3


def outcome_of(
    calls: Calls,
    experiment: Experiment,
    conditions: Conditions,
    *,
    exact: bool = False,
    unsteady: bool = False,
    is_covered: bool = False,
    is_traced: bool = False,
) -> Finding:
    """Raises Violation if the model refuses a call, and NoEvidence if the calls cannot tell.

    `exact` says that a right model would repeat its output to the last bit, and `unsteady` that
    equal calls have been seen to differ. `is_covered` says that a trace covers every pair, so that
    what moves within rounding is rounding. `is_traced` says that the case's trace found nothing.
    """
    require(experiment.judged.any(), NOTHING_JUDGED)
    first = calls.first(experiment.first, conditions)
    if _is_reshaped(experiment) and first.torch_draws and NO_DROPOUT not in conditions:
        conditions = (*conditions, NO_DROPOUT)
        first = calls.first(experiment.first, conditions)
    main = next(iter(first.values.values()))
    is_all_nan = main[:, -1].isnan().all() and main.isnan().all()
    if is_all_nan and main.shape[1] > calls.model.warm_up and not holds_nan(experiment):
        return "unsure", "the output is all NaN, which shows nothing", None
    second = calls.second(experiment, conditions)
    gap = replace(gap_between(calls.model, first, second, experiment), conditions=conditions)
    dtype = first.dtypes.get(gap.path, "float64")
    if experiment.after and first.changed_input:
        return "failed", "", replace(gap, message=f"the call changed {first.changed_input}")
    if experiment.must_move:
        return ("held", "", None) if gap.size > least_effect(dtype) else ("unmoved", "", gap)

    if gap.size > (0 if exact else floor_for(dtype, experiment)):
        seen = observed(calls.model, experiment.first, conditions, calls.seed)
        if _draws_may_explain(calls, gap, first, second, seen):
            if first.torch_draws and STEADY_DRAWS not in conditions:
                steady = (*conditions, STEADY_DRAWS)
                known = {"exact": exact, "is_covered": is_covered, "is_traced": is_traced}
                return outcome_of(calls, experiment, steady, unsteady=unsteady, **known)
            return "unsteady", "how many random numbers it draws depends on its input", None
        dtype = max(dtype, seen.coarsest, key=epsilon) if epsilon(dtype) else dtype
        repeats = (calls.run(experiment.first, conditions) for _ in range(2))
        wobble = max(calls.difference(first, repeat, experiment) for repeat in repeats)
        if unsteady or wobble > tolerance.UNSTEADY * tolerance.rounding_floor(dtype):
            why = "equal calls give different outputs, so a change shows nothing"
            return ("failed", "", gap) if experiment.after else ("unsteady", why, None)
        threshold = tolerance.ABOVE_NOISE * wobble
        if not exact:
            noise = tolerance.ABOVE_NOISE * _noise(calls, first, second, gap, dtype)
            threshold = max(threshold, noise, floor_for(dtype, experiment))
        if gap.size > threshold:
            gap = replace(gap, threshold=threshold)
            if seen.is_routed and not exact and not _survives_shaking(calls, gap, dtype):
                return _on_a_changed_route(calls, gap, is_traced)
            return "failed", "", gap
    if gap.unreadable:
        return _on_nan(calls, first, second, gap)
    return ("held", "", None) if is_covered else _within_rounding(calls, gap, dtype)


def _is_reshaped(experiment: Experiment) -> bool:
    return bool(experiment.change) and not experiment.after


def _draws_may_explain(
    calls: Calls, gap: Gap, first: Output, second: Output, seen: Observation
) -> bool:
    """Whether the two calls of an edit may have given one step different random numbers."""
    experiment, model = gap.experiment, calls.model
    if not (first.torch_draws or first.other_draws) or experiment.after:
        return False
    if _is_reshaped(experiment):
        other_seed = model.run(experiment.first, gap.conditions, calls.seed + 1)
        floor = floor_for(first.dtypes[gap.path], experiment)
        is_fixed = calls.difference(first, other_seed, experiment) <= floor
        require(is_fixed, "it draws random numbers, so calls of other shapes do not compare")
        return False
    if seen.draws_follow_input and STEADY_DRAWS not in gap.conditions:
        return True
    same_state = (first.torch_draws, first.other_draws) == (second.torch_draws, second.other_draws)
    return (
        not same_state
        or seen.draws != observed(model, experiment.second, gap.conditions, calls.seed).draws
    )


def _noise(calls: Calls, first: Output, second: Output, gap: Gap, dtype: str) -> float:
    """How far the judged outputs move when every weight moves by one rounding step."""
    experiment, model = gap.experiment, calls.model
    if not model.isolation.stand_ins or not epsilon(dtype):
        return tolerance.assumed_noise(dtype)
    peaked = any(condition.scale != 1 for condition in gap.conditions)
    for batch in (experiment.first, experiment.second) if peaked else ():
        if not largest_score(model, batch, gap.conditions, calls.seed) < tolerance.LARGEST_SCORE:
            raise NoEvidence("its scores grow past any trained model's")
    conditions = (*gap.conditions, nudged(dtype, tables_too=bool(experiment.change)))
    noise = calls.difference(first, calls.run(experiment.first, conditions), experiment)
    if not experiment.change:  # Outliers in the edit bring their own rounding.
        noise = max(
            noise, calls.difference(second, calls.run(experiment.second, conditions), experiment)
        )
    return min(noise, tolerance.largest_noise(dtype, peaked=peaked))


def _gap_under(calls: Calls, gap: Gap, further: Condition) -> Gap:
    experiment, conditions = gap.experiment, (*gap.conditions, further)
    first = calls.run(experiment.first, conditions)
    return gap_between(calls.model, first, calls.second(experiment, conditions), experiment)


def _survives_shaking(calls: Calls, gap: Gap, dtype: str) -> bool:
    """Whether one and the same step moves under slightly other weights too, as no tie's does."""
    if dtype == "float64" or not calls.model.isolation.stand_ins:
        return True
    moved = np.asarray(gap.by_step) > gap.threshold
    for seed in range(_SHAKES):
        moved &= np.asarray(_gap_under(calls, gap, shaken(seed)).by_step) > gap.threshold / 2
        if not moved.any():
            return False
    return True


def _on_a_changed_route(calls: Calls, gap: Gap, is_traced: bool) -> Finding:
    """A step has gone to another expert. Rounding may have tipped a near tie, or a leak may."""
    is_edit = not gap.experiment.change
    if is_edit and not is_traced and not _twins_agree(calls, gap):
        return "failed", "", gap
    try:
        if _gap_under(calls, gap, FLOAT64).size > tolerance.rounding_floor(
            "float32", reshaped=True
        ):
            return "failed", "", gap
        is_settled = not (is_edit and calls.model.bypassed.mixing)
    except Violation:  # Not every model runs in float64, nor has every device the room.
        is_settled = False
    if is_traced or is_settled:
        return "held", "", None
    return "unsure", "a step changes its route, and rounding cannot be told from a leak", None


def _within_rounding(calls: Calls, gap: Gap, dtype: str) -> Finding:
    """A right model mostly repeats an edit's outputs to the last bit, so any gap is of note."""
    if not gap.size or gap.experiment.change:
        return "held", "", None
    if dtype == "float64":
        return "rounding in float64", "", None
    if _twins_agree(calls, gap):
        return "held", "", None
    why = f"outputs move by {gap.size:.1e} of their size, which {dtype} cannot tell from rounding"
    return "rounding", why, None


def _twins_agree(calls: Calls, gap: Gap) -> bool:
    """Run both inputs in one batch, where experts are given the same tokens for both."""
    a, b = gap.experiment.first, gap.experiment.second
    values = {name: np.concatenate([a.values[name], b.values[name]]) for name in a.values}
    twins = replace(a.with_rows(np.tile(np.arange(len(a.valid)), 2)), values=values)
    try:
        both = calls.run(twins, (*gap.conditions, NO_DROPOUT))
    except Violation:
        return False
    one, other = ({p: v.chunk(2)[half] for p, v in both.values.items()} for half in (0, 1))
    return not calls.difference(
        replace(both, values=one), replace(both, values=other), gap.experiment
    )


def _on_nan(calls: Calls, first: Output, second: Output, gap: Gap) -> Finding:
    experiment, model = gap.experiment, calls.model
    unsure: Finding = (
        "unsure",
        "the output holds NaN: give it values that it takes, with like(example)",
        None,
    )
    if not experiment.must_be_finite:
        return unsure
    unpadded = calls.run(experiment.first.with_steps(slice(None)), gap.conditions)
    if any(values.isnan().any() for values in unpadded.values.values()):
        lenient = gap_between(model, first, second, replace(experiment, must_be_finite=False))
        return unsure if lenient.unreadable else ("held", "", None)
    for path, row, columns, a, b in judged_pairs(model, first, second, experiment):
        for at, feature in (a.isnan() | b.isnan()).nonzero()[:1].tolist():
            column, values = int(columns[at]), (float(a[at, feature]), float(b[at, feature]))
            step = model.interface.output_steps(experiment.first.length)[column]
            found = replace(gap, path=path, cell=(row, column, feature), values=values)
            return (
                "failed",
                "",
                replace(found, message=f"real step {step} of row {row} is NaN beside pads"),
            )
    return unsure
