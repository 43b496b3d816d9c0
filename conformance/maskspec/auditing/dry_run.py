"""Calls whose values are not wanted: large matrix products are skipped, and their results made up.

A trace holds for all values, and a first look at a model needs only shapes and operations. Only
what depends on the input is ever made up, so no table that a model keeps can be spoilt.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from maskspec.auditing import private

_PRODUCTS = ("mm", "addmm", "bmm", "_grouped_mm")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
SKIPPED = (*_PRODUCTS, _ATTENTION)
_LEAST_WORK = 2**22
"""Multiplications, or random numbers. Below this, skipping saves nothing."""
_STRIDE = 7


def made_up(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A result of the right shape whose rows all differ. None if skipping would save nothing."""
    name = func.overloadpacket.__name__
    if name == _ATTENTION and args[0].numel() * args[1].shape[2] >= _LEAST_WORK:
        wide = torch.promote_types(args[0].dtype, torch.float32)
        return args[0].clone(), args[0].new_zeros(args[0].shape[:3], dtype=wide)
    if name not in _PRODUCTS or "out" in kwargs:
        return None
    left, right = args[1:3] if name == "addmm" else args[:2]
    is_usual = left.is_cpu and left.is_floating_point() and left.dtype == right.dtype
    is_usual = (
        is_usual and left.shape[-1] == right.shape[-2] and func == func.overloadpacket.default
    )
    if name == "_grouped_mm" and ((left.ndim, right.ndim) != (2, 3) or right.shape[-1] % 8):
        return None
    if not is_usual or left.numel() * right.shape[-1] < _LEAST_WORK:
        return None
    rows, columns = left.shape[:-1].numel(), right.shape[-1]
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(_STRIDE * rows + columns, generator=generator, device="cpu").to(left.dtype)
    windows = pool.as_strided((rows, columns), (_STRIDE, 1))
    return windows.clone(memory_format=torch.contiguous_format).view(*left.shape[:-1], columns)


def skipped_draw(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """A large dropout mask that keeps everything. One number is drawn, so that the draw shows."""
    is_mask = func == torch.ops.aten.bernoulli_.float and args[0].is_cpu
    if not is_mask or args[0].numel() < _LEAST_WORK // 64:
        return None
    func(args[0].new_empty(1), *args[1:], **kwargs)
    mask: Tensor = args[0].fill_(1)
    return mask


def dry_run(inputs: Iterable[Any]) -> private.OperationMode:
    """The mode for a call on these inputs."""
    from_input: WeakSet[UntypedStorage] = WeakSet(_storages(list(inputs)))

    def handle(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        depends = any(storage in from_input for storage in _storages(args))
        result = made_up(func, args, kwargs) if depends else skipped_draw(func, args, kwargs)
        if result is None:
            result = func(*args, **kwargs)
        if depends and not func.is_view:
            from_input.update(_storages([result]))
        return result

    return private.OperationMode(handle)


def _storages(values: Iterable[Any]) -> Iterable[UntypedStorage]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _storages(value)
        elif type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
            yield value.untyped_storage()
