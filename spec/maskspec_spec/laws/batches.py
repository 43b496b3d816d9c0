"""Laws of any function of a batch. Each yields pairs of calls whose results must agree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from maskspec_spec.law import LAWS, Law

Examples = tuple[int, ...]
"""A batch, as the numbers of its examples."""


@dataclass(frozen=True)
class Call:
    batch: Examples
    route: str = "fn"
    """ "fn" or "against"."""


@dataclass(frozen=True)
class Pair:
    expected: Call
    received: Call
    place: int | None = None
    """The one row of `received` that is compared. None for the whole result."""


BatchJudge = Callable[[Examples], Iterator[Pair]]


def batch_law(law_id: str, needs: str | None = None) -> Callable[[BatchJudge], BatchJudge]:
    def register(judge: BatchJudge) -> BatchJudge:
        LAWS[law_id] = Law(law_id, judge, ("batch",), needs=needs)
        return judge

    return register


@batch_law("batch.alone")
def same_alone_as_in_a_batch(batch: Examples) -> Iterator[Pair]:
    """Each example gets the same result alone as in any batch, in any order.

    A model may be right while the loop, the pooling or the score round it counts the pads. Where a
    row is longer in the batch, its result alone must stand at its start or its end.
    """
    for place, example in enumerate(batch):
        yield Pair(Call((example,)), Call(batch), place)


@batch_law("batch.agree", needs="against")
def routes_agree(batch: Examples) -> Iterator[Pair]:
    """Two routes to one result agree on every batch.

    A cache on and off, or a metric over one batch and over many, often agree only without pads.
    """
    yield Pair(Call(batch, "against"), Call(batch))
