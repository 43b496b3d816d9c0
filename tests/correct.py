"""Correct functions, written in other ways than the reference. None may be accused."""

import functools

import numpy as np
import torch
import torch.nn.functional as F

from causal_masks import triangle_and_transpose
from knowledge_tracing import collate
from maskspec import reference

CORRECT = {}


def correct(name, contract, fn, **options):
    CORRECT[name] = fn, contract, options


@functools.cache
def _kept(size):
    return torch.ones(size, size, dtype=torch.bool).triu(1)


correct("torch's own", "causal_mask", torch.nn.Transformer.generate_square_subsequent_mask)
correct("triangle and transpose", "causal_mask", triangle_and_transpose)
correct("logarithm", "causal_mask", lambda n, dtype: torch.ones(n, n, dtype=dtype).tril().log())
correct("cached and cloned", "causal_mask", lambda n: _kept(n).clone(), form="block")
correct("numpy", "causal_mask", lambda n: np.tri(n), form="keep", arrays="numpy")
correct(
    "lists",
    "causal_mask",
    lambda n: [[k < q for k in range(n)] for q in range(n)],
    form="keep",
    diagonal=-1,
    max_length=70,
)
correct(
    "lowest",
    "causal_mask",
    lambda n, dtype: torch.full((n, n), torch.finfo(dtype).min, dtype=dtype).triu(1),
    fill="min",
)
correct(
    "finite fill",
    "causal_mask",
    lambda n, dtype: torch.full((n, n), -1e9, dtype=dtype).triu(1),
    fill=-1e9,
)
correct("filled", "apply_mask", lambda values, keep: values.masked_fill(~keep, 0))
correct("summed", "combine_masks", lambda a, b: a + b)
correct("or", "combine_masks", lambda a, b: a | b, form="block")
correct("ones and zeros", "combine_masks", lambda a, b: a * b, form="keep", dtypes=["bfloat16"])
correct("row by row", "collate", collate)
correct("three streams", "collate", reference.collate, streams=3, min_length=0, arrays="torch")


def shift_by_value(tokens, pad_value=-1):
    mask = (tokens[:, :-1] != pad_value) * (tokens[:, 1:] != pad_value)
    return tokens[:, :-1] * mask, tokens[:, 1:] * mask, mask


def shift_lists(tokens, valid):
    mask = [[a and b for a, b in zip(row, row[1:], strict=False)] for row in valid]  # noqa: RUF007
    cut = [
        [[row[t + by] * m for t, m in enumerate(ms)] for row, ms in zip(tokens, mask, strict=True)]
        for by in (0, 1)
    ]
    return *cut, mask


correct("by value", "shift", shift_by_value)
correct("pad 0 built in", "shift", lambda tokens: shift_by_value(tokens, 0))
correct("in lists", "shift", shift_lists, arrays="list")


def broadcast_mask(q_len, kv_len, window=None, valid=None, segment_ids=None):
    query, key = torch.arange(kv_len - q_len, kv_len)[:, None], torch.arange(kv_len)
    keep = (key <= query) & (query - key <= (kv_len + q_len if window is None else window))
    if valid is not None:
        keep = keep & valid[:, None]
    if segment_ids is not None:
        keep = keep & (segment_ids[:, -q_len:, None] == segment_ids[:, None])
    return keep


def prefix_over_window(q_len, kv_len, window, prefix_len):
    return broadcast_mask(q_len, kv_len, window - 1) | (torch.arange(kv_len) < prefix_len)


correct("broadcast", "attention_mask", broadcast_mask, form="keep", window_counts_self=False)
correct("prefix over window", "attention_mask", prefix_over_window, form="keep")
correct(
    "window built in",
    "attention_mask",
    lambda q, kv: broadcast_mask(q, kv, 2),
    form="keep",
    window=3,
)
correct(
    "window by default",
    "attention_mask",
    lambda q, kv, window=3: broadcast_mask(q, kv, window - 1),
    form="keep",
)
correct(
    "two-way",
    "attention_mask",
    lambda q, kv, valid: ~valid[:, None].expand(-1, q, -1),
    form="block",
    causal=False,
)


def in_its_own_dtype(q, k, v, valid=None):
    keep = broadcast_mask(q.shape[2], k.shape[2], valid=valid)
    keep = keep if valid is None else keep[:, None]
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return (scores.masked_fill(~keep, torch.finfo(q.dtype).min).softmax(-1) * keep) @ v


def tiled(q, k, v):
    """Online softmax, as flash kernels compute it."""
    best = torch.full((*q.shape[:3], 1), -torch.inf)
    total, output = 0, 0
    for start in range(0, k.shape[2], 64):
        scores = q.float() @ k[:, :, start : start + 64].float().mT / q.shape[-1] ** 0.5
        key = torch.arange(start, start + scores.shape[-1])
        scores = scores.masked_fill(key > torch.arange(q.shape[2])[:, None], -torch.inf)
        old, best = best, best.maximum(scores.detach().amax(-1, keepdim=True))
        weights, decay = (scores - best).exp(), (old - best).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        output = output * decay + weights.to(v.dtype) @ v[:, :, start : start + 64]
    return (output / total).to(v.dtype)


def pads_see_themselves(q, k, v, valid):
    keep = broadcast_mask(q.shape[2], k.shape[2], valid=valid) | torch.eye(
        q.shape[2], dtype=torch.bool
    )
    return F.scaled_dot_product_attention(q, k, v, keep[:, None])


def optional_mask(q, k, v, mask=None):
    return reference.attention(q, k, v, mask, causal=False)


correct("in its own dtype", "attention", in_its_own_dtype)
correct("tiled", "attention", tiled, align="top_left")
correct("pads see themselves", "attention", pads_see_themselves, align="square")
correct("two-way without a mask", "attention", optional_mask)
correct(
    "one head size",
    "attention",
    functools.partial(reference.attention, causal=True, diagonal=-1),
    diagonal=-1,
    causal=True,
    head_size=8,
    heads=2,
    max_length=40,
)

correct("cumulative", "position_ids", lambda valid: (valid.cumsum(1) - 1).masked_fill(~valid, 1))
correct(
    "masked",
    "labels",
    lambda t, valid: t.masked_fill(~valid, -1),
    pad_side="right",
    ignore_index=-1,
)
correct(
    "already shifted", "labels", functools.partial(reference.labels, shifted=True), shifted=True
)
correct(
    "padded",
    "shift_right",
    lambda y, start, pad: F.pad(y.where(y != -100, pad), (1, -1), value=start),
)


def gathered_loss(logits, labels, total_targets=None):
    scored = labels[:, 1:] != -100
    if not scored.any():
        return torch.tensor(0.0)
    chosen = logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0))[..., 0]
    return -chosen[scored].float().sum() / (total_targets or scored.sum())


correct("gathered", "loss", gathered_loss)
correct("views", "windows", lambda t, w: (t[s : s + w] for s in range(0, len(t), w - 1)))
