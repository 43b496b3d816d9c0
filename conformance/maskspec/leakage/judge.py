"""Judging one case of a model by every law: a proof where it can be had, and experiments."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from maskspec.auditing.plan import LARGE_MODEL, SMALL_MODEL, Run
from maskspec.core.engine import SMALL
from maskspec.core.findings import DOUBTS, Evidence
from maskspec.leakage.calls import Calls
from maskspec.leakage.cuts import cuts_for, in_single_rows, sweep_of
from maskspec.leakage.due import Due, compares, due_for
from maskspec.leakage.experiments import evidence_from, with_scale_found
from maskspec.leakage.proof import cleared_at_these_values, place_of, proofs
from maskspec.leakage.subject import Model
from maskspec.runtime.variants import Condition, Conditions, narrow_heads
from maskspec_spec.dependency import Dependency
from maskspec_spec.law import Law, NoEvidence, Unsure
from maskspec_spec.models import Experiment


@dataclass(frozen=True)
class _Bench:
    """What all of one case's experiments share."""

    calls: Calls
    run: Run
    conditions: Callable[[], Conditions]
    """The run's, with any scale found. Finding it takes calls, so it waits until it is needed."""
    is_traced: bool
    """The case's trace found nothing, for any values."""
    cheaper: Condition | None
    unsteady: bool
    """Equal calls have been seen to differ in this mode."""
    rows_apart: bool
    """Each row of a call may take its own cut."""


def judge(
    model: Model,
    run: Run,
    laws: Sequence[Law[Any]],
    earlier: Sequence[Evidence],
    begun: list[Calls] | None = None,
) -> Iterator[Evidence]:
    """`begun` may hold the calls that were already made on this case. They are taken from it."""
    case, conditions, tasks = run
    calls = begun.pop() if begun else Calls(model, case.seed)
    allowed, applying = dict[str, Dependency](), []
    for law in laws:
        try:
            if law.dependency:
                allowed[law.id] = law.dependency(case)
        except NoEvidence as lack:
            yield Evidence(law.id, "not applicable", str(lack))
            continue
        if law.needs_one_case:
            is_shown = any(e.law == law.id and e.outcome == "held" for e in earlier)
            if tasks & {"compare", "sweep", "sweep each layout"} and not is_shown:
                applying.append(law)
        elif law.dependency or compares(law, tasks):
            applying.append(law)
    traced = list(proofs(calls, run, allowed, earlier)) if "trace" in tasks and allowed else []
    yield from traced
    place = place_of(case, conditions)
    outcomes = {each.outcome for each in (*earlier, *traced) if each.place == place}
    is_traced = bool(outcomes) and outcomes <= {"proved", "covered"}
    bench = _Bench(
        calls,
        run,
        cache(lambda: with_scale_found(model, case, conditions)),
        is_traced,
        _cheaper(calls, run) if is_traced else None,
        unsteady=any(e.outcome == "unsteady" and e.mode == conditions[0].name for e in earlier),
        # Once a law has failed, rows may be mixed, and a cut for each would seldom settle anything.
        rows_apart=not case.batch.has_pads and all(each.outcome != "failed" for each in earlier),
    )
    is_small = model.size <= SMALL_MODEL
    for law in applying:
        own = [each for each in (*earlier, *traced) if each.law == law.id]
        due = due_for(law, run, own, is_small)
        try:
            if due.open_columns or due.confirming_edits or due.compares:
                yield from _experiments(bench, law, due, own)
        except Unsure as doubt:  # Another case may settle it.
            yield Evidence(law.id, "nothing judged", str(doubt))
        except NoEvidence as lack:
            yield Evidence(law.id, "not applicable", str(lack))


def _cheaper(calls: Calls, run: Run) -> Condition | None:
    """Where a trace shows that no value picks the path, other weights serve as well."""
    (case, conditions, _), model = run, calls.model
    if not (case.brief or model.size > LARGE_MODEL) or calls.has_run(case.batch, conditions):
        return None
    return narrow_heads(model.isolation.modules, model.features)


def _experiments(
    bench: _Bench, law: Law[Any], due: Due, own: Sequence[Evidence]
) -> Iterator[Evidence]:
    """A law's experiments on one case, until one settles it. `own` is its evidence so far."""
    run, case = bench.run, bench.run[0]
    sweep = sweep_of(run, due.exact)
    swept = {column for each in own if each.place == sweep for column in each.columns}
    unswept = [column for column in due.open_columns if due.sweeps and column not in swept]
    if law.by_cuts and law.dependency and len(unswept) > SMALL and not due.exact:
        cleared = cleared_at_these_values(bench.calls, run, law.dependency(case), unswept)
        if cleared:
            yield replace(cleared, law=law.id, place=sweep)
            unswept = sorted(set(unswept) - set(cleared.columns))
            due = replace(due, is_covered=not unswept)
    attempt = partial(_attempt, bench, law, due)
    is_ambiguous, edits = any(each.outcome == "ambiguous" for each in own), 0
    for cut in cuts_for(run, due.open_columns, unswept, bench.rows_apart) if law.by_cuts else [0]:
        for experiment in law.judge(replace(case, cuts=[cut])):
            if not due.includes(experiment, edits) or (experiment.needs_align and is_ambiguous):
                continue
            edits += 0 if experiment.change else 1
            *notes, found = in_single_rows(law, case, cut, experiment, attempt)
            yield from notes
            yield replace(
                found, place=sweep, columns=tuple(np.ravel(cut).tolist()) if unswept else ()
            )
            is_ambiguous = is_ambiguous or found.outcome == "ambiguous"
            is_stuck = found.outcome in ("unsure", "unsteady") and not experiment.change
            is_shown = law.needs_one_case and found.outcome == "held"
            if found.outcome == "failed" or is_stuck or is_shown:
                return


def _attempt(bench: _Bench, law: Law[Any], due: Due, experiment: Experiment) -> list[Evidence]:
    """Whatever does not hold under the cheaper condition is tried again without it."""
    known = {"exact": due.exact, "unsteady": bench.unsteady, "is_covered": due.is_covered}
    known["is_traced"] = bench.is_traced
    under = partial(evidence_from, bench.calls, law.id, experiment)
    if bench.cheaper:
        found = under((*bench.conditions(), bench.cheaper), **known)
        if [each.outcome for each in found] in (["held"], ["not applicable"]):
            return found
    found = under(bench.conditions(), **known)
    # A model may refuse one row, or a batch that was drawn at random.
    if "sample" in bench.run[2] and found[-1].outcome in ("untried", *DOUBTS):
        return [replace(found[-1], outcome="not applicable")]
    return found
