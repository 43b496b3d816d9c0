"""What a law is, and how one says that it is broken."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from maskspec_spec.cases import Case
from maskspec_spec.floats import Array, Bools


class Rank(IntEnum):
    """How much a broken law tells. A report leads with the lowest rank."""

    GATE = 0  # Without it, no other law has a result to judge.
    CAUSE = 1
    DETAIL = 2
    RELATION = 3
    CATCH_ALL = 4


@dataclass(frozen=True)
class Law:
    id: str
    contracts: tuple[str, ...]
    judge: Callable[[Any], Any]
    rank: Rank
    needs: str | None

    @property
    def text(self) -> str:
        return inspect.getdoc(self.judge) or ""

    @property
    def summary(self) -> str:
        return self.text.partition("\n")[0]

    @property
    def reason(self) -> str:
        return " ".join(self.text.partition("\n")[2].split())


LAWS: dict[str, Law] = {}
Judge = TypeVar("Judge", bound=Callable[[Any], Any])


def law(
    law_id: str, *contracts: str, rank: Rank = Rank.CAUSE, needs: str | None = None
) -> Callable[[Judge], Judge]:
    """State a law of `contracts`. Its docstring is its text: the rule, then the reason.

    `needs` names an optional input without which the law has nothing to judge.
    """

    def register(judge: Judge) -> Judge:
        LAWS[law_id] = Law(law_id, contracts, judge, rank, needs)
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
    """The subject broke a law."""

    def __init__(self, message: str, comparison: Comparison | None = None) -> None:
        super().__init__(message)
        self.comparison = comparison
        self.case: Case | None = None
        """The call that gave no usable result, which may be one that a law derived."""


class Halt(Violation):
    """The subject broke down so badly that it is not called again."""


class Detached(Violation):
    """A result has no gradient."""


class NoEvidence(Exception):
    """This case says nothing about this law, for the reason given."""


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
