"""Writing dense masks out quickly.

In eager mode on a CPU the writing is NumPy's: its calls cost less, its comparisons are vectorised,
and its allocator asks for huge pages, which spares a large mask most of its page faults.
"""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskspec_reference.arguments import is_eager
from maskspec_reference.ranges import Device

_NUMPY_DTYPES = {
    torch.bool: np.bool_,
    torch.float16: np.float16,
    torch.float32: np.float32,
    torch.float64: np.float64,
}


def on_host(like: Tensor) -> bool:
    """Whether NumPy may stand in for torch."""
    return is_eager(like) and like.is_cpu


def band_mask(
    q_len: int,
    kv_len: int,
    start: int,
    stop: int,
    shown: float,
    hidden: float,
    dtype: torch.dtype,
    device: Device,
    valid: Tensor | None = None,
) -> Tensor:
    """Query i sees the real keys from i + start up to i + stop.

    Each row of a band is the row above, moved by one: so all are copied out of one long row.
    """
    like = torch.empty(0, device=device)
    if dtype in _NUMPY_DTYPES and on_host(like if valid is None else valid) and q_len:
        cells: Any = np.empty(q_len + kv_len, _NUMPY_DTYPES[dtype])
        cells.fill(hidden)
        cells[max(q_len - 1 + start, 0) : max(q_len - 1 + stop, 0)] = shown
        size = cells.itemsize
        band: Any = np.ndarray(
            (q_len, kv_len), cells.dtype, cells, (q_len - 1) * size, (-size, size)
        )
        if valid is None:
            return torch.from_numpy(band.copy())
        # One of the two values is all zero bits, so one bitwise pass hides the pads.
        keys = np.where(valid.numpy(), shown, hidden).astype(cells.dtype)[:, None, None]
        hide = np.bitwise_and if shown else np.bitwise_or
        bits = hide(band.view(f"u{size}"), keys.view(f"u{size}"), order="C")
        return torch.from_numpy(bits.view(cells.dtype))
    # No size is compared in Python, where a tracer would keep the answer for its example.
    offset = torch.arange(q_len + kv_len, device=device) - (q_len - 1)
    row = torch.full_like(offset, float(hidden), dtype=dtype)
    row = row.masked_fill((offset >= start) & (offset < stop), float(shown))
    mask = row.as_strided((q_len, kv_len), (1, 1)).flip(0).contiguous()
    return mask if valid is None else mask.masked_fill(~valid[:, None, None], float(hidden))


def range_mask(
    start: Tensor, stop: Tensor, valid: Tensor | None, kv_len: int, visible: bool
) -> Tensor:
    """A (B, 1, q_len, kv_len) bool mask that is `visible` at each query's real keys in range."""
    narrow = torch.int16 if is_eager(start) and kv_len < 2**15 else torch.int32
    key = torch.arange(kv_len, dtype=narrow, device=start.device)
    # A pad is moved out of every range, which saves a pass over the mask.
    key = key[None] if valid is None else torch.where(valid, key, -1)
    parts: list[Any] = [
        key[:, None, None],
        *(x.to(narrow)[:, None, :, None] for x in (start, stop)),
    ]
    keys, first, after = [part.numpy() for part in parts] if on_host(key) else parts
    combine: Any = operator.and_ if visible else operator.or_
    if on_host(key):  # In place, which not every transform allows.
        combine = operator.iand if visible else operator.ior
    mask = combine(keys >= first, keys < after) if visible else combine(keys < first, keys >= after)
    return torch.as_tensor(mask, device=key.device)


def where_true(flags: Tensor, value: float, dtype: torch.dtype) -> Tensor:
    """`value` where `flags` is True, else 0."""
    if dtype in _NUMPY_DTYPES and on_host(flags):
        # Multiplying bit patterns has no branch, and no 0 * inf.
        bits = np.array(value, _NUMPY_DTYPES[dtype]).view(f"i{dtype.itemsize}")
        product = np.multiply(flags.numpy(), bits, order="C")
        return torch.from_numpy(np.asarray(product).view(_NUMPY_DTYPES[dtype]))
    return torch.zeros_like(flags, dtype=dtype).contiguous().masked_fill_(flags, float(value))
