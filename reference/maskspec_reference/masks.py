"""Dense masks: making, converting, combining and applying them."""

from typing import Any

import torch
from torch import Tensor

from maskspec_reference.arguments import check_device, check_optional_tensors, check_tensors
from maskspec_reference.dense import band_mask, range_mask, where_true
from maskspec_reference.ranges import Device, Sight, position_ids
from maskspec_spec import shapes
from maskspec_spec.conventions import (
    DIAGONALS,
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
from maskspec_spec.errors import SetupError, check_choice, check_count, check_dense, check_shape


def _spelling(
    form: Form, fill: Fill, dtype: torch.dtype | None
) -> tuple[float, float, torch.dtype]:
    """What a form writes for a visible key, what for a hidden one, and in which dtype."""
    check_form(form, fill)
    if not (dtype is None or isinstance(dtype, torch.dtype)):
        raise SetupError(f"dtype must be a torch dtype, such as torch.float32, not {dtype!r}")
    if form != "additive":
        return form == "keep", form == "block", dtype or torch.bool
    if dtype is None and fill == NEGATIVE_INFINITY:  # The usual call is spared the checks.
        return 0, NEGATIVE_INFINITY, torch.float32
    dtype = dtype or torch.float32
    return 0, fill_value(fill, str(dtype).removeprefix("torch.")), dtype


def causal_mask(
    size: int,
    dtype: torch.dtype | None = None,
    device: Device = None,
    *,
    form: Form = "additive",
    fill: Fill = NEGATIVE_INFINITY,
    diagonal: int = 0,
) -> Tensor:
    """A (size, size) mask in which a query sees the keys up to its own position.

    The dtype is float32 for an additive mask and bool for the other forms, unless given.
    """
    check_count("size", size)
    check_device(device)
    check_choice("diagonal", diagonal, DIAGONALS)
    check_dense(1, size, size)
    return band_mask(size, size, -size, diagonal + 1, *_spelling(form, fill, dtype), device)


def attention_mask(
    q_len: int,
    kv_len: int,
    window: int | None = None,
    chunk: int | None = None,
    prefix_len: int | None = None,
    valid: Tensor | None = None,
    segment_ids: Tensor | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    *,
    form: Form = "additive",
    fill: Fill = NEGATIVE_INFINITY,
    causal: bool = True,
    diagonal: int = 0,
    align: Align = "bottom_right",
    window_counts_self: bool = True,
    see: SightRule | None = None,
) -> Tensor:
    """A mask in which a key is visible if every rule given allows it.

    The shape is (q_len, kv_len), or (B, 1, q_len, kv_len) with `valid` or `segment_ids`. The
    device is theirs, unless given. `see(query, key)` gets tensors, and replaces the causal rule.
    """
    check_optional_tensors(valid=valid, segment_ids=segment_ids)
    if see is not None:
        check_sight(causal, diagonal, align, window, chunk, prefix_len, see)
        limits = window, chunk, None, valid, segment_ids, None, device
        two_way: dict[str, Any] = {"align": align, "window_counts_self": window_counts_self}
        near = attention_mask(q_len, kv_len, *limits, form="keep", causal=False, **two_way)
        key = torch.arange(kv_len, device=near.device)[None]
        query = torch.arange(q_len, device=near.device)[:, None] + first_query(q_len, kv_len, align)
        allowed = torch.as_tensor(rule_applied(see, query, key), device=near.device)
        if prefix_len:
            real = near.new_ones(len(near) if near.ndim == 4 else 1, kv_len)
            valid, segment_ids, _ = on_one_device(valid, segment_ids, near.device)
            in_prefix = position_ids(real if valid is None else valid, segment_ids) < prefix_len
            allowed = allowed | (in_prefix[:, None, None] if near.ndim == 4 else in_prefix)
        return convert_mask(near & allowed, "keep", form, fill=fill, dtype=dtype)
    sight = Sight(
        q_len, kv_len, window, chunk, prefix_len, causal, diagonal, align, window_counts_self
    )
    _, band = sight.bands()
    rows = shapes.batch_rows(kv_len, valid, segment_ids)
    check_dense(rows or 1, q_len, kv_len)
    shown, hidden, dtype = _spelling(form, fill, dtype)
    valid, segment_ids, device = on_one_device(valid, segment_ids, device)
    if sight.is_band(segment_ids):
        return band_mask(q_len, kv_len, *band, shown, hidden, dtype, device, valid)
    start, stop = sight.ranges(valid, segment_ids, device)
    flags = range_mask(start, stop, valid, kv_len, visible=form == "keep")
    mask = flags if dtype == torch.bool else where_true(flags, shown or hidden, dtype)
    return mask[0, 0].clone() if rows is None else mask


def on_one_device(
    valid: Tensor | None, segment_ids: Tensor | None, device: Device
) -> tuple[Tensor | None, Tensor | None, Device]:
    check_device(device)
    given = segment_ids if valid is None else valid
    if device is None and given is not None:
        device = given.device
    return (
        None if valid is None else valid.to(device),
        None if segment_ids is None else segment_ids.to(device),
        device,
    )


def convert_mask(
    mask: Tensor,
    source: Form,
    target: Form,
    *,
    fill: Fill = NEGATIVE_INFINITY,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The same mask in another form. In an additive mask, any negative value hides."""
    check_tensors(mask=mask)
    check_form(source)
    shapes.check_mask_dtype("mask", mask.dtype, source)
    shown, hidden, dtype = _spelling(target, fill, dtype)
    is_hidden = mask < 0 if source == "additive" else mask != 0
    if source == "keep":
        is_hidden = ~is_hidden
    return where_true(~is_hidden if shown else is_hidden, shown or hidden, dtype)


def combine_masks(a: Tensor, b: Tensor, *, form: Form = "additive") -> Tensor:
    """Visible where both are. A minimum, since the sum of two finite fills can overflow."""
    check_tensors(a=a, b=b)
    check_form(form)
    shapes.check_mask_dtype("a", a.dtype, form)
    shapes.check_mask_dtype("b", b.dtype, form)
    shapes.check_broadcast(a.shape, b.shape)
    return torch.maximum(a, b) if form == "block" else torch.minimum(a, b)


def apply_mask(values: Tensor, keep: Tensor) -> Tensor:
    """Values where kept, else 0."""
    check_tensors(values=values, keep=keep)
    check_shape("keep", keep.shape, values.shape)
    shapes.check_flags("keep", keep)
    if values.is_floating_point() or values.is_complex():
        return torch.where(keep, values, 0)  # A product would leave NaN under the mask.
    return values * keep
