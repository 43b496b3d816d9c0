"""Cases with their expected results, for a test suite in any language."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from maskspec.checking.subject import call
from maskspec.core import engine
from maskspec.foreign import wire
from maskspec_spec.axes import as_given
from maskspec_spec.cases import Subject
from maskspec_spec.contract import Contract
from maskspec_spec.contracts import CONTRACTS
from maskspec_spec.conventions import Options
from maskspec_spec.trial import Trial
from maskspec_strategies.recipe import NO_DEFAULT, Setup, recipe_for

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
    {"never_scored": [3, 5]},
    {"axes": "BLHD"},
    {"see": lambda query, key: (key <= query) & ((key == 0) | (query - key < 2))},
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
    dtypes = ["bool"] if contract.default_dtypes(options) == ["bool"] else ["float64"]
    stated = {name: value for name, value in convention.items() if name in contract.conventions}
    subject = Subject(partial(call, partial(contract.oracle, **stated), contract, "numpy"))
    for takes in variants:
        setup = Setup(options, takes, dtypes, layouts=["contiguous"], gradients=False)
        build, edges = recipe_for(contract.name, setup)
        some = engine.cases(build, edges, 0)[: count // 2]
        for _, case in some + engine.cases(build, [{}] * (count // 2), 0):
            yield _line(Trial(contract, options, subject, case))


def _line(trial: Trial) -> str:
    found = trial.contract.answers(trial)
    axes = trial.case.axes
    expected: Any = [as_given(answer.values, axes) for answer in found]
    more: dict[str, Any] = {"expected": expected if trial.contract.many else expected[0]}
    if not trial.contract.many:
        judged, within = found[0].judged, found[0].within
        if not np.all(judged):  # A mask of two axes is judged as one of four.
            cells = np.broadcast_arrays(judged, found[0].values)[0]
            more["judged"] = as_given(cells.reshape(found[0].values.shape), axes)
        more |= {} if within is None else {"tolerance": within}
    return wire.line(trial.contract, trial.options, trial.case.arguments, **more)
