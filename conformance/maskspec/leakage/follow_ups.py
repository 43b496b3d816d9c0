"""What is tried where a trace leaves a law open, or where there can be no trace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from maskspec.runtime.counters import Counter
from maskspec.runtime.variants import Variant
from maskspec.runtime.weights import JITTERED, JITTERED_BACK, PEAKED, WeightChange, scaled
from maskspec_spec.tolerance import SCALES

Batches = Literal["the same", "other values", "other draws", "one value", "each id", "outliers"]


@dataclass(frozen=True)
class FollowUp:
    cuts: Literal["every", "likeliest", "one"]
    weights: tuple[WeightChange, ...] = ()
    float64: bool = False
    """And without dropout."""
    earlier_calls: int = 0
    counters: tuple[Counter, ...] = ()
    mode: Variant | None = None
    """The usual variant of another mode than the task's own."""
    batches: Batches = "the same"
    """ "other draws" is only for a model that draws random numbers."""
    count: int = 1
    """Of batches."""
    at: Literal["every length", "the shortest length"] = "every length"

    def of(self, variant: Variant) -> Variant:
        variant = self.mode or variant
        dropout = "off" if self.float64 else variant.dropout
        changed = replace(variant, float64=self.float64, dropout=dropout)
        changed = replace(changed, earlier_calls=self.earlier_calls, counters=self.counters)
        return changed.with_weights(*self.weights)


_SHORTEST: Literal["the shortest length"] = "the shortest length"
_LOW, _MIDDLE, _HIGH = map(scaled, SCALES)

AS_IT_IS = FollowUp("likeliest")
SWEEP = FollowUp("every", (JITTERED,))
SWEEP_IN_FLOAT64 = FollowUp("every", (JITTERED_BACK,), float64=True)
FOLLOW_UPS = (
    AS_IT_IS,
    SWEEP,
    SWEEP_IN_FLOAT64,
    FollowUp("likeliest", (JITTERED, _LOW), float64=True),
    FollowUp("likeliest", (JITTERED_BACK, _MIDDLE), float64=True, at=_SHORTEST),
    FollowUp("likeliest", (JITTERED, _HIGH), float64=True, at=_SHORTEST),
    FollowUp("likeliest", (JITTERED, PEAKED), float64=True, at=_SHORTEST),
    # A weak fill shows only where all of a query's scores are low, which one batch may lack.
    FollowUp("one", (JITTERED, PEAKED), True, batches="other values", count=5, at=_SHORTEST),
    FollowUp("one", batches="other values", count=4, at=_SHORTEST),
    # These fill an expert's capacity, if any batch can.
    FollowUp("one", batches="one value", count=3),
    # A mask that is lost on one draw in five escapes less than one audit in a thousand.
    FollowUp("one", (JITTERED,), batches="other draws", count=32, at=_SHORTEST),
    # Python may branch on one id, which chance would seldom draw in the right place.
    FollowUp("one", (JITTERED,), batches="each id", count=512, at=_SHORTEST),
    # Or on a size that ordinary values never reach.
    FollowUp("one", (JITTERED,), batches="outliers", count=32, at=_SHORTEST),
)

AFTER_CALLS = [
    FollowUp("likeliest", (JITTERED,), earlier_calls=calls, at=_SHORTEST)
    for calls in (1, 2, 3, 1000, 1_000_000)
]
"""For a model whose state moves."""


def follow_ups_for(variant: Variant) -> Sequence[FollowUp]:
    if variant.compiled:  # Each change of weights or dtype would compile it anew.
        return [FollowUp("every")]
    return [SWEEP] if variant.earlier_length else FOLLOW_UPS
