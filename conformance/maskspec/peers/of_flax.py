"""Adapters for Flax."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import linen

from maskspec.peers.peer import FEW_SHAPES, SILENT_ON_EMPTY_ROWS, Peer


def causal_mask(size: int) -> Any:
    return jax.jit(linen.make_causal_mask)(np.zeros(size))[0]


def attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
    swapped = (part.swapaxes(1, 2) for part in (q, k, v))
    return linen.dot_product_attention(*swapped, mask=mask).swapaxes(1, 2)


def peers() -> Iterator[Peer]:
    keep, few = {"form": "keep"}, {"arrays": "jax", "max_length": 9, "examples": 0}
    yield Peer("make_causal_mask", "causal_mask", causal_mask, keep, few)
    yield Peer(
        "combine_masks", "combine_masks", jax.jit(lambda a, b: linen.combine_masks(a, b)), keep, few
    )
    limits = {"arrays": "jax", "dtypes": ["float32"], **FEW_SHAPES}
    name = "dot_product_attention"
    yield Peer(name, "attention", jax.jit(attention), keep, limits, SILENT_ON_EMPTY_ROWS)
