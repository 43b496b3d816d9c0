"""How many of an evaluation's rows are in the training data, read from the loaders' data sets.

A row is seen if its inputs and targets recur together, or its targets recur as a run. Either must
be too long for chance. Rows and runs are compared by their hashes, so the time grows linearly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import ceil, log
from typing import Any

import numpy as np
from torch.utils import data

from maskspec.core.arrays import to_numpy
from maskspec.reading.copies import copy_in
from maskspec.reading.layouts import layouts
from maskspec.reading.loss_terms import ReadTerm
from maskspec.reading.series import Pairing, codes, shares, trailing_run
from maskspec.tape.arguments import leaves
from maskspec_spec import tolerance
from maskspec_spec.floats import Array, Bools
from maskspec_spec.law import NoEvidence, require
from maskspec_spec.training import MicroBatch, Overlap

MOST_ROWS, MOST_CELLS = 200_000, 2**24
"""Of the training data."""
_SAMPLED_ROWS = 1000
"""Of an evaluation's."""
_WHOLE_DATA_SET = (
    data.SequentialSampler,
    data.RandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Field:
    """One tensor of a loader's batches, and the way in which it holds rows and steps."""

    path: str
    layout: str

    def of(self, batch: dict[str, Array]) -> Array | None:
        """(rows, steps), with one number for each step."""
        array = batch.get(self.path, np.zeros(()))
        fitting = sorted(layouts(array.shape, True), key=lambda each: each.kind != self.layout)
        return next((codes(each.laid_out(array)) for each in fitting), None)


@dataclass(frozen=True)
class Fields:
    """Where a loader's batches hold what a term was given."""

    inputs: Sequence[Field]
    targets: Field
    first_target: int
    """The step of `targets` at which they start."""


@dataclass
class Rows:
    """Rows without their pads, each a list of arrays: one for each input, and then the targets."""

    rows: list[list[Array]]
    share: float
    """Of the data set, that was read."""

    @cached_property
    def cells(self) -> int:
        return sum(len(each) for row in self.rows for each in row)


def overlap(
    read: ReadTerm, samples: Sequence[Any], loader: Any, training: Sequence[Any], tokenizer: Any
) -> Overlap:
    """`samples` are batches of `loader`, one of which the term was computed from."""
    fields = next(filter(None, (_fields(read, _arrays(batch)) for batch in samples[::-1])), None)
    require(fields, "its targets were not found in its loader's batches")
    assert fields is not None
    own = _rows(loader, fields, _SAMPLED_ROWS)
    parts = [_rows(each, fields, MOST_ROWS) for each in training]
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


def _arrays(batch: Any) -> dict[str, Array]:
    found = {path: tensor for path, tensor in leaves(batch) if tensor.ndim and tensor.numel()}
    return {
        path or "the batch": to_numpy(each) for path, each in found.items() if not each.is_complex()
    }


def _fields(read: ReadTerm, batch: dict[str, Array]) -> Fields | None:
    def holder(values: Array, where: Bools) -> tuple[Field, int] | None:
        found = []
        for path, array in batch.items():
            for layout in (x for x in layouts(array.shape, True) if x.rows == len(values)):
                cells = layout.laid_out(array)
                if cells.shape == values.shape and (cells == values)[where].all():
                    return Field(path, layout.kind), 0
                copy = copy_in([Pairing(cells, values, where)])
                found += [(copy.surprise, Field(path, layout.kind), copy.offset)] if copy else []
        best = max(found, key=lambda each: each[0], default=None)
        return best[1:] if best and best[0] > 0 else None

    term = read.term
    given = (g for g in term.inputs if not g.feeds and g.values.shape[1] > 1)
    inputs = [*dict.fromkeys(found[0] for g in given if (found := holder(g.values, ~g.pads)))]
    if targets := holder(read.placed.targets, term.scored):
        first = int(term.scored.any(axis=0).argmax()) if not term.are_classes else 0
        return Fields(inputs, targets[0], max(first + targets[1], 0))
    return Fields(inputs, inputs[0], 0) if inputs and term.tokens else None


def _rows(loader: Any, fields: Fields, most: int) -> Rows:
    is_indexed = not isinstance(loader.dataset, data.IterableDataset)
    require(is_indexed, "a stream of data cannot be read a second time")
    groups, count = _index_groups(loader, most)
    batching = (
        {"batch_sampler": groups}
        if loader.batch_sampler
        else {"sampler": groups, "batch_size": None}
    )
    rows, cells, read = list[list[Array]](), 0, 0
    again = data.DataLoader(loader.dataset, collate_fn=loader.collate_fn, **batching)
    for group, batch in zip(groups, _batches(again), strict=False):
        arrays = _arrays(batch)
        series = [each.of(arrays) for each in (*fields.inputs, fields.targets)]
        if any(each is None for each in series) or cells > MOST_CELLS:
            break
        series[-1] = series[-1][:, fields.first_target :]  # type: ignore[index]
        rows += map(list, zip(*map(_without_pads, series), strict=False))
        cells += sum(each.size for each in arrays.values())
        read += len(group) if loader.batch_sampler else 1
    return Rows(rows, read / max(count, 1))


def _batches(loader: Any) -> Iterator[Any]:
    try:
        yield from loader
    except Exception as error:  # The script's own data set has raised it.
        raise NoEvidence(f"its data could not be read again: {error!r}") from error


def _index_groups(loader: Any, most: int) -> tuple[list[Any], int]:
    """A random choice of what the loader draws, in batches, and the count of all that."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, _WHOLE_DATA_SET):
        drawn: Any = range(len(getattr(sampler, "data_source", loader.dataset)))
    else:
        drawn = list(islice(sampler, 10 * MOST_ROWS))
    random = np.random.default_rng(0)
    chosen = [drawn[n] for n in random.choice(len(drawn), min(most, len(drawn)), False).tolist()]
    size = (
        max(loader.batch_size or 1, 64)
        if loader.batch_size
        else getattr(loader.batch_sampler, "batch_size", 64)
    )
    groups = [chosen[start : start + size] for start in range(0, len(chosen), size)]
    return groups if loader.batch_sampler else chosen, len(drawn)


def _without_pads(series: Any) -> Iterator[Array]:
    """A batch's longest row decides how many pads the others get, so all runs at an end go."""
    ends = series.shape[1] - trailing_run(series).sum(axis=1) + 1
    starts = trailing_run(series[:, ::-1]).sum(axis=1) - 1
    pad = np.unique(series[:, [0, -1]][(ends < series.shape[1]) | (starts > 0)], return_counts=True)
    filler = pad[0][pad[1].argmax()] if len(pad[0]) and series.shape[1] > 1 else np.nan
    for row, start, end in zip(series, starts, ends, strict=True):
        first = start + 1 if row[0] == filler else 0
        stop = end - 1 if row[-1] == filler else len(row)
        yield row[first:stop]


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
