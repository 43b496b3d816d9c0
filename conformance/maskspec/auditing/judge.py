"""Judging one case of a model by every law: a proof where it can be had, and experiments."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from maskspec.auditing.calls import Calls
from maskspec.auditing.conditions import COMPILED, EXTRA, FLOAT64, Condition, narrow_heads
from maskspec.auditing.experiments import evidence_from, with_scale_found
from maskspec.auditing.model import Model
from maskspec.auditing.proof import place_of, proofs
from maskspec.auditing.schedule import LARGE_MODEL, Run, Task
from maskspec.engine import SMALL
from maskspec.evidence import DOUBTS, Evidence
from maskspec_spec.dependency import Dependency
from maskspec_spec.floats import Array
from maskspec_spec.law import Law, NoEvidence, Unsure
from maskspec_spec.models import Experiment, ModelCase

Attempt = Callable[[Experiment], list[Evidence]]
Cut = int | Array
"""An output column, or one for each row as (B, 1)."""

_TRACED = ("proved", "covered", "unproved")
_SWEEPS = {"sweep", "sweep each layout", "sweep if suspected"}
_SAMPLED_CUTS = 3
_CONFIRMING_EDITS = 2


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
    allowed, due = dict[str, Dependency](), []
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
                due.append(law)
        elif law.dependency or _compares(law, tasks):
            due.append(law)
    traced = list(proofs(calls, run, allowed, earlier)) if "trace" in tasks and allowed else []
    yield from traced
    unsteady = any(e.outcome == "unsteady" and e.mode == conditions[0].name for e in earlier)
    # Once a law has failed, rows may be mixed, and a cut for each would seldom settle anything.
    rows_apart = not case.batch.has_pads and all(each.outcome != "failed" for each in earlier)
    resolved = cache(lambda: with_scale_found(model, case, conditions))
    if "unless repeated" in tasks and _repeats_a_computation(traced, earlier):
        tasks |= {"only through other calls"}
    cheaper = _cheaper(calls, run, (*earlier, *traced))
    for law in due:
        own = [each for each in (*earlier, *traced) if each.law == law.id]
        run = case, conditions, _still_due(run, tasks, own)
        traces = {e.place: e for e in own if e.outcome in _TRACED}
        # Where the plain call is proved, rounding has no path from a hidden cell to an output.
        plain = traces.get(place_of(case, conditions[:-1])) if conditions[-1] in EXTRA else None
        exact = plain is not None and plain.outcome == "proved"
        trace = traces.get(place_of(case, conditions))
        if "sweep if suspected" in tasks and not (trace and plain and plain.outcome == "covered"):
            continue
        open_columns = tuple(c for c in _left_open(trace, run) if case.real[:, c].any())
        regroups = trace is not None and trace.outcome == "covered" and not open_columns
        known = {"exact": exact, "unsteady": unsteady, "regroups": regroups}
        attempt = partial(_attempt, calls, law, run, resolved, known, cheaper)
        try:
            if open_columns or "confirm" in run[2] or _compares(law, run[2]):
                yield from _experiments(law, run, own, open_columns, exact, attempt, rows_apart)
        except Unsure as doubt:  # Another case may settle it.
            yield Evidence(law.id, "nothing judged", str(doubt))
        except NoEvidence as lack:
            yield Evidence(law.id, "not applicable", str(lack))


def _cheaper(calls: Calls, run: Run, evidence: Sequence[Evidence]) -> Condition | None:
    """Where a trace shows that no value picks the path, other weights serve as well."""
    (case, conditions, _), model = run, calls.model
    if not (case.brief or model.size > LARGE_MODEL) or calls.has_run(case.batch, conditions):
        return None
    place = place_of(case, conditions)
    outcomes = {each.outcome for each in evidence if each.place == place}
    return (
        narrow_heads(model.isolation.modules)
        if outcomes <= {"proved", "covered"} and outcomes
        else None
    )


def _repeats_a_computation(traced: Sequence[Evidence], earlier: Sequence[Evidence]) -> bool:
    """Whether an earlier case ran the same operations, on the same shapes and constants."""
    computations = [each.detail for each in traced if each.outcome == "proved"]
    return any(e.outcome == "proved" and e.detail in computations[:1] for e in earlier)


def _still_due(run: Run, tasks: frozenset[Task], own: Sequence[Evidence]) -> frozenset[Task]:
    """`own` is one law's evidence so far."""
    if "unless held" not in tasks:
        return tasks
    here = run[1][0].name, run[0].batch.length
    outcomes = {each.outcome for each in own if (each.mode, each.size) == here}
    return tasks - {"confirm", "compare"} if outcomes == {"held"} else tasks


def _compares(law: Law[Any], tasks: Collection[Task]) -> bool:
    return "compare" in tasks or ("compare layout" in tasks and law.needs is not None)


def _is_compared(law: Law[Any], experiment: Experiment, tasks: Collection[Task]) -> bool:
    """A trace shows nothing of `step`, nor of what one call leaves for the next."""
    is_traced_call = not (experiment.splits or experiment.after)
    return _compares(law, tasks) and not (is_traced_call and "only through other calls" in tasks)


def _left_open(trace: Evidence | None, run: Run) -> tuple[int, ...]:
    """The columns that experiments must try. In a short case, "covered" still leaves them all."""
    case, _, tasks = run
    if trace is None:
        return tuple(case.columns.tolist())
    draws_again = "sample" in tasks and trace.draws
    is_short = trace.outcome == "covered" and case.batch.length <= SMALL
    return tuple(case.columns.tolist()) if draws_again or is_short else trace.columns


