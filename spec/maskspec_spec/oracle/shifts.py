"""Which token predicts which."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from maskspec_spec import shapes
from maskspec_spec.conventions import check_never_scored
from maskspec_spec.errors import SetupError, check_axes, check_count
from maskspec_spec.floats import Array, Bools
from maskspec_spec.oracle.masks import apply_mask, optional


def scored_pairs(
    valid: Bools, segment_ids: Array | None = None, loss_mask: Bools | None = None
) -> Bools:
    """A pair of neighbours is scored if both are real and in one document.

    With `loss_mask`, its second token must also be one to predict.
    """
    scored = valid[:, :-1] & valid[:, 1:]
    if segment_ids is not None:
        scored &= segment_ids[:, :-1] == segment_ids[:, 1:]
    if loss_mask is not None:
        scored &= loss_mask[:, 1:]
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
    shapes.check_pad_value(pad_value)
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
    loss_mask: ArrayLike | None = None,
    prompt_len: ArrayLike | None = None,
    *,
    shifted: bool = False,
    ignore_index: int = -100,
    never_scored: Sequence[int] = (),
) -> Array:
    """Each scored target, and `ignore_index` elsewhere. Only `valid` says what is a pad.

    A token is a target only where `loss_mask` is True, and after its row's first `prompt_len`.
    No id in `never_scored` is one.
    """
    _, targets, scored = shift(tokens, valid=valid, segment_ids=segment_ids)
    loss_mask, prompt_len = optional(loss_mask), optional(prompt_len)
    shapes.check_loss_mask(np.shape(tokens), loss_mask)
    shapes.check_prompt_len(len(scored), prompt_len)
    check_never_scored(never_scored)
    scored &= ~np.isin(targets, never_scored)
    if loss_mask is not None:
        scored &= loss_mask[:, 1:]
    if prompt_len is not None:
        if (prompt_len < 0).any():
            raise SetupError(f"prompt_len must be at least 0, not {prompt_len.min()}")
        scored &= np.cumsum(valid, axis=1)[:, 1:] > prompt_len[:, None]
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


def windows(tokens: ArrayLike, width: int) -> list[Array]:
    """Pieces of at most `width` tokens. Each starts on the last token of the one before."""
    tokens = np.asarray(tokens)
    check_axes("tokens", tokens.shape, "T")
    check_count("width", width, 2)
    return [tokens[start : start + width].copy() for start in range(0, len(tokens) - 1, width - 1)]
