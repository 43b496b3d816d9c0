"""Running one experiment. Trouble under a condition of ours is not held against the model."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import inf, log

import numpy as np

from maskspec.auditing.comparison import Baseline, Gap, floor_for, gap_between, outcome_of
from maskspec.auditing.conditions import (
    COMPILED,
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
from maskspec.auditing.model import Model
from maskspec.auditing.observation import largest_score
from maskspec.auditing.schedule import Run
from maskspec.evidence import Evidence
from maskspec_spec.law import NoEvidence, Violation
from maskspec_spec.models import Experiment, ModelCase
from maskspec_spec.tolerance import LEAST_EFFECT, PEAKED_SCORE

DOUBTS = ("unsure", "unsteady")
DECLARE_ALIGN = (
    "the output is shorter than the input, and is right only if it lines up with one end of it: "
    'declare align="start" if column t is about step t, as in lm(x)[:, :-1], or align="end" if '
    'the last column is about the last step (a stream with see="before" says that too)'
)


def evidence_from(
    model: Model,
    law_id: str,
    run: Run,
    baseline: Baseline,
    experiment: Experiment,
    conditions: Conditions,
    **known: bool,
) -> list[Evidence]:
    """What the experiment shows, after any notes on conditions that had to be dropped."""
    case, _, tasks = run
    evidence = partial(Evidence, law_id, condition=named(conditions), size=case.batch.length)
    pairs = zip(experiment.first.values.values(), experiment.second.values.values(), strict=True)
    if not experiment.change and all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
        return [evidence("not applicable", "no output has anything to be hidden from it")]
    try:
        outcome, why = outcome_of(model, baseline, experiment, conditions, case.seed, **known)
    except NoEvidence as lack:
        return [evidence("not applicable" if experiment.optional else "nothing judged", str(lack))]
    except Violation as refusal:
        when = f"when {experiment.change}, " if experiment.change else ""
        outcome, why = (
            "not applicable" if experiment.optional else "unsure",
            f"{when}the model {refusal}",
        )
    if isinstance(why, Gap):
        is_open = experiment.needs_align
        return [evidence("unsure", DECLARE_ALIGN) if is_open else evidence(outcome, detail=why)]

    is_scaled, is_extra = any(c.scale != 1 for c in conditions), conditions[-1] in EXTRA
    if outcome not in DOUBTS:
        return [
            evidence("held" if outcome == "rounding" and (is_scaled or is_extra) else outcome, why)
        ]
    if "sample" in tasks or (is_scaled and FLOAT64 not in conditions):
        return [evidence("not applicable", why)]
    if dropped := next((c for c in conditions if c == FLOAT64 or (c.alters and c.prepare)), None):
        plainer = tuple(condition for condition in conditions if condition != dropped)
        found = evidence_from(model, law_id, run, baseline, experiment, plainer, **known)
        note = evidence("untried", f"no evidence from {dropped.name}: {why}")
        return found if is_scaled or found[-1].outcome in DOUBTS else [note, *found]
    if is_extra or (conditions[0] == EVAL and NO_GRADIENTS not in conditions):
        return [evidence("untried", f"no evidence from {named(conditions)}: {why}")]
    mend = '; if it is never trained through this call, declare modes=["eval"]'
    return [evidence(outcome, f"{why} ({named(conditions)}){mend if TRAIN in conditions else ''}")]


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
        if factor == previous[0] or not 1 < factor < 1e5:
            break
    raise NoEvidence("it has no attention scores to make large")


def idle_streams(model: Model, runs: Sequence[Run]) -> list[str]:
    """The streams that move no output, and so could not show a leak either."""
    streams = model.interface.streams
    idle = [name for name, stream in streams.items() if stream.see != "never"]
    tried = {(conditions, case.batch.length): case for case, conditions, _ in reversed(runs)}
    for (conditions, _), case in reversed(tried.items()):
        for name in idle[:] if len(conditions) <= 3 and COMPILED not in conditions else ():
            edit = case.edit({name: case.cells(True)[name]}, case.real, "")
            with suppress(Violation, NoEvidence):
                first, second = (model.run(b, conditions, 0) for b in (edit.first, edit.second))
                gap = gap_between(model, first, second, edit)
                if gap.size > min(floor_for(first.dtypes.get(gap.path, ""), edit), LEAST_EFFECT):
                    idle.remove(name)
    return idle if any(stream.see != "never" for stream in streams.values()) else list(streams)
