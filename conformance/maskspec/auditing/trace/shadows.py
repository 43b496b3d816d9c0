"""A shadow for each storage: what each of its elements may depend on.

A shadow has two channels on a leading axis, and both combine by maximum. The first is CONSTANT,
WEIGHT, or the latest input label. The second is the earliest input label, counted down from the
top. Read through a tensor's own strides, it needs no rule for views or in-place writes.
"""

from dataclasses import dataclass
from functools import reduce
from math import gcd
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage

CONSTANT, WEIGHT, FIRST_INPUT = 0, 1, 2

Shadow = Tensor
"""(2, *shape), where any axis of the shape may be 1 for "the same all along"."""


class Abstain(BaseException):
    """No proof. Not an Exception, so that a model's own `except` cannot swallow it."""


@dataclass
class _Cells:
    labels: Tensor
    """(2, blocks)."""
    block: int
    """How many bytes share a label. A step's features mostly do, which keeps shadows small."""


class Shadows:
    def __init__(self, top: int) -> None:
        self.top = top
        self.dtype = torch.int16 if top < 2**15 else torch.int32
        self._cells: WeakKeyDictionary[UntypedStorage, _Cells] = WeakKeyDictionary()
        self.outsiders: list[ref[UntypedStorage]] = []
        """Storages that no traced operation made."""

    def uniform(self, like: Tensor, latest: int, earliest: int = 0) -> Shadow:
        labels = torch.tensor([latest, earliest], dtype=self.dtype, device=like.device)
        return labels.view(2, *[1] * like.ndim)

    def knows(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._cells

    def _cells_of(self, tensor: Tensor) -> _Cells:
        storage = tensor.untyped_storage()
        if storage not in self._cells:
            if not storage.resizable() and self._overlaps_known(storage):
                raise Abstain("it reads a tensor's memory under another name, as DLPack does")
            # Nothing but zeros is no mask. It is a gate or a statistic, and will not stay 0.
            is_gate = tensor.is_floating_point() and not _whole(tensor).any()
            is_weight = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter) or is_gate
            self.fill(tensor, WEIGHT if is_weight else CONSTANT)
            if storage.resizable():  # One that is not comes from NumPy.
                self.outsiders.append(ref(storage))
        return self._cells[storage]

    def _overlaps_known(self, storage: UntypedStorage) -> bool:
        spans = ((known.data_ptr(), known.nbytes()) for known in self._cells)
        return any(start <= storage.data_ptr() < start + size for start, size in spans)

    def fill(self, tensor: Tensor, latest: int, earliest: int = 0) -> None:
        """Label the whole of a tensor's storage."""
        storage = tensor.untyped_storage()
        labels = self.uniform(tensor, latest, earliest).view(2, 1)
        self._cells[storage] = _Cells(labels, max(storage.nbytes(), 1))

    def read(self, tensor: Tensor) -> Shadow:
        if not tensor.numel():
            return self.uniform(tensor, CONSTANT)
        cells = self._cells_of(tensor)
        if cells.labels.shape[1] == 1:
            return cells.labels.view(2, *[1] * tensor.ndim)
        size = tensor.element_size()
        axes = [(n, stride * size) for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        offset = int(tensor.storage_offset()) * size
        within = sum((n - 1) * stride for n, stride in axes if stride % cells.block)
        if offset % cells.block + within + size > cells.block:
            # Some element or axis straddles blocks: split them, as finely as this view needs.
            coarse = [stride for n, stride in axes if n > 1 and stride > size]
            block = gcd(cells.block, offset, *coarse)
            within = sum((n - 1) * stride for n, stride in axes if stride % block)
            self._refine(cells, block if within + size <= block else gcd(cells.block, size))
        view = self._view(cells, axes, offset, size)
        return view.amax(-1) if size > cells.block else view[..., 0]

    @staticmethod
    def _view(cells: _Cells, axes: list[tuple[int, int]], offset: int, size: int) -> Tensor:
        """(2, *shape, blocks of one element), with 1 for each axis that stays inside a block."""
        block, labels = cells.block, cells.labels
        shape = [n if stride and not stride % block else 1 for n, stride in axes]
        strides = [stride // block for _, stride in axes]
        return labels.as_strided(
            (2, *shape, max(size // block, 1)), (labels.shape[1], *strides, 1), offset // block
        )

    @staticmethod
    def _refine(cells: _Cells, block: int) -> None:
        if block != cells.block:
            cells.labels = cells.labels.repeat_interleave(cells.block // block, dim=1)
            cells.block = block

    def write(self, tensor: Tensor, shadow: Shadow) -> None:
        """Label a tensor's own elements. `shadow` must broadcast to it."""
        if not tensor.numel():
            return
        shadow, size = aligned(shadow, tensor.ndim), tensor.element_size()
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        storage = tensor.untyped_storage()
        if tensor.permute(order).is_contiguous() and tensor.numel() * size == storage.nbytes():
            shadow = shadow.permute(0, *(axis + 1 for axis in order))
            shape = [tensor.shape[axis] for axis in order]
            for axis in reversed(range(len(shape))):
                if shadow.shape[axis + 1] != 1:
                    break
                size, shape[axis] = size * shape[axis], 1
            labels = shadow.expand(2, *shape).clone(memory_format=torch.contiguous_format)
            self._cells[storage] = _Cells(labels.view(2, -1), size)
            return
        if not self.knows(tensor):  # A new tensor with gaps between its elements.
            self.fill(tensor, self.top, self.top)
        cells, shadow = self._cells[storage], shadow.clone()
        self._refine(cells, gcd(cells.block, size))
        axes = [(n, stride * size) for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        self._view(cells, axes, int(tensor.storage_offset()) * size, size).copy_(shadow[..., None])


def _whole(tensor: Tensor) -> Tensor:
    """All of a tensor's storage."""
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)


def aligned(shadow: Shadow, ndim: int) -> Shadow:
    """With leading axes added, as broadcasting adds them."""
    missing = ndim + 1 - shadow.ndim
    return shadow[(slice(None), *[None] * missing)] if missing else shadow


def joined(*shadows: Shadow) -> Shadow:
    ndim = max(shadow.ndim for shadow in shadows) - 1
    device = next((shadow.device for shadow in shadows if not shadow.is_cpu), "cpu")
    return reduce(torch.maximum, (aligned(shadow, ndim).to(device) for shadow in shadows))


def over(shadow: Shadow, *axes: int) -> Shadow:
    """The maximum along axes of the tensor, which are kept."""
    wide = [axis for axis in {a % max(shadow.ndim - 1, 1) + 1 for a in axes} if axis < shadow.ndim]
    return shadow.amax(wide, keepdim=True) if any(shadow.shape[a] != 1 for a in wide) else shadow


def overall(shadow: Shadow) -> Shadow:
    """The maximum of it all, as the shadow of a scalar."""
    return shadow.reshape(2, -1).amax(1)


def compact(shadow: Shadow) -> Shadow:
    """Drop each axis along which nothing changes."""
    for axis in reversed(range(1, shadow.ndim)):
        if shadow.shape[axis] > 1 and bool((shadow == (first := shadow.narrow(axis, 0, 1))).all()):
            shadow = first
    return shadow
