"""Batches for auditing a model: finite, in range, and different wherever they are redrawn."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from maskspec_spec.floats import Array, Bools
from maskspec_spec.models import Batch, Stream


def _values(stream: Stream, shape: tuple[int, ...], generator: Generator) -> Array:
    if stream.kind == "reals":
        return generator.standard_normal((*shape, *stream.shape)).round(2)
    if stream.kind == "times":
        return generator.integers(2, 9, shape).cumsum(axis=1).astype(np.float64)
    # Pad, BOS and EOS lie at the ends of a vocabulary, and some leaks need a repeated token.
    special = np.array([0, 1, 2, -1]) % (stream.high - stream.low) + stream.low
    ordinary = generator.integers(stream.low, stream.high, shape)
    return np.where(generator.random(shape) < 0.2, generator.choice(special, shape), ordinary)


def plain(streams: Mapping[str, Stream], rows: int, length: int, generator: Generator) -> Batch:
    values = {name: _values(stream, (rows, length), generator) for name, stream in streams.items()}
    return Batch(values, np.ones((rows, length), bool), np.zeros((rows, length), np.int64))


def padded(batch: Batch, sides: Collection[str]) -> Batch:
    """Other pads in each row: on the right, on the left, then on both sides."""
    length, valid = batch.length, np.zeros_like(batch.valid)
    counts = [(0, length // 3), (length // 4, 0), (length // 6, length // 12)]
    for number, row in enumerate(valid):
        left, right = counts[number % 3]
        if len(sides) == 1:
            left, right = (left + right, 0) if "left" in sides else (0, left + right)
        if number < 2 and not left + right and length > 1:
            left, right = (1, 0) if "left" in sides and (number or len(sides) == 1) else (0, 1)
        row[left : length - right] = True
    return replace(batch, valid=valid)


def packed(batch: Batch) -> Batch:
    """Up to three documents a row, with edges that differ by row and miss the powers of two."""
    length, starts = batch.length, np.zeros_like(batch.segment_ids)
    for number, row in enumerate(starts):
        cuts = np.array([length // 4 | 1, 2 * length // 3 | 1]) + 2 * (number % 2)
        row[cuts[cuts < length]] = 1
    return replace(batch, segment_ids=starts.cumsum(axis=1))


def redrawn(
    streams: Mapping[str, Stream],
    generator: Generator,
    batch: Batch,
    where: Bools,
    names: Collection[str],
) -> Batch:
    """Fresh values in the cells `where`. The first of each run of cells is sure to change."""
    values = dict(batch.values)
    leading = where & ~np.pad(where, ((0, 0), (1, 0)))[:, :-1]
    for name in names:
        stream, old = streams[name], values[name]
        new = _values(stream, where.shape, generator)
        if stream.kind == "times":  # They must keep rising: only a row's tail can move far.
            tail = np.logical_and.accumulate(where[:, ::-1], axis=1)[:, ::-1]
            new = old + 1 + np.cumsum(tail * generator.integers(0, 30, where.shape), axis=1)
        elif stream.kind == "reals":
            new *= generator.choice([1, 1, 6])  # Outliers move statistics and routing.
        else:
            if generator.random() < 0.25:  # A run of one token fills an expert, or a hash bucket.
                new[:] = old[:, :1]
            following = (new - stream.low + 1) % (stream.high - stream.low) + stream.low
            new = np.where(leading & (new == old), following, new)
        values[name] = np.where(where.reshape(*where.shape, *[1] * len(stream.shape)), new, old)
    return replace(batch, values=values)
