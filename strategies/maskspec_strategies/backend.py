"""Hypothesis as the source of every case: it draws them through a back end, and shrinks them.

The back end follows a list of edges, and a seeded generator where an edge is silent. Hypothesis's
own generator mixes in constants from whichever modules are imported, so with it one seed would give
pytest and the command line different cases.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from functools import lru_cache
from random import Random
from typing import Any, Generic, TypeVar

from hypothesis import Phase, Verbosity, currently_in_test_context, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider

from maskspec_strategies.picking import EDGE_SIZES, Edge, Number, Pick, following

T = TypeVar("T")
Drawn = tuple[Edge, T]
"""A case, after the edge that states every choice that built it."""

_coming: ContextVar[Iterator[Number]] = ContextVar("coming")
_steering: ContextVar[Number | None] = ContextVar("steering", default=None)
_wanted: ContextVar[int] = ContextVar("wanted")
_integers = lru_cache(4096)(st.integers)
_OFFSET = 1
"""Hypothesis takes a small number from 0 for a choice of branch, and shrinks those at random."""


class EdgeProvider(PrimitiveProvider):
    """Gives each test case the next edge. Cases are built from whole numbers alone."""

    @contextmanager
    def per_test_case_context_manager(self) -> Iterator[None]:
        token = _steering.set(next(_coming.get(), None))
        try:
            yield
        finally:
            _steering.reset(token)

    def draw_integer(self, min_value: Any = None, *_: Any, **__: Any) -> int:
        return _wanted.get() + _OFFSET if _steering.get() else int(min_value)

    def _unused(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a case is built from whole numbers alone")

    draw_boolean = draw_float = draw_string = draw_bytes = _unused


AVAILABLE_PROVIDERS["maskspec"] = f"{__name__}.EdgeProvider"


def mostly_small(low: int, usual: int, edges: Sequence[int]) -> st.SearchStrategy[int]:
    """Numbers up to `usual`, and about one time in four a larger edge."""
    small, large = st.integers(low, usual), [edge for edge in edges if edge > usual]
    if not large:
        return small
    return st.integers(0, 3).flatmap(lambda n: st.sampled_from(large) if n == 3 else small)


@st.composite
def built(draw: st.DrawFn, build: Callable[[Pick], T], any_size: bool = False) -> Drawn[T]:
    """The strategy behind every case. `any_size` lets a failing 258 shrink to 100."""
    made: dict[str, tuple[Any, ...]] = {}

    def number(name: str, low: int, usual: int, high: int, choices: Sequence[Any] | None) -> int:
        if steer := _steering.get():
            _wanted.set(steer(name, low, usual, high, choices))
        if low == high:
            drawn = low
        elif any_size:
            drawn = draw(_integers(low + _OFFSET, high + _OFFSET)) - _OFFSET
        else:
            edges = [*(size for size in EDGE_SIZES if size < high), high]
            drawn = draw(mostly_small(low, usual, edges if name == "length" else ()))
        made[name] = (*made.get(name, ()), drawn if choices is None else choices[drawn])
        return drawn

    case = build(Pick(number))
    if any_size:  # Hypothesis ends a run at once if there is nothing to choose.
        _wanted.set(0)
        draw(_integers(_OFFSET, 1 + _OFFSET))
    return made, case


class _Unprinted(Generic[T]):
    """Keeps Hypothesis from writing out a large case, which takes long and makes it warn."""

    def __init__(self, drawn: Drawn[T]) -> None:
        self.drawn = drawn


def _find(
    build: Callable[[Pick], T], edges: Sequence[Edge], seed: int, test: Callable[[Drawn[T]], bool]
) -> Drawn[T] | None:
    def run() -> Drawn[T] | None:
        random = Random(seed)
        _coming.set(following(edge, random) for edge in edges)
        options = settings(
            settings.get_profile("default"),
            backend="maskspec",
            database=None,
            deadline=None,
            max_examples=len(edges) + 1,  # Hypothesis starts with the simplest case of all.
            phases=[Phase.generate, Phase.shrink],
            verbosity=Verbosity.quiet,
        )
        with suppress(NoSuchExample):
            strategy = built(build, any_size=True).map(_Unprinted)
            return find(
                strategy, lambda held: test(held.drawn), settings=options, random=Random(seed)
            ).drawn
        return None

    if not currently_in_test_context():
        return run()
    with ThreadPoolExecutor(1) as pool:  # Hypothesis refuses to nest within one thread.
        return pool.submit(Context().run, run).result()


def generated(build: Callable[[Pick], T], edges: Sequence[Edge], seed: int) -> list[Drawn[T]]:
    """The case of each edge, in order and without repeats. An empty edge gives a random case."""
    cases: list[Drawn[T]] = []

    def collect(drawn: Drawn[T]) -> bool:
        if _steering.get():
            cases.append(drawn)
        return False

    _find(build, edges, seed, collect)
    assert len(cases) == len(edges), "Hypothesis did not draw every edge"
    return list({tuple(made.items()): (made, case) for made, case in cases}.values())


def shrunk(
    build: Callable[[Pick], T], edges: Sequence[Edge], fails: Callable[[Drawn[T]], bool]
) -> Drawn[T] | None:
    """The first of `edges` that fails, made as small as it can be. None if none fails.

    Each case is judged once, so a subject with state cannot make the search flaky.
    """
    known: dict[object, bool] = {}

    def test(drawn: Drawn[T]) -> bool:
        if (key := tuple(drawn[0].items())) not in known:
            known[key] = fails(drawn)
        return known[key]

    return _find(build, edges, 0, test)
