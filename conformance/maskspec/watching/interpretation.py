"""From recorded backward passes to micro-batches that the laws can judge, and calls to replay."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from maskspec.arrays import to_numpy
from maskspec.watching import layout
from maskspec.watching.offsets import Match, matches
from maskspec.watching.passes import BackwardPass, Reading
from maskspec.watching.recorded_batch import Arrays, Sources, replay_of, with_tokens
from maskspec.watching.replay import Replay, unread_inputs
from maskspec_spec import tolerance
from maskspec_spec.training import MicroBatch, Scoring

_LARGEST_INPUT = 2**26
_SHARDED = "DTensor FlatParameter FullyShardedDataParallel DeepSpeedEngine SyncBatchNorm"


@dataclass
class Interpretation:
    updates: list[list[MicroBatch]] = field(default_factory=list)
    replays: dict[object, tuple[MicroBatch, Replay]] = field(default_factory=dict)
    """The first micro-batch of each kind: padded or not, and packed or not."""
    sources: Sources = field(default_factory=dict)
    targets_doubt: str = ""
    replay_doubt: str = ""


def interpreted(
    updates: Sequence[Sequence[BackwardPass]],
    prefix: str,
    tokenizer: Any,
    pad_value: int | None,
    ahead: int,
    seed: int,
) -> Interpretation:
    """`prefix` tells this rank's micro-batches from the others'."""
    passes = [each for update in updates for each in update]
    if not passes or not all(each.readings for each in passes):
        why = "a backward pass reached no module's output"
        return Interpretation(targets_doubt=why, replay_doubt=why)
    arrays = {reading: _arrays(reading) for each in passes for reading in each.readings}
    special = layout.special_ids(passes[0].readings[0].call.chain()[0].module, tokenizer, pad_value)
    found = Interpretation(replay_doubt=_why_not_replayable(list(arrays)))
    holders, doubt = _holders(arrays, special, seed, can_replay=not found.replay_doubt)
    scorings = [reading.scoring for reading in arrays if reading.scoring.scored.any()]
    are_read = all(_is_read(scoring, holders) for scoring in scorings)
    if not are_read:
        found.targets_doubt = "its loss is not one of class or binary targets, so none was read"
    elif not holders:
        found.targets_doubt = doubt or _why_they_may_be_hidden(arrays)

    for number, update in enumerate(updates, 1):
        found.updates.append([])
        readings = [(reading, each.is_finite) for each in update for reading in each.readings]
        for place, (reading, is_finite) in enumerate(readings, 1):
            scoring = replace(reading.scoring, is_finite=reading.scoring.is_finite and is_finite)
            scoring = scoring if are_read else replace(scoring, weights=None)
            batch = MicroBatch(f"{prefix}step {number}, micro-batch {place}", scoring)
            replay = replay_of(reading, arrays[reading], holders, special, found.sources)
            if replay and replay.shifts:
                batch = with_tokens(batch, replay, special, ahead, found.sources)
            found.updates[-1].append(batch)
            if replay and replay.scored.any():
                kind = replay.batch.has_pads, replay.batch.segment_ids.any(), reading.call.module
                found.replays.setdefault(kind, (batch, replay))
    return found


def _arrays(reading: Reading) -> Arrays:
    return {
        name: to_numpy(tensor)
        for name, tensor in reading.call.inputs().items()
        if tensor.ndim and 0 < tensor.numel() < _LARGEST_INPUT and not tensor.is_complex()
    }


def _is_read(scoring: Scoring, holders: Sequence[Match]) -> bool:
    """The sign of a regression's gradient looks like a binary target, but has unequal weights."""
    if scoring.is_binary:
        return bool(holders) or scoring.error < tolerance.EQUAL_WEIGHTS
    return scoring.targets is not None


def _holders(
    arrays: dict[Reading, Arrays], special: layout.SpecialIds, seed: int, can_replay: bool
) -> tuple[list[Match], str]:
    """The inputs that hold the targets and that the model reads; and any doubt about others."""
    read = [reading for reading in arrays if reading.scoring.targets is not None]
    holders, doubt = matches([(r.scoring, _candidates(arrays[r], special)) for r in read])
    if holders and can_replay:
        fullest = max(read, key=lambda reading: reading.scoring.scored.sum())
        if replay := replay_of(fullest, arrays[fullest], holders, special, {}):
            unread = unread_inputs(replay, seed)
            holders = [match for match in holders if match.name not in unread]
    return holders, doubt


def _why_they_may_be_hidden(arrays: dict[Reading, Arrays]) -> str:
    """Only among ids can classes be searched for, and known to be absent."""
    for reading, inputs in arrays.items():
        rows, width = reading.scoring.scored.shape
        has_steps = width > 1 or all(rows > len(values) for values in inputs.values())
        features = [n for n, v in inputs.items() if v.ndim > 2 and "mask" not in n]
        if has_steps and (features or reading.scoring.is_binary):
            return (
                f"its targets were found in no input, but {', '.join(features or inputs)} may hold "
                "them in another form: state what each step may see, with audit"
            )
    return ""


def _candidates(arrays: Arrays, special: layout.SpecialIds) -> Arrays:
    """The inputs that could hold targets. An encoder's may rightly equal them, as in copying."""
    found = {}
    for name, values in arrays.items():
        is_source = special.is_encoder_decoder and layout.short(name) == "input_ids"
        is_layout = "mask" in name or "position" in name
        if values.ndim == 2 and not (is_source or is_layout) and (values % 1 == 0).all():
            found[name] = values.astype(np.int64)
    return found


def _why_not_replayable(readings: Sequence[Reading]) -> str:
    for call in (call for reading in readings for call in reading.call.chain()):
        parts = (*call.module.modules(), *call.module.parameters())
        if sharded := sorted({type(part).__name__ for part in parts} & set(_SHARDED.split())):
            return f"its model needs the other ranks to run ({sharded[0]}): watch it on one process"
        if not call.is_replayable:
            return (
                f"{type(call.module).__name__} is given a tensor that was computed outside any "
                "module, so the call cannot be made again: put the whole model in one module"
            )
    return ""
