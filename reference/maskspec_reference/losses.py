"""The loss, and per-token log-probabilities."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn.functional import cross_entropy, pad

from maskspec_reference.arguments import check_optional_tensors, check_tensors, is_eager
from maskspec_reference.shifts import scored_pairs
from maskspec_spec import shapes
from maskspec_spec.errors import SetupError, check_count

_CPU_PIECE = 2**19
"""So many logits stay in the processor's cache between the passes of a softmax."""
_GPU_PIECE = 2**24


def _name_bad_ids(name: str, scored_ids: Tensor, logits: Tensor) -> None:
    """Called once torch has refused them, so that a right call never waits to read its ids."""
    if is_eager(scored_ids) and scored_ids.is_cpu:
        shapes.check_classes(name, scored_ids.flatten(), logits.shape[-1])


def loss(
    logits: Tensor,
    labels: Tensor,
    total_targets: int | Tensor | None = None,
    loss_mask: Tensor | None = None,
    *,
    shifted: bool = False,
    ignore_index: int = -100,
) -> Tensor:
    """Cross-entropy summed over the scored targets, over their count or `total_targets`.

    A label is scored unless it is `ignore_index`, or `loss_mask` is False beside it. With no
    targets the loss is 0. Half-precision logits are scored in float32.
    """
    check_tensors(logits=logits, labels=labels)
    check_optional_tensors(loss_mask=loss_mask)
    shapes.check_loss(logits, "labels", labels, loss_mask)
    shapes.check_label_convention(shifted, ignore_index)
    labels = labels.long() if loss_mask is None else labels.long().where(loss_mask, ignore_index)
    # Moving the labels spares a copy of the logits.
    targets = labels if shifted else pad(labels, (0, 1), value=ignore_index)[:, 1:]
    scored = targets != ignore_index
    scores = logits.flatten(0, 1).to(_wide(logits))
    try:
        summed = cross_entropy(
            scores, targets.flatten(), ignore_index=ignore_index, reduction="sum"
        )
    except IndexError:
        _name_bad_ids("labels", targets[scored], logits)
        raise
    if total_targets is None:
        return summed / scored.sum().clamp(min=1)
    if not isinstance(total_targets, Tensor):
        check_count("total_targets", total_targets, int(not total_targets and scored.any()))
        return summed / max(total_targets, 1)
    if total_targets.numel() != 1:
        raise SetupError(f"total_targets must be one number, not {tuple(total_targets.shape)}")
    if is_eager(total_targets) and not (count := total_targets.item()) >= 1:
        check_count("total_targets", int(count) if count == 0 else count, int(scored.any()))
    return summed / total_targets.reshape(()).clamp(min=1)


def token_logprobs(
    logits: Tensor,
    tokens: Tensor,
    valid: Tensor | None = None,
    loss_mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
) -> Tensor:
    """The log-probability of `tokens[:, t + 1]` under `logits[:, t]`, as (B, T-1).

    It is 0 where the pair has a pad or a document edge, or `loss_mask` is False at its token.
    Half-precision logits are scored in float32. In eager mode the softmax is taken piece by piece,
    so nothing as large as the logits is made but their gradient.
    """
    check_tensors(logits=logits, tokens=tokens)
    check_optional_tensors(valid=valid, loss_mask=loss_mask, segment_ids=segment_ids)
    shapes.check_loss(logits, "tokens", tokens, loss_mask)
    shapes.check_layout(tokens.shape, valid, segment_ids)
    targets, scored = tokens[:, 1:].long(), None
    if not (valid is None and segment_ids is None and loss_mask is None):
        real = torch.ones_like(tokens, dtype=torch.bool) if valid is None else valid
        scored = scored_pairs(real, segment_ids, loss_mask)
        targets = targets * scored  # A pad's id need not be a class.
    is_large = is_eager(logits) and logits.numel() > _piece_size(logits)
    try:
        if is_large and unpack_dual(logits).tangent is None:
            picked: Tensor = _InPieces.apply(logits, targets)  # type: ignore[no-untyped-call]
        else:
            picked = _picked(logits[:, :-1], targets)
    except RuntimeError:
        _name_bad_ids("tokens", targets, logits)
        raise
    return picked if scored is None else picked.where(scored, 0)


def _wide(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _picked(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=_wide(logits)).gather(-1, targets[..., None]).squeeze(-1)


def _piece_size(logits: Tensor) -> int:
    return _CPU_PIECE * torch.get_num_threads() if logits.is_cpu else _GPU_PIECE


def _pieces(logits: Tensor) -> Iterator[tuple[slice, slice]]:
    """The rows and steps of each piece. The last step predicts nothing."""
    rows, steps = logits.shape[0], logits.shape[1] - 1
    width = max(_piece_size(logits) // logits.shape[2], 1)
    height = max(width // max(steps, 1), 1)
    for row, step in product(range(0, rows, height), range(0, steps, width)):
        yield slice(row, row + height), slice(step, min(step + width, steps))


class _InPieces(torch.autograd.Function):
    """`_picked`, keeping only the logits themselves for the backward pass."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        picked = logits.new_empty(targets.shape, dtype=_wide(logits))
        for piece in _pieces(logits):
            picked[piece] = _picked(logits[piece], targets[piece])
        return picked

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        logits, targets = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        gradient[:, -1] = 0
        for piece in _pieces(logits):
            weight = weights[piece][..., None]
            spread = logits[piece].softmax(-1, dtype=weights.dtype) * -weight
            gradient[piece] = spread.scatter_add_(-1, targets[piece][..., None], weight)
        return gradient, None
