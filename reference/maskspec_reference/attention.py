"""Attention, on torch's fused kernels."""

from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from maskspec_reference.arguments import check_optional_tensors, check_tensors, is_eager, is_traced
from maskspec_reference.masks import attention_mask, convert_mask
from maskspec_spec import shapes
from maskspec_spec.axes import HeadAxes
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
)
from maskspec_spec.errors import SetupError

# Before torch 2.5 a query with no key gives NaN, and on an accelerator it depends on the kernel.
_CPU_ZEROES_EMPTY_ROWS = torch.__version__ >= "2.5"
_GROUPS_HEADS = torch.__version__ >= "2.5"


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
    see: SightRule | None = None,
    axes: HeadAxes = "BHLD",
) -> Tensor:
    """Scaled dot-product attention on (B, H, L, D). A query with no key gives 0.

    It is causal unless given `mask`; `causal=True` or `see` applies both. An additive `mask` is a
    bias, which hides a key where it is at or below `fill`, or is the dtype's lowest value. With
    fewer key heads, each serves a run of neighbouring query heads.
    """
    _check_qkv(q, k, v)
    check_optional_tensors(mask=mask, valid=valid, segment_ids=segment_ids)
    check_form(form, fill)
    shapes.check_attention(q, k, v, mask, valid, segment_ids, axes)
    if causal is None:
        causal, diagonal = (True, diagonal) if mask is None or see else (False, 0)
    check_sight(causal, diagonal, align, window, see=see)
    attend = partial(_fused, q, k, v, axes)
    q_len, kv_len = (part.shape[axes.index("L")] for part in (q, k))
    first = first_query(q_len, kv_len, align) + diagonal
    # A tracer would keep the path that its example's lengths take.
    by_position = window is None and valid is None and segment_ids is None and see is None
    by_position = by_position and not is_traced()
    sees_all = not causal or first >= kv_len - 1
    if mask is None and by_position and (sees_all or first == 0):
        return attend(is_causal=not sees_all)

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
            see=see,
        )
        bias = rules if bias is None else rules + bias
    if q.is_cpu and _CPU_ZEROES_EMPTY_ROWS:
        return attend(bias)
    empty = bias.isneginf().all(-1, keepdim=True)
    return attend(bias.masked_fill(empty, 0), empty=empty)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    window: int | None = None,
    *,
    causal: bool = True,
    window_counts_self: bool = True,
) -> Tensor:
    """`attention` within each document of (N, H, D) inputs. `cu_seqlens` rises from 0 to N.

    In eager mode each document is a call of its own, so no work is spent between documents. Under
    a compiler or a transform, the offsets cannot be read, and become one (N, N) mask.
    """
    _check_qkv(q, k, v)
    check_tensors(cu_seqlens=cu_seqlens)
    shapes.check_varlen(q, k, v, cu_seqlens)

    def attend(q: Tensor, k: Tensor, v: Tensor, documents: "Tensor | None" = None) -> Tensor:
        if causal is True and window is None and documents is None:  # It is spared the checks.
            return _fused(q, k, v, "BLHD", is_causal=True)
        sight: dict[str, Any] = {"causal": causal, "window_counts_self": window_counts_self}
        return attention(q, k, v, None, window, None, documents, axes="BLHD", **sight)

    if not is_eager(cu_seqlens) or not len(q):
        steps = torch.arange(q.shape[0], device=q.device)
        documents = (steps[:, None] >= cu_seqlens.to(q.device)).sum(dim=1)
        return attend(q[None], k[None], v[None], documents[None])[0]
    offsets = cu_seqlens.tolist()
    shapes.check_offsets(offsets, len(q))
    # Neighbours of one length are rows of one batch.
    runs = [(n, len(list(same))) for n, same in groupby(b - a for a, b in pairwise(offsets))]
    pieces = (part.split([length * count for length, count in runs]) for part in (q, k, v))
    outputs = [
        attend(*(part.view(count, length, *part.shape[1:]) for part in parts)).flatten(0, 1)
        for (length, count), *parts in zip(runs, *pieces, strict=True)
    ]
    return torch.cat(outputs)


def _check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_tensors(q=q, k=k, v=v)
    shapes.check_floating("q", q)
    if not (q.dtype == k.dtype == v.dtype or torch.is_autocast_enabled(q.device.type)):
        raise SetupError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")


def _fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    axes: HeadAxes,
    bias: Tensor | None = None,
    is_causal: bool = False,
    empty: Tensor | None = None,
) -> Tensor:
    if axes == "BLHD":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    grouping: dict[str, Any] = {}
    if k.shape[1] != q.shape[1] and _GROUPS_HEADS:
        grouping["enable_gqa"] = True
    elif k.shape[1] != q.shape[1]:
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
    output = scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal, **grouping)
    if empty is not None:
        output = output.masked_fill(empty, 0)
    return output.transpose(1, 2) if axes == "BLHD" else output


def _bias(mask: Tensor, form: Form, fill: Fill, dtype: torch.dtype) -> Tensor:
    mask = mask[:, None] if mask.ndim == 3 else mask
    if form != "additive":
        return convert_mask(mask, form, "additive", dtype=dtype)
    shapes.check_mask_dtype("mask", mask.dtype, form)
    name = str(mask.dtype).removeprefix("torch.")
    hiding = max(fill_value(fill, name), fill_value("min", name))
    return mask.masked_fill(mask <= hiding, NEGATIVE_INFINITY).to(dtype)
