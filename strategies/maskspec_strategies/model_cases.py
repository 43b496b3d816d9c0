"""Cases for a whole model: their lengths, pads and documents."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from maskspec_spec.batch import Batch
from maskspec_spec.conventions import Options
from maskspec_spec.dependency import Cells
from maskspec_spec.interface import Interface, valid_name
from maskspec_spec.models import ModelCase
from maskspec_spec.rules import period_of
from maskspec_spec.streams import TIME
from maskspec_strategies import batches, stream_values
from maskspec_strategies.picking import Edge, Pick
from maskspec_strategies.recipe import NO_DEFAULT

MOST_ROWS = 17
"""Past the usual sizes of a micro-batch."""
_PADS = ((0, 1 / 3), (1 / 4, 0), (1 / 6, 1 / 12))
"""For each row, the share of its steps that are pads on the left and on the right."""


def axis_lengths(interface: Interface, length: int) -> dict[str, int]:
    """Each other axis is as long as its example, or else differs from the time axis."""
    usual = length if interface.equal_axes else length + 3
    streams = interface.streams.values()
    examples = {s.axis: s.example.shape[1] for s in streams if s.example is not None}
    return {axis: examples.get(axis, usual) for axis in interface.other_axes}


def plain_batch(
    interface: Interface,
    rows: int,
    length: int,
    salt: int,
    *,
    lengths: Mapping[str, int] | None = None,
    is_example: bool = False,
) -> Batch:
    others, values = lengths or axis_lengths(interface, length), {}
    for number, (name, stream) in enumerate(interface.streams.items()):
        steps = {TIME: length, **others}[stream.axis] if stream.axis else 1
        if stream.example is None:
            values[name] = stream_values.drawn(stream, rows, steps, [salt, number])
        else:
            values[name] = stream_values.windows_of(
                stream, rows, steps, None if is_example else salt
            )
    axes = {name: stream.axis for name, stream in interface.streams.items()}
    other_valid = {axis: np.ones((rows, steps), bool) for axis, steps in others.items()}
    return Batch(
        values, axes, np.ones((rows, length), bool), np.zeros((rows, length), int), other_valid
    )


def redrawn(interface: Interface, salt: int, batch: Batch, cells: Cells) -> Batch:
    values = dict(batch.values)
    for number, (name, where) in enumerate(cells.items()):
        if where.any():
            corner = [1 + int(where.any(axis=0).argmax()), int(where.any(axis=1).argmax())]
            stream, seed = interface.streams[name], [salt, number, *corner]
            values[name] = stream_values.redrawn(
                stream, values[name], where, seed, name == interface.clock
            )
    return replace(batch, values=values)


def model_case(pick: Pick, interface: Interface, longest: int, least_rows: int = 1) -> ModelCase:
    if interface.pinned:
        length = pick.choice("length", interface.pinned)
    else:
        length = pick.integer("length", interface.lag + 1, interface.lag + 24, longest)
    example = interface.example_shape
    is_example = bool(example) and pick.flag("example")
    most_rows = example[0] if example and is_example else MOST_ROWS
    rows = pick.integer("rows", min(least_rows, most_rows), 3, most_rows)
    lengths = axis_lengths(interface, length)
    with_examples = {s.axis for s in interface.streams.values() if s.example is not None}
    for axis in () if interface.equal_axes else sorted(lengths.keys() - with_examples):
        lengths[axis] = pick.integer(f"{axis} length", 1, 24, longest + 3)
    salt = pick.integer("salt", 0, 2**16 - 1)
    batch = plain_batch(interface, rows, length, salt, lengths=lengths, is_example=is_example)
    if pick.integer("one value", 0, 0, 1):
        batch = _of_one_value(interface, batch)
    # Inputs that have a default take their own path when they are left out.
    optional = {name for name, default in interface.takes.items() if default is not NO_DEFAULT}
    if interface.padded_axes and pick.flag("padded"):
        batch = _padded(pick, interface, batch)
        optional -= set(map(valid_name, interface.padded_axes))
    if interface.packs and not interface.pooled and pick.flag("packed"):
        batch = replace(batch, segment_ids=batches.segments(pick, batch.valid))
        optional -= {"segment_ids", "position_ids"}
    if optional and pick.flag("bare"):
        batch = replace(batch, omitted=frozenset(optional))
    return ModelCase(interface, batch, partial(redrawn, interface, salt), salt, is_example)


def _of_one_value(interface: Interface, batch: Batch) -> Batch:
    """Every step is the first, so all crowd into the same experts. Rising streams still rise."""
    values = {
        name: v if interface.streams[name].rising else np.broadcast_to(v[:1, :1], v.shape).copy()
        for name, v in batch.values.items()
    }
    return replace(batch, values=values)


def _padded(pick: Pick, interface: Interface, batch: Batch) -> Batch:
    options, others = Options(pad_side=interface.pad_side), dict(batch.other_valid)
    for axis in interface.padded_axes:
        rows, steps = batch.valid_on(axis).shape
        if axis == TIME:
            batch = replace(batch, valid=batches.validity(pick, options, rows, steps))
        else:  # A row with no source at all has no right answer.
            valid = others[axis] = batches.validity(pick, options, rows, steps, prefix=f"{axis} ")
            valid[~valid.any(axis=1)] = True
    return replace(batch, other_valid=others)


def rows_at(length: int) -> int:
    """Never 1, on which some models crash, and never the length, which would hide swapped axes."""
    return 2 if length == 3 or length > 100 else 3


def _pads(interface: Interface, length: int, prefix: str) -> Edge:
    counts = [[int(np.ceil(share * (length - 1))) for share in row] for row in _PADS]
    left, right = zip(*counts, strict=True)
    pads: dict[str, object] = {"left": left, "right": right}
    if interface.pad_side in ("left", "right"):
        pads = {interface.pad_side: tuple(map(sum, counts))}
    pads |= {"gaps": 2, "gap": (length // 2, length // 6 + 1, length // 2 + 1, 2 * length // 3)}
    return {prefix + name: value for name, value in pads.items()}


def layouts(interface: Interface, length: int) -> list[Edge]:
    """Plain first, then each way to pad, pack and leave inputs out that the model allows."""
    others = axis_lengths(interface, length)
    plain = {"length": length, "rows": rows_at(length)}
    plain |= dict.fromkeys(("example", "padded", "packed", "bare"), False)
    plain |= {f"{axis} length": steps for axis, steps in others.items()}
    pads = {"padded": True, **_pads(interface, length, "")}
    for axis, steps in others.items():
        pads |= _pads(interface, steps, f"{axis} ")
    # Documents have edges that differ by row, and miss the powers of two.
    cuts = tuple((length * sixths // 6 | 1) + row for row in (0, 2) for sixths in (1, 3))
    packed = {"packed": True, "cut every": 0, "cuts": 2, "cut": cuts}
    packings, paddings = [packed], [pads]
    # A rule binds tightly only where pads and documents are whole chunks, or whole frames.
    period = (period_of(interface, length) or (1, 1))[0]
    if period > 1:
        whole = tuple(max(cut // period, 1) * period for cut in cuts)
        packings.append({**packed, "cut": whole})
        if interface.pad_side != "right":
            paddings.append({**pads, "left": (period, whole[1], 0), "right": 0, "gaps": 0})
    found: list[Edge] = [plain, {**plain, "bare": True}]
    if interface.packs and not interface.pooled:
        found += [{**plain, **each, "bare": bare} for each in packings for bare in (False, True)]
    if interface.padded_axes:
        found += [{**edge, **each} for each in paddings for edge in found if not edge["bare"]]
    has_default = any(default is not NO_DEFAULT for default in interface.takes.values())
    return [edge for edge in found if has_default or not edge["bare"]]
