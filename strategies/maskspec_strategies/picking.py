"""A case is a function of a few named choices: its structure. NumPy fills in its values.

Each choice is a whole number, and smaller numbers make simpler cases.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from random import Random
from typing import Any, TypeVar

import numpy as np

from maskspec_spec.errors import SetupError

T = TypeVar("T")
Edge = Mapping[str, Any]
"""Some choices by name. A tuple gives successive values for one name, as for a batch's rows."""
Number = Callable[[str, int, int, int, Sequence[Any] | None], int]
"""Makes a choice, given its name, its lowest, usual and highest number, and what they stand for."""

TILE_EDGES = (15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129)
# bfloat16 first merges two positions in a sequence of 258, and float16 in one of 2050.
EDGE_SIZES = (0, 1, 2, 3, 4, 5, 7, 8, 9, *TILE_EDGES, 255, 256, 257, 258, 2050)


@dataclass(frozen=True)
class Pick:
    number: Number

    def integer(self, name: str, low: int, usual: int, high: int | None = None) -> int:
        """From `low` to `high`. A random one stays at or below `usual`."""
        high = max(low, usual if high is None else high)
        return self.number(name, low, min(max(usual, low), high), high, None)

    def choice(self, name: str, choices: Sequence[T]) -> T:
        """One of `choices`, of which the first is the simplest."""
        return choices[self.number(name, 0, len(choices) - 1, len(choices) - 1, choices)]

    def flag(self, name: str) -> bool:
        return self.choice(name, (False, True))

    def generator(self) -> np.random.Generator:
        """The source of a case's values."""
        return np.random.default_rng(self.integer("salt", 0, 255))


def following(edge: Edge, random: Random) -> Number:
    """Choose as `edge` says, where the subject allows that, and at random elsewhere.

    "with *" in an edge stands for each choice "with ..." that it does not name.
    """
    stated = {name: cycle(values_of(value)) for name, value in edge.items()}

    def number(name: str, low: int, usual: int, high: int, choices: Sequence[Any] | None) -> int:
        values = stated.get(name) or stated.get(f"{name.partition(' ')[0]} *")
        wanted = next(values) if values else None
        if choices is not None:
            wanted = choices.index(wanted) if values and wanted in choices else None
        return random.randint(low, usual) if wanted is None else min(max(wanted, low), high)

    return number


def values_of(stated: Any) -> tuple[Any, ...]:
    return stated if isinstance(stated, tuple) else (stated,)


def check_spelling(build: Callable[[Pick], object], edges: Sequence[Edge]) -> None:
    """Raises SetupError if an edge names a choice, or a value of one, that `build` never offers."""
    offered: dict[str, list[Any]] = {"with *": [False, True]}
    random = Random(0)

    def record(edge: Edge) -> None:
        follow = following(edge, random)

        def number(
            name: str, low: int, usual: int, high: int, choices: Sequence[Any] | None
        ) -> int:
            offered.setdefault(name, []).extend(choices or ())
            return follow(name, low, usual, high, choices)

        build(Pick(number))

    def unknown_choices(edge: Edge) -> list[str]:
        return [
            f"{name}={value!r}"
            for name, values in edge.items()
            for value in values_of(values)
            if name not in offered or (offered[name] and value not in offered[name])
        ]

    for edge in filter(unknown_choices, edges):
        record(edge)
    if misspelt := [choice for edge in edges for choice in unknown_choices(edge)]:
        raise SetupError(f"an edge states {misspelt[0]}, which no case offers: check its spelling")


def grid(base: Edge | None = None, /, **axes: Sequence[Any]) -> list[Edge]:
    """An edge for each combination of `axes`, on top of `base`."""
    combinations = product(*axes.values())
    return [{**(base or {}), **dict(zip(axes, values, strict=True))} for values in combinations]
