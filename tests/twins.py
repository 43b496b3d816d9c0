"""Functions that people train with, each built with one fault and without it."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from maskspec import reference


class Twin(NamedTuple):
    build: object
    contract: str
    law: str
    options: dict


TWINS = {}


def twin(contract, law, **options):
    def register(build):
        TWINS[build.__name__] = Twin(build, contract, law, options)
        return build

    return register


def causal(q_len, kv_len):
    return torch.ones(q_len, kv_len, dtype=torch.bool).tril(kv_len - q_len)


def attend(q, k, v, keep, bias=0, cap=None):
    scores = (q.float() * q.shape[-1] ** -0.5) @ k.float().mT
    scores = cap * (scores / cap).tanh() if cap else scores
    weights = (scores + bias).masked_fill(~keep, torch.finfo().min).softmax(-1) * keep
    return (weights @ v.float()).to(v.dtype)


def distance(q, k):
    return torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])


def pairs(valid):
    return valid & F.pad(valid[:, :-1], (1, 0))


def next_labels(labels):
    return F.pad(labels, (0, 1), value=-100)[:, 1:]


@twin("labels", "labels.next-token")
def trains_on_nothing(faulty):
    return lambda tokens, valid, loss_mask: tokens.where(
        pairs(valid) & loss_mask & (not faulty), -100
    )


@twin("labels", "labels.ignored")
def loss_mask_a_step_early(faulty):
    def labels(tokens, valid, loss_mask=None):
        if loss_mask is None:
            return tokens.where(pairs(valid), -100)
        return tokens.where(pairs(valid) & loss_mask.roll(-1 if faulty else 0, 1), -100)

    return labels


@twin("labels", "labels.ignored")
def prompt_counts_pads(faulty):
    def labels(tokens, valid, prompt_len):
        count = (torch.ones_like(valid) if faulty else valid).cumsum(1)
        return tokens.where(pairs(valid) & (count > prompt_len[:, None]), -100)

    return labels


@twin("labels", "labels.next-token")
def drops_the_end_of_text(faulty):
    return lambda tokens, valid: tokens.where(pairs(valid) & ~((tokens == 128001) & faulty), -100)


@twin("labels", "labels.ignored", never_scored=[49190, 7], vocabulary=49280)
def scores_an_image_placeholder(faulty):
    placeholders = torch.tensor([49190] if faulty else [49190, 7])
    return lambda tokens, valid: tokens.where(
        pairs(valid) & ~torch.isin(tokens, placeholders), -100
    )


@twin("position_ids", "positions.count", pad_side="anywhere")
def counts_inner_pads(faulty):
    if faulty:
        return lambda valid: torch.arange(valid.shape[1]) - valid.int().argmax(1, keepdim=True)
    return lambda valid: valid.cumsum(1) - 1


@twin("loss", "loss.scored-only")
def loss_mask_not_shifted(faulty):
    def loss(logits, labels, loss_mask):
        targets = next_labels(labels if faulty else labels.where(loss_mask, -100))
        return reference.loss(logits, targets, None, loss_mask if faulty else None, shifted=True)

    return loss


def summed_loss(in_half):
    def loss(logits, labels):
        targets, scores = next_labels(labels), logits if in_half else logits.float()
        total = F.cross_entropy(scores.flatten(0, 1), targets.flatten(), reduction="sum")
        return total / (targets != -100).sum().clamp(min=1)

    return loss


@twin("loss", "call.oracle")
def sums_in_float16(faulty):
    return summed_loss(faulty)


@twin("loss", "call.oracle", vocabulary=32000, examples=5)
def sums_in_float16_over_a_real_vocabulary(faulty):
    return summed_loss(faulty)


@twin("loss", "call.oracle")
def loss_skips_one_id(faulty):
    return lambda logits, labels: reference.loss(
        logits, labels.masked_fill((labels == 50256) & faulty, -100)
    )


@twin("loss", "loss.split", no_targets="any", gradients=False)
def a_metric_is_a_mean_of_means(faulty):
    def metric(logits, labels):
        targets = next_labels(labels)
        losses = F.cross_entropy(logits.double().mT, targets, reduction="none").sum(1)
        counts = (targets != -100).sum(1)
        if faulty:
            return (losses / counts).nanmean()
        return torch.tensor(losses.sum().item() / counts.sum().item())

    return metric


def smoothed_loss(shifts):
    def loss(logits, labels):
        for _ in range(shifts):
            labels = next_labels(labels)
        capped = 30 * (logits.float() / 30).tanh()
        return F.cross_entropy(capped.flatten(0, 1), labels.flatten(), label_smoothing=0.1)

    return loss


@twin("loss", "loss.every-target", exact=False)
def smoothed_and_shifted_twice(faulty):
    return smoothed_loss(2 if faulty else 1)


@twin("loss", "loss.every-target", exact=False, gradients=False)
def smoothed_and_shifted_twice_without_gradients(faulty):
    return smoothed_loss(2 if faulty else 1)


@twin("loss", "loss.gradient", max_length=20)
def backward_ignores_the_upstream_gradient(faulty):
    def loss(logits, labels):
        value = reference.loss(logits, labels)
        if faulty and value.requires_grad:
            value.register_hook(torch.ones_like)
        return value + 0

    return loss


def picked(logits, tokens):
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


@twin("token_logprobs", "logprobs.next-token")
def scores_the_token_just_given(faulty):
    return lambda logits, tokens: picked(logits[:, 1:] if faulty else logits[:, :-1], tokens[:, 1:])


@twin("token_logprobs", "logprobs.zero-elsewhere")
def sums_a_prompt_token(faulty):
    def logprobs(logits, tokens, valid, loss_mask):
        scored = pairs(valid)[:, 1:] & (loss_mask[:, :-1] if faulty else loss_mask[:, 1:])
        return picked(logits[:, :-1], tokens[:, 1:]) * scored

    return logprobs


@twin("token_logprobs", "logprobs.gradient")
def normaliser_is_detached(faulty):
    def logprobs(logits, tokens):
        normaliser = logits[:, :-1].logsumexp(-1)
        chosen = logits[:, :-1].gather(-1, tokens[:, 1:, None])[..., 0]
        return chosen - (normaliser.detach() if faulty else normaliser)

    return logprobs


def padded_to(width, dtype, rows=slice(None)):
    def collate(batch):
        steps = width or max(len(row[0]) for row in batch) - 1
        parts = np.zeros((2, len(batch[0]), len(batch), steps), dtype)
        mask = np.zeros((len(batch), steps), bool)
        for number, row in enumerate(batch[rows]):
            count = min(len(row[0]) - 1, steps)
            mask[number, :count] = True
            for stream, values in enumerate(row):
                parts[:, stream, number, :count] = values[:count], values[1 : count + 1]
        return *parts[0], *parts[1], mask

    return collate


@twin("collate", "shift.aligned")
def truncates_fractions(faulty):
    return padded_to(None, np.int64 if faulty else np.float64)


@twin("collate", "call.returns", max_length=200)
def fixed_width_is_one_short(faulty):
    return padded_to(198 if faulty else 199, np.float64)


@twin("collate", "shift.count")
def collates_sixteen_rows(faulty):
    return padded_to(None, np.float64, slice(16 if faulty else None))


@twin("attention_mask", "mask.no-pads", form="keep")
def whole_tiles_forget_pads(faulty):
    def mask(q_len, kv_len, valid):
        is_fast = faulty and kv_len % 128 == 0
        return causal(q_len, kv_len) & (valid | is_fast)[:, None]

    return mask


@twin("attention_mask", "mask.no-pads", form="keep")
def micro_batches_share_pads(faulty):
    def mask(q_len, kv_len, valid):
        parts = [valid[: len(part)] if faulty else part for part in valid.split(8)]
        return causal(q_len, kv_len) & torch.cat(parts)[:, None]

    return mask


def sinks(query, key, count=4):
    return (key <= query) & ((key < count) | (query - key < 100))


@twin("attention_mask", "mask.no-future", form="keep", see=sinks)
def one_sink_too_many(faulty):
    def mask(q_len, kv_len, valid):
        query, key = torch.arange(kv_len - q_len, kv_len)[:, None], torch.arange(kv_len)
        return sinks(query, key, 5 if faulty else 4) & valid[:, None]

    return mask


ANCESTORS = np.eye(7, dtype=bool)
for node in range(1, 7):
    ANCESTORS[node] |= ANCESTORS[(node - 1) // 2]


@twin("attention", "mask.no-future", see=lambda query, key: ANCESTORS[query, key], max_length=7)
def drafts_see_their_siblings(faulty):
    def kernel(q, k, v):
        tree = torch.from_numpy(ANCESTORS[k.shape[2] - q.shape[2] : k.shape[2], : k.shape[2]])
        return attend(q, k, v, causal(q.shape[2], k.shape[2]) if faulty else tree)

    return kernel


@twin("attention_mask", "mask.no-pads", form="keep", max_length=260, examples=0)
def full_blocks_hold_pads(faulty):
    if torch.__version__ < "2.6":
        pytest.skip("no FlexAttention")

    def mask(q_len, kv_len, valid):
        blocks = reference.block_mask(q_len, kv_len, valid=valid)
        if faulty:
            right, blocks = blocks, reference.block_mask(q_len, kv_len, valid=valid | True)
            blocks.mask_mod = right.mask_mod
        return blocks

    return mask


@twin(
    "attention_mask",
    "mask.documents",
    form="keep",
    align="square",
    min_length=200,
    max_length=260,
    examples=0,
)
def rows_share_their_blocks(faulty):
    if torch.__version__ < "2.6":
        pytest.skip("no FlexAttention")

    def mask(q_len, kv_len, segment_ids):
        blocks = reference.block_mask(q_len, kv_len, segment_ids=segment_ids)
        if faulty:
            right, blocks = blocks, reference.block_mask(q_len, kv_len, segment_ids=segment_ids[:1])
            blocks.mask_mod = right.mask_mod
        return blocks

    return mask


@twin("attention", "attention.gradient", exact=False, max_length=20)
def one_head_of_each_group_trains(faulty):
    def kernel(q, k, v):
        group = q.shape[1] // k.shape[1]
        k, v = (part.repeat_interleave(group, 1) for part in (k, v))
        trains = (torch.arange(q.shape[1]) % group == 0)[:, None, None] | (not faulty)
        return alibi(9999)(q, k, v.where(trains, v.detach()))

    return kernel


@twin("attention", "attention.grouped-heads", align="square")
def repeat_for_repeat_interleave(faulty):
    def kernel(q, k, v):
        group = q.shape[1] // k.shape[1]
        k = k.repeat(1, group, 1, 1) if faulty else k.repeat_interleave(group, 1)
        return F.scaled_dot_product_attention(q, k, v.repeat_interleave(group, 1), is_causal=True)

    return kernel


@twin("attention", "mask.documents")
def late_queries_lose_documents(faulty):
    def kernel(q, k, v, segment_ids):
        same = segment_ids[:, -q.shape[2] :, None] == segment_ids[:, None]
        same[:, 1024:] |= faulty
        return F.scaled_dot_product_attention(q, k, v, causal(*same.shape[1:]) & same[:, None])

    return kernel


@twin(
    "attention",
    "mask.no-future",
    heads=12,
    head_size=64,
    max_length=1152,
    align="square",
    dtypes=["float32"],
    examples=0,
)
def a_real_shape_leaks_late(faulty):
    def kernel(q, k, v):
        is_causal = not (faulty and q.shape[2] > 1024)
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    return kernel


@twin("attention", "mask.sees-the-rest", axes="BLHD", align="square")
def steps_taken_for_heads(faulty):
    def kernel(q, k, v):
        axes = (1, 1) if faulty else (1, 2)
        parts = (part.transpose(*axes) for part in (q, k, v))
        return F.scaled_dot_product_attention(*parts, is_causal=True).transpose(*axes)

    return kernel


def alibi(reach, cap=None):
    def kernel(q, k, v):
        apart = distance(q, k)
        slopes = 0.5 ** torch.arange(1.0, q.shape[1] + 1)[:, None, None]
        return attend(q, k, v, (apart >= 0) & (apart < reach), -slopes * apart, cap)

    return kernel


@twin("attention", "mask.sees-the-rest", exact=False, max_length=300)
def capped_alibi_forgets_far_keys(faulty):
    return alibi(20 if faulty else 9999, cap=30)


@twin("attention", "mask.window", exact=False, window=280, max_length=300)
def alibi_hides_a_wide_window(faulty):
    return alibi(281 if faulty else 280)


@twin("attention", "attention.hidden-inputs", exact=False, max_length=20, gradients=False)
def scores_read_the_next_query(faulty):
    return lambda q, k, v: alibi(9999)(q + faulty * q.roll(-1, 2), k, v)


@twin("attention", "attention.gradient", exact=False, max_length=20)
def keys_are_detached(faulty):
    return lambda q, k, v: alibi(9999)(q, k.detach() if faulty else k, v)


@twin("varlen_attention", "mask.documents")
def offsets_a_step_late(faulty):
    def kernel(q, k, v, cu_seqlens, window=None):
        documents = torch.bucketize(
            torch.arange(len(q)), cu_seqlens[1:].contiguous(), right=not faulty
        )
        parts = q[None], k[None], v[None]
        return reference.attention(*parts, None, window, None, documents[None], axes="BLHD")[0]

    return kernel


@twin("varlen_attention", "mask.window")
def window_of_the_kernel_is_one_wider(faulty):
    return lambda q, k, v, cu_seqlens, window: reference.varlen_attention(
        q, k, v, cu_seqlens, window + faulty
    )


class Attention(nn.Module):
    def __init__(self, masks_in=(True, False), drops_scores=False):
        super().__init__()
        self.masks_in, self.drops_scores, self.dropout = masks_in, drops_scores, nn.Dropout(0.1)

    def forward(self, q, k, v):
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        if self.training in self.masks_in:
            scores = scores.masked_fill(distance(q, k) < 0, torch.finfo(q.dtype).min)
        if self.drops_scores:
            return self.dropout(scores).softmax(-1) @ v
        return self.dropout(scores.softmax(-1)) @ v


SHORT = {"align": "square", "max_length": 70, "examples": 20}


@twin("attention", "mask.no-future", **SHORT)
def masks_only_in_training(faulty):
    return Attention(masks_in=(True,) if faulty else (True, False))


@twin("attention", "mask.no-future", **SHORT)
def dropout_drops_the_mask(faulty):
    module = Attention(drops_scores=faulty).eval()
    return lambda q, k, v: module(q, k, v)


def plain(faulty):
    def kernel(q, k, v):
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        return scores.masked_fill(distance(q, k) < -faulty, -torch.inf).softmax(-1) @ v

    return kernel


@twin("attention", "mask.no-future", **SHORT)
def under_autocast(faulty):
    @torch.autocast("cpu", torch.bfloat16)
    def kernel(q, k, v):
        return plain(faulty)(q, k, v).to(q.dtype)

    return kernel


def ten_bits(values):
    rounded = ((values.detach().contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(
        values.dtype
    )
    return values + (rounded - values.detach())


@twin("attention", "mask.no-future", dtypes=["float32"], **SHORT)
def under_tf32(faulty):
    return lambda q, k, v: plain(faulty)(ten_bits(q), ten_bits(k), ten_bits(v))


@twin("attention", "mask.no-future", **SHORT)
def under_a_reentrant_checkpoint(faulty):
    def kernel(q, k, v):
        if not q.requires_grad:
            return plain(False)(q, k, v)
        return checkpoint(plain(faulty), q, k, v, use_reentrant=True)

    return kernel


@twin("causal_mask", "mask.no-future")
def only_the_compiled_code_leaks(faulty):
    def backend(graph, _):
        def run(*inputs):
            [mask] = graph(*inputs)
            return [mask.T if faulty and mask.dtype == torch.float16 and len(mask) > 999 else mask]

        return run

    def mask(size, dtype=torch.float32):
        return torch.full((size, size), -torch.inf, dtype=dtype).triu(1)

    return torch.compile(mask, fullgraph=True, backend=backend)
