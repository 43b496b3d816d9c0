"""Cases for a whole model: finite, in range, and different wherever they are redrawn."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import default_rng

from maskspec_spec.conventions import Options
from maskspec_spec.dependency import Cells
from maskspec_spec.floats import Array
from maskspec_spec.models import Batch, Interface, ModelCase
from maskspec_spec.streams import Stream
from maskspec_strategies import batches
from maskspec_strategies.picking import Edge, Pick
from maskspec_strategies.recipe import NO_DEFAULT

_MOST_ROWS = 4
_PADS = ((0, 1 / 3), (1 / 4, 0), (1 / 6, 1 / 12))
"""For each row, the share of its steps that are pads on the left and on the right."""


def _values(stream: Stream, rows: int, length: int, seed: list[int]) -> Array:
    """Fewer rows or steps give a corner of the same values, so a failure survives shrinking."""
    generator, shape = default_rng(seed), (length, _MOST_ROWS)
    if stream.kind == "reals":
        values = generator.standard_normal((*shape, *stream.shape)).round(2)
    elif stream.kind == "times":
        values = (2 + 7 * generator.random(shape)).round().cumsum(axis=0)
    else:
        # Pad, BOS and EOS lie at the ends of a vocabulary, and some leaks need a repeated token.
        count = stream.high - stream.low
        ends = np.array([0, 1, 2, -1]) % count + stream.low
        special = np.concatenate([ends, np.repeat(stream.special, 4)]).astype(np.int64)
        rates = generator.choice([0, 0.2, 0.4], _MOST_ROWS)
        chance, which = np.moveaxis(generator.random((*shape, 2)), -1, 0)
        ordinary = stream.low + (which * count).astype(np.int64)
        values = np.where(chance < rates, special[(which * len(special)).astype(int)], ordinary)
    return values.swapaxes(0, 1)[:rows].copy()


def plain_batch(interface: Interface, rows: int, length: int, salt: int) -> Batch:
    streams = enumerate(interface.streams.items())
    values = {name: _values(stream, rows, length, [salt, n]) for n, (name, stream) in streams}
    return Batch(values, np.ones((rows, length), bool), np.zeros((rows, length), np.int64))


def redrawn(interface: Interface, salt: int, batch: Batch, cells: Cells) -> Batch:
    """Fresh values in `cells`. The first of each run of cells is sure to change."""
    values = dict(batch.values)
    for number, (name, where) in enumerate(cells.items()):
        stream, old = interface.streams[name], values[name]
        seed = [salt, number, 1 + int(where.any(axis=0).argmax()), int(where.any(axis=1).argmax())]
        new, style = (
            _values(stream, len(where), where.shape[1], seed),
            default_rng([*seed, 1]).random(),
        )
        if stream.kind == "times":  # They must keep rising: only a row's tail can move far.
            tail = np.logical_and.accumulate(where[:, ::-1], axis=1)[:, ::-1]
            new = old + 1 + np.cumsum(tail * (np.diff(new, prepend=0) - 2) ** 2, axis=1)
        elif stream.kind == "reals":
            new *= 6 if style < 1 / 3 else 1  # Outliers move statistics and routing.
        else:
            if style < 0.2:  # A run of one token fills an expert, or a hash bucket.
                new[:] = old[:, :1]
            elif style > 0.6 and stream.special:
                new[:] = default_rng(seed).choice(stream.special, (len(new), 1))
            leading = where & ~np.pad(where, ((0, 0), (1, 0)))[:, :-1]
            following = (new - stream.low + 1) % (stream.high - stream.low) + stream.low
            new = np.where(leading & (new == old), following, new)
        values[name] = np.where(where.reshape(*where.shape, *[1] * (old.ndim - 2)), new, old)
    return replace(batch, values=values)


def model_case(pick: Pick, interface: Interface, longest: int) -> ModelCase:
    if interface.pinned:
        length = pick.choice("length", interface.pinned)
    else:
        length = pick.integer("length", interface.lag + 1, interface.lag + 24, longest)
    rows = pick.integer("rows", 2 if interface.pinned else 1, 3)
    # Inputs that have a default take their own path when they are left out.
    optional = {name for name, default in interface.takes.items() if default is not NO_DEFAULT}
    valid = np.ones((rows, length), bool)
    if "valid" in interface.takes and pick.flag("padded"):
        valid = batches.validity(pick, Options(pad_side=interface.pad_side), rows, length)
        optional.discard("valid")
    segment_ids = np.zeros(valid.shape, np.int64)
    if interface.takes.keys() - {"valid"} and pick.flag("packed"):
        segment_ids = batches.segments(pick, valid)
        optional &= {"valid"}
    omitted = frozenset(optional if optional and pick.flag("bare") else ())
    salt = pick.integer("salt", 0, 2**16 - 1)
    batch = Batch(plain_batch(interface, rows, length, salt).values, valid, segment_ids, omitted)
    return ModelCase(interface, batch, partial(redrawn, interface, salt), salt)


def rows_at(length: int) -> int:
    """Never 1, on which some models crash, and never the length, which would hide swapped axes."""
    return 2 if length == 3 or length > 100 else 3


def layouts(interface: Interface, length: int) -> list[Edge]:
    """Plain first, then each way to pad, pack and leave inputs out that the model allows."""
    plain = {"length": length, "rows": rows_at(length)}
    plain |= {"padded": False, "packed": False, "bare": False}
    counts = [[int(np.ceil(share * (length - 1))) for share in row] for row in _PADS]
    one_side = tuple(map(sum, counts))
    pads: Edge = dict(zip(("left", "right"), zip(*counts, strict=True), strict=True))
    if interface.pad_side != "any":
        pads = {interface.pad_side: one_side}
    # Documents have edges that differ by row, and miss the powers of two.
    cuts = tuple((length * sixths // 6 | 1) + row for row in (0, 2) for sixths in (1, 3))
    packed = {"packed": True, "cut every": 0, "cuts": 2, "cut": cuts}
    found: list[Edge] = [plain, {**plain, "bare": True}]
    if interface.takes.keys() - {"valid"}:
        found += [{**plain, **packed}, {**plain, **packed, "bare": True}]
    if "valid" in interface.takes and interface.pad_side != "none":
        found += [{**edge, **pads, "padded": True} for edge in found if not edge["bare"]]
    has_default = any(default is not NO_DEFAULT for default in interface.takes.values())
    return [edge for edge in found if has_default or not edge["bare"]]
