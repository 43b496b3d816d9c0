"""What a law is, and how one says that it is broken."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from maskspec_spec.cases import Case
from maskspec_spec.contract import CONTRACTS, Contract
from maskspec_spec.floats import Array, Bools

if TYPE_CHECKING:
    from maskspec_spec.dependency import Dependency
    from maskspec_spec.models import Experiment, ModelCase
    from maskspec_spec.training import Update
    from maskspec_spec.trial import Trial

Judge = TypeVar("Judge", bound=Callable[..., object])
FunctionJudge = Callable[["Trial"], None]
ModelJudge = Callable[["ModelCase"], Iterable["Experiment"]]
TrainingJudge = Callable[[Sequence["Update"]], None]


class Rank(IntEnum):
    """How much a broken law tells. A report leads with the lowest rank."""

    GATE = 0  # Without it, no other law has a result to judge.
    FIRST = 1  # A cause that also breaks other causes' laws.
    CAUSE = 2
    DETAIL = 3
    RELATION = 4
    CATCH_ALL = 5


@dataclass(frozen=True)
class Law(Generic[Judge]):
    id: str
    judge: Judge
    scope: tuple[str | Callable[[Contract], bool], ...]
    rank: Rank = Rank.CAUSE
    needs: str | None = None
    """An optional input without which the law has nothing to judge."""
    dependency: "Callable[[ModelCase], Dependency] | None" = None
    """What a model's outputs may read under this law. A trace can prove that they keep to it."""
    provable_part: str = ""
    """Which part of the law that is, if the law demands more."""
    by_cuts: bool = False
    """Whether it makes one perturbation for each of a case's cuts."""
    needs_one_case: bool = False
    """Whether one experiment that holds settles it. Its experiments `must_move`."""
    judges_updates: bool = False
    """Whether it judges what a training step recorded, and needs no call of its own."""
    mend: str = ""
    """What to change in a training script that breaks it."""

    @property
    def contracts(self) -> list[str]:
        tests = [test for test in self.scope if callable(test)]
        named = [name for name in self.scope if isinstance(name, str)]
        return named + [name for name, c in CONTRACTS.items() if any(test(c) for test in tests)]

    @property
    def text(self) -> str:
        return inspect.getdoc(self.judge) or ""

    @property
    def summary(self) -> str:
        return self.text.partition("\n")[0]

    @property
    def reason(self) -> str:
        return " ".join(self.text.partition("\n")[2].split())


LAWS: dict[str, Law[Any]] = {}


def law(
    law_id: str,
    *contracts: str | Callable[[Contract], bool],
    rank: Rank = Rank.CAUSE,
    needs: str | None = None,
) -> Callable[[FunctionJudge], FunctionJudge]:
    """State a law of `contracts`: names, or tests of a contract. Its docstring is its text."""

    def register(judge: FunctionJudge) -> FunctionJudge:
        LAWS[law_id] = Law(law_id, judge, contracts, rank, needs)
        return judge

    return register


def model_law(law_id: str, **fields: Any) -> Callable[[ModelJudge], ModelJudge]:
    """State a law of whole models, which yields experiments. `fields` are those of Law."""

    def register(judge: ModelJudge) -> ModelJudge:
        LAWS[law_id] = Law(law_id, judge, **{"scope": ("model",), **fields})
        return judge

    return register


def training_law(law_id: str, **fields: Any) -> Callable[[TrainingJudge], TrainingJudge]:
    """State a law of the updates that a training script made. `fields` are those of Law."""

    def register(judge: TrainingJudge) -> TrainingJudge:
        LAWS[law_id] = Law(law_id, judge, ("train",), judges_updates=True, **fields)
        return judge

    return register


@dataclass(frozen=True)
class Comparison:
    """Two arrays of one shape, and where they disagree. With `sight`, True means visible."""

    expected: Array
    received: Array
    wrong: Bools
    sight: bool = False


class Violation(Exception):
    """The subject broke a law, or gave no usable result."""

    def __init__(self, message: str, comparison: Comparison | None = None) -> None:
        super().__init__(message)
        self.comparison = comparison
        self.case: Case | None = None
        """The call that gave no usable result, which may be one that a law derived."""


class Raised(Violation):
    """The subject gave no result, but an error."""


class NoEvidence(Exception):
    """This case says nothing about this law, for the reason given."""


class Refused(NoEvidence):
    """An adapter or a declaration says that the subject does not take this input."""


class Unsure(NoEvidence):
    """The law applies to this case, which cannot be read either way, for the reason given."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NoEvidence(reason)


def expect_none(wrong: Bools, message: str, comparison: Comparison, axes: Sequence[str]) -> None:
    """Fail on the first wrong cell. `message` may name its last `axes`, `got` and `want`."""
    if wrong.any():
        cell = np.unravel_index(wrong.argmax(), wrong.shape)
        place = dict(zip(axes[::-1], cell[::-1], strict=False))
        got, want = comparison.received[cell], comparison.expected[cell]
        raise Violation(message.format(got=spell(got), want=spell(want), **place), comparison)


def expect_equal(
    received: ArrayLike,
    expected: ArrayLike,
    message: str,
    *,
    where: ArrayLike = True,
    within: ArrayLike | None = None,
    axes: Sequence[str] = ("row", "step"),
) -> None:
    """Compare by value, whatever the dtypes. NaN equals NaN."""
    received, expected = np.asarray(received), np.asarray(expected)
    wrong = received != expected
    if not wrong.any():
        return
    wrong = wrong & np.asarray(where) & ((received == received) | (expected == expected))
    if within is not None:
        wrong = wrong & ~(np.abs(received.astype(np.float64) - expected) <= np.asarray(within))
    expected, received, wrong = np.broadcast_arrays(expected, received, wrong)
    expect_none(wrong, message, Comparison(expected, received, wrong), axes)


def spell(value: Any) -> str:
    """A number as a report shows it."""
    if isinstance(value, bool | np.bool_):
        return "T" if value else "F"
    whole = np.isfinite(value) and value == int(value) and abs(int(value)) < 1e9
    return str(int(value)) if whole or isinstance(value, np.integer) else f"{value:.7g}"
