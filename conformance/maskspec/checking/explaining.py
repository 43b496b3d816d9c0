"""From each first failure to the smallest, and to the words and pictures that show it."""

from functools import partial
from time import monotonic

import numpy as np

from maskspec.checking.causes import cause_of
from maskspec.checking.search import SMALL, Failure, Search
from maskspec.reporting.pictures import listed, side_by_side
from maskspec.reporting.report import Counterexample
from maskspec.reporting.request import Request
from maskspec_spec.cases import Case
from maskspec_spec.law import Law
from maskspec_strategies.drawing import RECIPES
from maskspec_strategies.picking import Pick


def explain(search: Search, request: Request, seconds: float) -> None:
    """Shrink each failure, and find a cause for the one that the report leads with."""
    broken = sorted(
        (law for law in search.laws if law.id in search.failures),
        key=lambda law: request.accepts(law.id),
    )
    if not broken:
        return
    from maskspec_strategies.shrinking import shrink

    def build(pick: Pick) -> Case:
        return RECIPES[search.subject.contract.name].build(pick, search.setup)

    spent = 0.0

    def fails(law: Law, limit: float, case: Case) -> Failure | None:
        """Our own time on a small case is not counted, so a busy machine shrinks it as far."""
        nonlocal spent
        if spent > limit:
            return None
        started, before = monotonic(), search.subject.seconds
        failure = search.failure(law, case)
        is_small = max(search.subject.contract.lengths(case)) <= SMALL
        spent += search.subject.seconds - before if is_small else monotonic() - started
        return failure

    smallest: Case | None = None
    for law in broken:
        drawn, failure = search.failures[law.id]
        limit = min(spent + seconds / 2, seconds * 2 / 3)
        # Most further laws echo the first, whose smallest case then serves for them too.
        fits = smallest and max(search.subject.contract.lengths(smallest)) <= search.size(drawn)
        echo = search.failure(law, smallest) if smallest and fits else None
        failure = echo or shrink(build, drawn.numbers, failure, partial(fails, law, limit))
        smallest = smallest or failure.case
        explained = law is broken[0] and not search.subject.halted
        cause = cause_of(search, failure, seconds / 2) if explained else None
        search.tallies[law.id].counterexample = _counterexample(
            search, request.name, failure, cause
        )


def _counterexample(
    search: Search, name: str, failure: Failure, cause: str | None
) -> Counterexample:
    violation = failure.violation
    case = violation.case or failure.case
    arrays = {n: v for n, v in case.arguments.items() if isinstance(v, np.ndarray | list)}
    call = ", ".join(n if n in arrays else f"{n}={v}" for n, v in case.arguments.items())
    conditions = [
        ", ".join(f"{n} {dtype}" for n, dtype in case.dtypes.items())
        if len(set(case.dtypes.values())) > 1
        else next(iter(case.dtypes.values()), ""),
        case.device * (case.device != "cpu"),
        f"{case.layout} in memory" * (case.layout != "contiguous"),
        "gradients on" * case.gradients,
        *(f"its own {n} of {case[n]}" for n in sorted(case.withheld) if type(case[n]) is int),
    ]
    details = {"with": ", ".join(filter(None, conditions)), "cause": cause}
    comparison = violation.comparison
    return Counterexample(
        str(violation),
        f"{name}({call})",
        {n: listed(values) for n, values in arrays.items()},
        side_by_side(comparison, ("expected", "received")) if comparison else [],
        {label: text for label, text in details.items() if text},
        max(search.subject.contract.lengths(case)),
    )
