"""Attention: what a query takes from the keys that it sees."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from maskspec_spec import shapes
from maskspec_spec.axes import HeadAxes, as_given, as_judged
from maskspec_spec.conventions import NEGATIVE_INFINITY, Fill, Form, check_form, fill_value
from maskspec_spec.floats import Array, Bools
from maskspec_spec.oracle.masks import attention_mask, optional, visible_in


def softmax(scores: Array, visible: Bools) -> Array:
    """Softmax over the visible keys. A query that sees none gives every key weight 0."""
    best = np.max(scores, axis=-1, keepdims=True, where=visible, initial=-np.inf)
    weights = np.exp(scores - best, where=visible, out=np.zeros_like(scores))
    total = weights.sum(axis=-1, keepdims=True)
    return np.asarray(weights / np.where(total == 0, 1, total))


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    window: int | None = None,
    valid: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    *,
    form: Form = "additive",
    fill: Fill = NEGATIVE_INFINITY,
    causal: bool | None = None,
    axes: HeadAxes = "BHLD",
    **sight: Any,
) -> Array:
    """Each query's softmax-weighted mean of the values it sees. Causal unless given `mask`.

    With fewer key heads, each serves a run of neighbouring query heads.
    """
    q, k, v, mask = np.asarray(q), np.asarray(k), np.asarray(v), optional(mask)
    check_form(form, fill)
    shapes.check_attention(q, k, v, mask, optional(valid), optional(segment_ids), axes)
    q, k, v = (as_judged(part, axes) for part in (q, k, v))
    rows, heads, q_len, head_size = q.shape
    if causal is None and mask is not None and sight.get("see") is None:
        sight |= {"causal": False, "diagonal": 0}
    sight = {"causal": causal is not False, "form": "keep", **sight}
    visible = attention_mask(q_len, k.shape[2], window, None, None, valid, segment_ids, **sight)
    bias: Any = 0
    if mask is not None:
        shapes.check_mask_dtype("mask", mask.dtype, form)
        mask = mask[:, None] if mask.ndim == 3 else mask
        if form == "additive":
            hidden = max(fill_value(fill, mask.dtype.name), fill_value("min", mask.dtype.name))
            visible = visible & (mask > hidden * (1 - 2**-7))  # As rounded in bfloat16, too.
            bias = np.where(visible, mask, 0)
        else:
            visible = visible & visible_in(mask, form)
    visible, bias = (np.broadcast_to(x, (rows, heads, q_len, k.shape[2])) for x in (visible, bias))

    output = np.zeros((rows, heads, q_len, v.shape[3]), np.result_type(v, np.float16))
    for head in range(heads):
        key_head = head // (heads // k.shape[1])
        queries = q[:, head].astype(np.float64) / np.sqrt(head_size)
        scores = queries @ k[:, key_head].swapaxes(-1, -2) + bias[:, head]
        output[:, head] = softmax(scores, visible[:, head]) @ v[:, key_head]
    return as_given(output, axes)


def varlen_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens: ArrayLike,
    window: int | None = None,
    **sight: Any,
) -> Array:
    """Attention on each document alone. Document i runs from `cu_seqlens[i]` to the next offset."""
    q, k, v, cu_seqlens = map(np.asarray, (q, k, v, cu_seqlens))
    shapes.check_varlen(q, k, v, cu_seqlens)
    shapes.check_offsets(cu_seqlens.tolist(), len(q))
    output = np.zeros((*q.shape[:2], v.shape[2]), np.result_type(v, np.float16))
    for start, stop in pairwise(cu_seqlens):
        queries, keys, values = (part[None, start:stop] for part in (q, k, v))
        output[start:stop] = attention(queries, keys, values, None, window, axes="BLHD", **sight)[0]
    return output
