"""The cases of one check: every edge, then random ones. Importing this fills RECIPES."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

from maskspec_spec.cases import Case
from maskspec_strategies import attention_cases, mask_cases, shift_cases  # noqa: F401
from maskspec_strategies.picking import Edge, seeded
from maskspec_strategies.recipe import RECIPES, Setup

__all__ = ["RECIPES", "Drawn", "cases_of_length", "edge_cases", "random_cases"]


@dataclass(frozen=True)
class Drawn:
    case: Case
    numbers: tuple[int, ...]
    """The choices that built it, from which shrinking starts."""
    edge: Edge


def _drawn(contract: str, setup: Setup, edges: Sequence[Edge], random: Random) -> Iterator[Drawn]:
    """Not Hypothesis's generator, which mixes in constants from whichever modules are imported:
    one seed would give pytest and the command line different cases.
    """
    seen = set()
    for edge in edges:
        numbers: list[int] = []
        case = RECIPES[contract].build(seeded(random, edge, numbers), setup)
        if tuple(numbers) not in seen:
            seen.add(tuple(numbers))
            yield Drawn(case, tuple(numbers), edge)


def edge_cases(contract: str, setup: Setup, seed: int) -> Iterator[Drawn]:
    wanted = (*RECIPES[contract].edges, *RECIPES[contract].fitted_edges(setup))
    edges = [{**edge, "device": device} for edge in wanted for device in setup.devices]
    return _drawn(contract, setup, edges, Random(f"edges {seed}"))


def random_cases(contract: str, setup: Setup, seed: int, count: int) -> Iterator[Drawn]:
    return _drawn(contract, setup, [{}] * count, Random(seed))


def cases_of_length(contract: str, setup: Setup, length: int, like: Edge) -> Iterator[Drawn]:
    """Random cases of one length, every other one on the edge `like`."""
    count = 60 if length > 1 else 12
    shapes = [{"length": length, "queries": length - number % length} for number in range(count)]
    edges = [{**base, **shape} for shape in shapes for base in (like, {})]
    return _drawn(contract, setup, edges, Random(length))
