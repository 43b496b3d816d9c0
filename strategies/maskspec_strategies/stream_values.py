"""A stream's values: drawn, or resampled from an example, and different wherever redrawn."""

import numpy as np
from numpy.random import default_rng

from maskspec_spec.floats import Array, Bools
from maskspec_spec.streams import Stream
from maskspec_strategies import rising

_USUAL_ROWS = 4


def drawn(stream: Stream, rows: int, length: int, seed: list[int]) -> Array:
    """Fewer rows or steps give a corner of the same values, so a failure survives shrinking."""
    generator, shape = default_rng(seed), (length, max(rows, _USUAL_ROWS))
    if stream.example is not None:
        cells = stream.example.reshape(-1, *stream.example.shape[2:])
        values = cells[(generator.random(shape) * len(cells)).astype(int)]
    elif stream.rising and stream.kind == "ids":
        rises = generator.random(shape) < min(0.5, (stream.high - stream.low) / 16)
        values = (stream.low + rises.cumsum(axis=0)).clip(max=stream.high - 1)
    elif stream.rising:  # One gap in three is a tie.
        values = 2 + (12 * generator.random(shape) - 3.5).round().clip(0).cumsum(axis=0)
    elif stream.kind == "reals":
        values = generator.standard_normal((*shape, *stream.shape)).round(2)
    else:
        # Pad, BOS and EOS lie at the ends of a vocabulary, and some leaks need a repeated token.
        count = stream.high - stream.low
        special = np.concatenate([ends(stream), np.repeat(stream.special, 4)]).astype(np.int64)
        rates = generator.choice([0, 0.2, 0.4], shape[1])
        chance, which = np.moveaxis(generator.random((*shape, 2)), -1, 0)
        ordinary = stream.low + (which * count).astype(np.int64)
        values = np.where(chance < rates, special[(which * len(special)).astype(int)], ordinary)
    return np.array(values.swapaxes(0, 1)[:rows], order="C")


def ends(stream: Stream) -> Array:
    return np.asarray(np.array([0, 1, 2, -1]) % (stream.high - stream.low) + stream.low)


def windows_of(stream: Stream, rows: int, length: int, seed: int | None) -> Array:
    """Stretches of an example, the same for every stream. Without a seed, the example itself."""
    assert stream.example is not None
    count, steps = stream.example.shape[:2]
    sources, starts = np.arange(rows) % count, np.zeros(rows, int)
    if seed is not None:
        row, start = default_rng(seed).random((rows, 2)).T
        sources, starts = (
            (row * count).astype(int),
            (start * max(steps - length + 1, 1)).astype(int),
        )
    laps, step = np.divmod(starts[:, None] + np.arange(length), steps)
    if stream.rising and length > steps:  # Values past the example's may be illegal: stretch it.
        return rising.stretched(stream.example, sources, length)
    return np.asarray(stream.example[(sources[:, None] + laps) % count, step])


def redrawn(stream: Stream, old: Array, where: Bools, seed: list[int], is_clock: bool) -> Array:
    """Fresh values in the cells `where`. The first of each run of them changes, if it can."""
    new, style = drawn(stream, len(where), where.shape[1], seed), default_rng([*seed, 1]).random()
    if stream.rising:
        new = rising.redrawn(stream, old, new, where, style, is_clock)
    elif stream.kind == "reals":
        new *= 6 if style < 1 / 3 else 1  # Outliers move statistics and routing.
    else:
        if style < 0.2:  # A run of one token fills an expert, or a hash bucket.
            new[:] = old[:1, :1]
        elif style < 0.35 and stream.example is None:  # A model may count its pad ids.
            new[:] = default_rng(seed).choice(ends(stream), (len(new), 1))
        elif style > 0.6 and stream.special:
            new[:] = default_rng(seed).choice(stream.special, (len(new), 1))
        leading = where & ~np.pad(where, ((0, 0), (1, 0)))[:, :-1]
        for row, step in np.argwhere(leading & ~differing(new, old)):
            new[row, step] = _another(stream, old[row, step])
    return np.where(where.reshape(*where.shape, *[1] * (old.ndim - 2)), new, old)


def differing(a: Array, b: Array) -> Bools:
    """The (B, steps) cells in which two arrays differ. NaN equals NaN."""
    unequal = (a != b) & ((a == a) | (b == b))
    return np.asarray(unequal.reshape(*unequal.shape[:2], -1).any(axis=2))


def _another(stream: Stream, value: Array) -> Array:
    if stream.example is None:
        return np.asarray((value - stream.low + 1) % (stream.high - stream.low) + stream.low)
    row, step = np.argwhere(differing(stream.example, value[None, None]))[0]
    return np.asarray(stream.example[row, step])
