"""The one mask definition: apart from pads, each query sees one unbroken range of keys.

Dense masks and block masks are both drawn from these ranges, which take linear time and memory.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from maskspec_reference.arguments import check_optional_tensors, check_tensors
from maskspec_spec import shapes
from maskspec_spec.conventions import Align, check_sight, first_query
from maskspec_spec.errors import check_axes

Device = torch.device | str | int | None


Band = tuple[int, int]
"""(start, stop): query i sees the keys from i + start up to, but not including, i + stop."""


class Sight(NamedTuple):
    q_len: int
    kv_len: int
    window: int | None
    chunk: int | None
    prefix_len: int | None
    causal: bool
    diagonal: int
    align: Align
    window_counts_self: bool

    def bands(self) -> tuple[Band, Band]:
        """What the window allows, and what the window and causality allow together."""
        check_sight(
            self.causal, self.diagonal, self.align, self.window, self.chunk, self.prefix_len
        )
        first = first_query(self.q_len, self.kv_len, self.align)
        reach = self.q_len + self.kv_len
        if self.window is not None:
            reach = min(self.window, 2**31) - int(self.window_counts_self)
        near = first - reach, first + reach + 1
        return near, (near[0], first + self.diagonal + 1) if self.causal else near

    def is_band(self, segment_ids: Tensor | None) -> bool:
        return segment_ids is None and self.chunk is None and not self.prefix_len

    def ranges(
        self, valid: Tensor | None, segment_ids: Tensor | None, device: Device
    ) -> tuple[Tensor, Tensor]:
        """The first key of each query and the key after its last, as (B or 1, q_len)."""
        (_, near_stop), (band_start, band_stop) = self.bands()
        query = torch.arange(self.q_len, device=device)[None]
        start, stop = query + band_start, query + band_stop
        if self.is_band(segment_ids) or not self.kv_len:
            return start.clamp(0, self.kv_len), stop.clamp(0, self.kv_len)

        rows = shapes.batch_rows(self.kv_len, valid, segment_ids)
        if valid is None:
            shape = (1 if rows is None else rows, self.kv_len)
            valid = torch.ones(shape, dtype=torch.bool, device=device)
        position = query + first_query(self.q_len, self.kv_len, self.align)
        own_key = position.clamp(0, self.kv_len - 1).expand(len(valid), -1)
        earlier = _earlier_real(valid)
        base = torch.zeros_like(own_key)  # Real tokens before the query's document.
        limits = []
        if segment_ids is not None:
            document = _starts(segment_ids).cumsum(1)
            own = document.gather(1, own_key)
            limits.append(_run_of(document, own, 1))
            base = earlier.gather(1, limits[0][0])
        if self.chunk is not None:
            own = earlier.gather(1, own_key)
            limits.append(_run_of(earlier, own - (own - base) % self.chunk, self.chunk))
        if self.prefix_len:
            prefix_stop = torch.searchsorted(earlier, base + self.prefix_len)
            stop = stop.maximum(prefix_stop.minimum(query + near_stop))
        for first, after in limits:
            start = start.maximum(first)
            stop = stop.minimum(after * (position == own_key))  # Outside the keys, it sees none.
        return start.clamp(0, self.kv_len), stop.clamp(0, self.kv_len)


def _run_of(ascending: Tensor, first: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The columns that hold the `count` values from `first` on."""
    return torch.searchsorted(ascending, first), torch.searchsorted(ascending, first + count)


def _earlier_real(valid: Tensor) -> Tensor:
    real = valid.to(torch.int64, memory_format=torch.contiguous_format)
    return real.cumsum(1).sub_(real)


def _starts(segment_ids: Tensor) -> Tensor:
    """True where a document starts, the first excepted."""
    changes = segment_ids[:, 1:] != segment_ids[:, :-1]
    return pad(changes, (1, 0))[:, : segment_ids.shape[1]].contiguous()


def position_ids(valid: Tensor, segment_ids: Tensor | None = None) -> Tensor:
    """The count of earlier real tokens in the same document, as (B, T) int64."""
    check_tensors(valid=valid)
    check_optional_tensors(segment_ids=segment_ids)
    check_axes("valid", valid.shape, "B, T")
    shapes.check_layout(valid.shape, valid, segment_ids)
    earlier = _earlier_real(valid)
    if segment_ids is None:
        return earlier
    return earlier - (earlier * _starts(segment_ids)).cummax(1).values
