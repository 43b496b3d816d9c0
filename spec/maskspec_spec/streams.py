"""A model's inputs: what each holds, along which axis, and what an output may read of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Literal, get_args

import numpy as np

from maskspec_spec.errors import SetupError, check_count
from maskspec_spec.floats import Array, Bools

NamedSee = Literal["upto", "before", "all", "never"]
Rule = Callable[[Array, Array], object]
"""`rule(t, s)` says whether output column t may read step s. Both are arrays that broadcast."""
See = NamedSee | Rule

TIME = "time"
MOST_RULE_CELLS = 2**27


@dataclass(frozen=True, repr=False, eq=False)
class Stream:
    """One input of a model, with a value for each row and each step of its axis."""

    kind: Literal["ids", "reals", "times", "like"]
    see: See
    axis: str | None = TIME
    low: int = 0
    high: int = 0
    shape: tuple[int, ...] = ()
    special: tuple[int, ...] = ()
    """Ids to draw often."""
    thresholds: tuple[float, ...] = ()
    """Sizes that the model compares real numbers with."""
    rising: bool = False
    """Whether its values never fall along a row, when perturbed too."""
    example: Array | None = None
    """Real values, as (B, T, ...). For a stream without an axis, T is 1."""
    dtype: str | None = None
    """The example's dtype, if it was a torch tensor."""

    def __post_init__(self) -> None:
        if not (self.axis is None or (isinstance(self.axis, str) and self.axis.isidentifier())):
            raise SetupError(f'axis must be "time", another name, or None, not {self.axis!r}')
        choices = get_args(NamedSee) if self.axis == TIME else ("all", "never")
        if not (self.see in choices if isinstance(self.see, str) else self.has_rule):
            raise SetupError(
                f"with axis={self.axis!r}, see must be one of {', '.join(map(repr, choices))}"
                f"{' or a rule(t, s)' if self.axis else ''}, not {self.see!r}"
            )

    @property
    def has_rule(self) -> bool:
        return callable(self.see) and self.axis is not None

    @property
    def is_bound(self) -> bool:
        """Whether what an output may read of it depends on the output's step."""
        return self.see not in ("all", "never")

    def __repr__(self) -> str:
        arguments = {"ids": [str(self.high)], "like": ["example"]}.get(self.kind)
        arguments = arguments or list(map(str, self.shape))
        if self.low:
            arguments.append(f"low={self.low}")
        if self.see != default_see(self.axis):
            arguments.append("see=rule" if self.has_rule else f'see="{self.see}"')
        if self.axis != TIME:
            arguments.append(f"axis={self.axis!r}")
        if self.special:
            arguments.append(f"special={self.special}")
        return f"{self.kind}({', '.join(arguments)})"


def default_see(axis: str | None, see: See | None = None) -> See:
    if see is not None:
        return see
    return "upto" if axis == TIME else "all"


def ids(
    n: int,
    *,
    low: int = 0,
    see: See | None = None,
    axis: str | None = TIME,
    special: Iterable[int] = (),
) -> Stream:
    """Whole numbers from `low` up to, but not including, `n`: (B, T) int64.

    Args:
        see: What output t may read: "upto" (steps <= t), "before" (< t), "all", "never", or a
            rule such as `lambda t, s: s <= t + 2`. Left out, "upto", or "all" on another axis.
        axis: "time"; another name, such as "source", for an axis with a length and pads of its
            own; or None for one value in each row.
        special: Ids to draw often, such as a separator's.
    """
    check_count("low", low)
    check_count("n", n, low + 2)
    often = tuple(special) if isinstance(special, Iterable) else (special,)
    if not all(isinstance(each, Integral) and low <= int(each) < n for each in often):
        raise SetupError(f"special must hold ids from {low} to {n - 1}, not {special!r}")
    return Stream("ids", default_see(axis, see), axis, int(low), int(n), (), tuple(map(int, often)))


def reals(*shape: int, see: See | None = None, axis: str | None = TIME) -> Stream:
    """Finite numbers around 0: (B, T, *shape), in the model's dtype."""
    for size in shape:
        check_count("each size in shape", size, 1)
    return Stream("reals", default_see(axis, see), axis, shape=shape)


def times(see: See = "upto") -> Stream:
    """Whole-number timestamps that rise, or tie: (B, T), in the model's dtype."""
    return Stream("times", see, rising=True)


@lru_cache(16)
def rule_matrix(name: str, stream: Stream, width: int, length: int) -> Bools:
    """A stream's rule for every output column and step, as (width, length)."""
    assert callable(stream.see)
    if width * length > MOST_RULE_CELLS:
        raise SetupError(
            f"the rule of {name} is past the limit of 2**27 pairs: use a shorter length"
        )
    try:
        allowed = np.asarray(stream.see(np.arange(width)[:, None], np.arange(length)[None]))
    except Exception as error:
        raise SetupError(
            f"the rule of {name} raised {type(error).__name__}: {error}; it is given NumPy arrays "
            f"t and s, here for {width} outputs and {length} steps, so use & and | for and and or"
        ) from error
    shapes = ((), (1, 1), (width, 1), (1, length), (width, length))
    if allowed.dtype != bool or allowed.shape not in shapes:
        raise SetupError(
            f"the rule of {name} gave {allowed.dtype} of shape {allowed.shape}: it must give "
            f"booleans that broadcast to {(width, length)}, as s <= t does"
        )
    return np.broadcast_to(allowed, (width, length))
