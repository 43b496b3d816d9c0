"""Inputs, targets, labels and the loss."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from maskspec_reference.masks import apply_mask
from maskspec_spec import shapes
from maskspec_spec.errors import SetupError, check_axes, check_count


def _check_holds(ids: Tensor, name: str, value: float) -> None:
    """torch would wrap the value round: in uint8, -1 is the real token 255."""
    if not ids.is_floating_point():
        bounds = torch.iinfo(torch.uint8 if ids.dtype == torch.bool else ids.dtype)
        if not bounds.min <= value <= bounds.max:
            raise SetupError(f"{name}={value} does not fit in {ids.dtype}: use a wider dtype")


def _real(tokens: Tensor, pad_value: float | None) -> Tensor:
    if pad_value is None:
        return torch.ones_like(tokens, dtype=torch.bool)
    _check_holds(tokens, "pad_value", pad_value)
    return ~tokens.isnan() if pad_value != pad_value else tokens != pad_value


def _scored(valid: Tensor, segment_ids: Tensor | None) -> Tensor:
    scored = valid[:, :-1] & valid[:, 1:]
    return scored if segment_ids is None else scored & (segment_ids[:, :-1] == segment_ids[:, 1:])


def shift(
    tokens: Tensor,
    pad_value: float | None = 0,
    valid: Tensor | None = None,
    segment_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets and the mask of scored pairs, each (B, T-1), with 0 where none is scored.

    `valid` says which tokens are real. Without it, pads are those equal to `pad_value`, which may
    be NaN, or None for no pads.
    """
    check_axes("tokens", tokens.shape, "B, T")
    shapes.check_layout(tokens.shape, valid, segment_ids)
    scored = _scored(_real(tokens, pad_value) if valid is None else valid, segment_ids)
    return apply_mask(tokens[:, :-1], scored), apply_mask(tokens[:, 1:], scored), scored


def collate(batch: Sequence[Sequence[Any]]) -> tuple[Tensor, ...]:
    """All inputs, all targets and the mask for rows of aligned streams, padded on the right.

    A stream is a 1-D NumPy array, list or tensor. It keeps its dtype, and a tensor its device.
    """
    pairs = [length - 1 for length in shapes.row_lengths(batch)]
    scored = np.arange(max(0, *pairs), dtype=np.int32) < np.array(pairs, np.int32)[:, None]
    inputs, targets = [], []
    for stream in zip(*batch, strict=True):
        first, second = _zeros_for(stream, scored.shape)
        # Each token is copied straight to its two places. Nothing is padded, cut or masked.
        for row_inputs, row_targets, row, count in zip(first, second, stream, pairs, strict=True):
            if count > 0:
                row_inputs[:count], row_targets[:count] = row[:count], row[1:]
        inputs.append(torch.as_tensor(first))
        targets.append(torch.as_tensor(second))
    return (*inputs, *targets, torch.from_numpy(scored).to(inputs[0].device))


def _zeros_for(stream: Sequence[Any], shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Two arrays of the stream's kind, in a dtype that holds every row."""
    rows: Any = stream if isinstance(stream[0], Tensor) else list(map(np.asarray, stream))
    check_axes("each stream in batch", rows[0].shape, "T")
    dtypes = {row.dtype for row in rows if len(row)} or {rows[0].dtype}  # [] has none of its own.
    if isinstance(rows[0], Tensor):
        zeros: Any = partial(rows[0].new_zeros, dtype=reduce(torch.promote_types, dtypes))
    else:
        zeros = partial(np.zeros, dtype=np.result_type(*dtypes))
    return zeros(shape), zeros(shape)


def labels(
    tokens: Tensor,
    valid: Tensor,
    pad_value: int | None = None,
    segment_ids: Tensor | None = None,
    *,
    shifted: bool = False,
    ignore_index: int = -100,
) -> Tensor:
    """Each scored target, and `ignore_index` elsewhere, as (B, T).

    Only `valid` says what is a pad: `pad_value` is not read, since EOS often shares its id.
    """
    check_axes("tokens", tokens.shape, "B, T")
    shapes.check_layout(tokens.shape, valid, segment_ids)
    _check_holds(tokens, "ignore_index", ignore_index)
    if not tokens.shape[1]:
        return tokens.clone()
    scored = pad(_scored(valid, segment_ids), (0, 1) if shifted else (1, 0))
    return torch.where(scored, tokens.roll(-1, 1) if shifted else tokens, ignore_index)


def shift_right(
    labels: Tensor, start_id: int, pad_value: int, *, ignore_index: int = -100
) -> Tensor:
    """Decoder inputs: the start id, then each label but the last, with pads for ignored ones."""
    check_axes("labels", labels.shape, "B, T")
    shapes.check_ids(start_id=start_id, pad_value=pad_value)
    _check_holds(labels, "start_id", start_id)
    _check_holds(labels, "pad_value", pad_value)
    _check_holds(labels, "ignore_index", ignore_index)
    inputs = labels.roll(1, 1)
    inputs.masked_fill_(inputs == ignore_index, pad_value)
    inputs[:, :1] = start_id
    return inputs


def loss(
    logits: Tensor,
    labels: Tensor,
    total_targets: int | Tensor | None = None,
    *,
    shifted: bool = False,
    ignore_index: int = -100,
) -> Tensor:
    """Cross-entropy summed over the scored targets, over their count or `total_targets`.

    With no targets it is 0. Half-precision logits are scored in float32.
    """
    shapes.check_loss(logits, labels)
    # Moving the labels spares a copy of the logits.
    targets = labels if shifted else pad(labels, (0, 1), value=ignore_index)[:, 1:]
    scores = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    summed = cross_entropy(
        scores, targets.flatten().long(), ignore_index=ignore_index, reduction="sum"
    )
    if total_targets is None:
        total_targets = (targets != ignore_index).sum()
    if isinstance(total_targets, Tensor):
        return summed / total_targets.clamp(min=1)
    check_count(
        "total_targets", total_targets, int(not total_targets and (targets != ignore_index).any())
    )
    return summed / max(total_targets, 1)


def windows(tokens: Tensor, width: int) -> list[Tensor]:
    """Pieces of at most `width` tokens. Each starts on the last token of the one before."""
    check_axes("tokens", tokens.shape, "T")
    check_count("width", width, 2)
    whole = max(len(tokens) - 1, 0) // (width - 1)
    rest = tokens[whole * (width - 1) :]
    pieces = list(torch.ops.aten.unbind_copy(tokens.unfold(0, width, width - 1))) if whole else []
    return [*pieces, rest.clone()] if len(rest) > 1 else pieces
