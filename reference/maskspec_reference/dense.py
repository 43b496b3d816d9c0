"""Writing dense masks out quickly.

In eager mode on a CPU the writing is NumPy's: its calls cost less, its comparisons are vectorised,
and its allocator asks for huge pages, which spares a large mask most of its page faults.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskspec_reference.ranges import Band

_NUMPY_DTYPES = {
    torch.bool: np.bool_,
    torch.float16: np.float16,
    torch.float32: np.float32,
    torch.float64: np.float64,
}


def on_host(like: Tensor) -> bool:
    """Whether NumPy may stand in for torch: not under a compiler, a tracer or a subclass."""
    return not torch.compiler.is_compiling() and like.is_cpu and type(like) is Tensor


def band_mask(
    q_len: int, kv_len: int, band: Band, shown: float, hidden: float, like: Tensor
) -> Tensor:
    """Each row of a band is the row above, moved by one: so all are copies out of one long row."""
    start, stop = max(q_len - 1 + band.start, 0), max(q_len - 1 + band.stop, 0)
    if like.dtype in _NUMPY_DTYPES and on_host(like) and q_len:
        cells: Any = np.empty(q_len + kv_len, _NUMPY_DTYPES[like.dtype])
        cells.fill(hidden)
        cells[start:stop] = shown
        size = cells.itemsize
        moving = np.ndarray((q_len, kv_len), cells.dtype, cells, (q_len - 1) * size, (-size, size))
        return torch.from_numpy(moving.copy())
    row = like.new_full((q_len + kv_len,), hidden)
    row[start:stop] = shown
    return row.as_strided((q_len, kv_len), (1, 1)).flip(0).contiguous()


def range_mask(
    start: Tensor, stop: Tensor, valid: Tensor | None, kv_len: int, visible: bool
) -> Tensor:
    """A (B, 1, q_len, kv_len) bool mask that is `visible` at each query's real keys in range."""
    narrow = torch.int16 if kv_len < 2**15 else torch.int32
    key = torch.arange(kv_len, dtype=narrow, device=start.device)
    # A pad is moved out of every range, which saves a pass over the mask.
    key = key[None] if valid is None else torch.where(valid, key, -1)
    parts: list[Any] = [
        key[:, None, None],
        *(x.to(narrow)[:, None, :, None] for x in (start, stop)),
    ]
    keys, first, after = [part.numpy() for part in parts] if on_host(key) else parts
    if visible:
        mask = keys >= first
        mask &= keys < after
    else:
        mask = keys < first
        mask |= keys >= after
    return torch.as_tensor(mask, device=key.device)


def where_true(flags: Tensor, value: float, dtype: torch.dtype) -> Tensor:
    """`value` where `flags` is True, else 0."""
    if dtype in _NUMPY_DTYPES and on_host(flags):
        # Multiplying bit patterns has no branch, and no 0 * inf.
        bits = np.array(value, _NUMPY_DTYPES[dtype]).view(f"i{dtype.itemsize}")
        product = np.multiply(flags.numpy(), bits, order="C")
        return torch.from_numpy(np.asarray(product).view(_NUMPY_DTYPES[dtype]))
    return torch.zeros(flags.shape, dtype=dtype, device=flags.device).masked_fill_(flags, value)
