"""Calls whose values are not wanted: large matrix products are skipped, and their results made up.

A trace holds for all values, and a first look at a model needs only shapes and operations. Only
what depends on the input is ever made up, so a table that a model keeps is not spoilt.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from maskspec.auditing import private

_PRODUCTS = ("mm", "addmm", "bmm", "_grouped_mm")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
SKIPPED = (*_PRODUCTS, _ATTENTION)
_LEAST_WORK = 2**22
"""Multiplications. Below this, skipping saves nothing."""
_STRIDE = 7
_READ_WHOLE = ("tolist", "numpy", "__array__", "item", "__int__", "__repr__", "__reduce_ex__")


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


@contextmanager
def dry_run(inputs: Iterable[Any], guarded: bool = True) -> Iterator[list[object]]:
    """Around a call on these inputs. Gives the list of the operations that it runs.

    A model that reads its input in Python may keep results under it, so if `guarded` that ends the
    call with an error. The guard turns off torch's fused path.
    """
    from_input: WeakSet[UntypedStorage] = WeakSet(_storages(list(inputs)))
    from_made_up: WeakSet[UntypedStorage] = WeakSet()
    operations: list[object] = []

    def handle(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operations.append(func)
        given = list(_storages(args))
        depends = any(storage in from_input for storage in given)
        result = made_up(func, args, kwargs) if depends else None
        is_made_up = result is not None or any(storage in from_made_up for storage in given)
        if result is None:
            result = func(*args, **kwargs)
        if depends and not func.is_view:
            from_input.update(_storages([result]))
            from_made_up.update(_storages([result]) if is_made_up else ())
        return result

    def guard(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(func, "__name__", "") in _READ_WHOLE:
            for storage in _storages(args[:1]):
                if storage in from_input and storage not in from_made_up:
                    raise RuntimeError("its input reaches Python")
        return func(*args, **kwargs)

    with private.OperationMode(handle), private.FunctionMode(guard) if guarded else nullcontext():
        yield operations


def _storages(values: Iterable[Any]) -> Iterable[UntypedStorage]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _storages(value)
        elif type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
            yield value.untyped_storage()
