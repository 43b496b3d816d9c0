"""How many of an evaluation's rows are in the training data, read from the loaders' data sets.

A row is seen if its inputs and targets recur together, or its targets recur as a run. Either must
be too long for chance. Rows and runs are compared by their hashes, so the time grows linearly.
"""

from collections.abc import Sequence
from math import ceil, log
from typing import Any

import numpy as np

from maskspec.reading.loss_terms import ReadTerm
from maskspec.reading.series import shares
from maskspec.watching.data_sets import (
    MOST_CELLS,
    MOST_ROWS,
    Fields,
    Rows,
    arrays_of,
    fields_in,
    rows_of,
)
from maskspec_spec import tolerance
from maskspec_spec.floats import Array, Bools
from maskspec_spec.law import NoEvidence, require
from maskspec_spec.training import MicroBatch, Overlap

_SAMPLED_ROWS = 1000
"""Of an evaluation's."""
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def overlap(
    read: ReadTerm, samples: Sequence[Any], loader: Any, training: Sequence[Any], tokenizer: Any
) -> Overlap:
    """`samples` are batches of `loader`, one of which the term was computed from."""
    fields = next(
        filter(None, (fields_in(read, arrays_of(batch)) for batch in samples[::-1])), None
    )
    require(fields, "its targets were not found in its loader's batches")
    assert fields is not None
    own = rows_of(loader, fields, _SAMPLED_ROWS)
    parts = [rows_of(each, fields, MOST_ROWS) for each in training]
    known = Rows([row for part in parts for row in part.rows], min(p.share for p in parts))
    require(known.rows and own.rows, "the training loader's batches have other fields")
    is_seen = _recur_whole(own, known) | _recur_as_runs(own, known, fields, read.term.are_classes)
    share = float(is_seen.mean())
    if known.share < 1 and share <= tolerance.MOST_SEEN:
        limit = f"{MOST_ROWS:,} rows or {MOST_CELLS:,} values"
        raise NoEvidence(f"the training data has more than {limit}, and those showed no overlap")
    is_telling = _are_telling(own, known)
    require(is_seen.any() or is_telling.any(), "its rows are so short that they recur by chance")
    example = _shown(
        own.rows[is_seen.argmax()], fields, tokenizer if read.term.are_classes else None
    )
    is_whole = share >= tolerance.WHOLLY_SEEN * known.share * float(is_telling.mean())
    return Overlap(
        MicroBatch(read.term.batch.partition(",")[0], []), len(own.rows), share, is_whole, example
    )


def _surprises(own: Rows, known: Rows, place: int) -> list[Array]:
    """Of each value in one field of the evaluation's rows, by how common it is in both sets."""
    parts = [row[place] for row in (*own.rows, *known.rows[:_SAMPLED_ROWS])]
    ends = np.cumsum([len(each) for each in parts])
    return np.split(-np.log(shares(np.concatenate(parts))), ends)[: len(own.rows)]


def _are_telling(own: Rows, known: Rows) -> Bools:
    """Whether each row is too long to recur by chance. Its fields may repeat one another."""
    fields = range(len(own.rows[0]))
    surprises = [[each.sum() for each in _surprises(own, known, place)] for place in fields]
    return np.asarray(np.max(surprises, axis=0) > log(len(known.rows) / tolerance.CHANCE_OF_A_ROW))


def _recur_whole(own: Rows, known: Rows) -> Bools:
    def identity(row: Sequence[Array]) -> int:
        return hash(tuple((each + 0.0).tobytes() for each in row))

    seen = set(map(identity, known.rows))
    return np.asarray([identity(row) in seen for row in own.rows] & _are_telling(own, known))


def _recur_as_runs(own: Rows, known: Rows, fields: Fields, are_classes: bool) -> Bools:
    """Each stretch of the targets must recur. Text repeats itself, so its surprise counts half."""
    needed = log(max(known.cells, 1) / tolerance.CHANCE_OF_A_ROW) * (2 if are_classes else 1)
    typical = np.concatenate(_surprises(own, known, -1))
    length = ceil(needed / max(float(typical.mean()), 1e-3)) if len(typical) else 1
    runs = [row[-1] for row in own.rows]
    if fields.inputs and max(map(len, runs)) < length:  # They go on from the end of an input.
        runs = [np.concatenate([row[0], row[-1]])[-length - len(row[-1]) + 1 :] for row in own.rows]
    if max(map(len, runs)) < length:
        return np.zeros(len(runs), bool)
    seen = _hashes([each for row in known.rows for each in row], length)[0]
    hashes, owners = _hashes(runs, length)
    found, counts = (np.bincount(owners, each, len(runs)) for each in (np.isin(hashes, seen), None))
    return np.asarray((counts > 0) & (found >= tolerance.MATCHING * counts))


def _hashes(series: Sequence[Array], length: int) -> tuple[Array, Array]:
    """Of each stretch of this length, with the number of the series that it lies in."""
    owners = np.repeat(np.arange(len(series)), [len(each) for each in series])
    bits = (np.concatenate(series) + 0.0).view(np.uint64)
    bits = (bits ^ (bits >> np.uint64(31))) * _MULTIPLIER
    powers = np.cumprod(np.full(len(bits), _MULTIPLIER))
    inverses = np.cumprod(np.full(len(bits), np.uint64(pow(int(_MULTIPLIER), -1, 2**64))))
    totals = np.concatenate(
        [np.zeros(1, np.uint64), np.cumsum((bits ^ (bits >> np.uint64(29))) * powers)]
    )
    count = max(len(bits) - length + 1, 0)
    is_inside = owners[:count] == owners[length - 1 :][:count]
    return ((totals[length:] - totals[:count]) * inverses[:count])[is_inside], owners[:count][
        is_inside
    ]


def _shown(row: Sequence[Array], fields: Fields, tokenizer: Any) -> str:
    def listed(values: Array) -> str:
        if tokenizer is not None and len(values) > 1 and (values >= 0).all():
            return repr(tokenizer.decode(values[:24].astype(int).tolist()))
        return " ".join(f"{each:.4g}" for each in values[:12]) + (
            " ..." if len(values) > 12 else ""
        )

    inputs = f"inputs {listed(row[0])}, with " if fields.inputs else ""
    return f"{inputs}targets {listed(row[-1])}"
