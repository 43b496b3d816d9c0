"""State that every call moves on, and after how many calls the model may behave otherwise."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from maskspec.core.arrays import to_numpy
from maskspec.leakage.follow_ups import AFTER_CALLS, FollowUp
from maskspec.leakage.subject import Subject
from maskspec.runtime.counters import Counter, counters_between, moved_on, numbers_at
from maskspec.runtime.state import Path, changes_between, constants, name_of, readings
from maskspec.runtime.variants import Variant
from maskspec.runtime.weights import JITTERED
from maskspec_spec.batch import Batch
from maskspec_spec.law import Violation

_POWERS_OF_TWO = [2**power for power in range(2, 21)]
_MOST_CONSTANTS = 64
_MOST_CALLS = 2**30
_LARGEST_RATE = 2**40
"""A number that one call moves further is a seed or a hash."""


@dataclass(frozen=True)
class MovingState:
    name: str
    """Of one thing that moves."""
    follow_ups: Sequence[FollowUp]


@dataclass
class History:
    subject: Subject
    modes: Sequence[Variant]
    """The usual variant of each mode. What is counted in one may be read in another."""
    is_ever_changed: bool = False
    """Whether any call has left something behind, if only a cache."""
    _by_change: dict[object, MovingState | None] = field(default_factory=dict)
    _by_movement: dict[object, MovingState] = field(default_factory=dict)

    def moving_state(
        self, batch: Batch, variant: Variant, changed: Sequence[Path]
    ) -> MovingState | None:
        """Of what one call has `changed`, that which an equal call changes again."""
        if not changed:
            return None
        self.is_ever_changed = True
        if (key := (variant, frozenset(changed))) not in self._by_change:
            self._by_change[key] = None
            with suppress(Violation):
                self._by_change[key] = self._after_two_calls(batch, variant)
        return self._by_change[key]

    def _after_two_calls(self, batch: Batch, variant: Variant) -> MovingState | None:
        subject = self.subject
        subject.call(batch, variant, 0)
        once, numbers = readings(subject.state()), numbers_at(subject.state())
        subject.call(batch, variant, 0, fresh=False)
        if not (moving := changes_between(once, readings(subject.state()))):
            return None
        counters = counters_between(numbers, numbers_at(subject.state()))
        if (key := (variant.mode, frozenset(each.path for each in counters))) not in (
            self._by_movement
        ):
            # They start from where they stood before the first call.
            counters = [each._replace(start=each.start - each.rate) for each in counters]
            follow_ups = [*self._follow_ups(batch, variant, counters)]
            self._by_movement[key] = MovingState(name_of(moving[0]), follow_ups)
        return self._by_movement[key]

    def _follow_ups(
        self, batch: Batch, variant: Variant, counters: list[Counter]
    ) -> Iterator[FollowUp]:
        counts, slower = self._telling_counts(batch, variant, counters)
        if slower:
            counters = [*counters, *slower]
            counts, _ = self._telling_counts(batch, variant, counters)
        yield from (replace(each, counters=tuple(counters)) for each in AFTER_CALLS)
        at_one_cut = replace(AFTER_CALLS[0], cuts="one", counters=tuple(counters))
        yield from (replace(at_one_cut, earlier_calls=count) for count in counts)
        for other in self.modes:
            if other.mode != variant.mode:
                for count in self._telling_counts(batch, other, counters)[0]:
                    yield replace(at_one_cut, earlier_calls=count, mode=other)

    def _telling_counts(
        self, batch: Batch, variant: Variant, counters: Sequence[Counter]
    ) -> tuple[list[int], list[Counter]]:
        """The numbers of earlier calls that give a new output, and any further counters.

        One that counts optimizer steps, say, moves only at some values of another.
        """
        subject, variant = self.subject, variant.with_weights(JITTERED)
        first_counts, known = dict[object, int](), {each.path: each for each in counters}
        with suppress(Violation):
            subject.call(batch, variant, 0)
        for count in _likely_counts(counters, constants(subject.state())):
            with suppress(Violation), moved_on(subject.state(), counters, count):
                before = numbers_at(subject.state())
                output = subject.call(batch, variant, 0, fresh=False)
                bits = tuple(hash(to_numpy(each).tobytes()) for each in output.values.values())
                first_counts.setdefault(bits, count)
                for each in counters_between(before, numbers_at(subject.state())):
                    known.setdefault(each.path, each)
        return [*first_counts.values()], [*known.values()][len(counters) :]


def _likely_counts(counters: Iterable[Counter], numbers: Sequence[float]) -> list[int]:
    """Powers of two, and the calls at which a whole number passes a multiple of a constant."""
    limits = [int(n) for n in numbers if 1 < n <= _MOST_CALLS and n == int(n)][:_MOST_CONSTANTS]
    counts = set[int]()
    for _, start, rate in counters:
        if abs(rate) > _LARGEST_RATE:
            continue
        counts.update(_POWERS_OF_TWO)
        if rate > 0 and rate == int(rate):
            reaching = [int((limit - start % limit) // rate) for limit in limits]
            counts.update(count + more for count in reaching for more in (-1, 0, 1))
    return sorted(count for count in counts if count > 0)
