"""Adapters for attention-gym, whose masks are judged as the BlockMasks that they make."""

from collections.abc import Iterator
from typing import Any

import torch
from attn_gym import masks
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from maskspec.peers.peer import Peer


def _blocks(mask_mod: Any, q_len: int, kv_len: int) -> Any:
    return create_block_mask(mask_mod, None, None, q_len, kv_len, "cpu")


def sliding_window(q_len: int, kv_len: int, window: int) -> Any:
    return _blocks(masks.generate_sliding_window(window), q_len, kv_len)


def prefix_lm(q_len: int, kv_len: int, prefix_len: int) -> Any:
    return _blocks(masks.generate_prefix_lm_mask(prefix_len), q_len, kv_len)


def documents(q_len: int, kv_len: int, segment_ids: Tensor) -> Any:
    """Its offsets describe one row."""
    if len(segment_ids) > 1:
        raise ValueError("it takes one packed row")
    offsets = torch.nn.functional.pad(segment_ids[0].cpu().bincount().cumsum(0), (1, 0))
    return _blocks(masks.generate_doc_mask_mod(masks.causal_mask, offsets), q_len, kv_len)


def peers() -> Iterator[Peer]:
    keep = {"form": "keep", "align": "top_left"}
    wider = {**keep, "window_counts_self": False}
    yield Peer("generate_sliding_window", "attention_mask", sliding_window, wider)
    yield Peer("generate_prefix_lm_mask", "attention_mask", prefix_lm, keep)
    yield Peer("generate_doc_mask_mod", "attention_mask", documents, {**keep, "align": "square"})
