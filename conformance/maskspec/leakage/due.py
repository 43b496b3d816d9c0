"""What the traces and earlier cases leave for a case's experiments to do."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from maskspec.auditing.plan import Run, Task
from maskspec.core.engine import SMALL
from maskspec.core.findings import Evidence
from maskspec.leakage.cuts import CONFIRMING_EDITS
from maskspec.leakage.proof import place_of
from maskspec.runtime.variants import EXTRA
from maskspec_spec.law import Law
from maskspec_spec.models import Experiment

_TRACED = ("proved", "covered", "unproved")
_SWEEPS = {"sweep", "sweep each layout", "sweep if suspected"}


@dataclass(frozen=True)
class Due:
    """One law's experiments on one case."""

    open_columns: tuple[int, ...] = ()
    """Those that no proof covers."""
    sweeps: bool = False
    confirming_edits: int = 0
    compares: bool = False
    exact: bool = False
    """Rounding has no path from a hidden cell to an output, so none may move at all."""
    is_covered: bool = False
    """A trace covers every pair, though experts round otherwise as their steps change."""

    def includes(self, experiment: Experiment, edits_made: int) -> bool:
        if not experiment.change:
            return bool(self.open_columns) or edits_made < self.confirming_edits
        return self.compares


def compares(law: Law[Any], tasks: Collection[Task]) -> bool:
    return "compare" in tasks or ("compare layout" in tasks and law.needs is not None)


def due_for(law: Law[Any], run: Run, own: Sequence[Evidence], is_small: bool) -> Due:
    """`own` is the law's evidence so far, with this case's trace."""
    case, conditions, tasks = run
    traces = {each.place: each for each in own if each.outcome in _TRACED}
    trace = traces.get(place_of(case, conditions))
    without_extra = traces.get(place_of(case, conditions[:-1])) if conditions[-1] in EXTRA else None
    outcome, plain_outcome = (each and each.outcome for each in (trace, without_extra))
    if "sweep if suspected" in tasks and (outcome, plain_outcome) != ("unproved", "covered"):
        return Due()
    here = conditions[0].name, case.batch.length
    if "unless held" in tasks and {e.outcome for e in own if (e.mode, e.size) == here} == {"held"}:
        tasks -= {"confirm", "compare"}
    open_columns = tuple(c for c in _left_open(trace, run, is_small) if case.real[:, c].any())
    exact = plain_outcome == "proved"
    # A few exact edits try a fused path, as they do without the extra condition.
    is_fused = any(e.outcome == "fused" and e.place == place_of(case, conditions) for e in own)
    return Due(
        open_columns,
        sweeps=((exact and not is_fused) or bool(tasks & _SWEEPS)) and not law.needs_one_case,
        confirming_edits=_confirming_edits(law, tasks),
        compares=compares(law, tasks),
        exact=exact,
        is_covered=outcome == "covered" and not open_columns,
    )


def _left_open(trace: Evidence | None, run: Run, is_small: bool) -> tuple[int, ...]:
    """The columns that experiments must try. "Covered" leaves all, where that costs little."""
    case, _, tasks = run
    if trace is None:
        return tuple(case.columns.tolist())
    draws_again = "sample" in tasks and trace.draws
    is_short = is_small and trace.outcome == "covered" and case.batch.length <= SMALL
    return tuple(case.columns.tolist()) if draws_again or is_short else trace.columns


def _confirming_edits(law: Law[Any], tasks: Collection[Task]) -> int:
    """A costly model gets one for each law of steps, and for the law of the layout at hand."""
    if "confirm" not in tasks:
        return 0
    if "compare layout" in tasks:
        return 1 if law.needs or law.by_cuts else 0
    if "briefly" in tasks:
        return 1 if law.by_cuts else 0
    return CONFIRMING_EDITS
