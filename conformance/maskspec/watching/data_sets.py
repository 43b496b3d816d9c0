"""Reading a loader's data set again, as rows of the inputs and targets that a term was given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from torch.utils import data

from maskspec.core.arrays import to_numpy
from maskspec.reading.copies import copy_in
from maskspec.reading.layouts import layouts
from maskspec.reading.loss_terms import ReadTerm
from maskspec.reading.series import Pairing, codes, commonest, trailing_run
from maskspec.tape.arguments import leaves
from maskspec_spec.floats import Array, Bools
from maskspec_spec.law import NoEvidence, require

MOST_ROWS, MOST_CELLS = 200_000, 2**24
"""Of the training data."""
_WHOLE_DATA_SET = (
    data.SequentialSampler,
    data.RandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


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


def arrays_of(batch: Any) -> dict[str, Array]:
    found = {path: tensor for path, tensor in leaves(batch) if tensor.ndim and tensor.numel()}
    return {
        path or "the batch": to_numpy(each) for path, each in found.items() if not each.is_complex()
    }


def fields_in(read: ReadTerm, batch: dict[str, Array]) -> Fields | None:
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


def rows_of(loader: Any, fields: Fields, most: int) -> Rows:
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
        arrays = arrays_of(batch)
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
    edges = series[:, [0, -1]][(ends < series.shape[1]) | (starts > 0)]
    filler = commonest(edges) if series.shape[1] > 1 else np.nan
    for row, start, end in zip(series, starts, ends, strict=True):
        first = start + 1 if row[0] == filler else 0
        stop = end - 1 if row[-1] == filler else len(row)
        yield row[first:stop]
