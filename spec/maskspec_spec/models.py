"""What the laws of a whole model speak of: streams, batches and experiments."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal, get_args

import numpy as np

from maskspec_spec.errors import check_choice, check_count
from maskspec_spec.floats import Array, Bools

See = Literal["upto", "before", "all", "never"]


@dataclass(frozen=True, repr=False)
class Stream:
    """One input of a model, with a value for each row and step."""

    kind: Literal["ids", "reals", "times"]
    see: See
    low: int = 0
    high: int = 0
    shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_choice("see", self.see, get_args(See))

    def __repr__(self) -> str:
        arguments = [str(self.high)] if self.kind == "ids" else list(map(str, self.shape))
        arguments += [f"low={self.low}"] * bool(self.low)
        arguments += [f'see="{self.see}"'] * (self.see != "upto")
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


@dataclass(frozen=True, eq=False)
class Batch:
    values: Mapping[str, Array]
    valid: Bools
    segment_ids: Array
    omitted: frozenset[str] = frozenset()
    """Optional inputs that this call leaves out."""

    @property
    def length(self) -> int:
        return int(self.valid.shape[1])

    @property
    def steps(self) -> Array:
        """Each cell's step, as (B, T)."""
        return np.broadcast_to(np.arange(self.length), self.valid.shape)

    @property
    def rows(self) -> Array:
        """Each cell's row, as (B, T)."""
        return np.broadcast_to(np.arange(len(self.valid))[:, None], self.valid.shape)

    def mapped(self, move: Callable[[Array], Array]) -> "Batch":
        """Pick or reorder rows and steps, in every stream alike."""
        segment_ids = move(self.segment_ids)
        segment_ids = np.cumsum(np.diff(segment_ids, prepend=segment_ids[:, :1]) != 0, axis=1)
        values = {name: move(stream) for name, stream in self.values.items()}
        return replace(self, values=values, valid=move(self.valid), segment_ids=segment_ids)

    def alone(self, steps: slice) -> "Batch":
        """These steps of every row, as one document without pads."""
        part = self.mapped(lambda array: array[:, steps])
        return replace(part, valid=np.ones_like(part.valid), segment_ids=0 * part.segment_ids)


@dataclass(frozen=True, eq=False)
class Experiment:
    """Two calls that must agree on the `judged` cells of the first."""

    first: Batch
    second: Batch
    judged: Bools
    change: str = ""
    """How the second call differs. Empty if it differs in stream values alone: an edit."""
    moved: int = 0
    """How many steps earlier the judged cells lie in the second call."""
    reversed_rows: bool = False
    splits: tuple[int, ...] | None = None
    """The second call goes through `step`, in pieces of these lengths."""
    after: tuple[Batch, ...] = ()
    """Calls made before the second, with nothing restored in between."""
    optional: bool = False
    """A right model may refuse the second call."""
    must_be_finite: bool = False


class Kind(Enum):
    """A mask can be lost when `valid` is absent, all true, or padded: so each is a scene."""

    PLAIN = "plain"
    BARE = "plain, with optional inputs left out"
    PADDED = "padded"
    PACKED = "packed"
    PACKED_BARE = "packed, with valid left out"


@dataclass(frozen=True)
class Wiring:
    """What an audit was given, which decides the laws that apply."""

    sees: Collection[See]
    takes: Collection[str]
    has_step: bool
    pads: bool
    one_length: bool


@dataclass(frozen=True)
class Scope:
    """When a model law is run, and what a trace can add to it."""

    unmet: Callable[[Wiring], str] = lambda wiring: ""
    """Why the law does not apply. Empty if it does."""
    kinds: Collection[Kind] = tuple(Kind)
    in_training: bool = True
    uncut_steps: int | None = None
    """For a law that sweeps cuts, how many last steps have none."""
    provable: str = ""
    """The part of the law that a trace can prove."""
    culprit: str = ""
    """What the input is that an output must not depend on."""


@dataclass(frozen=True)
class Scene:
    """A batch, and what a law needs to build experiments on it."""

    streams: Mapping[str, Stream]
    batch: Batch
    lag: int
    """How many of a document's first steps have no output."""
    redraw: Callable[[Batch, Bools, Collection[str]], Batch]
    """Other values in these cells of these streams."""
    lengths: Sequence[int] | None
    """The only lengths that may be called, if the user named them."""
    pad_sides: Collection[str]
    cuts: Iterable[int | Array] = ()
    """The steps at which to look for a leak: each one number, or one for each row as (B, 1)."""

    def seen(self, *how: See) -> list[str]:
        return [name for name, stream in self.streams.items() if stream.see in how]

    def allows(self, length: int) -> bool:
        return length > self.lag and (self.lengths is None or length in self.lengths)

    @property
    def real(self) -> Bools:
        """The cells whose output means something: no pad, and past their document's lag."""
        batch = self.batch
        start = (batch.steps - self.lag).clip(0)
        same = np.take_along_axis(batch.segment_ids, start, 1) == batch.segment_ids
        return np.asarray(batch.valid & np.take_along_axis(batch.valid, start, 1) & same)

    def edit(self, where: Bools, names: Collection[str], judged: Bools) -> Experiment:
        return Experiment(self.batch, self.redraw(self.batch, where, names), judged & self.real)
