"""Hand a failing case's numbers to Hypothesis, and get the smallest back."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from hypothesis import Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase, choices_to_bytes
from hypothesis.errors import FailedHealthCheck

from maskspec_strategies.picking import Pick, Range

T = TypeVar("T")
Failure = TypeVar("Failure")


def shrink(
    build: Callable[[Pick], T],
    numbers: Sequence[int],
    failure: Failure,
    fails: Callable[[T], Failure | None],
) -> Failure:
    """The failure of the smallest case found, starting from the one that `numbers` build.

    Each case is judged once, so a subject with state cannot make the search flaky.
    """
    known: dict[tuple[int, ...], Failure | None] = {tuple(numbers): failure}

    @st.composite
    def cases(draw: st.DrawFn) -> tuple[tuple[int, ...], T]:
        drawn: list[int] = []

        def number(bounds: Range) -> int:
            drawn.append(draw(st.integers(bounds.low, bounds.high)))
            return drawn[-1]

        case = build(Pick(number))
        return tuple(drawn), case

    def still_fails(candidate: tuple[tuple[int, ...], T]) -> bool:
        drawn, case = candidate
        if drawn not in known:
            known[drawn] = fails(case)
        return known[drawn] is not None

    # Hypothesis shrinks a stored example unless it replays exactly: hence the spare number.
    database = InMemoryExampleDatabase()
    database.save(b"failure", choices_to_bytes([*numbers, 0]))
    only_shrink = settings(
        settings.get_profile("default"),
        database=database,
        deadline=None,
        derandomize=False,
        phases=[Phase.reuse, Phase.shrink],
        verbosity=Verbosity.quiet,
    )
    with suppress(FailedHealthCheck):  # Hypothesis refuses to run inside a user's own @given.
        smallest, _ = find(cases(), still_fails, settings=only_shrink, database_key=b"failure")
        return known[smallest] or failure
    return failure
