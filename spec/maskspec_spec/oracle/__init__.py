"""Each contract in NumPy, written to be read as its definition. Clarity comes before speed."""

from maskspec_spec.oracle.kernels import attention, varlen_attention
from maskspec_spec.oracle.losses import loss, token_logprobs
from maskspec_spec.oracle.masks import (
    apply_mask,
    attention_mask,
    causal_mask,
    combine_masks,
    position_ids,
)
from maskspec_spec.oracle.shifts import collate, labels, shift, shift_right, windows

__all__ = [
    "apply_mask",
    "attention",
    "attention_mask",
    "causal_mask",
    "collate",
    "combine_masks",
    "labels",
    "loss",
    "position_ids",
    "shift",
    "shift_right",
    "token_logprobs",
    "varlen_attention",
    "windows",
]
