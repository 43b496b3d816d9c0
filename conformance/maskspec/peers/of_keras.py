"""Adapters for Keras, on its torch back end."""

from collections.abc import Iterator
from typing import Any

import keras

from maskspec.peers.peer import SILENT_ON_EMPTY_ROWS, Peer


def _attend(q: Any, k: Any, v: Any, **options: Any) -> Any:
    swapped = (part.transpose(1, 2) for part in (q, k, v))
    return keras.ops.dot_product_attention(*swapped, **options).transpose(1, 2)


def causal(q: Any, k: Any, v: Any) -> Any:
    return _attend(q, k, v, is_causal=True)


def masked(q: Any, k: Any, v: Any, mask: Any) -> Any:
    return _attend(q, k, v, mask=mask)


def peers() -> Iterator[Peer]:
    name = "ops.dot_product_attention"
    yield Peer(f"{name}, is_causal", "attention", causal, {"align": "top_left"})
    keep, wide = {"form": "keep"}, {"dtypes": ["float32", "float64", "bfloat16"]}
    yield Peer(f"{name}, mask", "attention", masked, keep, wide, SILENT_ON_EMPTY_ROWS)
    limit = "its float16 fill is finite, and holds while scores stay within 22,000 of 0"
    yield Peer(
        f"{name}, mask, float16",
        "attention",
        masked,
        {**keep, "empty_rows": "any"},
        {"dtypes": ["float16"]},
        {"attention.large-scores": limit},
    )
