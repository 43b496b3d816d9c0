"""One ATen operation as it is dispatched, described so that a repeat of it can be recognised."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from maskspec.runtime import private

_SAME_STORAGE = ("_unsafe_view", "lift_fresh", "unsafe_split", "unsafe_split_with_sizes")
_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero")
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


@dataclass(frozen=True)
class Operator:
    """What torch's schema says of an operation, whatever its arguments."""

    name: str
    """Without the underscore of an in-place form."""
    is_view: bool
    may_copy: bool
    """It is a view only where the strides allow one."""
    writes: list[str]
    """The arguments that it writes to."""
    draws: bool
    is_shape_only: bool
    """It reads only the shape of its tensor, and fills its result with one number."""
    is_uninitialised: bool


@cache
def operator_of(func: Any) -> Operator:
    name = func.overloadpacket.__name__.removesuffix("_")
    keeps_storage = torch.Tag.inplace_view in func.tags or name in _SAME_STORAGE
    return Operator(
        name,
        func.is_view or keeps_storage,
        func.is_view and not keeps_storage and private.is_composite(func),
        private.written_names(func),
        torch.Tag.nondeterministic_seeded in func.tags,
        name in _SHAPE_ONLY,
        name in _UNINITIALISED,
    )


class Dispatched:
    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.operator = operator_of(func)
        self.tensors = tensors_in((*args, *kwargs.values()))

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    @cached_property
    def signature(self) -> Hashable:
        """Equal for two operations that differ only in what their tensors hold."""
        given = (*self.args, *self.kwargs.values())
        return self.func, *self.kwargs, _described(given), torch.get_default_dtype()


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _described(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    # Python holds 1, 1.0 and True to be equal, and so it does 0.0 and -0.0.
    return repr(value) if isinstance(value, float | complex | bool) else value
