"""Attention, on torch's fused kernels."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from maskspec_reference.masks import attention_mask, convert_mask
from maskspec_spec import shapes
from maskspec_spec.conventions import (
    NEGATIVE_INFINITY,
    Align,
    Fill,
    Form,
    check_form,
    check_sight,
    fill_value,
    first_query,
)

# Before torch 2.5 a query with no key gives NaN, and on an accelerator it depends on the kernel.
_CPU_ZEROES_EMPTY_ROWS = torch.__version__ >= "2.5"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    window: int | None = None,
    valid: Tensor | None = None,
    segment_ids: Tensor | None = None,
    *,
    form: Form = "additive",
    fill: Fill = NEGATIVE_INFINITY,
    causal: bool | None = None,
    diagonal: int = 0,
    align: Align = "bottom_right",
    window_counts_self: bool = True,
) -> Tensor:
    """Scaled dot-product attention on (B, H, L, D). A query with no key gives 0.

    It is causal unless given `mask`; `causal=True` applies both. An additive `mask` is a bias,
    which hides a key where it is at or below `fill`, or is the dtype's lowest value.
    """
    check_form(form, fill)
    shapes.check_attention(q, k, v, mask, valid, segment_ids)
    if causal is None:
        causal, diagonal = (True, diagonal) if mask is None else (False, 0)
    check_sight(causal, diagonal, align, window)
    q_len, kv_len = q.shape[2], k.shape[2]
    first = first_query(q_len, kv_len, align) + diagonal
    by_position = window is None and valid is None and segment_ids is None
    sees_all = not causal or first >= kv_len - 1
    if mask is None and by_position and (sees_all or first == 0):
        return scaled_dot_product_attention(q, k, v, is_causal=not sees_all)

    # The bias takes q's dtype: the CPU kernel misreads a float32 mask beside float64 queries.
    bias = None if mask is None else _bias(mask, form, fill, q.dtype)
    if bias is None or not (by_position and sees_all):
        rules = attention_mask(
            q_len,
            kv_len,
            window,
            valid=valid,
            segment_ids=segment_ids,
            dtype=q.dtype,
            device=q.device,
            causal=causal,
            diagonal=diagonal,
            align=align,
            window_counts_self=window_counts_self,
        )
        bias = rules if bias is None else rules + bias
    if q.is_cpu and _CPU_ZEROES_EMPTY_ROWS:
        return scaled_dot_product_attention(q, k, v, bias)
    empty = bias.isneginf().all(-1, keepdim=True)
    return scaled_dot_product_attention(q, k, v, bias.masked_fill(empty, 0)).masked_fill(empty, 0)


def _bias(mask: Tensor, form: Form, fill: Fill, dtype: torch.dtype) -> Tensor:
    mask = mask[:, None] if mask.ndim == 3 else mask
    if form != "additive":
        return convert_mask(mask, form, "additive", dtype=dtype)
    shapes.check_mask_dtype("mask", mask.dtype, form)
    name = str(mask.dtype).removeprefix("torch.")
    hiding = max(fill_value(fill, name), fill_value("min", name))
    return mask.masked_fill(mask <= hiding, NEGATIVE_INFINITY).to(dtype)
