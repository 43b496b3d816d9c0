"""Inputs, targets and labels."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from maskspec_reference.arguments import check_optional_tensors, check_tensors, is_eager
from maskspec_reference.masks import apply_mask
from maskspec_spec import shapes
from maskspec_spec.conventions import check_never_scored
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
    shapes.check_pad_value(pad_value)
    _check_holds(tokens, "pad_value", pad_value)
    return ~tokens.isnan() if pad_value != pad_value else tokens != pad_value


def scored_pairs(
    valid: Tensor, segment_ids: Tensor | None, loss_mask: Tensor | None = None
) -> Tensor:
    scored = valid[:, :-1] & (valid if loss_mask is None else valid & loss_mask)[:, 1:]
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
    check_tensors(tokens=tokens)
    check_optional_tensors(valid=valid, segment_ids=segment_ids)
    check_axes("tokens", tokens.shape, "B, T")
    shapes.check_layout(tokens.shape, valid, segment_ids)
    scored = scored_pairs(_real(tokens, pad_value) if valid is None else valid, segment_ids)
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
    kinds = {isinstance(row, Tensor) for row in stream}
    if len(kinds) > 1:
        raise SetupError("a stream of batch must be tensors in every row, or in none")
    try:
        rows: Any = stream if True in kinds else list(map(np.asarray, stream))
    except ValueError as error:
        raise SetupError(f"each stream in batch must be numbers of shape (T): {error}") from None
    for row in rows:
        if row.ndim != 1 or (isinstance(row, np.ndarray) and row.dtype.kind not in "biuf"):
            found = f"{row.dtype} of shape {tuple(row.shape)}"
            raise SetupError(f"each stream in batch must be numbers of shape (T), not {found}")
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
    loss_mask: Tensor | None = None,
    prompt_len: Tensor | None = None,
    *,
    shifted: bool = False,
    ignore_index: int = -100,
    never_scored: Sequence[int] = (),
) -> Tensor:
    """Each scored target, and `ignore_index` elsewhere, as (B, T).

    Only `valid` says what is a pad: `pad_value` is not read, since EOS often shares its id. A token
    is a target only where `loss_mask` is True, and after its row's first `prompt_len` real tokens.
    No id in `never_scored` is one.
    """
    check_tensors(tokens=tokens, valid=valid)
    check_optional_tensors(segment_ids=segment_ids, loss_mask=loss_mask, prompt_len=prompt_len)
    check_axes("tokens", tokens.shape, "B, T")
    shapes.check_layout(tokens.shape, valid, segment_ids)
    shapes.check_loss_mask(tokens.shape, loss_mask)
    shapes.check_pad_value(pad_value)
    shapes.check_label_convention(shifted, ignore_index)
    check_never_scored(never_scored)
    shapes.check_prompt_len(tokens.shape[0], prompt_len)
    _check_holds(tokens, "ignore_index", ignore_index)
    if not tokens.shape[1]:
        return tokens.clone()
    scored = scored_pairs(valid, segment_ids, loss_mask)
    if prompt_len is not None:
        if is_eager(prompt_len) and prompt_len.is_cpu and min(prompt_len.tolist(), default=0) < 0:
            raise SetupError(f"prompt_len must be at least 0, not {int(prompt_len.min())}")
        scored = scored & (valid.cumsum(1)[:, 1:] > prompt_len[:, None])
    for unscored in never_scored:
        _check_holds(tokens, "never_scored", unscored)
        scored = scored & (tokens[:, 1:] != unscored)
    scored = pad(scored, (0, 1) if shifted else (1, 0))
    return torch.where(scored, tokens.roll(-1, 1) if shifted else tokens, ignore_index)


def shift_right(
    labels: Tensor, start_id: int, pad_value: int, *, ignore_index: int = -100
) -> Tensor:
    """Decoder inputs: the start id, then each label but the last, with pads for ignored ones."""
    check_tensors(labels=labels)
    check_axes("labels", labels.shape, "B, T")
    shapes.check_ids(start_id=start_id, pad_value=pad_value, ignore_index=ignore_index)
    _check_holds(labels, "start_id", start_id)
    _check_holds(labels, "pad_value", pad_value)
    _check_holds(labels, "ignore_index", ignore_index)
    inputs = labels.roll(1, 1)
    inputs.masked_fill_(inputs == ignore_index, pad_value)
    inputs[:, :1] = start_id
    return inputs


def windows(tokens: Tensor, width: int) -> list[Tensor]:
    """Pieces of at most `width` tokens. Each starts on the last token of the one before."""
    check_tensors(tokens=tokens)
    check_axes("tokens", tokens.shape, "T")
    check_count("width", width, 2)
    tokens = tokens.view(len(tokens))  # A traced call then refuses another length.
    whole = max(len(tokens) - 1, 0) // (width - 1)
    rest = tokens[whole * (width - 1) :]
    pieces = list(torch.ops.aten.unbind_copy(tokens.unfold(0, width, width - 1))) if whole else []
    return [*pieces, rest.clone()] if len(rest) > 1 else pieces
