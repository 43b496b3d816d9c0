"""Cases and laws give findings. Hypothesis generates the cases, and shrinks those that fail."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from maskspec.core.findings import Finding
from maskspec.reporting import progress
from maskspec_spec.law import Law
from maskspec_strategies.picking import Edge, Pick

T = TypeVar("T")
Build = Callable[[Pick], T]
Judge = Callable[[T, Sequence[Law[Any]]], Iterable[Finding]]
"""Judges laws on one case. A TimeoutError ends the search."""

SMALL = 16


def cases(build: Build[T], edges: Sequence[Edge], seed: int) -> list[tuple[Edge, T]]:
    from maskspec_strategies.backend import generated  # Not for `--help`: it loads Hypothesis.

    return generated(build, edges, seed)


def search(
    drawn: Sequence[tuple[Edge, T]], laws: Sequence[Law[Any]], judge: Judge[T]
) -> tuple[Finding, ...]:
    """Judge each case by every law that has not failed yet."""
    findings: list[Finding] = []
    unbroken = list(laws)
    try:
        for done, (choices, case) in enumerate(drawn):
            if len(drawn) > 1:  # Shrinking tries one case at a time, and cannot count ahead.
                progress.count(done, len(drawn))
            if not unbroken:
                break
            for found in judge(case, tuple(unbroken)):
                findings.append(replace(found, case={**choices, **found.case}))
                if found.status == "failed":
                    unbroken = [law for law in unbroken if law.id != found.law]
    except TimeoutError as limit:
        findings += [Finding(law.id, "unsure", str(limit)) for law in unbroken]
    return tuple(findings)


def failure_among(
    drawn: Sequence[tuple[Edge, T]], law: Law[Any], judge: Judge[T]
) -> Finding | None:
    return next((each for each in search(drawn, [law], judge) if each.status == "failed"), None)


def smallest(
    failure: Finding,
    law: Law[Any],
    build: Build[T],
    judge: Judge[T],
    shorter: Callable[[int], Sequence[Edge]],
    affordable: Callable[[T], bool],
    is_shrunk: bool = False,
) -> Finding:
    """Shrink a failure. A shorter case may need other values too, while shrinking changes one
    choice at a time: so Hypothesis then searches the `shorter` edges of one step less.
    """
    from maskspec_strategies.backend import shrunk

    found: dict[object, Finding | None] = {}

    def no_longer_than(longest: int, edges: Sequence[Edge]) -> Finding | None:
        def fails(drawn: tuple[Edge, T]) -> bool:
            result = failure_among([drawn], law, judge) if affordable(drawn[1]) else None
            found[tuple(drawn[0].items())] = result
            return result is not None and result.size <= longest

        best = shrunk(build, edges, fails) if edges else None
        return found[tuple(best[0].items())] if best else None

    if not is_shrunk:
        failure = no_longer_than(failure.size, [failure.case]) or failure
    while 1 < failure.size <= SMALL:
        if not (better := no_longer_than(failure.size - 1, shorter(failure.size - 1))):
            break
        failure = better
    return failure
