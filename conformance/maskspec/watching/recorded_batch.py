"""A recorded call's arguments as a batch: its streams, pads, documents and scored steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from maskspec.watching import layout
from maskspec.watching.offsets import Match, unflattened
from maskspec.watching.passes import Reading
from maskspec.watching.replay import Replay
from maskspec_spec.batch import Batch
from maskspec_spec.floats import Array, Bools
from maskspec_spec.streams import TIME
from maskspec_spec.training import MicroBatch, Tokens
from maskspec_strategies.stream_values import differing

Arrays = Mapping[str, Array]
Sources = dict[str, str]
"""By topic, such as "pads", where it was learnt from."""

_NOT_DATA = "mask position valid segment seq_idx token_type label target length"


def _first_data_input(arrays: Arrays) -> list[str]:
    for name, values in arrays.items():
        is_data = not any(word in layout.short(name) for word in _NOT_DATA.split())
        if is_data and values.ndim >= 2 and differing(values, values[:1, :1]).any():
            return [name]
    return []


def replay_of(
    reading: Reading,
    arrays: Arrays,
    holders: Sequence[Match],
    special: layout.SpecialIds,
    sources: Sources,
) -> Replay | None:
    """`holders` are the inputs that hold the targets. None if the call has no input with steps."""
    holders = [match for match in holders if match.name in arrays]
    names = [match.name for match in holders] or _first_data_input(arrays)
    if not names:
        return None
    time_first = bool(holders) and holders[0].time_first
    scored = unflattened(reading.scoring.scored, arrays[names[0]].shape[:2], time_first)
    if time_first:
        arrays = {name: v.swapaxes(0, 1) if v.ndim > 1 else v for name, v in arrays.items()}
    has_source = special.is_encoder_decoder and bool(holders)
    batch, masked_axes = _batch(arrays, names, has_source, sources)
    batch, padded_by_id = _with_padded_sources(batch, arrays, reading, special), []
    for name, valid in _pads_by_id(batch, masked_axes, reading, special).items():
        axis = batch.axes[name] or TIME
        others = {**batch.other_valid, axis: valid}
        batch = replace(batch, valid=valid) if axis == TIME else replace(batch, other_valid=others)
        masked_axes.append(axis)
        padded_by_id.append(name)
        sources.setdefault("pads", f"by the id {special.pad}, from {special.pad_source}")
    rows, length = batch.valid.shape
    if scored is None or (not holders and scored.shape[1] != length):  # One answer for each row.
        if len(reading.scoring.scored) != rows:
            return None
        scored = np.asarray(reading.scoring.scored.any(axis=1, keepdims=True))
        batch = replace(batch, segment_ids=np.zeros_like(batch.segment_ids))
        return Replay(reading, batch, {}, 0, scored, time_first, masked_axes, padded_by_id)
    width = scored.shape[1]
    first_step = holders[0].first_step(length, width) if holders else 0
    shifts = {
        match.name: match.shift + match.first_step(length, width) - first_step
        for match in holders
        if match.name in batch.values
    }
    columns = np.arange(length) - first_step
    by_step = scored[:, columns.clip(0, width - 1)] & (columns >= 0) & (columns < width)
    return Replay(
        reading, batch, shifts, first_step, by_step, time_first, masked_axes, padded_by_id
    )


def _with_padded_sources(
    batch: Batch, arrays: Arrays, reading: Reading, special: layout.SpecialIds
) -> Batch:
    """Other ids that are padded, such as a translator's source, each on an axis of its own."""
    for name in sorted(reading.call.embedded & arrays.keys() - batch.values.keys()):
        ids, is_data = arrays[name], not any(word in name for word in _NOT_DATA.split())
        if not is_data or ids.ndim != 2 or len(ids) != len(batch.valid) or len(np.unique(ids)) < 4:
            continue
        valid, axis = layout.pads_by_id(ids, special), f"input{len(batch.values)}"
        if not valid.all() and not (ids[valid] == special.pad).any():
            batch = replace(
                batch,
                values={**batch.values, name: ids},
                axes={**batch.axes, name: axis},
                other_valid={**batch.other_valid, axis: np.ones_like(valid)},
            )
    return batch


