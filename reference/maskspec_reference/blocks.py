"""Masks for FlexAttention."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from maskspec_reference.arguments import check_optional_tensors
from maskspec_reference.masks import on_one_device
from maskspec_reference.ranges import Device, Sight
from maskspec_spec import shapes
from maskspec_spec.conventions import Align
from maskspec_spec.errors import SetupError, check_count

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

MAX_BLOCKS = 2**28


def block_mask(
    q_len: int,
    kv_len: int,
    window: int | None = None,
    chunk: int | None = None,
    prefix_len: int | None = None,
    valid: Tensor | None = None,
    segment_ids: Tensor | None = None,
    device: Device = None,
    *,
    block_size: int = 128,
    causal: bool = True,
    diagonal: int = 0,
    align: Align = "bottom_right",
    window_counts_self: bool = True,
) -> "BlockMask":
    """`attention_mask` as a FlexAttention BlockMask, built without the dense mask."""
    if torch.__version__ < "2.6":
        raise SetupError(
            f"block_mask needs the FlexAttention of torch 2.6 or newer, not {torch.__version__}: "
            "upgrade torch, or use attention_mask"
        )
    from torch.nn.attention.flex_attention import BlockMask

    for name, count in (("q_len", q_len), ("kv_len", kv_len), ("block_size", block_size)):
        check_count(name, count, 1)
    check_optional_tensors(valid=valid, segment_ids=segment_ids)
    rows = shapes.batch_rows(kv_len, valid, segment_ids) or 1
    if rows * -(-q_len // block_size) * -(-kv_len // block_size) > MAX_BLOCKS:
        raise SetupError("q_len and kv_len are past the limit of 2**28 blocks: raise block_size")
    valid, segment_ids, device = on_one_device(valid, segment_ids, device)
    sight = Sight(
        q_len, kv_len, window, chunk, prefix_len, causal, diagonal, align, window_counts_self
    )

    def whole_blocks(values: Tensor) -> Tensor:
        """Kernels index whole blocks. The padding is an empty range, or a key that is not real."""
        return pad(values.expand(rows, -1), (0, -values.shape[1] % block_size))

    start, stop = map(whole_blocks, sight.ranges(valid, segment_ids, device))
    real = whole_blocks(start.new_ones(1, kv_len, dtype=torch.bool) if valid is None else valid)
    starts, stops, reals = (x.view(rows, 1, -1, block_size) for x in (start, stop, real))
    first_key = torch.arange(0, kv_len, block_size, device=start.device)
    earliest = starts.masked_fill(starts >= stops, kv_len).amin(-1, keepdim=True)
    touched = (earliest < first_key + block_size) & (first_key < stops.amax(-1, keepdim=True))
    full = (starts.amax(-1, keepdim=True) <= first_key) & reals.all(-1)[:, :, None]
    full &= first_key + block_size <= stops.amin(-1, keepdim=True)
    partial = touched & reals.any(-1)[:, :, None] & ~full

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        row = batch % rows  # One row serves a batch of any size.
        return (start[row, query] <= key) & (key < stop[row, query]) & real[row, key]

    return BlockMask.from_kv_blocks(
        *_listed(partial),
        *_listed(full),
        BLOCK_SIZE=block_size,
        mask_mod=sees,
        seq_lengths=(q_len, kv_len),
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has, and their columns first in the row."""
    columns = blocks.to(torch.int8).argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32), columns.to(torch.int32)
