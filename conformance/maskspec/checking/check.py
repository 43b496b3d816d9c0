"""`maskspec.check`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf
from typing import Any

import numpy as np

from maskspec import targets
from maskspec.arrays import Arrays, dtype_name
from maskspec.checking.explaining import explain
from maskspec.checking.preparing import names_of, prepared
from maskspec.checking.search import GATE, Search
from maskspec.randomness import random_state_kept, reseed
from maskspec.reporting.report import Report
from maskspec.reporting.request import Request
from maskspec_spec.cases import Layout
from maskspec_spec.contracts import contract_named
from maskspec_spec.conventions import declared
from maskspec_spec.errors import check_count
from maskspec_strategies.drawing import edge_cases, random_cases
from maskspec_strategies.recipe import NO_DEFAULT

EXAMPLES = 100
SECONDS = 3.0


def check(
    fn: Callable[..., object],
    contract: str,
    *,
    raises: bool = True,
    seed: int = 0,
    examples: int | None = None,
    seconds: float | None = None,
    laws: Iterable[str] | None = None,
    accept: Mapping[str, str] | None = None,
    arrays: Arrays | None = None,
    dtypes: Sequence[Any] | None = None,
    devices: Sequence[Any] | None = None,
    layouts: Sequence[Layout] | None = None,
    target: Sequence[str] | None = None,
    **convention: Any,
) -> Report:
    """Find the smallest input on which `fn` breaks a law of `contract`.

    >>> check(lambda n: np.tri(n, dtype=bool), "causal_mask", form="keep").status
    'pass'

    Args:
        raises: Raise `ConformanceError` unless the status is "pass". False returns the report.
        examples: How many random cases follow the fixed edges. Left out, 100 if time allows.
        seconds: How long a slow subject may take over long inputs. The report says what it missed.
        laws: Judge only these law ids.
        accept: Waivers, as {law id: reason}. A waiver for a law that holds fails.
        arrays: What the subject is given: "torch", "numpy", "jax" or "list".
        dtypes, devices, layouts: Try only these. Left out, all that are present.
        target: How the command line names `fn`, for the replay line.
        convention: The subject's conventions and limits, such as form="keep" or max_length=512.
    """
    __tracebackhide__ = True
    found = contract_named(contract)
    request = Request(fn, contract, raises, seed, seconds, laws, accept)
    options = declared(found.options, convention)
    check_count("examples", EXAMPLES if examples is None else examples)
    limits: dict[str, Any] = {
        "arrays": arrays,
        "dtypes": names_of("dtypes", dtypes, dtype_name),
        "devices": names_of("devices", devices, str),
        "layouts": names_of("layouts", layouts, str),
    }
    search = Search(*prepared(fn, found, options, **limits), request.laws)
    with random_state_kept(), np.errstate(all="ignore"):
        reseed(request.seed)
        notes = _search(search, request.seed, examples, seconds or SECONDS)
        explain(search, request, seconds or SECONDS)
    words = target or list(filter(None, [targets.target_of(fn)]))
    return request.answer(
        search.closed_tallies(request.name, request.accepts(GATE.id)),
        declared={**convention, **limits, "examples": examples},
        command=words and ["check", *words, "--as", contract],
        call=f"check({request.name if request.name.isidentifier() else 'fn'}, {contract!r}",
        cases=len(search.sizes),
        sizes=sorted(set(search.sizes)),
        notes=notes,
    )


def _search(search: Search, seed: int, examples: int | None, seconds: float) -> list[str]:
    """Run the cases. Returns notes on what they could not cover."""
    contract, setup, notes = search.subject.contract.name, search.setup, []
    if skipped := search.run_edges(edge_cases(contract, setup, seed), seconds):
        sizes = ", ".join(map(str, sorted(set(skipped))))
        notes.append(f"too slow for cases of size {sizes}: raise seconds to reach them")
    cases = random_cases(contract, setup, seed, EXAMPLES if examples is None else examples)
    if not search.run_random(cases, seconds if examples is None else inf):
        notes.append(f"too slow for all {EXAMPLES} random cases: set examples to run them")
    if search.subject.halted:
        notes.append("the subject broke down, so the search ended early")
    if setup.takes.get("mask", NO_DEFAULT) is not NO_DEFAULT and setup.options.causal is None:
        notes.append("without its mask it may be causal or two-way: declare causal to pin that")
    return notes
