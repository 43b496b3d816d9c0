"""Adapters for JAX."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from maskspec.peers.peer import FEW_SHAPES, SILENT_ON_EMPTY_ROWS, Peer


@partial(jax.jit, static_argnames=("is_causal", "local_window_size"))
def _attend(q: Any, k: Any, v: Any, **options: Any) -> Any:
    swapped = (part.swapaxes(1, 2) for part in (q, k, v))
    return jax.nn.dot_product_attention(*swapped, **options).swapaxes(1, 2)


def windowed(q: Any, k: Any, v: Any, window: int) -> Any:
    return _attend(q, k, v, is_causal=True, local_window_size=(window, 0))


def masked(q: Any, k: Any, v: Any, mask: Any) -> Any:
    return _attend(q, k, v, mask=mask)


def peers() -> Iterator[Peer]:
    limits = {"arrays": "jax", "dtypes": ["float32"], **FEW_SHAPES}
    convention = {"align": "top_left", "window_counts_self": False}
    name = "dot_product_attention"
    yield Peer(f"{name}, window", "attention", windowed, convention, limits | {"window": 1})
    yield Peer(f"{name}, mask", "attention", masked, {"form": "keep"}, limits, SILENT_ON_EMPTY_ROWS)
