"""A case is a function of a few whole numbers: its structure. Values are filled in by NumPy.

The numbers come from Hypothesis, from a seeded generator, or from a list of edges. Smaller numbers
make simpler cases, so shrinking the numbers shrinks the case.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from random import Random
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
Edge = Mapping[str, Any]

TILE_EDGES = (15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129)
# bfloat16 first merges two positions in a sequence of 258, and float16 in one of 2050.
EDGE_SIZES = (0, 1, 2, 3, 4, 5, 7, 8, 9, *TILE_EDGES, 255, 256, 257, 258, 2050)


class Range(NamedTuple):
    """A number lies from `low` to `high`, and a random one mostly up to `usual`."""

    name: str
    low: int
    usual: int
    high: int
    choices: Sequence[Any] | None = None


@dataclass(frozen=True)
class Pick:
    number: Callable[[Range], int]

    def integer(self, name: str, low: int, usual: int, high: int | None = None) -> int:
        high = usual if high is None else high
        if low >= high:
            return low
        return self.number(Range(name, low, min(max(usual, low), high), high))

    def choice(self, name: str, choices: Sequence[T]) -> T:
        """One of `choices`, of which the first is the simplest."""
        last = len(choices) - 1
        return choices[self.number(Range(name, 0, last, last, choices)) if last else 0]

    def flag(self, name: str) -> bool:
        return self.choice(name, (False, True))

    def generator(self) -> np.random.Generator:
        """The source of a case's values."""
        return np.random.default_rng(self.integer("salt", 0, 255))


def seeded(random: Random, edge: Edge, numbers: list[int]) -> Pick:
    """Follow `edge` where it speaks and `random` elsewhere, and record each number.

    A tuple in `edge` gives the successive values for one name, as for each row of a batch.
    """
    forced: dict[str, Iterator[Any]] = {
        name: cycle(value if isinstance(value, tuple) else [value]) for name, value in edge.items()
    }

    def number(bounds: Range) -> int:
        wanted = next(forced[bounds.name]) if bounds.name in forced else None
        if bounds.choices is not None:
            known = wanted is not None and wanted in bounds.choices
            wanted = bounds.choices.index(wanted) if known else None
        if wanted is None:
            wanted = random.randint(bounds.low, bounds.usual)
        numbers.append(min(max(wanted, bounds.low), bounds.high))
        return numbers[-1]

    return Pick(number)


def grid(base: Edge | None = None, /, **axes: Sequence[Any]) -> list[Edge]:
    """An edge for each combination of `axes`, on top of `base`."""
    combinations = product(*axes.values())
    return [{**(base or {}), **dict(zip(axes, values, strict=True))} for values in combinations]
