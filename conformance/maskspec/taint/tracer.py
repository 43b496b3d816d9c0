"""Running a call under the rules. Whatever they do not cover ends the attempt."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from maskspec.core.targets import calling_line
from maskspec.runtime import private
from maskspec.runtime.dispatched import Dispatched, tensors_in
from maskspec.runtime.rewrites import RECURRENT
from maskspec.taint.bypass import Bypass, ModuleCall
from maskspec.taint.labelling import Labelled, Labeller
from maskspec.taint.memo import Memo
from maskspec.taint.mixing import recurrent_layers
from maskspec.taint.shadows import WEIGHT, Abstain, Shadows
from maskspec_spec.floats import Array

T = TypeVar("T")

_EXPOSE_MEMORY = frozenset(
    {"numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr", "const_data_ptr"}
    | {"storage", "untyped_storage", "apply_", "map_", "map2_"}
)
_LEAVE_TORCH = (
    _EXPOSE_MEMORY
    | {"tolist", "item", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"}
    | {"__float__", "__int__", "__index__", "__bool__", "__complex__"}
)
# These read tensors inside Python lists, or index tensors, without dispatching.
_READ_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__")
_READ_INDEX_TENSORS = ("tensor_split", "_pack_padded_sequence", "_pad_packed_sequence")
_SELECTIONS = ("argmax", "argmin", "topk", "max", "min", "sort")
# Neither mode sees into these. Futures, queues, events and new threads all enter a Condition.
_UNSEEN_WORK = (
    (torch.jit.ScriptFunction, "__call__", "TorchScript cannot be traced"),
    (torch.ScriptMethod, "__call__", "TorchScript cannot be traced"),
    (threading.Condition, "__enter__", "it hands work to another thread"),
)


def _holds_objects(value: Any) -> bool:
    """Whether torch would read this as a sequence that may have tensors in it."""
    if isinstance(value, np.ndarray):
        return bool(value.dtype == object)
    is_sequence = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_sequence and not isinstance(value, Tensor | str | bytes | range | type)


@contextmanager
def traceable_kernels() -> Iterator[None]:
    """The fused kernels of CUDA have no rules."""
    with ExitStack() as stack:
        if torch.cuda.is_initialized():
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


class Tracer:
    """Labels go up to `top`. Traces that share a `memo` run each rule once for the same case.

    With `ignores_reads` it goes on where Python reads a value. It can then find a dependence, and
    never rule one out.
    """

    def __init__(
        self,
        top: int,
        memo: Memo[Labelled],
        *,
        at_these_values: bool = False,
        ignores_reads: bool = False,
    ) -> None:
        self._ignores_reads = ignores_reads
        self.shadows = Shadows(top + 1, at_these_values)
        self.bypassed_calls: list[ModuleCall] = []
        self.selections: list[tuple[Array, Array]] = []
        """For each choice among the last axis of a tensor, as a router's, the interval it read."""
        self.asked_for_overrides = False
        """torch's layers ask that before a fused path, which they do not take under the trace."""
        self._labeller = Labeller(self.shadows, memo)
        self._operations = private.OperationMode(self._handle)
        self._has_sorted = self._has_ignored_a_read = False
        self._busy = False
        self._bypass: Bypass | None = None
        self._abstained: Abstain | None = None

    def label(self, tensor: Tensor, earliest: Array, latest: Array) -> None:
        """Labels for the leading axes of an input."""
        labels = torch.from_numpy(np.stack([latest, self.shadows.top - earliest]))
        labels = labels.to(tensor.device, self.shadows.dtype)
        self.shadows.write(tensor, labels[(..., *[None] * (tensor.ndim - earliest.ndim))])

    def interval(self, output: Tensor, axes: int = 2) -> tuple[Array, Array]:
        """The earliest and latest label along the leading axes. A constant's is empty."""
        if not isinstance(output, Tensor) or not self.shadows.knows(output):
            raise Abstain("its output was not made by traced operations")
        shadow = self.shadows.read(output)
        shadow = shadow.reshape(*shadow.shape[: axes + 1], -1).amax(-1)
        latest, earliest = shadow.expand(2, *output.shape[:axes]).long().numpy(force=True)
        return self.shadows.top - earliest, latest

    def run(
        self,
        call: Callable[[], Any],
        modules: Iterable[nn.Module] = (),
        bypassed: Iterable[nn.Module] = (),
    ) -> Any:
        self.shadows.outsiders.clear()
        for module in modules:
            for weight in module.parameters(recurse=False):
                self.shadows.fill(weight, WEIGHT)
        with ExitStack() as stack:
            stack.enter_context(traceable_kernels())
            stack.enter_context(private.operations_unseen())  # Others would see the labels' too.
            for module in bypassed:
                forward = partial(self._bypassing, module, module.forward)
                stack.enter_context(patch.object(module, "forward", forward))
            for owner, name, why in _UNSEEN_WORK:
                noticing = self._noticing(getattr(owner, name), why)
                stack.enter_context(patch.object(owner, name, noticing))
            asked = partial(self._noting_the_question, torch.overrides.has_torch_function)
            stack.enter_context(patch.object(torch.overrides, "has_torch_function", asked))
            stack.enter_context(private.FunctionMode(self._handle_function))
            stack.enter_context(self._operations)
            output = call()
        if self._abstained:
            raise self._abstained
        # What no operation made must be the model's own, and so must outlive the call.
        if any(outsider() is None for outsider in self.shadows.outsiders):
            raise Abstain("it uses a tensor that another thread or an extension made")
        return output

    def _abstain(self, what: object, why: object) -> Abstain:
        if self._abstained is None:
            self._abstained = Abstain(f"{what} at {calling_line()}: {why}")
            self._abstained.inside = private.running_modules()
        return self._abstained

    def _unobserved(self, what: object, work: Callable[..., T], *args: Any) -> T:
        """For our own operations."""
        self._busy = True
        try:
            return work(*args)
        except Abstain as why:
            raise self._abstain(what, why) from None
        finally:
            self._busy = False

    def _noted(self, call: Dispatched) -> Any:
        assert self._bypass is not None
        result = self._labeller.result(call)
        self._bypass.note(call, result)
        return result

    def _bypassing(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._bypass:
            return forward(*args, **kwargs)
        name = type(module).__name__
        bypass = self._unobserved(name, Bypass, module, (args, kwargs), self.shadows)
        self._bypass = bypass
        try:
            output = forward(*args, **kwargs)
        finally:
            self._bypass = None
        self._unobserved(name, bypass.label, output)
        self.bypassed_calls.append(bypass.call)
        return output

    def _noticing(self, method: Callable[..., Any], why: str) -> Callable[..., Any]:
        tracing = threading.get_ident()

        def noticed(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == tracing and not self._busy:
                self._abstain("a call", why)
            return method(*args, **kwargs)

        return noticed

    def _noting_the_question(self, has_torch_function: Callable[[Any], bool], given: Any) -> bool:
        self.asked_for_overrides = True
        return has_torch_function(given)

    def _varies(self, value: Any) -> bool:
        if _holds_objects(value):
            return any(map(self._varies, value))
        return isinstance(value, Tensor) and bool(self.shadows.read(value)[0].any())

    def _handle_function(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Sees values leave torch without an operation."""
        name = getattr(func, "__name__", "")
        leaving: Any = ()
        if name in _LEAVE_TORCH:
            leaving = args
        elif name in _READ_LISTS:
            parts = [*args, *kwargs.values()]
            if name.endswith("item__") and isinstance(args[1], tuple):
                parts[1:2] = args[1]
            leaving = list(filter(_holds_objects, parts))
        elif name in _READ_INDEX_TENSORS:
            leaving = [*args[1:], *kwargs.values()]
        is_watched = leaving and not (self._busy or self._bypass)
        if is_watched and self._unobserved(name, self._varies, leaving):
            if not self._ignores_reads:
                raise self._abstain(name, "a value of the input or the weights reaches Python")
            self._has_ignored_a_read = True
        if name in _EXPOSE_MEMORY and not self._busy:
            self.shadows.exposed.update(each.untyped_storage() for each in tensors_in(args))
        is_layer = name in RECURRENT and len(args) == 9 and not (self._busy or self._bypass)
        if is_layer and not args[7]:  # Neither packed nor two-way.
            return self._unobserved(name, self._recurrent_layers, func, args)
        return func(*args, **kwargs)

    def _recurrent_layers(self, func: Any, args: tuple[Any, ...]) -> Any:
        source, states, weights, *_, batch_first = args
        with private.operations_unseen():
            read = self.shadows.read
            of_output, of_states = recurrent_layers(
                read(source), [*map(read, tensors_in([states]))], [*map(read, weights)], batch_first
            )
            output, *last_states = result = func(*args)
            self.shadows.write(output, of_output)
            for state in last_states:
                self.shadows.write(state, of_states)
        return result

    def _note_selection(self, call: Dispatched) -> None:
        # Once steps are sorted and dealt out to experts, each seems to depend on all the others.
        if self._has_sorted and self._has_ignored_a_read:
            return
        self._has_sorted |= call.operator.name == "sort" and call.tensors[0].ndim == 1
        scores, axis = call.tensors[0], private.bound_arguments(call.func, call.args, call.kwargs)
        if scores.ndim > 1 and scores.numel() and axis.get("dim") in (-1, scores.ndim - 1):
            self.shadows.meet(scores)
            self.selections.append(self.interval(scores, scores.ndim - 1))

    def _handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._busy or (self._ignores_reads and torch.Tag.data_dependent_output in func.tags):
            return func(*args, **kwargs)
        call = Dispatched(func, args, kwargs)
        if call.operator.name in _SELECTIONS and not self._bypass:
            self._unobserved(func, self._note_selection, call)
        result = self._unobserved(
            func, self._noted if self._bypass else self._labeller.labelled_result, call
        )
        if result is not NotImplemented:
            return result
        with self._operations:
            result = func.decompose(*args, **kwargs)
            if result is NotImplemented and (definition := private.decomposition(func)):
                result = definition(*args, **kwargs)
        if result is NotImplemented:
            raise self._abstain(func, "the operation is unknown")
        return result
