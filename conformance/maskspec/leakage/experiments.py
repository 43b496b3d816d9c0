"""Running one experiment. Trouble under a condition of ours is not held against the model."""

from functools import partial
from math import inf, log

from maskspec.core.findings import DOUBTS, Evidence
from maskspec.leakage.calls import Calls
from maskspec.leakage.observation import largest_score
from maskspec.leakage.outcomes import outcome_of
from maskspec.leakage.subject import Model
from maskspec.runtime.variants import (
    EVAL,
    EXTRA,
    FLOAT64,
    NO_GRADIENTS,
    PEAKED,
    TRAIN,
    Conditions,
    named,
    scaled,
)
from maskspec_spec.law import NoEvidence, Violation
from maskspec_spec.models import Experiment, ModelCase
from maskspec_spec.tolerance import LARGEST_SCALE, PEAKED_SCORE
from maskspec_strategies.stream_values import differing

_DECLARE_ALIGN = (
    "the output is shorter than the input, and is right only if it lines up with one end of it: "
    'declare align="start" if column t is about step t, as in lm(x)[:, :-1], or align="end" if '
    'the last column is about the last step (a stream with see="before" says that too)'
)


def evidence_from(
    calls: Calls, law_id: str, experiment: Experiment, conditions: Conditions, **known: bool
) -> list[Evidence]:
    """What the experiment shows, after any notes on conditions that had to be dropped."""
    mode, first = conditions[0], experiment.first
    evidence = partial(
        Evidence, law_id, condition=named(conditions), size=first.length, mode=mode.name
    )
    edited = (
        differing(v, experiment.second.values[name]).any() for name, v in first.values.items()
    )
    if not experiment.change and not any(edited):
        return [evidence("not applicable", "no output has anything to be hidden from it")]
    try:
        outcome, why, gap = outcome_of(calls, experiment, conditions, **known)
    except NoEvidence as lack:
        return [evidence("not applicable" if experiment.optional else "nothing judged", str(lack))]
    except Violation as refusal:
        when = f"when {experiment.change}, " if experiment.change else ""
        outcome, why, gap = "unsure", f"{when}the model {refusal}", None
        if experiment.optional:
            return [evidence("untried", f"{law_id} has no evidence {why}", condition=law_id)]
    if experiment.alternative and outcome in ("failed", *DOUBTS):
        other = evidence_from(calls, law_id, experiment.alternative, conditions, **known)
        if other[-1].outcome not in DOUBTS:
            return other
    if outcome == "failed" and experiment.needs_align:
        return [evidence("ambiguous", _DECLARE_ALIGN)]

    is_scaled, is_extra = any(c.scale != 1 for c in conditions), bool(set(conditions) & set(EXTRA))
    if outcome == "rounding" and (is_scaled or is_extra):
        return [evidence("held")]
    if outcome not in DOUBTS:
        return [evidence(outcome, why, detail=gap)]
    if is_scaled and FLOAT64 not in conditions:
        return [evidence("not applicable", why)]
    if dropped := next((c for c in conditions if c == FLOAT64 or (c.alters and c.prepare)), None):
        plainer = tuple(condition for condition in conditions if condition != dropped)
        found = evidence_from(calls, law_id, experiment, plainer, **known)
        note = evidence(
            "untried", f"no evidence from {dropped.name}: {why}", condition=dropped.name
        )
        return found if is_scaled or found[-1].outcome in DOUBTS else [note, *found]
    if is_extra or (mode == EVAL and NO_GRADIENTS not in conditions):
        topic = conditions[-1].name if is_extra else named(conditions)
        return [evidence("untried", f"no evidence from {topic}: {why}", condition=topic)]
    mend = '; if it is never trained through this call, declare modes=["eval"]'
    return [evidence(outcome, f"{why} ({named(conditions)}){mend if mode == TRAIN else ''}")]


def with_scale_found(model: Model, case: ModelCase, conditions: Conditions) -> Conditions:
    """Find the factor that PEAKED stands for. Scores grow as some power of it."""
    if PEAKED not in conditions:
        return conditions
    rest = tuple(condition for condition in conditions if condition != PEAKED)
    factor, power, previous = PEAKED.scale, 4.0, None
    for _ in range(5):
        try:
            peak = largest_score(model, case.batch, (*rest, scaled(factor)), case.seed)
        except Violation:
            if FLOAT64 not in rest:
                break
            return with_scale_found(model, case, tuple(c for c in conditions if c != FLOAT64))
        if PEAKED_SCORE / 3 < peak < PEAKED_SCORE * 3:
            return (*rest, scaled(factor))
        if not 0 < peak < inf:
            break
        if previous:
            power = max(log(peak / previous[1]) / log(factor / previous[0]), 1)
        previous, factor = (
            (factor, peak),
            float(f"{factor * (PEAKED_SCORE / peak) ** (1 / power):.2g}"),
        )
        if factor == previous[0] or not 1 < factor < LARGEST_SCALE:
            break
    raise NoEvidence("it has no attention scores to make large")
