"""Batches of tokens: padded, packed and ragged."""

from dataclasses import dataclass

import numpy as np

from maskspec_spec.conventions import Options
from maskspec_spec.floats import Array, Bools
from maskspec_strategies.picking import EDGE_SIZES, Edge, Pick

VOCABULARY = 2**20 + 1
ID_KINDS = ("counting", "from zero", "wide", "repeating", "colliding")
LOSS_MASKS = ("all", "none", "completion", "turns", "random")
LONGEST = max(EDGE_SIZES)

PADDINGS: tuple[Edge, ...] = (
    {"rows": 1, "left": 0, "right": 0},
    {"rows": 1, "left": 0, "right": 1},
    {"rows": 1, "left": 1, "right": 0},
    {"rows": 2, "left": 0, "right": 0},
    {"rows": 2, "left": 0, "right": (0, 2)},
    {"rows": 3, "left": (0, 2, 1), "right": (0, 0, 1)},
    {"rows": 2, "left": (0, LONGEST), "right": (0, LONGEST)},
)
UNEVEN: Edge = {"rows": 2, "left": (0, 3), "right": (0, 2)}
MANY_ROWS: list[Edge] = [
    {"rows": rows, "length": 6, "left": (0, 1, 2), "right": (0, 2, 0, 1, 1)} for rows in (9, 17, 33)
]
"""Past the usual sizes of a micro-batch. Rows that lie 8, 16 or 32 apart have other pads."""


@dataclass(frozen=True)
class PaddedBatch:
    """(B, T) tokens, which hold `pad_value` wherever `valid` is False."""

    tokens: Array
    valid: Bools
    pad_value: int


@dataclass(frozen=True)
class PackedBatch(PaddedBatch):
    """`segment_ids` numbers each row's documents from 0. A pad has its nearest document's."""

    segment_ids: Array


def length(
    pick: Pick, options: Options, least: int = 1, name: str = "length", most: int = LONGEST
) -> int:
    low = max(least, options.min_length or 0)
    high = max(low, most)
    return pick.integer(name, low, low + 11, min(options.max_length or high, high))


def row_count(pick: Pick) -> int:
    return pick.integer("rows", 1, 4, 33)


def validity(pick: Pick, options: Options, rows: int, steps: int, prefix: str = "") -> Bools:
    """Pads on the sides that `options` allow. A row may be full, or all pads."""

    def count(side: str) -> int:
        allowed = options.allows_pads(side) and pick.integer(
            prefix + side, 0, steps * 2 // 3, LONGEST
        )
        return min(allowed, steps)

    valid = np.zeros((rows, steps), bool)
    for row in valid:
        left, right = count("left"), count("right")
        row[left : steps - right] = True
        if options.pad_side == "anywhere":
            for _ in range(pick.integer(f"{prefix}gaps", 0, 3)):
                row[pick.integer(f"{prefix}gap", 0, steps - 1)] = False
    return valid


def segments(pick: Pick, valid: Bools) -> Array:
    """A few documents in each row's real tokens, often of one token, or very many short ones."""
    starts = np.zeros(valid.shape, np.int64)
    for row, real in zip(starts, valid, strict=True):
        steps = np.flatnonzero(real)
        if every := pick.choice("cut every", (0, 1, 3, 0, 0, 0, 0)):
            row[steps[every::every]] = 1
        for _ in range(pick.integer("cuts", 0, 3)):
            cut = pick.integer("cut", 1, len(steps) - 1, LONGEST)
            row[steps[cut : cut + 1]] = 1
    return starts.cumsum(axis=1)


def ids(
    pick: Pick,
    options: Options,
    shape: tuple[int, ...],
    *,
    colliding: int | None = None,
    never: int | None = None,
) -> Array:
    """Ids that differ from their neighbours in most kinds, since equal ones hide a wrong shift."""
    vocabulary, count = options.vocabulary or VOCABULARY, int(np.prod(shape))
    kind = pick.choice("ids", ID_KINDS)
    values = (np.arange(count) + (kind != "from zero")) % vocabulary
    if kind == "wide":
        values = pick.generator().choice(vocabulary, count, replace=count > vocabulary)
        values[1::4], values[2::5] = vocabulary - 1 - values[1::4] % 2, 0
    elif kind == "repeating":
        values = pick.generator().integers(0, 3, count)
    elif kind == "colliding" and colliding is not None and 0 <= colliding < vocabulary:
        values[pick.integer("collision", 0, 1) :: 2] = colliding
    if kind == "wide" and options.special_ids:
        values[::3] = np.resize(options.special_ids, len(values[::3]))
    if never is not None and never in values:
        values[values == never] = (never - 1) % vocabulary
    return values.reshape(shape).astype(np.int64)


def padded(
    pick: Pick, options: Options, pad_value: int, *, collisions: bool, least: int = 1
) -> PaddedBatch:
    steps = length(pick, options, least)
    valid = validity(pick, options, row_count(pick), steps)
    never = None if collisions else pad_value
    tokens = ids(pick, options, valid.shape, colliding=pad_value, never=never)
    return PaddedBatch(np.where(valid, tokens, pad_value), valid, pad_value)


def loss_mask(pick: Pick, shape: tuple[int, ...]) -> Bools:
    """The tokens to predict: each row's end, several turns, all or none. Pads may be among them."""
    kind = pick.choice("loss_mask", LOSS_MASKS)
    row, step = np.indices(shape)
    if kind == "completion":
        starts = [pick.integer("completion", 0, shape[1], LONGEST) for _ in range(shape[0])]
        return np.asarray(step >= np.array(starts)[:, None])
    if kind == "random":
        return pick.generator().random(shape) < 0.6
    return (step + row) % 4 >= 2 if kind == "turns" else np.full(shape, kind == "all")


def ragged(pick: Pick, options: Options, later_dtype: str = "int64") -> list[tuple[Array, ...]]:
    """Rows of `options.streams` equally long arrays. A row is empty only if `min_length` is 0.

    The first stream holds ids. The others may hold fractions, as scores and times do.
    """
    least = 1 if options.min_length is None else 0
    lengths = [length(pick, options, least) for _ in range(row_count(pick))]
    streams = ids(pick, options, (options.streams, sum(lengths)))
    later = (
        streams[1:] if later_dtype == "int64" else (streams[1:] % 251 + 0.25).astype(later_dtype)
    )
    pieces = [np.split(stream, np.cumsum(lengths)[:-1]) for stream in (streams[0], *later)]
    return [tuple(piece.copy() for piece in row) for row in zip(*pieces, strict=True)]