def _attempt(
    calls: Calls,
    law: Law[Any],
    run: Run,
    conditions: Callable[[], Any],
    known: dict[str, bool],
    cheaper: Condition | None,
    experiment: Experiment,
) -> list[Evidence]:
    """Whatever does not hold under the `cheaper` condition is tried again without it.

    A batch that was drawn at random is one that the model may refuse.
    """
    if cheaper:
        found = evidence_from(calls, law.id, experiment, (*conditions(), cheaper), **known)
        if [each.outcome for each in found] in (["held"], ["not applicable"]):
            return found
    found = evidence_from(calls, law.id, experiment, conditions(), **known)
    if "sample" in run[2] and found[-1].outcome in ("untried", *DOUBTS):
        return [replace(found[-1], outcome="not applicable")]
    return found


def _experiments(
    law: Law[Any],
    run: Run,
    own: Sequence[Evidence],
    open_columns: Sequence[int],
    exact: bool,
    attempt: Attempt,
    rows_apart: bool,
) -> Iterator[Evidence]:
    """A law's experiments on one case, until one settles it. `own` is its evidence so far."""
    case, _, tasks = run
    sweep, unswept = _sweep_of(run, exact), []
    if (exact or tasks & _SWEEPS) and not law.needs_one_case:
        swept = {column for each in own if each.place == sweep for column in each.columns}
        unswept = [column for column in open_columns if column not in swept]
    is_ambiguous, edits = any(each.outcome == "ambiguous" for each in own), 0
    for cut in _cuts(run, open_columns, unswept, rows_apart) if law.by_cuts else [0]:
        for experiment in law.judge(replace(case, cuts=[cut])):
            confirms = "confirm" in tasks and edits < _confirming_edits(law, run)
            is_due = _is_compared(law, experiment, tasks) if experiment.change else confirms
            is_due = is_due or bool(open_columns and not experiment.change)
            if not is_due or (experiment.needs_align and is_ambiguous):
                continue
            edits += 0 if experiment.change else 1
            *notes, found = _in_single_rows(law, case, cut, experiment, attempt)
            yield from notes
            yield replace(
                found, place=sweep, columns=tuple(np.ravel(cut).tolist()) if unswept else ()
            )
            is_ambiguous = is_ambiguous or found.outcome == "ambiguous"
            is_stuck = found.outcome in ("unsure", "unsteady") and not experiment.change
            if (
                found.outcome == "failed"
                or is_stuck
                or (law.needs_one_case and found.outcome == "held")
            ):
                return


def _confirming_edits(law: Law[Any], run: Run) -> int:
    """In a costly model's further layouts: one for each law of steps or layouts, and no more."""
    if "compare layout" in run[2]:
        return 1 if law.needs or law.by_cuts else 0
    if "briefly" in run[2]:
        return 1 if law.by_cuts else 0
    return _CONFIRMING_EDITS


def _sweep_of(run: Run, exact: bool) -> Hashable:
    """Cases that agree in this share one sweep, which the first to need it makes."""
    case, conditions, tasks = run
    batch, is_extra = case.batch, exact or "sweep if suspected" in tasks
    arithmetic = FLOAT64 in conditions, COMPILED in conditions, is_extra
    layout = (
        (batch.has_pads, bool(batch.segment_ids.any())) if "sweep each layout" in tasks else None
    )
    is_loose = bool(case.displaced.any())
    return conditions[0], batch.length, case.is_example, arithmetic, layout, is_loose


def _cuts(run: Run, open_columns: Sequence[int], unswept: list[int], rows_apart: bool) -> list[Cut]:
    """A few cuts always, then a sweep's: a different one in each row, if `rows_apart`."""
    case, _, tasks = run
    if 0 < len(open_columns) <= SMALL and "sample" not in tasks:
        return [*open_columns]
    real = case.columns[case.real.any(axis=0)].tolist()
    columns = open_columns or real[:-1] or real or [0]
    shuffled = np.random.default_rng(case.seed).permutation(columns).tolist()
    if "sample" in tasks or not open_columns:
        twice = "confirm" in tasks and len(columns) <= SMALL
        suspect = [open_columns[0]] if 0 < len(open_columns) < len(real) else []
        return [*dict.fromkeys([*suspect, *shuffled[: _CONFIRMING_EDITS if twice else 1]])]
    rows = len(case.batch.valid)
    together = [np.resize(unswept[n : n + rows], (rows, 1)) for n in range(0, len(unswept), rows)]
    # Half precision merges late positions first, so the last cut that hides anything is tried.
    # The first open one may be where a module was seen to mix steps.
    sampled = [
        sorted(columns)[-2],
        *([columns[0]] if columns[0] else []),
        *shuffled[: _SAMPLED_CUTS - 1],
    ]
    return [*sampled, *(together if rows_apart else unswept)]


def _in_single_rows(
    law: Law[Any], case: ModelCase, cut: Cut, experiment: Experiment, attempt: Attempt
) -> list[Evidence]:
    """Where rows have different cuts, another row's edit may be what moved an output.

    So such an edit is made again in each row alone, and then at each cut in all rows.
    """
    found = attempt(experiment)
    if isinstance(cut, int):
        return [replace(each, case={"column": cut}) for each in found]
    if found[-1].outcome not in ("failed", *DOUBTS):
        return found
    for row, column in enumerate(cut.ravel().tolist()):
        values = {name: stream.copy() for name, stream in experiment.first.values.items()}
        for name, stream in values.items():
            stream[row] = experiment.second.values[name][row]
        second, judged = (
            replace(experiment.first, values=values),
            experiment.judged & case.in_row(row),
        )
        alone = replace(experiment, second=second, judged=judged)
        for again in (alone, *law.judge(replace(case, cuts=[column]))):
            found = _in_single_rows(law, case, column, again, attempt)
            if found[-1].outcome in ("failed", *DOUBTS):
                return found
    return found
