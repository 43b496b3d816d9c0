"""Reading a FlexAttention BlockMask as its kernel applies it."""

import sys
from typing import Any

from maskspec.targets import describe_error
from maskspec_spec.cases import Case
from maskspec_spec.law import Violation


def is_block_mask(value: object) -> bool:
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    return flex is not None and isinstance(value, flex.BlockMask)


def applied(blocks: Any, case: Case) -> Any:
    """True where a key is visible: in every full block, and where `mask_mod` says so in a partial.

    A block that is not listed is skipped, whatever `mask_mod` would say.
    """
    from torch.nn.attention.flex_attention import create_mask

    given = [case[name] for name in ("valid", "segment_ids") if case[name] is not None]
    listed_rows, heads = blocks.kv_num_blocks.shape[:2]
    rows = len(given[0]) if given and listed_rows == 1 else listed_rows
    try:
        q_len, kv_len = blocks.seq_lengths
        partial = _times_listed(blocks, blocks.kv_num_blocks, blocks.kv_indices)
        full = 0 * partial
        if blocks.full_kv_num_blocks is not None:
            full = _times_listed(blocks, blocks.full_kv_num_blocks, blocks.full_kv_indices)
        allowed = create_mask(blocks.mask_mod, rows, heads, q_len, kv_len, partial.device)
    except Exception as error:
        raise Violation(f"reading its BlockMask {describe_error(error)}") from error
    if (partial + full > 1).any():
        raise Violation("its BlockMask lists a block twice, so those keys would weigh double")

    def for_each_cell(counts: Any) -> Any:
        by_query = (counts > 0).repeat_interleave(blocks.BLOCK_SIZE[0], dim=2)[:, :, :q_len]
        return by_query.repeat_interleave(blocks.BLOCK_SIZE[1], dim=3)[..., :kv_len]

    visible = for_each_cell(full) | (for_each_cell(partial) & allowed)
    if (visible != visible[:, :1]).any():
        raise Violation("its BlockMask differs from head to head: check one head's at a time")
    return visible[:, :1] if given or rows > 1 else visible[0, 0]


def _times_listed(blocks: Any, counts: Any, columns: Any) -> Any:
    """For each block, as (B, H, query blocks, key blocks)."""
    import torch

    needed = [-(-n // size) for n, size in zip(blocks.seq_lengths, blocks.BLOCK_SIZE, strict=True)]
    if columns.shape[2] < needed[0]:
        raise ValueError(f"it has {columns.shape[2]} rows of blocks, and needs {needed[0]}")
    is_listed = torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]
    times = torch.zeros(*columns.shape[:3], max(needed[1], columns.shape[-1]), device=counts.device)
    return times.scatter_add(-1, columns.long() * is_listed, is_listed.to(times.dtype))
