"""A model's inputs: what each holds, and what a step may read of it."""

from dataclasses import dataclass
from typing import Literal, get_args

from maskspec_spec.errors import check_choice, check_count

See = Literal["upto", "before", "all", "never"]


@dataclass(frozen=True, repr=False)
class Stream:
    """One input of a model, with a value for each row and step."""

    kind: Literal["ids", "reals", "times"]
    see: See
    low: int = 0
    high: int = 0
    shape: tuple[int, ...] = ()
    special: tuple[int, ...] = ()
    """Ids to draw often."""

    def __post_init__(self) -> None:
        check_choice("see", self.see, get_args(See))

    def __repr__(self) -> str:
        arguments = [str(self.high)] if self.kind == "ids" else list(map(str, self.shape))
        if self.low:
            arguments.append(f"low={self.low}")
        if self.see != "upto":
            arguments.append(f'see="{self.see}"')
        return f"{self.kind}({', '.join(arguments)})"


def ids(n: int, *, low: int = 0, see: See = "upto") -> Stream:
    """Whole numbers from `low` up to, but not including, `n`: (B, T) int64.

    `see` says what step t may read of the stream: "upto" (steps <= t), "before" (< t), "all" or
    "never".
    """
    check_count("low", low)
    check_count("n", n, low + 2)
    return Stream("ids", see, int(low), int(n))


def reals(*shape: int, see: See = "upto") -> Stream:
    """Finite numbers around 0: (B, T, *shape), in the model's dtype."""
    for size in shape:
        check_count("each size in shape", size, 1)
    return Stream("reals", see, shape=shape)


def times(see: See = "upto") -> Stream:
    """Rising whole-number timestamps: (B, T), in the model's dtype."""
    return Stream("times", see)
