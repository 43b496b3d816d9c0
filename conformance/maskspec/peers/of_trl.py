"""Adapters for TRL."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from trl.trainer.utils import selective_log_softmax

from maskspec.peers.peer import Peer


def padded(tokens: Tensor, valid: Tensor, pad_value: int, loss_mask: Tensor) -> Tensor:
    """The trainer hands its collator unpadded rows, whose prompts are ignored already."""
    labels = tokens.where(loss_mask, -100)
    rows = [
        {"input_ids": ids[real].tolist(), "labels": targets[real].tolist()}
        for ids, targets, real in zip(tokens, labels, valid, strict=True)
    ]
    collated = DataCollatorForLanguageModeling(pad_token_id=pad_value)(rows)["labels"]
    return pad(collated, (0, tokens.shape[1] - collated.shape[1]), value=-100)


def padding_free(tokens: Tensor, valid: Tensor, segment_ids: Tensor) -> Any:
    rows = [
        {"input_ids": ids.tolist(), "seq_lengths": documents.bincount().tolist()}
        for ids, documents in zip(tokens, segment_ids, strict=True)
    ]
    collator = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    return collator(rows)["labels"].view(tokens.shape)


def logprobs(logits: Tensor, tokens: Tensor, loss_mask: Tensor) -> Tensor:
    picked = selective_log_softmax(logits[:, :-1], tokens[:, 1:])
    return torch.where(loss_mask[:, 1:], picked, 0)


def peers() -> Iterator[Peer]:
    name = "DataCollatorForLanguageModeling"
    yield Peer(name, "labels", padded, {"pad_side": "right"})
    yield Peer(f"{name}, padding_free", "labels", padding_free, limits={"pad_side": "none"})
    yield Peer("selective_log_softmax", "token_logprobs", logprobs)