def _pads_by_id(
    batch: Batch, masked_axes: Sequence[str], reading: Reading, special: layout.SpecialIds
) -> dict[str, Bools]:
    """The real steps of each input that has pads but no mask, and goes straight to an embedding."""
    if special.pad is None or reading.call.earlier:
        return {}
    unmasked = [name for name, axis in batch.axes.items() if axis not in masked_axes]
    found = {
        name: layout.pads_by_id(batch.values[name], special)
        for name in unmasked
        if name in reading.call.embedded and len(np.unique(batch.values[name])) > 2
    }
    return {name: valid for name, valid in found.items() if not valid.all()}


def _batch(
    arrays: Arrays, names: Sequence[str], has_source: bool, sources: Sources
) -> tuple[Batch, list[str]]:
    """With the axes whose pads the model is told of."""
    lead = arrays[names[0]]
    values = {name: arrays[name] for name in names if arrays[name].shape[:2] == lead.shape[:2]}
    valid, segment_ids = np.ones(lead.shape[:2], bool), np.zeros(lead.shape[:2], int)
    masked_axes = []
    if mask := layout.mask_for(lead, arrays, has_source):
        valid, sources["pads"] = mask[0], f"from {mask[1]}"
        masked_axes.append(TIME)
    if documents := layout.documents_for(valid, arrays):
        segment_ids, sources["documents"] = documents[0], f"from {documents[1]}"
    axes: dict[str, str | None] = dict.fromkeys(values, TIME)
    other_valid = {}
    if has_source and "input_ids" in arrays:
        values["input_ids"], axes["input_ids"] = arrays["input_ids"], "source"
        other_valid["source"] = arrays.get("attention_mask", np.ones_like(arrays["input_ids"])) != 0
        masked_axes += ["source"] if "attention_mask" in arrays else []
    return Batch(values, axes, valid, segment_ids, other_valid), masked_axes


def with_tokens(
    batch: MicroBatch,
    replay: Replay,
    arrays: Arrays,
    special: layout.SpecialIds,
    ahead: int,
    sources: Sources,
) -> MicroBatch:
    """With the input that holds its targets, and its predictions as (B, width)."""
    # Of several such inputs, labels have ignored values in place of some tokens.
    name = max(replay.shifts, key=lambda name: bool((replay.batch.values[name] >= 0).all()))
    values = replay.batch.values[name].astype(np.int64)
    valid = replay.batch.valid if TIME in replay.masked_axes else None
    # Beside a mask, the pad id matters only if the mask hides nothing and the id is no EOS.
    needs_id = valid is None or (valid.all() and special.pad not in special.eos)
    has_pad_id = special.pad is not None and (special.is_declared or not batch.scoring.is_binary)
    # A response of 0 is no pad, so the input with the most ids tells, such as the questions.
    beside = [
        v.T if replay.time_first else v
        for v in arrays.values()
        if v.ndim == 2 and v.dtype.kind == "i"
    ]
    alike = [v for v in beside if v.shape == values.shape and batch.scoring.is_binary]
    ids = max([values, *alike], key=lambda v: len(np.unique(v)))
    if needs_id and has_pad_id and (len(np.unique(ids)) > 2 or special.pad not in (0, 1)):
        valid = layout.pads_by_id(ids, special)
        sources.setdefault("pads", f"by the id {special.pad}, from {special.pad_source}")
    if special.eos:
        sources["end of sequence"] = (
            f"{', '.join(map(str, special.eos))}, from {special.eos_source}"
        )
    offset = replay.shifts[name] + replay.first_step
    sources.setdefault("targets", f"prediction t is scored against {name}[t{offset:+d}]")
    tokens = Tokens(name, values, offset, valid, replay.batch.segment_ids, special.eos, ahead)

    scoring, given_shape = batch.scoring, values.shape[::-1] if replay.time_first else values.shape
    for part in ("scored", "targets", "weights", "certainty"):
        if (cells := getattr(scoring, part)) is not None:
            laid_out: dict[str, Any] = {part: unflattened(cells, given_shape, replay.time_first)}
            scoring = replace(scoring, **laid_out)
    return replace(batch, scoring=scoring, tokens=tokens)
