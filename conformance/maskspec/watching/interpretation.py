"""From recorded backward passes to micro-batches that the laws can judge, and calls to replay."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from maskspec.core.arrays import to_numpy
from maskspec.watching import layout
from maskspec.watching.offsets import Match, matches, why_targets_may_be_hidden
from maskspec.watching.passes import BackwardPass, Reading
from maskspec.watching.recorded_batch import Arrays, Sources, replay_of, with_tokens
from maskspec.watching.replay import Replay, unread_inputs
from maskspec_spec import tolerance
from maskspec_spec.training import MicroBatch, Scoring

_UNREAD = (
    "no class or binary targets could be read off its gradient, as with a regression or a ranking "
    "loss: state what each step may see, with audit"
)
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
    holders, doubts = {}, []
    for head in dict.fromkeys(reading.place for reading in arrays):
        own = {
            r: inputs for r, inputs in arrays.items() if r.place == head and r.scoring.scored.any()
        }
        holders[head], doubt = _holders(own, special, seed, can_replay=not found.replay_doubt)
        if not all(_is_read(reading.scoring, holders[head]) for reading in own):
            doubts.append(_UNREAD)
        elif not holders[head]:
            doubts.append(doubt or why_targets_may_be_hidden({r.scoring: own[r] for r in own}))
    found.targets_doubt = next(filter(None, doubts), "")
    # Of several heads, each further one may look one more token ahead.
    nearest = min((match[0].shift for match in holders.values() if match), default=1)

    for number, update in enumerate(updates, 1):
        found.updates.append([])
        readings = [(reading, each.is_finite) for each in update for reading in each.readings]
        for place, (reading, is_finite) in enumerate(readings, 1):
            scoring = replace(reading.scoring, is_finite=reading.scoring.is_finite and is_finite)
            scoring = replace(scoring, weights=None) if _UNREAD in doubts else scoring
            labels = arrays[reading].get("labels", np.array(-1))
            name = f"{prefix}step {number}, micro-batch {place}"
            batch = MicroBatch(name, scoring, is_given_labels=bool((labels >= 0).any()))
            held = holders[reading.place]
            replay = replay_of(reading, arrays[reading], held, special, found.sources)
            if replay and replay.shifts:
                further = held[0].shift - nearest if nearest > 0 else 0
                batch = with_tokens(
                    batch, replay, arrays[reading], special, ahead + further, found.sources
                )
            found.updates[-1].append(batch)
            if replay and replay.scored.any():
                kind = replay.batch.has_pads, replay.batch.segment_ids.any(), reading.place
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


def _candidates(arrays: Arrays, special: layout.SpecialIds) -> Arrays:
    """The inputs that could hold targets. An encoder's may rightly equal them, as in copying."""
    found = {}
    for name, values in arrays.items():
        word = layout.short(name)
        is_source = word.startswith(("src", "source")) or (
            special.is_encoder_decoder and word == "input_ids"
        )
        is_layout = "position" in word or word.endswith(("mask", "masks"))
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
                "module, so the call cannot be made again: put the whole model in one module, "
                "and call it as model(x), not model.forward(x)"
            )
    return ""
