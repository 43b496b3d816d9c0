"""From each first failure to the smallest, and to the words and pictures that show it."""

from dataclasses import dataclass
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
from maskspec_strategies.drawing import RECIPES, Drawn, cases_of_length
from maskspec_strategies.picking import Edge


@dataclass
class _Shrinker:
    search: Search
    spent: float = 0.0
    limit: float = 0.0

    def size(self, case: Case) -> int:
        return self.search.subject.contract.size(case)

    def fails(self, law: Law, case: Case) -> Failure | None:
        """Our own time on a small case is not counted, so a busy machine shrinks it as far."""
        if self.spent > self.limit:
            return None
        subject = self.search.subject
        started, before = monotonic(), subject.seconds
        failure = self.search.failure(law, case)
        self.spent += (
            subject.seconds - before if self.size(case) <= SMALL else monotonic() - started
        )
        return failure

    def shrunk(self, law: Law, drawn: Drawn, failure: Failure) -> Failure:
        from maskspec_strategies.shrinking import shrink  # A pass never loads Hypothesis.

        build = RECIPES[self.search.subject.contract.name].build
        return shrink(
            lambda pick: build(pick, self.search.setup),
            drawn.numbers,
            failure,
            partial(self.fails, law),
        )

    def shortest(self, law: Law, failure: Failure, like: Edge) -> Failure:
        """A shorter case may need other values too, and shrinking changes one thing at a time."""
        contract, size = self.search.subject.contract.name, self.size(failure.case)
        if 1 < size <= SMALL and self.search.setup.options.allows_length(size - 1):
            for drawn in cases_of_length(contract, self.search.setup, size - 1, like):
                if self.size(drawn.case) < size and (shorter := self.fails(law, drawn.case)):
                    return self.shortest(law, self.shrunk(law, drawn, shorter), like)
        return failure


def explain(search: Search, request: Request, seconds: float) -> None:
    """Shrink each failure, and find a cause for the one that the report leads with."""
    broken = [law for law in search.laws if law.id in search.failures]
    shrinker, lead = _Shrinker(search), None
    for law in sorted(broken, key=lambda law: request.accepts(law.id)):
        drawn, first = search.failures[law.id]
        shrinker.limit = min(shrinker.spent + seconds / 2, seconds * 2 / 3)
        # Most further laws echo the first, whose smallest case then serves for them too.
        echo = None
        if lead and shrinker.size(lead.case) <= shrinker.size(first.case):
            echo = search.failure(law, lead.case)
        failure = shrinker.shortest(law, echo or shrinker.shrunk(law, drawn, first), drawn.edge)
        explained = lead is None and not search.subject.halted
        cause = cause_of(search, failure, seconds / 2) if explained else None
        search.tallies[law.id].counterexample = _counterexample(
            search, request.name, failure, cause
        )
        lead = lead or failure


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
        search.subject.contract.size(case),
    )
