"""A shadow for each storage: what each of its elements may depend on.

A shadow has two channels on a leading axis, and both combine by maximum. The first is CONSTANT,
WEIGHT, or the latest input label. The second is the earliest input label, counted down from the
top. Read through a tensor's own strides, it needs no rule for views or in-place writes.
"""

import gc
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from math import gcd
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor, UntypedStorage

CONSTANT, WEIGHT, FIRST_INPUT = 0, 1, 2

Shadow = Tensor
"""(2, *shape), where any axis of the shape may be 1 for "the same all along"."""


class Abstain(BaseException):
    """No proof. Not an Exception, so that a model's own `except` cannot swallow it."""

    inside: Sequence[torch.nn.Module] = ()
    """The modules that were running, the innermost first."""


_MOST_HASHED = 2**20
"""Bytes. Anything larger is known by what made it, and not by what it holds."""


class Cells(NamedTuple):
    """The labels of one storage."""

    labels: Tensor
    """(2, blocks)."""
    block: int
    """How many bytes share one label. A step's features mostly do."""
    contents: Hashable = None
    """Equal for storages with equal labels and equal constants. None until it is asked for."""
    is_shared: bool = False
    """Whether the labels must be copied before they are changed."""


class Shadows:
    def __init__(self, top: int, at_these_values: bool = False) -> None:
        self.top = top
        self.at_these_values = at_these_values
        """Labels then hold only for this input and these weights: a cell keeps its value while the
        steps of its label keep theirs. So any 0, -inf, condition or index cuts a dependence as a
        constant does, and passes on its own label.
        """
        self.dtype = torch.int16 if top < 2**15 else torch.int32
        self._cells: WeakKeyDictionary[UntypedStorage, Cells] = WeakKeyDictionary()
        self._uniform_labels: dict[object, Tensor] = {}
        self.outsiders: list[ref[UntypedStorage]] = []
        """Storages that no traced operation made."""
        self.unbounded: WeakSet[UntypedStorage] = WeakSet()
        """Storages that an ordinary input can overflow. Zero times infinity is NaN, not zero."""
        self.exposed: WeakSet[UntypedStorage] = WeakSet()
        """Constants whose memory the model has been handed."""
        self.extremes = False
        """A huge constant has reached a value that depends on the input, as in masking pads by id.

        A whole row of scores may then be as low as the hidden ones, so only -inf still hides.
        """

    def uniform(self, like: Tensor, latest: int, earliest: int = 0) -> Shadow:
        labels = torch.tensor([latest, earliest], dtype=self.dtype, device=like.device)
        return labels.view(2, *[1] * like.ndim)

    def knows(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._cells

    def meet(self, tensor: Tensor) -> None:
        """Label a tensor that no traced operation made, before anything can change it."""
        if tensor.numel():
            self._cells_of(tensor)

    def contents(self, tensor: Tensor) -> Hashable:
        """Equal for two tensors of one layout if no rule can tell them apart.

        None for memory that is shared outside torch, which may change without an operation.
        """
        if not tensor.numel():
            return ()
        cells, storage = self._cells_of(tensor), tensor.untyped_storage()
        if not storage.resizable() or storage in self.exposed:
            return None
        if cells.contents is None:
            cells = self._cells[storage] = cells._replace(contents=_contents(cells, tensor))
        return cells.contents, storage in self.unbounded

    def forget_contents(self, tensors: Iterable[Tensor]) -> None:
        """For tensors whose constants may have changed, though their labels have not."""
        for tensor in filter(self.knows, tensors):
            self.assign(tensor, self._cells_of(tensor)._replace(contents=None))

    def shared(self, tensor: Tensor) -> Cells:
        """Its storage's labels, to `assign` to others."""
        self.contents(tensor)
        cells = self._cells_of(tensor)._replace(is_shared=True)
        self.assign(tensor, cells)
        return cells

    def assign(self, tensor: Tensor, cells: Cells) -> None:
        self._cells[tensor.untyped_storage()] = cells

    def _cells_of(self, tensor: Tensor) -> Cells:
        storage = tensor.untyped_storage()
        if storage not in self._cells:
            if not storage.resizable() and self._overlaps_known(storage):
                raise Abstain("it reads a tensor's memory under another name, as DLPack does")
            # A tensor of zeros is taken for a gate, a statistic or a counter: it will not stay 0.
            countable = tensor.dtype != torch.bool and tensor.numel() == 1
            is_gate = (tensor.is_floating_point() or countable) and not _whole(tensor).any()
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
        kind = latest, earliest, tensor.device
        if kind not in self._uniform_labels:
            self._uniform_labels[kind] = self.uniform(tensor, latest, earliest).view(2, 1)
        block, contents = max(tensor.untyped_storage().nbytes(), 1), kind if latest else None
        self.assign(tensor, Cells(self._uniform_labels[kind], block, contents, is_shared=True))

    def forbid_what_is_kept(self) -> bool:
        """Let no output read what has outlived a call and depends on its input. Whether any has."""

        def find_kept() -> list[UntypedStorage]:
            return [s for s, cells in self._cells.items() if cells.labels[0].max() >= FIRST_INPUT]

        if find_kept():  # Mostly it is only garbage in a cycle.
            gc.collect(1)
        kept = find_kept()
        for storage in kept:
            self.fill(
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage),
                self.top,
                self.top,
            )
        return bool(kept)

    def read(self, tensor: Tensor) -> Shadow:
        if not tensor.numel():
            return self.uniform(tensor, CONSTANT)
        labels, block, *_ = self._cells_of(tensor)
        if labels.shape[1] == 1:
            return labels.view(2, *[1] * tensor.ndim)
        size = tensor.element_size()
        axes = [(n, stride * size) for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        offset = int(tensor.storage_offset()) * size
        within = sum((n - 1) * stride for n, stride in axes if stride % block)
        if offset % block + within + size > block:
            # Some element or axis straddles blocks: split them, as finely as this view needs.
            finer = gcd(block, offset, *(stride for n, stride in axes if n > 1 and stride > size))
            within = sum((n - 1) * stride for n, stride in axes if stride % finer)
            block = finer if within + size <= finer else gcd(block, size)
        view = self._view(tensor, block)
        return view.amax(-1) if size > block else view[..., 0]

    def _view(self, tensor: Tensor, block: int) -> Tensor:
        """(2, *shape, blocks of one element), with 1 for each axis that stays inside a block."""
        labels, old_block, contents, _ = self._cells[tensor.untyped_storage()]
        if block != old_block:
            labels = labels.repeat_interleave(old_block // block, dim=1)
            self.assign(tensor, Cells(labels, block, contents))
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        shape = [
            n if s and not s % block else 1 for n, s in zip(tensor.shape, strides, strict=True)
        ]
        return labels.as_strided(
            (2, *shape, max(size // block, 1)),
            (labels.shape[1], *(stride // block for stride in strides), 1),
            int(tensor.storage_offset()) * size // block,
        )

    def write(self, tensor: Tensor, shadow: Shadow, contents: Hashable = None) -> None:
        """Label a tensor's own elements. `shadow` must broadcast to it."""
        if not tensor.numel():
            return
        shadow, size = aligned(shadow, tensor.ndim), tensor.element_size()
        if fills_its_storage(tensor):
            order = _memory_order(tensor)
            shadow = shadow.permute(0, *(axis + 1 for axis in order))
            shape = [tensor.shape[axis] for axis in order]
            for axis in reversed(range(len(shape))):
                if shadow.shape[axis + 1] != 1:
                    break
                size, shape[axis] = size * shape[axis], 1
            labels = shadow.expand(2, *shape).clone(memory_format=torch.contiguous_format)
            self.assign(tensor, Cells(labels.view(2, -1), size, contents))
            return
        if not self.knows(tensor):  # A new tensor with gaps between its elements.
            self.fill(tensor, self.top, self.top)
        values = shadow.clone()[..., None]
        labels, block, _, is_shared = self._cells_of(tensor)
        self.assign(tensor, Cells(labels.clone() if is_shared else labels, block, object()))
        self._view(tensor, gcd(block, size)).copy_(values)


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def fills_its_storage(tensor: Tensor) -> bool:
    is_dense = tensor.is_contiguous() or tensor.permute(_memory_order(tensor)).is_contiguous()
    return is_dense and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def _contents(cells: Cells, tensor: Tensor) -> Hashable:
    labels = cells.labels
    if labels.nbytes <= _MOST_HASHED and labels[0].all():  # None of it is a constant.
        return "labels", cells.block, hash(labels.numpy(force=True).tobytes())
    if tensor.untyped_storage().nbytes() <= _MOST_HASHED and not labels.any():
        # Without the copy, NumPy would share the tensor's memory from here on.
        values = _whole(tensor).clone().view(torch.uint8)
        return "constants", hash(values.numpy(force=True).tobytes())
    return object()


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
