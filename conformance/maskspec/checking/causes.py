"""After a failure: the declaration under which the subject would pass, or the slip it matches."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from time import monotonic
from typing import Any

import numpy as np

from maskspec.checking.search import SMALL, Failure, Search
from maskspec_spec.conventions import Options, default_dtypes
from maskspec_spec.errors import SetupError
from maskspec_spec.law import NoEvidence, Violation
from maskspec_spec.laws import laws_of
from maskspec_spec.sight import expected_sight, received_sight
from maskspec_strategies.drawing import edge_cases, random_cases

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
    ("align", "square"): "it is right only for equal lengths",
    ("window_counts_self", True): "a window of w shows w tokens",
    ("window_counts_self", False): "a window of w shows w + 1 tokens",
    ("empty_rows", "any"): "a query with no key does not give 0",
    ("shifted", False): "labels line up with the tokens",
    ("shifted", True): "labels are already shifted",
    ("ignore_index", -1): "it ignores the label -1",
    ("ignore_index", -100): "it ignores the label -100",
    ("pad_value", -1): "its pad id is -1",
    ("pad_side", "right"): "it assumes that pads are on the right",
    ("pad_side", "left"): "it assumes that pads are on the left",
    ("pad_side", "none"): "it assumes that there are no pads",
    ("gradients", False): "it has no backward pass",
}


def cause_of(search: Search, failure: Failure, seconds: float) -> str | None:
    deadline = monotonic() + seconds
    if search.subject.contract.size(failure.case) > _small(search.setup.options):
        return None  # Declarations are tried on small cases, which it passes as it is.
    for changes in _candidates(search, failure):
        if monotonic() > deadline:
            break
        try:
            options = replace(search.setup.options, **dict(changes))
        except SetupError:
            continue
        if _passes_small_cases(search, options, deadline):
            keywords = ", ".join(f"{name}={value!r}" for name, value in changes)
            meanings = (
                _MEANINGS.get(c, "a finite fill, which a large score beats") for c in changes
            )
            return f"it fits {keywords} ({'; '.join(meanings)}): declare that, if it is meant"
    return _slip(search, failure)


def _candidates(search: Search, failure: Failure) -> Iterator[tuple[tuple[str, Any], ...]]:
    """One other declaration, then two."""
    options, allowed = search.setup.options, set(search.subject.contract.options)
    takes, comparison = search.setup.takes, failure.violation.comparison
    if search.subject.contract.name == "attention" and "mask" not in takes:
        allowed -= {"form", "fill"}
    if "pad_value" in (*takes, *search.subject.contract.required):
        allowed -= {"pad_value"}
    if comparison is not None:  # A wrong value is not mended by looking away.
        allowed -= {"gradients"}
    if search.subject.contract.name == "combine_masks":  # Its fill is that of the masks given.
        allowed -= {"fill"}
    changes = [c for c in _MEANINGS if c[0] in allowed and getattr(options, c[0]) != c[1]]
    if {"valid", "pad_value"} & {*takes, *search.subject.contract.required}:
        changes = [change for change in changes if change != ("pad_side", "none")]
    if "fill" in allowed and comparison and search.subject.contract.name != "attention":
        lowest = float(comparison.received.min())
        if -1e38 < lowest < -1 and lowest != options.fill:
            changes.append(("fill", lowest))
    yield from ((change,) for change in changes)
    for first, second in combinations(changes, 2):
        if first[0] != second[0] and ("pad_side", "none") not in (first, second):
            yield first, second


def _small(options: Options) -> int:
    return SMALL + (options.min_length or 0)


def _passes_small_cases(search: Search, options: Options, deadline: float) -> bool:
    contract, setup = search.subject.contract.name, search.setup
    if (options.form, options.fill) != (setup.options.form, setup.options.fill):
        usable = default_dtypes(contract, options)
        setup = replace(setup, dtypes=[d for d in usable if d in setup.dtypes] or usable[:1])
    setup = replace(setup, options=options, gradients=setup.gradients and options.gradients)
    other = Search(search.subject, setup, laws_of(contract))
    for cases in (random_cases(contract, setup, 0, 20), edge_cases(contract, setup, 0)):
        for drawn in cases:
            if other.size(drawn) <= _small(options):
                other.judge(drawn)
            if other.failures or other.subject.halted or monotonic() > deadline:
                return False
    return bool(other.sizes)


def _slip(search: Search, failure: Failure) -> str | None:
    """A well-known slip that explains a wrong triangle, tried on one big enough to tell."""
    if failure.case["size"] is None and failure.case["q_len"] is None:
        return None
    names = ("size",) if failure.case["size"] is not None else ("q_len", "kv_len")
    plain = all(name in (*names, "dtype", "device") for name in failure.case.inputs)
    if not plain or not search.setup.options.allows_length(5):
        return None
    trial = search.trial(failure.case.but(**dict.fromkeys(names, 5)))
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
