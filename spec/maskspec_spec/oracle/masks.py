"""Who sees whom."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from maskspec_spec import shapes
from maskspec_spec.conventions import (
    NEGATIVE_INFINITY,
    Align,
    Fill,
    Form,
    SightRule,
    check_form,
    check_sight,
    fill_value,
    first_query,
    rule_applied,
)
from maskspec_spec.errors import check_axes, check_count, check_dense, check_shape
from maskspec_spec.floats import Array, Bools


def optional(values: ArrayLike | None) -> Array | None:
    return None if values is None else np.asarray(values)


def in_form(visible: Bools, form: Form, fill: Fill, dtype: DTypeLike | None = None) -> Array:
    """Write down who is visible."""
    check_form(form, fill)
    if form == "additive":
        kind = np.dtype(dtype or np.float32)
        return np.where(visible, np.array(0, kind), np.array(fill_value(fill, kind.name), kind))
    return (visible if form == "keep" else ~visible).astype(dtype or bool)


def visible_in(mask: Array, form: Form) -> Bools:
    """Read who is visible."""
    if form == "additive":
        return ~(mask < 0)
    return np.asarray(mask != 0 if form == "keep" else mask == 0)


def causal_mask(
    size: int,
    dtype: DTypeLike | None = None,
    *,
    form: Form = "additive",
    fill: Fill = NEGATIVE_INFINITY,
    diagonal: int = 0,
) -> Array:
    """A query sees the keys up to its own position."""
    check_count("size", size)
    check_sight(True, diagonal, "square")
    check_dense(1, size, size)
    query, key = np.ogrid[:size, :size]
    return in_form(key <= query + diagonal, form, fill, dtype)


def apply_mask(values: ArrayLike, keep: ArrayLike) -> Array:
    """Values where kept, else 0."""
    values, keep = np.asarray(values), np.asarray(keep)
    check_shape("keep", keep.shape, values.shape)
    shapes.check_flags("keep", keep)
    return np.where(keep, values, np.zeros_like(values))


def combine_masks(a: ArrayLike, b: ArrayLike, *, form: Form = "additive") -> Array:
    """Visible where both are: wherever `a` shows a key, `b` decides."""
    a, b = np.asarray(a), np.asarray(b)
    check_form(form)
    for name, mask in {"a": a, "b": b}.items():
        if form == "additive" or not np.isin(mask, (0, 1)).all():  # 1.0 and 0.0 fit keep and block.
            shapes.check_mask_dtype(name, mask.dtype, form)
    shapes.check_broadcast(a.shape, b.shape)
    return np.where(visible_in(a, form), b, a)


def documents(segment_ids: Array) -> Array:
    """Number each row's documents. A document is a run of equal ids."""
    return np.cumsum(np.diff(segment_ids, prepend=segment_ids[:, :1]) != 0, axis=1)


def position_ids(valid: ArrayLike, segment_ids: ArrayLike | None = None) -> Array:
    """The count of earlier real tokens in the same document."""
    valid, segment_ids = np.asarray(valid), optional(segment_ids)
    check_axes("valid", valid.shape, "B, T")
    shapes.check_layout(valid.shape, valid, segment_ids)
    positions = np.zeros(valid.shape, np.int64)
    document = np.zeros_like(positions) if segment_ids is None else documents(segment_ids)
    for row in range(len(valid)):
        for number in np.unique(document[row]):
            inside = document[row] == number
            real = valid[row, inside]
            positions[row, inside] = np.cumsum(real) - real
    return positions


def sight_rules(
    q_len: int,
    kv_len: int,
    window: int | None = None,
    chunk: int | None = None,
    prefix_len: int | None = None,
    valid: Array | None = None,
    segment_ids: Array | None = None,
    *,
    causal: bool = True,
    diagonal: int = 0,
    align: Align = "bottom_right",
    window_counts_self: bool = True,
    see: SightRule | None = None,
) -> dict[str, Bools]:
    """What each rule in force lets a query see, as arrays that broadcast to (B, q_len, kv_len)."""
    check_sight(causal, diagonal, align, window, chunk, prefix_len, see)
    first = first_query(q_len, kv_len, align)
    rows = shapes.batch_rows(kv_len, valid, segment_ids)
    check_dense(rows or 1, q_len, kv_len)
    query, key = np.ogrid[first : first + q_len, :kv_len]
    real = np.ones((1 if rows is None else rows, kv_len), bool) if valid is None else valid
    position = position_ids(real, segment_ids)

    def same(group: Array) -> Bools:
        """A query that lies outside the keys is in no group."""
        with_outside = np.pad(group, ((0, 0), (1, 1)), constant_values=-1)
        return np.asarray(with_outside[:, query.clip(-1, kv_len) + 1] == group[:, None, :])

    rules = {}
    if causal:
        rules["causal"] = key <= query + diagonal
        if see is not None:
            allowed = np.asarray(rule_applied(see, query, key))
            rules["causal"] = np.broadcast_to(allowed, (q_len, kv_len))
        if prefix_len:
            rules["causal"] = rules["causal"] | (position < prefix_len)[:, None, :]
    if window is not None:
        reach = window - 1 if window_counts_self else window
        rules["window"] = (query - reach <= key) & (key <= query + reach)
    if chunk is not None:
        rules["chunk"] = same(position // chunk)
    if valid is not None:
        rules["valid"] = valid[:, None, :]
    if segment_ids is not None:
        rules["segment_ids"] = same(documents(segment_ids))
    return rules


def attention_mask(
    q_len: int,
    kv_len: int,
    window: int | None = None,
    chunk: int | None = None,
    prefix_len: int | None = None,
    valid: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    *,
    form: Form = "additive",
    fill: Fill = NEGATIVE_INFINITY,
    **sight: Any,
) -> Array:
    """A key is visible if every rule allows it. `sight` holds the conventions of `sight_rules`.

    The shape is (q_len, kv_len), or (B, 1, q_len, kv_len) with `valid` or `segment_ids`.
    """
    valid, segment_ids = optional(valid), optional(segment_ids)
    rules = sight_rules(q_len, kv_len, window, chunk, prefix_len, valid, segment_ids, **sight)
    visible = reduce(np.logical_and, rules.values(), np.ones((1, q_len, kv_len), bool))
    batched = valid is not None or segment_ids is not None
    return in_form(visible[:, None] if batched else visible[0], form, fill, dtype)
