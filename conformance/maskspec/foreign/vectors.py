"""Cases with their expected results, for a test suite in any language."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from maskspec.checking.subject import Function
from maskspec.foreign import wire
from maskspec_spec.answers import answers
from maskspec_spec.contracts import CONTRACTS, Contract
from maskspec_spec.conventions import Options, default_dtypes
from maskspec_spec.trial import Trial
from maskspec_strategies.drawing import edge_cases, random_cases
from maskspec_strategies.recipe import NO_DEFAULT, Setup

_LONGEST = 9
_OTHER_CONVENTIONS: list[dict[str, Any]] = [
    {"form": "keep"},
    {"form": "block"},
    {"diagonal": -1},
    {"causal": False},
    {"align": "top_left"},
    {"window_counts_self": False},
    {"shifted": True},
    {"ignore_index": -1},
]


def vectors(contract: Contract | None = None) -> Iterator[str]:
    for each in [contract] if contract else CONTRACTS.values():
        others = [other for other in _OTHER_CONVENTIONS if other.keys() <= set(each.conventions)]
        lines = chain(_lines(each, {}, 60), *(_lines(each, other, 15) for other in others))
        yield from dict.fromkeys(lines)


def _lines(contract: Contract, convention: dict[str, Any], count: int) -> Iterator[str]:
    options = Options(max_length=_LONGEST, **convention)
    # A vector states every input that it uses, so nothing is left to a default.
    plain: dict[str, object] = {
        name: NO_DEFAULT if name == "pad_value" else None
        for name in contract.optional
        if name not in ("dtype", "device", "mask")
    }
    variants = [plain]
    if "mask" in contract.optional and options.causal is None:
        variants.append({"mask": NO_DEFAULT})
    dtypes = ["bool"] if default_dtypes(contract.name, options) == ["bool"] else ["float64"]
    stated = {name: value for name, value in convention.items() if name in contract.conventions}
    subject = Function(partial(contract.oracle, **stated), contract, "numpy", has_meta_device=False)
    for takes in variants:
        setup = Setup(options, takes, dtypes, layouts=["contiguous"], gradients=False)
        edges = islice(edge_cases(contract.name, setup, 0), count // 2)
        for drawn in chain(edges, random_cases(contract.name, setup, 0, count // 2)):
            yield _line(Trial(contract, options, subject, drawn.case))


def _line(trial: Trial) -> str:
    found = answers(trial)
    expected: Any = [answer.values for answer in found]
    more: dict[str, Any] = {"expected": expected if trial.contract.many else expected[0]}
    if not trial.contract.many:
        judged, within = found[0].judged, found[0].within
        more |= {} if np.all(judged) else {"judged": np.broadcast_to(judged, expected[0].shape)}
        more |= {} if within is None else {"tolerance": within}
    return wire.line(trial.contract, trial.options, trial.case.arguments, **more)
