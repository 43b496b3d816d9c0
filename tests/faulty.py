"""Faulty functions: each with the law that must catch it, and the size that its fault needs."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from maskspec import oracle
from maskspec import reference as right

INF = torch.inf


class Fault(NamedTuple):
    fn: object
    contract: str
    law: str
    size: int
    options: dict


FAULTS = {}


def fault(name, contract, law, size, fn, **options):
    FAULTS[name] = Fault(fn, contract, law, size, options)


def above(n, k=1, fill=-INF, **like):
    return torch.full((n, n), fill, **like).triu(k)


def by_positions(n, dtype):
    position = torch.arange(n).to(dtype)
    return torch.zeros(n, n).masked_fill(position > position[:, None], -INF)


def shared_buffer():
    buffer = torch.empty(2050, 2050)
    return lambda n: buffer[:n, :n].copy_(above(n))


def late(n):
    mask = above(n)
    mask[98:99, 99:100] = 0
    return mask


square = functools.partial(lambda name, *rest, **kw: fault(name, "causal_mask", *rest, **kw))
square("diagonal up", "mask.no-future", 2, lambda n: above(n, 2))
square("diagonal down", "mask.sees-the-rest", 1, lambda n: above(n, 0))
square("transposed", "mask.no-future", 2, lambda n: above(n).T)
square("inverted", "mask.no-future", 2, lambda n: above(n) < 0, form="keep")
square("ones as a bias", "mask.no-future", 2, lambda n: torch.ones(n, n).tril())
square("weak fill", "mask.softmax", 2, lambda n: above(n, fill=-1e4))
square("zero times inf", "mask.values", 1, lambda n: above(n, fill=1.0) * -INF)
square("bfloat16 positions", "mask.no-future", 258, lambda n: by_positions(n, torch.bfloat16))
square("float16 positions", "mask.no-future", 2050, lambda n: by_positions(n, torch.float16))
square("one late cell", "mask.no-future", 100, late)
square("fill by size", "mask.corner", 4, lambda n: above(n, fill=-1e9 * n))
square("dtype ignored", "call.dtype", 0, lambda n, dtype=None: above(n))
square("device ignored", "call.device", 0, lambda n, device=None: above(n))
square("cached", "call.fresh", 1, functools.cache(above))
square("shared buffer", "call.fresh", 1, shared_buffer())
square("crashes when empty", "call.returns", 0, lambda n: above(n) - 0 * above(n, fill=1.0).max())
square("returns nothing", "call.returns", 0, lambda n: None)
square("squeezed", "call.returns", 1, lambda n: above(n).squeeze())

fault("multiplied", "apply_mask", "apply.hidden-is-zero", 1, lambda v, keep: v * keep)
fault(
    "cleaned", "apply_mask", "apply.kept-is-unchanged", 1, lambda v, k: (v * k).nan_to_num(0, 0, 0)
)
fault("rescaled", "apply_mask", "apply.twice", 1, lambda v, k: right.apply_mask(2 * v, k))
fault("in place", "apply_mask", "call.intact", 1, lambda v, keep: v.masked_fill_(~keep, 0))
fault(
    "aliased", "apply_mask", "call.fresh", 1, lambda v, k: v if k.all() else right.apply_mask(v, k)
)

fault("lowest twice", "combine_masks", "combine.idempotent", 1, lambda a, b: a + b, fill="min")
fault("or for and", "combine_masks", "combine.both", 1, lambda a, b: a | b, form="keep")
fault("first wins", "combine_masks", "combine.commutative", 1, lambda a, b: a.clone())


def shifter(inputs, targets, mask=lambda v: v[:, :-1] & v[:, 1:], zero=True):
    def shift(tokens, valid):
        scored = mask(valid).clone()
        return *(part(tokens) * (scored | (not zero)) for part in (inputs, targets)), scored

    return shift


def head(x):
    return x[:, :-1]


def tail(x):
    return x[:, 1:]


def by_lengths(valid):
    return torch.arange(valid.shape[1]) < valid.sum(1, keepdim=True)


def keyed_by_address(fn):
    kept = {}

    def cached(valid):
        if kept.get("argument") is not valid:
            kept.update(argument=valid, result=fn(valid))
        return kept["result"].clone()

    return cached


fault("reads its answer", "shift", "shift.no-leak", 2, shifter(tail, tail))
fault("never shifted", "shift", "shift.next-token", 2, shifter(head, head))
fault("shifted twice", "shift", "shift.next-token", 2, shifter(head, lambda x: tail(x.roll(-1, 1))))
fault("rows shifted", "shift", "shift.next-token", 2, shifter(head, lambda x: tail(x).roll(1, 0)))
fault("input end only", "shift", "shift.both-ends", 2, shifter(head, tail, head))
fault("target end only", "shift", "shift.both-ends", 2, shifter(head, tail, tail))
fault("pads kept", "shift", "shift.zero-elsewhere", 2, shifter(head, tail, zero=False))
fault(
    "pads by value",
    "shift",
    "shift.count",
    2,
    lambda t, pad_value, valid: right.shift(t, pad_value),
)
fault(
    "id 0 dropped",
    "shift",
    "shift.count",
    2,
    lambda t, valid: right.shift(t, valid=valid & (t > 0)),
)
fault(
    "pads on the right",
    "shift",
    "shift.padding",
    2,
    lambda t, valid: right.shift(t, 0, by_lengths(valid)),
)
fault(
    "crosses documents",
    "shift",
    "shift.both-ends",
    2,
    lambda t, valid, segment_ids: right.shift(t, 0, valid),
)
fault(
    "half-precision ids",
    "shift",
    "shift.next-token",
    2,
    lambda t, valid: right.shift(t.half(), 0, valid),
)


def zero_padded(batch):
    *parts, mask = oracle.collate(batch)
    mask = mask & (parts[0] != 0) & (parts[2] != 0)
    return *(part * mask for part in parts), mask


def unshifted_responses(batch):
    q, _, next_q, next_r, mask = oracle.collate(batch)
    return q, next_r.copy(), next_q, next_r, mask


fault("question 0 lost", "collate", "shift.count", 2, zero_padded)
fault("responses unshifted", "collate", "shift.aligned", 2, unshifted_responses)
fault(
    "short rows dropped",
    "collate",
    "call.returns",
    1,
    lambda b: oracle.collate([r for r in b if len(r[0]) > 1]),
)


def sight(name, law, size, fn):
    fault(name, "attention_mask", law, size, fn)


mask = right.attention_mask
sight("wrong corner", "mask.cached-equals-full", 2, lambda q, kv: mask(q, kv, align="top_left"))
sight("window one too wide", "mask.window", 2, lambda q, kv, window: mask(q, kv, window + 1))
sight("pads shown", "mask.no-pads", 2, lambda q, kv, valid: mask(q, kv))
sight("first row's pads", "mask.no-pads", 2, lambda q, kv, valid: mask(q, kv, valid=valid[:1]))
sight("documents mix", "mask.documents", 2, lambda q, kv, segment_ids: mask(q, kv))
sight("chunks ignored", "mask.chunk", 2, lambda q, kv, chunk: mask(q, kv))
sight(
    "prefix too long",
    "mask.no-future",
    2,
    lambda q, kv, prefix_len: mask(q, kv, prefix_len=prefix_len + 1),
)
sight(
    "triangle lost without pads",
    "mask.reduces-to-causal",
    2,
    lambda q, kv, valid: mask(q, kv, valid=valid, causal=not valid.all()),
)
sight(
    "chunks from column 0",
    "mask.padded-equals-alone",
    3,
    lambda q, kv, chunk, valid: mask(q, kv, chunk=chunk) + mask(q, kv, valid=valid),
)
sight(
    "prefix of the first document only",
    "mask.packed-equals-separate",
    3,
    lambda q, kv, prefix_len, segment_ids: (
        mask(q, kv, prefix_len=prefix_len) + mask(q, kv, segment_ids=segment_ids, causal=False)
    ),
)
fault(
    "hidden twice",
    "attention_mask",
    "mask.values",
    2,
    lambda q, kv, valid: (
        mask(q, kv, fill="min") + mask(q, kv, valid=valid, causal=False, fill="min")
    ),
    fill="min",
)


def plain(q, k, v, keep, fill=-INF, zero=True):
    scores = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).masked_fill(~keep, fill)
    if zero:
        some = keep.any(-1, keepdim=True)
        return ((scores.masked_fill(~some, 0).softmax(-1) * some) @ v.float()).to(v.dtype)
    return (scores.softmax(-1) @ v.float()).to(v.dtype)


def causal(q, k, **rules):
    return mask(q.shape[2], k.shape[2], form="keep", **rules)


def clamped(q, k, v):
    scores = (q @ k.mT * q.shape[-1] ** -0.5).clamp(-50, 50)
    return (scores + mask(q.shape[2], k.shape[2])).softmax(-1).nan_to_num() @ v


def only_if(condition):
    return lambda q, k, v: right.attention(q, k, v, causal=not condition(q))


def leaky_backward(q, k, v):
    unmasked = right.attention(q, k, v, causal=False)
    return right.attention(q, k, v).detach() + (unmasked - unmasked.detach())


def heads_mixed(q, k, v, mask):
    rows, heads = q.shape[:2]
    return plain(q, k, v, mask.repeat(heads, 1, 1, 1).view(rows, heads, *mask.shape[2:]))


def kernel(name, law, size, fn, **options):
    fault(name, "attention", law, size, fn, **options)


kernel("no mask", "mask.no-future", 2, only_if(lambda q: True))
kernel("mask lost without gradients", "mask.no-future", 2, only_if(lambda q: not q.requires_grad))
kernel("mask lost in float16", "mask.no-future", 2, only_if(lambda q: q.dtype == torch.float16))
kernel("mask lost past 128", "mask.no-future", 129, only_if(lambda q: q.shape[2] > 128))
kernel("mask lost when strided", "call.oracle", 2, only_if(lambda q: not q.is_contiguous()))
kernel(
    "top-left kernel",
    "mask.sees-the-rest",
    2,
    lambda q, k, v: right.attention(q, k, v, align="top_left"),
    align="bottom_right",
)
kernel(
    "mask added",
    "mask.given",
    2,
    lambda q, k, v, mask: right.attention(q, k, v, mask.to(q.dtype)),
    form="keep",
)
kernel("mask inverted", "mask.given", 2, lambda q, k, v, mask: plain(q, k, v, ~mask), form="keep")
kernel("masks by head", "mask.given", 2, heads_mixed, form="keep")
kernel(
    "fill of -1e4", "attention.large-scores", 2, lambda q, k, v: plain(q, k, v, causal(q, k), -1e4)
)
kernel("unscaled", "call.oracle", 2, lambda q, k, v: right.attention(q * q.shape[-1] ** 0.5, k, v))
kernel("keys detached", "attention.gradient", 2, lambda q, k, v: right.attention(q, k.detach(), v))
kernel(
    "two-way in float16 only",
    "call.oracle",
    2,
    lambda q, k, v, mask=None: right.attention(
        q, k, v, mask, causal=mask is None and q.dtype != torch.float16
    ),
)
kernel("backward unmasked", "attention.gradient", 2, leaky_backward)
kernel(
    "window kernel",
    "mask.window",
    2,
    lambda q, k, v, window: right.attention(q, k, v, window=window + 1),
)
kernel(
    "NaN for a pad",
    "attention.finite",
    1,
    lambda q, k, v, valid: plain(q, k, v, causal(q, k, valid=valid), zero=False),
    align="square",
)
kernel(
    "a pad holds the future",
    "attention.empty-rows",
    2,
    lambda q, k, v, valid: plain(q, k, v, causal(q, k, valid=valid), -1e30, zero=False),
    align="square",
)
kernel(
    "NaN in the gradient only",
    "attention.gradient",
    1,
    lambda q, k, v, valid: (
        (q @ k.mT * q.shape[-1] ** -0.5 + mask(q.shape[2], k.shape[2], valid=valid, dtype=q.dtype))
        .softmax(-1)
        .nan_to_num()
        @ v
    ),
    align="square",
)

fault(
    "positions by column",
    "position_ids",
    "positions.count",
    2,
    lambda v: torch.arange(v.shape[1]).expand_as(v),
)
fault(
    "positions run on",
    "position_ids",
    "positions.count",
    2,
    lambda v, segment_ids: right.position_ids(v),
)
fault(
    "bfloat16 count",
    "position_ids",
    "positions.count",
    258,
    lambda v: right.position_ids(v).bfloat16(),
)
fault(
    "counted from the end",
    "position_ids",
    "positions.prefix",
    2,
    lambda v: right.position_ids(v.flip(1)).flip(1),
)
fault("keyed by address", "position_ids", "call.stateless", 2, keyed_by_address(right.position_ids))

fault(
    "pad is EOS",
    "labels",
    "labels.next-token",
    2,
    lambda t, v, pad_value: right.labels(t, v & (t != pad_value)),
)
fault(
    "labels shifted too",
    "labels",
    "labels.next-token",
    2,
    lambda t, v: right.labels(t, v, shifted=True),
)
fault("first token scored", "labels", "labels.ignored", 2, lambda t, v: t.masked_fill(~v, -100))
fault("labels cross", "labels", "labels.ignored", 2, lambda t, v, segment_ids: right.labels(t, v))
fault(
    "labels rolled",
    "labels",
    "labels.ignored",
    1,
    lambda t, v: t.roll(-1, 1),
    shifted=True,
    pad_side="none",
)

fault(
    "not moved",
    "shift_right",
    "shift-right.no-leak",
    1,
    lambda y, start, pad: y.masked_fill(y < 0, pad),
)
fault(
    "starts with a pad",
    "shift_right",
    "shift-right.previous-label",
    1,
    lambda y, s, p: right.shift_right(y, p, p),
)
fault(
    "ignored kept",
    "shift_right",
    "shift-right.pads",
    2,
    lambda y, s, p: right.shift_right(y, s, -100),
)


def mean_of_means(logits, labels):
    return torch.stack(
        [right.loss(a[None], b[None]) for a, b in zip(logits, labels, strict=True)]
    ).mean()


def doubled_gradient(logits, labels):
    loss = right.loss(logits, labels)
    return 2 * loss - loss.detach()


def plain_mean(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


fault("loss unshifted", "loss", "loss.scored-only", 2, lambda x, y: right.loss(x, y, shifted=True))
fault("mean of means", "loss", "loss.split", 2, mean_of_means)
fault("total ignored", "loss", "loss.split", 2, lambda x, y, total_targets: right.loss(x, y))
fault("over all tokens", "loss", "call.oracle", 2, lambda x, y: right.loss(x, y, y.numel()))
fault("NaN with no target", "loss", "loss.no-targets", 1, plain_mean)
fault("gradient doubled", "loss", "loss.gradient", 2, doubled_gradient)

fault("no overlap", "windows", "windows.every-pair-once", 3, lambda t, w: t.split(w))
fault(
    "every offset",
    "windows",
    "windows.every-pair-once",
    3,
    lambda t, w: [t[i : i + w] for i in range(len(t))],
)
fault(
    "tail dropped",
    "windows",
    "windows.every-pair-once",
    2,
    lambda t, w: [p for p in right.windows(t, w) if len(p) == w],
)
fault("one too wide", "windows", "windows.width", 3, lambda t, w: right.windows(t, w + 1))

fault("loss detached", "loss", "loss.gradient", 2, lambda x, y: right.loss(x, y).detach())
fault(
    "labels in a byte",
    "loss",
    "call.oracle",
    2,
    lambda x, y: right.loss(x, y.where(y < 0, y % 256)),
)
fault(
    "few documents",
    "shift",
    "shift.both-ends",
    5,
    lambda t, valid, segment_ids: right.shift(t, 0, valid, segment_ids.clamp(max=3)),
)
kernel(
    "undeclared window",
    "mask.sees-the-rest",
    1025,
    lambda q, k, v: right.attention(q, k, v, window=1024),
)
kernel(
    "window of 513",
    "mask.window",
    513,
    lambda q, k, v: right.attention(q, k, v, window=513),
    window=512,
)
fault(
    "window lost in decoding",
    "attention_mask",
    "mask.window",
    257,
    lambda q, kv: mask(q, kv, 256 if q > 1 else None),
    window=256,
)
kernel(
    "scores clamped",
    "call.oracle",
    2,
    lambda q, k, v: right.attention(q, k, v) if q.dtype != torch.float32 else clamped(q, k, v),
)
fault(
    "NaN pad compared",
    "shift",
    "shift.both-ends",
    2,
    lambda t, pad_value: right.shift(t, valid=t != pad_value),
    pad_value=torch.nan,
)
