"""Calls whose values are not wanted: large operations are skipped, and their results made up.

A trace holds for all values, and a first look at a model needs only shapes and operations. Only
what depends on the input is ever made up, so a table that a model keeps is not spoilt.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from maskspec.runtime import private
from maskspec.runtime.dispatched import Dispatched, tensors_in
from maskspec.runtime.rewrites import with_one_draw
from maskspec.taint.memo import Memo

_PRODUCTS = ("mm", "addmm", "bmm", "_grouped_mm")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_DROP_OUT = ("dropout", "scaled_dot_product_attention")
_AUTOCAST_A_WEIGHT = ("linear", "addmm", "matmul", "__matmul__")
_LEAST_WORK = 2**22
"""Multiplications. Below this, skipping a product saves nothing."""
_LEAST_CELLS = 2**16
"""The same for any other operation, by its largest tensor."""
_LARGEST_VALUE = 30
"""A result that is used again is clipped to this, so that even its exponential is finite."""
_STRIDE = 7
_READ_WHOLE = ("tolist", "numpy", "__array__", "item", "__int__", "__repr__", "__reduce_ex__")


class DryRun:
    """One call on these inputs. `results` holds what earlier operations of each signature gave."""

    def __init__(self, inputs: Iterable[Any], results: Memo[Any]) -> None:
        self.operations: list[object] = []
        self._results = results
        self._is_in_a_product = False
        self._from_input: WeakSet[UntypedStorage] = WeakSet(_storages(tensors_in(inputs)))
        self._from_made_up: WeakSet[UntypedStorage] = WeakSet()

    @contextmanager
    def running(self, guarded: bool = True) -> Iterator[None]:
        """Around a call that is not traced.

        A model that reads its input in Python may keep results under it, so if `guarded` that ends
        the call with an error. The guard turns off torch's fused path.
        """
        with (
            private.OperationMode(self._handle),
            private.FunctionMode(self._guard) if guarded else nullcontext(),
        ):
            yield

    def _handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.operations.append(func)
        return self.result(Dispatched(func, args, kwargs))

    def _guard(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(func, "__name__", "") in _READ_WHOLE:
            for storage in _storages(tensors_in(args[:1])):
                if storage in self._from_input and storage not in self._from_made_up:
                    raise RuntimeError("its input reaches Python")
        return self.function_result(func, args, kwargs)

    def function_result(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Dropout is cut short here, above the dispatcher, where it is still one call."""
        name = getattr(func, "__name__", "")
        if name not in (*_DROP_OUT, *_AUTOCAST_A_WEIGHT):
            return func(*args, **kwargs)
        given = _storages(tensors_in((*args, *kwargs.values())))
        if not any(storage in self._from_input for storage in given):
            return func(*args, **kwargs)
        if name in _DROP_OUT:
            return with_one_draw(func, args, kwargs)
        self._is_in_a_product = True
        try:
            return func(*args, **kwargs)
        finally:
            self._is_in_a_product = False

    def result(self, call: Dispatched, constants_id: Hashable = None) -> Any:
        """`constants_id` stands for the values of any constants in the result."""
        operator, given = call.operator, _storages(call.tensors)
        reads_values = not (operator.is_view or operator.is_shape_only or operator.is_uninitialised)
        is_from_input = any(storage in self._from_input for storage in given)
        if not reads_values or not (is_from_input or self._is_autocast_of_a_weight(call)):
            return call.run()
        if len(given) == len(call.tensors) and _is_worth_skipping(call):
            result, is_made_up = self._reused(call, constants_id)
        else:
            result, is_made_up = call.run(), False
        made = _storages(tensors_in([result]))
        self._from_input.update(made)
        if is_made_up or any(storage in self._from_made_up for storage in given):
            self._from_made_up.update(made)
        return result

    def _is_autocast_of_a_weight(self, call: Dispatched) -> bool:
        """Inside a product with the input, where the model never sees the cast."""
        is_cast = self._is_in_a_product and call.operator.name == "_to_copy"
        return is_cast and type(call.args[0]) is torch.nn.Parameter

    def _reused(self, call: Dispatched, constants_id: Hashable) -> tuple[Any, bool]:
        """The result of the first operation of this signature, and whether it is made up."""
        key = call.signature, constants_id, torch.is_inference_mode_enabled()
        if (result := self._results.get(key)) is None:
            result = _without_multiplying(call) if constants_id is None else None
            if result is None:
                result = call.run()
                if not _is_reusable(call, result):
                    return result, False
                for part in tensors_in([result]) if constants_id is None else ():
                    part.nan_to_num_().clamp_(-_LARGEST_VALUE, _LARGEST_VALUE)
            self._results.keep(key, result, sum(part.nbytes for part in tensors_in([result])))
        elif call.operator.draws and call.operator.name != _ATTENTION:
            torch.rand((), device="cpu")  # So that the call is still seen to draw.
        if isinstance(result, Tensor):
            return private.lazy_copy(result), True
        return tuple(map(private.lazy_copy, result)), True


def _is_worth_skipping(call: Dispatched) -> bool:
    if call.operator.writes or call.func.namespace != "aten":
        return False
    if call.operator.name in _PRODUCTS:
        left, right = _factors(call)
        return left.is_floating_point() and left.numel() * right.shape[-1] >= _LEAST_WORK
    # An index must still be checked against its table, and flags may set a shape.
    kinds = (tensor.is_floating_point() or tensor.dtype == torch.bool for tensor in call.tensors)
    return (
        max(tensor.numel() for tensor in call.tensors) >= _LEAST_CELLS
        and all(kinds)
        and torch.Tag.dynamic_output_shape not in call.func.tags
    )


def _is_reusable(call: Dispatched, result: Any) -> bool:
    """Whether it holds only real numbers, in memory of its own."""
    parts = result if isinstance(result, tuple) else [result]
    given = _storages(call.tensors)
    return len(_storages(parts)) == len(parts) and all(
        part.is_floating_point() and part.untyped_storage() not in given for part in parts
    )


def _factors(call: Dispatched) -> tuple[Tensor, ...]:
    return call.args[1:3] if call.operator.name == "addmm" else call.args[:2]


def _without_multiplying(call: Dispatched) -> Any:
    """For a product of a usual form, a result of the right shape whose rows all differ."""
    if call.operator.name == _ATTENTION:
        query = call.args[0].nan_to_num().clamp(-_LARGEST_VALUE, _LARGEST_VALUE)
        wide = torch.promote_types(query.dtype, torch.float32)
        rows, heads, steps, _ = query.shape
        return query, query.new_zeros(rows, steps, heads, dtype=wide).mT
    if call.operator.name not in _PRODUCTS:
        return None
    left, right = _factors(call)
    is_usual = left.is_cpu and left.dtype == right.dtype and left.shape[-1] == right.shape[-2]
    if call.operator.name == "_grouped_mm":
        is_usual = is_usual and (left.ndim, right.ndim) == (2, 3) and not right.shape[-1] % 8
    if not is_usual or call.func != call.func.overloadpacket.default:
        return None
    rows, columns = left.shape[:-1].numel(), right.shape[-1]
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(_STRIDE * rows + columns, generator=generator, device="cpu").to(left.dtype)
    windows = pool.as_strided((rows, columns), (_STRIDE, 1))
    return windows.clone(memory_format=torch.contiguous_format).view(*left.shape[:-1], columns)


def _storages(values: Iterable[Any]) -> list[UntypedStorage]:
    """Of those that are ordinary tensors."""
    return [
        value.untyped_storage()
        for value in values
        if type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not value.is_nested
    ]
