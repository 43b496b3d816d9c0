"""Which token predicts which."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from maskspec_spec import shapes
from maskspec_spec.errors import SetupError, check_axes, check_count
from maskspec_spec.floats import Array, Bools
from maskspec_spec.oracle.masks import apply_mask, optional


def scored_pairs(valid: Bools, segment_ids: Array | None = None) -> Bools:
    """A pair of neighbours is scored if both are real and in one document."""
    scored = valid[:, :-1] & valid[:, 1:]
    if segment_ids is not None:
        scored &= segment_ids[:, :-1] == segment_ids[:, 1:]
    return scored


def shift(
    tokens: ArrayLike,
    pad_value: float | None = 0,
    valid: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> tuple[Array, Array, Bools]:
    """Inputs, targets and the mask of scored pairs. `valid` overrules `pad_value`."""
    tokens, valid, segment_ids = np.asarray(tokens), optional(valid), optional(segment_ids)
    check_axes("tokens", tokens.shape, "B, T")
    shapes.check_layout(tokens.shape, valid, segment_ids)
    if valid is None:
        valid = ~np.isnan(tokens) if pad_value != pad_value else np.asarray(tokens != pad_value)
    scored = scored_pairs(valid, segment_ids)
    return apply_mask(tokens[:, :-1], scored), apply_mask(tokens[:, 1:], scored), scored


def collate(batch: Sequence[Sequence[Any]]) -> tuple[Array, ...]:
    """Pad each stream on the right, then shift: all inputs, all targets, and the mask."""
    lengths = np.array(shapes.row_lengths(batch))
    valid = np.arange(lengths.max()) < lengths[:, None]
    inputs, targets = [], []
    for stream in zip(*batch, strict=True):
        real = np.concatenate([row for row in stream if len(row)] or stream)
        check_axes("each stream in batch", real.shape, "T")
        padded = np.zeros(valid.shape, real.dtype)
        padded[valid] = real
        stream_inputs, stream_targets, scored = shift(padded, valid=valid)
        inputs.append(stream_inputs)
        targets.append(stream_targets)
    return (*inputs, *targets, scored)


def labels(
    tokens: ArrayLike,
    valid: ArrayLike,
    pad_value: int | None = None,
    segment_ids: ArrayLike | None = None,
    *,
    shifted: bool = False,
    ignore_index: int = -100,
) -> Array:
    """Each scored target, and `ignore_index` elsewhere. Only `valid` says what is a pad."""
    _, targets, scored = shift(tokens, valid=valid, segment_ids=segment_ids)
    result = np.full(np.shape(tokens), ignore_index, np.result_type(targets, np.int64))
    target_columns = result[:, :-1] if shifted else result[:, 1:]
    target_columns[scored] = targets[scored]
    return result


def shift_right(
    labels: ArrayLike, start_id: int, pad_value: int, *, ignore_index: int = -100
) -> Array:
    """Decoder inputs: the start id, then each label but the last, with pads for ignored ones."""
    labels = np.asarray(labels)
    check_axes("labels", labels.shape, "B, T")
    shapes.check_ids(start_id=start_id, pad_value=pad_value)
    inputs = np.full_like(labels, start_id)
    inputs[:, 1:] = np.where(labels == ignore_index, pad_value, labels)[:, :-1]
    return inputs


def step_targets(labels: Array, shifted: bool, ignore_index: int) -> Array:
    """The label that the logits of each step are scored against."""
    if shifted:
        return labels
    return np.pad(labels, ((0, 0), (0, 1)), constant_values=ignore_index)[:, 1:]


def loss(
    logits: ArrayLike,
    labels: ArrayLike,
    total_targets: int | None = None,
    *,
    shifted: bool = False,
    ignore_index: int = -100,
) -> np.float64:
    """Cross-entropy summed over the scored targets, over their count or `total_targets`."""
    logits, labels = np.asarray(logits, np.float64), np.asarray(labels)
    shapes.check_loss(logits, labels)
    targets = step_targets(labels, shifted, ignore_index)
    scored = targets != ignore_index
    if not scored.any():
        return np.float64(0)
    count = scored.sum() if total_targets is None else total_targets
    check_count("total_targets", count, 1)
    if not 0 <= targets[scored].min() <= targets[scored].max() < logits.shape[-1]:
        raise SetupError(f"labels must be ignore_index, or from 0 to {logits.shape[-1] - 1}")
    scores = logits[scored]
    of_target = scores[np.arange(len(scores)), targets[scored]]
    return np.float64(np.sum(np.logaddexp.reduce(scores, axis=-1) - of_target) / count)


def windows(tokens: ArrayLike, width: int) -> list[Array]:
    """Pieces of at most `width` tokens. Each starts on the last token of the one before."""
    tokens = np.asarray(tokens)
    check_axes("tokens", tokens.shape, "T")
    check_count("width", width, 2)
    return [tokens[start : start + width].copy() for start in range(0, len(tokens) - 1, width - 1)]
