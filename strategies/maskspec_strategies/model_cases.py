"""Cases for a whole model: their lengths, pads and documents."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from maskspec_spec.batch import Batch
from maskspec_spec.conventions import Options
from maskspec_spec.dependency import Cells
from maskspec_spec.floats import Array
from maskspec_spec.interface import Interface, valid_name
from maskspec_spec.models import ModelCase
from maskspec_spec.rules import period_of
from maskspec_spec.streams import TIME, Stream
from maskspec_strategies import batches, stream_values
from maskspec_strategies.picking import Edge, Pick
from maskspec_strategies.recipe import NO_DEFAULT

Layout = Literal["plain", "bare", "padded", "gaps", "packed", "packed bare", "packed and padded"]
""" "bare" leaves out each optional input that it can. "gaps" has pads inside its rows."""

SHORT, LONG = 16, 256
MOST_ROWS = 17
"""Past the usual sizes of a micro-batch."""
_PADS = ((0, 1 / 3), (1 / 4, 0), (1 / 6, 1 / 12))
"""For each row, the share of its steps that are pads on the left and on the right."""
_PADS_OF_ONE_ROW = ((1 / 4, 1 / 12),)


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


def with_other_values(interface: Interface, batch: Batch, salt: int) -> Batch:
    """The same pads and documents, with values that depend on the shape and the salt alone."""
    lengths = {axis: valid.shape[1] for axis, valid in batch.other_valid.items()}
    other = plain_batch(interface, len(batch.valid), batch.length, salt, lengths=lengths)
    return replace(batch, values=other.values)


def _free_ids(interface: Interface) -> dict[str, Stream]:
    return {n: s for n, s in interface.streams.items() if s.kind == "ids" and not s.rising}


def _with_ids(interface: Interface, salt: int, ids: Array, batch: Batch, cells: Cells) -> Batch:
    """As `redrawn`, but the new ids of each row are all that row's one of `ids`."""
    values = dict(redrawn(interface, salt, batch, cells).values)
    for name, stream in _free_ids(interface).items():
        new = stream.low + (ids[: len(batch.valid), None] - stream.low) % (stream.high - stream.low)
        values[name] = np.where(cells.get(name, False), new, batch.values[name])
    return replace(batch, values=values)


def each_id(case: ModelCase, columns: Sequence[int]) -> Iterator[Edge]:
    """Perturbations with one id: each special one in all rows, and then every id in some row.

    A short case tries them at each of the `columns` in turn.
    """
    streams = _free_ids(case.interface).values()
    special = [each for s in streams for each in (*s.special, *stream_values.ends(s).tolist())]
    special = [*dict.fromkeys(special)]
    first = columns[0] if columns else 0
    yield from ({"new id": each + 1, "column": first} for each in special)
    starts = range(0, max((stream.high for stream in streams), default=0), MOST_ROWS)
    every: Edge = {"rows": MOST_ROWS, "ids count up": 1}
    for column in columns if case.batch.length <= SHORT else ():
        if column != first:
            yield from ({"new id": each + 1, "column": column} for each in special[:SHORT])
        if column == first or len(starts) <= SHORT:
            yield from ({**every, "new id": n + 1, "column": column} for n in starts[:256])


def _outliers(interface: Interface) -> list[float]:
    """Of either sign, and so far past each threshold that a mean over a row passes it too."""
    thresholds = {each for stream in interface.streams.values() for each in stream.thresholds}
    return [sign * 4 * each for each in sorted(thresholds) for sign in (1, -1)]


def _with_outliers(
    interface: Interface, salt: int, outlier: float, batch: Batch, cells: Cells
) -> Batch:
    """As `redrawn`, but the new real numbers all lie around `outlier`."""
    values = dict(redrawn(interface, salt, batch, cells).values)
    for name, where in cells.items():
        if interface.streams[name].thresholds:
            values[name] = values[name].copy()
            values[name][where] += outlier
    return replace(batch, values=values)


