"""Where to cut a case: a few cuts always, and in a sweep all that no trace has cleared."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from maskspec.auditing.plan import Run
from maskspec.core.engine import SMALL
from maskspec.core.findings import DOUBTS, Evidence
from maskspec.runtime.variants import COMPILED, FLOAT64
from maskspec_spec.floats import Array
from maskspec_spec.law import Law
from maskspec_spec.models import Experiment, ModelCase

Attempt = Callable[[Experiment], list[Evidence]]
Cut = int | Array
"""An output column, or one for each row as (B, 1)."""

CONFIRMING_EDITS = 2
_SAMPLED_CUTS = 3


def sweep_of(run: Run, exact: bool) -> Hashable:
    """Cases that agree in this share one sweep, which the first to need it makes."""
    case, conditions, tasks = run
    batch, is_under_extra = case.batch, exact or "sweep if suspected" in tasks
    arithmetic = FLOAT64 in conditions, COMPILED in conditions, is_under_extra
    layout = (
        (batch.has_pads, bool(batch.segment_ids.any())) if "sweep each layout" in tasks else None
    )
    is_loose = bool(case.displaced.any())
    return conditions[0], batch.length, case.is_example, arithmetic, layout, is_loose


def cuts_for(
    run: Run, open_columns: Sequence[int], unswept: list[int], rows_apart: bool
) -> list[Cut]:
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
        return [*dict.fromkeys([*suspect, *shuffled[: CONFIRMING_EDITS if twice else 1]])]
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


def in_single_rows(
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
            found = in_single_rows(law, case, column, again, attempt)
            if found[-1].outcome in ("failed", *DOUBTS):
                return found
    return found
