"""How well logits predict their targets."""

import numpy as np
from numpy.typing import ArrayLike

from maskspec_spec import shapes
from maskspec_spec.errors import check_count
from maskspec_spec.floats import Array, Bools
from maskspec_spec.oracle.masks import optional
from maskspec_spec.oracle.shifts import scored_pairs


def step_targets(
    labels: Array, shifted: bool, ignore_index: int, loss_mask: Bools | None = None
) -> Array:
    """The label that the logits of each step are scored against."""
    if loss_mask is not None:
        labels = np.where(loss_mask, labels.astype(np.int64), ignore_index)
    if shifted:
        return labels
    return np.pad(labels, ((0, 0), (0, 1)), constant_values=ignore_index)[:, 1:]


def _log_probabilities(logits: Array, targets: Array) -> Array:
    """Of (N,) targets under (N, V) logits."""
    scores = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True, initial=-np.inf)
    return np.asarray(scores[np.arange(len(scores)), targets] - np.log(np.exp(scores).sum(axis=-1)))


def loss(
    logits: ArrayLike,
    labels: ArrayLike,
    total_targets: int | None = None,
    loss_mask: ArrayLike | None = None,
    *,
    shifted: bool = False,
    ignore_index: int = -100,
) -> np.float64:
    """Cross-entropy summed over the scored targets, over their count or `total_targets`.

    A label is scored unless it is `ignore_index`, or `loss_mask` is False beside it.
    """
    logits, labels, loss_mask = np.asarray(logits, float), np.asarray(labels), optional(loss_mask)
    shapes.check_loss(logits, "labels", labels, loss_mask)
    targets = step_targets(labels, shifted, ignore_index, loss_mask)
    scored = targets != ignore_index
    count = scored.sum() if total_targets is None else total_targets
    check_count("total_targets", count, int(scored.any()))
    shapes.check_classes("labels", targets[scored], logits.shape[-1])
    return np.float64(np.sum(-_log_probabilities(logits[scored], targets[scored])) / max(count, 1))


def token_logprobs(
    logits: ArrayLike,
    tokens: ArrayLike,
    valid: ArrayLike | None = None,
    loss_mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> Array:
    """Column t is the log-probability of token t + 1 under logits t, or 0 if it is not scored."""
    logits, tokens = np.asarray(logits, float), np.asarray(tokens)
    valid, loss_mask, segment_ids = optional(valid), optional(loss_mask), optional(segment_ids)
    shapes.check_loss(logits, "tokens", tokens, loss_mask)
    shapes.check_layout(tokens.shape, valid, segment_ids)
    real = np.ones(tokens.shape, bool) if valid is None else valid
    scored = scored_pairs(real, segment_ids, loss_mask)
    targets = tokens[:, 1:][scored]
    shapes.check_classes("tokens", targets, logits.shape[-1])
    result = np.zeros(scored.shape)
    result[scored] = _log_probabilities(logits[:, :-1][scored], targets)
    return result