def each_outlier(case: ModelCase, column: int) -> Iterator[Edge]:
    for number in range(len(_outliers(case.interface))):
        yield {"outlier": number + 1, "column": column}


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
        optional -= {*map(valid_name, interface.padded_axes), *interface.valid_as}
    if interface.packs and not interface.pooled and pick.flag("packed"):
        batch = replace(batch, segment_ids=batches.segments(pick, batch.valid))
        optional -= {"segment_ids", "position_ids"}
    if optional and pick.flag("bare"):
        batch = replace(batch, omitted=frozenset(optional))
    redraw = partial(redrawn, interface, salt)
    highest = max((stream.high for stream in _free_ids(interface).values()), default=0)
    if new_id := pick.integer("new id", 0, 0, highest):  # 0 for none.
        ids = new_id - 1 + np.arange(rows) * pick.integer("ids count up", 0, 0, 1)
        redraw = partial(_with_ids, interface, salt, ids)
    outliers = _outliers(interface)
    if outliers and (number := pick.integer("outlier", 0, 0, len(outliers))):  # 0 for none.
        redraw = partial(_with_outliers, interface, salt, outliers[number - 1])
        return ModelCase(interface, batch, redraw, salt, outlier=abs(outliers[number - 1]))
    return ModelCase(interface, batch, redraw, salt, is_example)


def _of_one_value(interface: Interface, batch: Batch) -> Batch:
    """Every step is the first, so all go to the same experts. Rising streams still rise."""
    values = {
        name: v if interface.streams[name].rising else np.broadcast_to(v[:1, :1], v.shape).copy()
        for name, v in batch.values.items()
    }
    return replace(batch, values=values)


def _padded(pick: Pick, interface: Interface, batch: Batch) -> Batch:
    has_gaps = pick.integer("with gaps", 0, 0, int(_has_gaps_in_its_cache(interface)))
    options = Options(pad_side="anywhere" if has_gaps else interface.pad_side)
    others = dict(batch.other_valid)
    for axis in interface.padded_axes:
        rows, steps = batch.valid_on(axis).shape
        if axis == TIME:
            batch = replace(batch, valid=batches.validity(pick, options, rows, steps))
        else:  # A row with no source at all has no right answer.
            valid = others[axis] = batches.validity(pick, options, rows, steps, prefix=f"{axis} ")
            valid[~valid.any(axis=1)] = True
    return replace(batch, other_valid=others)


def _has_gaps_in_its_cache(interface: Interface) -> bool:
    """Pieces that are each padded, as the turns of several chats are, leave pads inside a row."""
    takes_pads = interface.step_takes is not None and interface.step_takes_pads
    return takes_pads and TIME in interface.padded_axes and interface.pad_side == "any"


def rows_at(length: int) -> int:
    """Never 1, on which some models crash, and never the length, which would hide swapped axes."""
    return 2 if length == 3 or length > 100 else 3


def _pads(interface: Interface, rows: int, length: int, prefix: str) -> Edge:
    shares = _PADS_OF_ONE_ROW if rows == 1 else _PADS
    counts = [[int(np.ceil(share * (length - 1))) for share in row] for row in shares]
    left, right = zip(*counts, strict=True)
    pads: dict[str, object] = {"left": left, "right": right}
    if interface.pad_side in ("left", "right"):
        pads = {interface.pad_side: tuple(map(sum, counts))}
    pads |= {"gaps": 2, "gap": (length // 2, length // 6 + 1, length // 2 + 1, 2 * length // 3)}
    return {prefix + name: value for name, value in pads.items()}


def edges_of(layout: Layout, interface: Interface, rows: int, length: int) -> list[Edge]:
    """As much of a layout as the model takes: for one without `valid`, "padded" is "plain"."""
    others = axis_lengths(interface, length)
    plain = {"length": length, "rows": rows, "with gaps": 0}
    plain |= dict.fromkeys(("example", "padded", "packed", "bare"), False)
    plain |= {f"{axis} length": steps for axis, steps in others.items()}
    pads = {"padded": True, **_pads(interface, rows, length, "")}
    for axis, steps in others.items():
        pads |= _pads(interface, rows, steps, f"{axis} ")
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
    found: list[Edge] = [plain]
    if layout == "gaps":
        return [{**plain, **pads, "with gaps": 1}] if _has_gaps_in_its_cache(interface) else []
    if "packed" in layout and interface.packs and not interface.pooled:
        found = [{**plain, **each} for each in packings]
    if "padded" in layout and interface.padded_axes:
        found = [{**edge, **each} for each in paddings for edge in found]
    defaults = {name for name, default in interface.takes.items() if default is not NO_DEFAULT}
    if "bare" in layout and defaults - (
        {"segment_ids", "position_ids"} if "packed" in layout else set()
    ):
        found = [{**edge, "bare": True} for edge in found]
    return found
