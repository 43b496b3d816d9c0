"""After a failure: the declaration under which the subject would pass, or the slip it matches."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from maskspec.checking.judge import judge_for
from maskspec.core import engine
from maskspec.core.findings import Finding
from maskspec.core.request import Request
from maskspec_spec.contracts import contract_named
from maskspec_spec.conventions import Options
from maskspec_spec.errors import SetupError
from maskspec_spec.law import NoEvidence, Raised, Rank, Violation
from maskspec_spec.laws import laws_of
from maskspec_spec.probes import received_sight
from maskspec_spec.sight import expected_sight
from maskspec_spec.trial import Trial
from maskspec_strategies.picking import Edge, grid, values_of
from maskspec_strategies.recipe import Setup, recipe_for

_MEANINGS: dict[tuple[str, Any], str] = {
    ("form", "additive"): "0 is visible, and the fill hides",
    ("form", "keep"): "True or 1 means visible",
    ("form", "block"): "True or 1 means blocked",
    ("fill", -np.inf): "it hides with -inf",
    ("fill", "min"): "it hides with the dtype's lowest value",
    ("diagonal", 0): "a query sees itself",
    ("diagonal", -1): "a query does not see itself",
    ("causal", False): "it is two-way, so it sees the future",
    ("align", "bottom_right"): "the last query lines up with the last key",
    ("align", "top_left"): "the first query lines up with the first key, which a cache cannot use",
    ("align", "square"): "it refuses unequal lengths",
    ("window_counts_self", True): "a window of w shows w tokens",
    ("window_counts_self", False): "a window of w shows w + 1 tokens",
    ("empty_rows", "any"): "a query with no key does not give 0",
    ("shifted", False): "labels line up with the tokens",
    ("shifted", True): "labels are already shifted",
    ("ignore_index", -1): "it ignores the label -1",
    ("ignore_index", -100): "it ignores the label -100",
    ("no_targets", "any"): "it is undefined without targets, which only a metric may be: "
    "a training loss must give 0",
    ("pad_value", -1): "its pad id is -1",
    ("gradients", False): "it has no backward pass",
    ("axes", "BHLD"): "heads come before steps",
    ("axes", "BLHD"): "steps come before heads, as in FlashAttention and JAX",
    ("exact", False): "it masks the right cells, but has another scale, bias, cap or smoothing",
}
_MEANINGS_OF_ANY_VALUE = {
    "fill": "a finite fill, which a large score beats",
    "never_scored": "no such id is a target, which suits a placeholder, but never an end of text",
}


def cause_of(request: Request, setup: Setup, failure: Finding) -> str | None:
    trial, violation = failure.detail
    if trial.size > _small(setup.options):
        return None  # Declarations are tried on small cases, which it passes as it is.
    for changes in _candidates(setup, trial, violation):
        if ("exact", False) in changes and not _is_another_function(
            request, setup, failure, changes
        ):
            continue
        try:
            options = replace(setup.options, **dict(changes))
        except SetupError:
            continue
        if _passes_small_cases(request, failure, setup, options):
            keywords = ", ".join(f"{name}={value!r}" for name, value in changes)
            meanings = map(_meaning, changes)
            return f"it fits {keywords} ({'; '.join(meanings)}): declare that, if it is meant"
    if setup.options.axes == "BHLD" and "axes" in trial.contract.options:
        for align in ("bottom_right", "top_left", "square"):
            options = replace(setup.options, axes="BLHD", align=align, empty_rows="any")
            if _passes_small_cases(request, failure, setup, options):
                rest = f"it then holds under align={align!r}, empty rows aside"
                return f"it fits axes='BLHD' ({_MEANINGS['axes', 'BLHD']}): declare that; {rest}"
    return _slip(trial)


def _meaning(change: tuple[str, Any]) -> str:
    listed = (text for known, text in _MEANINGS.items() if known == change)
    return next(listed, None) or _MEANINGS_OF_ANY_VALUE[change[0]]


def _candidates(
    setup: Setup, trial: Trial, violation: Violation
) -> Iterator[tuple[tuple[str, Any], ...]]:
    """One other declaration, then two.

    Each must explain the failure. One that only keeps it from being drawn or judged, as a limit on
    the side of the pads would, is not offered.
    """
    contract, comparison = trial.contract, violation.comparison
    allowed, given = set(contract.options), {*setup.takes, *contract.required}
    if "mask" in contract.optional and "mask" not in given:
        allowed -= {"form", "fill"}
    if "pad_value" in given:
        allowed -= {"pad_value"}
    if not _lacks_a_backward_pass(trial, violation):
        allowed -= {"gradients"}
    if "fill" in contract.limits:  # It makes no fill: it is given masks that have one.
        allowed -= {"fill"}
    if contract.admits(violation.case or trial.case, replace(setup.options, no_targets="any")):
        allowed -= {"no_targets"}
    changes = [c for c in _MEANINGS if c[0] in allowed and getattr(setup.options, c[0]) != c[1]]
    if not isinstance(violation, Raised):  # A wrong answer is no refusal.
        changes = [change for change in changes if change != ("align", "square")]
    if "fill" in allowed and comparison and not contract.differentiable:
        lowest = float(comparison.received.min())
        if -1e38 < lowest < -1 and lowest != setup.options.fill:
            changes.append(("fill", lowest))
    if "never_scored" in allowed and (dropped := _ids_never_scored(trial)):
        changes.append(("never_scored", sorted({*setup.options.never_scored, *dropped})))
    yield from ((change,) for change in changes)
    for first, second in combinations(changes, 2):
        if first[0] != second[0]:
            yield first, second


def _ids_never_scored(trial: Trial) -> list[int]:
    """Of the ids that a subject treats apart, those that it ignores where they are targets."""
    options, ignored = trial.options, []
    for special in set(options.special_ids) - {options.pad_value}:
        with suppress(Violation, NoEvidence):
            filled = trial.but(tokens=np.full_like(trial.case["tokens"], special))
            labels = filled.result[filled.expected[0] == special]
            if labels.size and (labels == options.ignore_index).all():
                ignored.append(special)
    return ignored


def _lacks_a_backward_pass(trial: Trial, violation: Violation) -> bool:
    """A wrong gradient is not mended by looking away."""
    return isinstance(violation, Raised) or (violation.case is None and trial.outcome.detached)


def _is_another_function(
    request: Request, setup: Setup, failure: Finding, changes: Sequence[tuple[str, Any]]
) -> bool:
    """Whether the plainest case differs from the oracle, as with a bias, a cap or smoothing.

    A fault that needs rare cases, or breaks a law that `exact=False` does not judge, is not
    explained by those.
    """
    others = {name: value for name, value in changes if name != "exact"}
    try:
        setup = replace(setup, options=replace(setup.options, **others))
    except SetupError:
        return False
    subject, laws = failure.detail[0].subject, laws_of(request.contract)
    of_values = [law for law in laws if law.rank == Rank.CATCH_ALL]
    loose = replace(setup, options=replace(setup.options, exact=False))
    again = engine.cases(recipe_for(request.contract, loose)[0], [failure.case], 0)
    broken = [law for law in laws if law.id == failure.law and law not in of_values]
    if any(
        e.status != "held" for e in engine.search(again, broken, judge_for(request, subject, loose))
    ):
        return False
    plain: dict[str, Any] = {
        "with *": False,
        "rows": 1,
        "left": 0,
        "right": 0,
        "length": 8,
        "rectangular": False,
    }
    plain |= {"group": 0, "cuts": 0, "holes": False, "mask": "causal", "dtype": "float32"}
    edges = grid(plain, scores=("random", "offset"), spread=(2, 200))
    drawn = engine.cases(recipe_for(request.contract, setup)[0], edges, 0)
    found = engine.search(drawn, of_values, judge_for(request, subject, setup))
    return any(each.status == "failed" for each in found)


def _small(options: Options) -> int:
    return engine.SMALL + (options.min_length or 0)


def _passes_small_cases(request: Request, failure: Finding, setup: Setup, options: Options) -> bool:
    contract = contract_named(request.contract)
    if (options.form, options.fill) != (setup.options.form, setup.options.fill):
        usable = contract.default_dtypes(options)
        setup = replace(setup, dtypes=[d for d in usable if d in setup.dtypes] or usable[:1])
    setup = replace(setup, options=options, gradients=setup.gradients and options.gradients)
    build, edges = recipe_for(contract.name, setup)
    edges = [edge for edge in edges if max(values_of(edge.get("length", 0))) <= _small(options)]
    judge, laws = judge_for(request, failure.detail[0].subject, setup), laws_of(contract.name)
    # Most declarations fail on their first cases, which spares drawing the rest.
    stages: list[list[Edge]] = [[failure.case], [{}] * 6, [*[{}] * 20, *edges]]
    for some in stages:
        for drawn in engine.cases(build, some, len(some)):
            if any(e.status in ("failed", "unsure") for e in engine.search([drawn], laws, judge)):
                return False
    return True


def _slip(failed: Trial) -> str | None:
    """A well-known slip that explains a wrong triangle, tried on one big enough to tell."""
    names = [name for name in ("size", "q_len", "kv_len") if name in failed.case.inputs]
    plain = all(name in (*names, "dtype", "device") for name in failed.case.inputs)
    if not (names and plain and failed.options.allows_length(5)):
        return None
    trial = replace(failed, case=failed.case.but(**dict.fromkeys(names, 5)))
    try:
        seen = received_sight(trial)[0][0, 0]
    except (Violation, NoEvidence):
        return None
    visible, diagonal = expected_sight(trial).visible[0, 0], trial.options.diagonal
    slips = {
        "with the diagonal moved up by one": np.tri(5, k=diagonal + 1, dtype=bool),
        "transposed": visible.T,
        "inverted": ~visible,
    }
    matching = [words for words, mask in slips.items() if np.array_equal(seen, mask)]
    return f"it matches the spec {matching[0]}" if matching and trial.causal else None
