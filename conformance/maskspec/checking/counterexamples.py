"""From each failure of a function to the smallest, and to the words and pictures that show it."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from maskspec.checking.causes import cause_of
from maskspec.checking.judge import judge_for
from maskspec.core import engine
from maskspec.core.findings import Finding
from maskspec.core.request import Request
from maskspec.reporting.pictures import listed, side_by_side
from maskspec.reporting.report import Counterexample
from maskspec_spec.cases import Case, Subject
from maskspec_spec.contracts import contract_named
from maskspec_spec.trial import LONGEST_REPEATED
from maskspec_strategies.picking import Edge
from maskspec_strategies.recipe import Setup, recipe_for

_LONG_CALLS = 80
"""How many long cases shrinking may try. A search for one length takes about 25."""


def counterexamples(
    request: Request, subject: Subject, setup: Setup, findings: Sequence[Finding]
) -> dict[str, Counterexample]:
    contract, judge = contract_named(request.contract), judge_for(request, subject, setup)
    build, _ = recipe_for(contract.name, setup)
    long_calls = iter(range(_LONG_CALLS, 0, -1))

    def affordable(case: Case) -> bool:
        return contract.size(case) <= LONGEST_REPEATED or bool(next(long_calls, 0))

    shown: dict[str, Counterexample] = {}
    lead: Finding | None = None
    for law, first in request.failures(findings):
        # Most further laws echo the first, whose smallest case then serves for them too.
        echo = None
        if lead and lead.size <= first.size:
            echo = engine.failure_among([(lead.case, lead.detail[0].case)], law, judge)
        shorter = partial(_of_length, setup, first.case)
        failure = engine.smallest(echo or first, law, build, judge, shorter, affordable, bool(echo))
        cause = None if lead else cause_of(request, setup, failure)
        shown[law.id] = _counterexample(request.name, failure, cause)
        lead = lead or failure
    return shown


def _of_length(setup: Setup, like: Edge, length: int) -> list[Edge]:
    """Random cases of one length. Every other one keeps the choices of `like` but its layout."""
    kept = {name: like[name] for name in like.keys() - {"left", "right", "cut", "holes", "salt"}}
    count = 60 if length > 1 else 12
    shapes = [{"length": length, "queries": length - number % length} for number in range(count)]
    edges: list[Edge] = [{**base, **shape} for shape in shapes for base in (kept, {})]
    return edges if setup.options.allows_length(length) else []


def _counterexample(name: str, failure: Finding, cause: str | None) -> Counterexample:
    trial, violation = failure.detail
    case = violation.case or trial.case
    arrays = {n: v for n, v in case.arguments.items() if isinstance(v, np.ndarray | list)}
    call = ", ".join(n if n in arrays else f"{n}={v}" for n, v in case.arguments.items())
    conditions = list(set(case.dtypes.values()))
    if len(conditions) > 1:
        conditions = [f"{n} {dtype}" for n, dtype in case.dtypes.items()]
    if case.device != "cpu":
        conditions.append(case.device)
    if case.layout != "contiguous":
        conditions.append(f"{case.layout} in memory")
    if case.has_grouped_heads:
        conditions.append(f"{case['q'].shape[1]} query heads and {case['k'].shape[1]} key heads")
    if case.mode:
        conditions.append(f"{case.mode} mode")
    if case.gradients:
        conditions.append("gradients on")
    conditions += [
        f"its own {n} of {case[n]}" for n in sorted(case.withheld) if type(case[n]) is int
    ]
    details = {"with": ", ".join(conditions), "cause": cause}
    comparison = violation.comparison
    return Counterexample(
        str(violation),
        f"{name}({call})",
        {n: listed(values) for n, values in arrays.items()},
        side_by_side(comparison, ("expected", "received")) if comparison else [],
        {label: text for label, text in details.items() if text},
        trial.contract.size(case),
    )
