"""Each contract in torch: typed, fast, and independent of the oracle."""

from maskspec_reference.attention import attention, varlen_attention
from maskspec_reference.blocks import block_mask
from maskspec_reference.losses import loss, token_logprobs
from maskspec_reference.masks import (
    apply_mask,
    attention_mask,
    causal_mask,
    combine_masks,
    convert_mask,
)
from maskspec_reference.ranges import position_ids
from maskspec_reference.shifts import collate, labels, shift, shift_right, windows

__all__ = [
    "apply_mask",
    "attention",
    "attention_mask",
    "block_mask",
    "causal_mask",
    "collate",
    "combine_masks",
    "convert_mask",
    "labels",
    "loss",
    "position_ids",
    "shift",
    "shift_right",
    "token_logprobs",
    "varlen_attention",
    "windows",
]
