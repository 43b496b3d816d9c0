"""Adapters for transformers."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import DataCollatorForLanguageModeling, DataCollatorWithFlattening, masking_utils
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.bart.modeling_bart import shift_tokens_right

from maskspec.peers.peer import Peer


def _mask(build: Callable[..., Any], q_len: int, kv_len: int, valid: Tensor, **more: Any) -> Any:
    return build(
        len(valid),
        q_len,
        kv_len,
        q_offset=kv_len - q_len,
        attention_mask=valid,
        allow_is_causal_skip=False,
        device=valid.device,
        **more,
    )


def sliding_mask(q_len: int, kv_len: int, valid: Tensor, window: int) -> Any:
    sliding = masking_utils.sliding_window_causal_mask_function(window)
    return _mask(masking_utils.sdpa_mask, q_len, kv_len, valid, mask_function=sliding)


def eager_mask(q_len: int, kv_len: int, valid: Tensor, dtype: torch.dtype) -> Any:
    return _mask(masking_utils.eager_mask, q_len, kv_len, valid, dtype=dtype)


def collator(tokens: Tensor, valid: Tensor, pad_value: int) -> Any:
    """The collator asks its tokenizer only to pad, and for the pad id."""
    padded = {"input_ids": tokens.clone(), "attention_mask": valid.long()}
    tokenizer = SimpleNamespace(pad_token_id=pad_value, pad=lambda *_, **__: padded)
    return DataCollatorForLanguageModeling(tokenizer, mlm=False)([{}] * len(tokens))["labels"]


def flattening(tokens: Tensor, valid: Tensor, segment_ids: Tensor) -> Tensor:
    rows = []
    for row, segments in zip(tokens, segment_ids, strict=True):
        documents = [{"input_ids": row[segments == n].tolist()} for n in segments.unique()]
        rows.append(DataCollatorWithFlattening()(documents)["labels"])
    return torch.cat(rows)


def loss(logits: Tensor, labels: Tensor, total_targets: int | None = None) -> Any:
    return ForCausalLMLoss(logits.contiguous(), labels, logits.shape[-1], total_targets)


def shift_right(labels: Tensor, start_id: int, pad_value: int) -> Any:
    return shift_tokens_right(labels, pad_value, start_id)


def peers() -> Iterator[Peer]:
    yield Peer("sdpa_mask, sliding window", "attention_mask", sliding_mask, {"form": "keep"})
    yield Peer("eager_mask", "attention_mask", eager_mask, {"fill": "min"})
    yield Peer(
        "DataCollatorForLanguageModeling",
        "labels",
        collator,
        {"pad_side": "right"},
        unpromised={
            "labels.next-token": "it drops pads by id, so with pad = EOS it drops real EOS too"
        },
    )
    yield Peer("DataCollatorWithFlattening", "labels", flattening, limits={"pad_side": "none"})
    yield Peer(
        "ForCausalLMLoss",
        "loss",
        loss,
        unpromised={"loss.no-targets": "its docs do not say what no targets give"},
    )
    yield Peer("shift_tokens_right (BART)", "shift_right", shift_right)
