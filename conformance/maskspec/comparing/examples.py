"""The user's examples, and the batches that are made of them."""

import pickle
from collections.abc import Iterable, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from math import prod
from random import Random
from typing import Any

import numpy as np

from maskspec_spec.errors import SetupError
from maskspec_spec.laws.batches import Examples
from maskspec_strategies.picking import Edge, Pick

LARGEST_BATCH = 65
"""One more than a common size of chunk."""
_DRAWN = 24
_IN_SMALL_BATCHES = 8


def length_of(example: Any) -> int:
    """Roughly how much padding it causes. Only `fn` knows exactly."""
    if hasattr(example, "shape"):
        return int(prod(example.shape))
    if isinstance(example, Mapping):
        return sum(map(length_of, example.values()))
    if isinstance(example, list | tuple):
        return sum(map(length_of, example))
    if isinstance(example, Sized):
        return len(example)
    parts = getattr(example, "__dict__", {}).values()
    return 1 + sum(length_of(part) for part in parts if isinstance(part, Sized))


def select_examples(examples: Any, seed: int) -> tuple[list[Any], int]:
    """The examples to try, and how many there were.

    The shortest comes first, then the longest, and then others from across the range of lengths.
    """
    from hypothesis.strategies import SearchStrategy

    if isinstance(examples, SearchStrategy):
        with ThreadPoolExecutor(1) as pool:  # Hypothesis refuses to nest within one thread.
            examples = pool.submit(Context().run, _drawn, examples, seed).result()
    try:
        if isinstance(examples, str | bytes | Mapping) or hasattr(examples, "columns"):
            raise TypeError
        places = range(len(examples))
        everything = (
            [*examples] if isinstance(examples, Iterable) else [examples[n] for n in places]
        )
    except (TypeError, KeyError) as error:
        raise SetupError(
            f"examples must be a list of examples or a Hypothesis strategy for one, "
            f"not a {type(examples).__name__}"
        ) from error
    if len(everything) < 2:
        raise SetupError(f"compare needs at least two examples, and got {len(everything)}")
    if _are_all_equal(everything):
        raise SetupError("compare needs at least two examples that differ, best in their length")
    everything.sort(key=length_of)
    last = len(everything) - 1
    spreads = (np.linspace(0, last, n) for n in (2, 3, 5, 9, 17, 33, min(last + 1, LARGEST_BATCH)))
    order = dict.fromkeys(int(at) for spread in spreads for at in spread.round())
    return [everything[at] for at in order][:LARGEST_BATCH], len(everything)


def _are_all_equal(examples: list[Any]) -> bool:
    try:
        first = pickle.dumps(examples[0])
        return all(pickle.dumps(example) == first for example in examples)
    except Exception:  # Whatever cannot be pickled is taken to differ.
        return False


def _drawn(strategy: Any, seed: int) -> list[Any]:
    from hypothesis import Phase, Verbosity, find, settings
    from hypothesis.errors import NoSuchExample, Unsatisfiable

    drawn: list[Any] = []
    options = settings(
        settings.get_profile("default"),
        database=None,
        deadline=None,
        max_examples=_DRAWN,
        phases=[Phase.generate],
        verbosity=Verbosity.quiet,
    )

    def collect(example: Any) -> bool:
        drawn.append(example)
        return False

    with suppress(NoSuchExample, Unsatisfiable):
        find(strategy, collect, settings=options, random=Random(seed))
    return drawn


def batch_of(count: int, pick: Pick) -> Examples:
    """Some of `count` examples. A random batch keeps to the first few, and may repeat them."""
    size = pick.integer("size", 1, 6, LARGEST_BATCH)
    usual = min(count, _IN_SMALL_BATCHES) - 1
    return tuple(pick.integer("example", 0, usual, count - 1) for _ in range(size))


def edge_of(batch: Examples) -> Edge:
    return {"size": len(batch), "example": batch}


def fixed_batches(count: int, has_two_routes: bool) -> list[Edge]:
    """The shortest example in each place beside the longest, then larger batches, then all."""
    few = min(count, _IN_SMALL_BATCHES)
    batches = [(0, 1), (1, 0), (1, 0, 2 % few), (0, 0), tuple(range(few))]
    batches += [(0,), (1,), (2 % few,)] if has_two_routes else []
    # It passes chunks of up to 32. A regular order would hide a row taken from the wrong chunk.
    batches += [tuple(Random(0).choices(range(few), k=36))]
    randoms: list[Edge] = [{"size": size} for size in (3, 4, 5)]
    # Calls may run out in this batch. Its last places hold examples that have already run alone.
    return [*map(edge_of, batches), *randoms, edge_of(tuple(reversed(range(count))))]
