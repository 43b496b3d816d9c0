"""Judging one case of a model by every law: a proof where it can be had, and experiments."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from maskspec.auditing.comparison import Baseline
from maskspec.auditing.conditions import COMPILED, EXTRA, FLOAT64, Conditions
from maskspec.auditing.experiments import DECLARE_ALIGN, DOUBTS, evidence_from, with_scale_found
from maskspec.auditing.model import Model
from maskspec.auditing.proof import place_of, proofs
from maskspec.auditing.schedule import Run
from maskspec.engine import SMALL
from maskspec.evidence import Evidence
from maskspec_spec.dependency import Dependency
from maskspec_spec.floats import Array
from maskspec_spec.law import Law, NoEvidence

_SAMPLED_CUTS = 3
_CONFIRMING_EDITS = 2


def judge(
    model: Model, run: Run, laws: Sequence[Law[Any]], earlier: Sequence[Evidence]
) -> Iterator[Evidence]:
    case, conditions, tasks = run
    baseline = lru_cache(2)(lambda batch, under: model.run(batch, under, case.seed))
    allowed: dict[str, Dependency] = {}
    applicable = []
    for law in laws:
        try:
            if law.dependency:
                allowed[law.id] = law.dependency(case)
            if law.dependency or "compare" in tasks:
                applicable.append(law)
        except NoEvidence as lack:
            yield Evidence(law.id, "not applicable", str(lack))
    if "trace" in tasks and allowed:
        yield from proofs(model, case, conditions, allowed, baseline)
    resolved = cache(lambda: with_scale_found(model, case, conditions))
    for law in applicable:
        try:
            yield from _experiments(model, run, law, earlier, baseline, resolved)
        except NoEvidence as lack:
            yield Evidence(law.id, "not applicable", str(lack))


def _experiments(
    model: Model,
    run: Run,
    law: Law[Any],
    earlier: Sequence[Evidence],
    baseline: Baseline,
    resolved: Callable[[], Conditions],
) -> Iterator[Evidence]:
    case, conditions, tasks = run
    own = [each for each in earlier if each.law == law.id]
    suspects = {e.place: e.columns for e in own if e.outcome in ("proved", "unproved")}
    open_columns = suspects.get(place_of(case, conditions), tuple(case.columns.tolist()))
    if not (open_columns or tasks & {"confirm", "compare"}):
        return
    # Where the plain call is proved, rounding has no path from a hidden cell to a judged output.
    exact = conditions[-1] in EXTRA and suspects.get(place_of(case, conditions[:-1])) == ()
    mode = conditions[0].name
    unsteady = any(e.outcome == "unsteady" and e.condition.startswith(mode) for e in earlier)
    attempt = partial(evidence_from, model, law.id, run, baseline, exact=exact, unsteady=unsteady)
    # One sweep for each mode, length and kind of arithmetic, in whichever layout first needs it.
    sweep = mode, case.batch.length, FLOAT64 in conditions, COMPILED in conditions, exact
    swept = {column for each in own if each.place == sweep for column in each.columns}
    unswept = [c for c in open_columns if c not in swept] if exact or "sweep" in tasks else []
    cuts = _cuts(run, open_columns, unswept) if law.by_cuts else [0]
    align_is_open, edits = any(each.reason == DECLARE_ALIGN for each in own), 0
    while cuts:
        cut = cuts.pop(0)
        for experiment in law.judge(replace(case, cuts=[cut])):
            confirms = "confirm" in tasks and edits < _CONFIRMING_EDITS
            is_due = "compare" in tasks if experiment.change else open_columns or confirms
            if not is_due or (experiment.needs_align and align_is_open):
                continue
            edits += 0 if experiment.change else 1
            *notes, found = attempt(experiment, resolved())
            yield from notes
            if found.outcome in ("failed", *DOUBTS) and np.ndim(cut):
                # Another row's edit may be the cause, so all rows share each cut from here on.
                cuts = [int(column) for each in (cut, *cuts) for column in np.ravel(each)]
                break
            columns = tuple(np.ravel(cut).tolist()) if unswept else ()
            yield replace(found, place=sweep, columns=columns, case={"column": (cut,)})
            align_is_open = align_is_open or found.reason == DECLARE_ALIGN
            is_stuck = found.outcome in DOUBTS and not (experiment.change or experiment.needs_align)
            if found.outcome == "failed" or is_stuck:
                return


def _cuts(run: Run, open_columns: Sequence[int], unswept: list[int]) -> list[int | Array]:
    """A few cuts always. Those of a sweep follow, a different one in each row of a call."""
    case, _, tasks = run
    if 0 < len(open_columns) <= SMALL and "sample" not in tasks:
        return [*open_columns]
    columns = open_columns or case.columns[:-1].tolist() or [0]
    shuffled = np.random.default_rng(case.seed).permutation(columns).tolist()
    if "sample" in tasks or not open_columns:
        twice = "confirm" in tasks and len(columns) <= SMALL
        return [*shuffled[: _CONFIRMING_EDITS if twice else 1]]
    rows = len(case.batch.valid)
    together = [np.resize(unswept[n : n + rows], (rows, 1)) for n in range(0, len(unswept), rows)]
    # Half precision merges late positions first, so the last cut that hides anything is tried.
    return [columns[-2], *shuffled[: _SAMPLED_CUTS - 1], *together]
