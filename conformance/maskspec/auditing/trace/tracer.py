"""Running a call under the rules. Whatever they do not cover ends the attempt."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from maskspec.auditing import private
from maskspec.auditing.dry_run import SKIPPED, made_up
from maskspec.auditing.trace import elementwise, mixing  # noqa: F401  (they fill RULES)
from maskspec.auditing.trace.bypass import Bypass, ModuleCall
from maskspec.auditing.trace.operation import RULES, Operation
from maskspec.auditing.trace.shadows import (
    CONSTANT,
    FIRST_INPUT,
    WEIGHT,
    Abstain,
    Shadow,
    Shadows,
    joined,
    overall,
)
from maskspec.targets import calling_line
from maskspec_spec.floats import Array

_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero")
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_DRAWS = {"rand_like", "randn_like", "randint_like", "normal", "uniform", "bernoulli", "random"}
_DRAWS |= {"exponential", "log_normal", "cauchy", "geometric"}
_SAME_STORAGE = ("_unsafe_view", "lift_fresh", "unsafe_split", "unsafe_split_with_sizes")
_OVERFLOW = ("exp", "exp2", "expm1", "sinh", "cosh")
_BOUNDED = ("sigmoid", "tanh", "clamp", "clamp_max", "minimum", "nan_to_num", "reciprocal")
# x * 0 counts as a constant, but its sign is x's.
_READ_THE_SIGN_OF_ZERO = ("copysign", "signbit", "atan2", "angle")
_LEAVE_TORCH = frozenset(
    {"numpy", "tolist", "item", "__array__", "__dlpack__", "__cuda_array_interface__"}
    | {"data_ptr", "const_data_ptr", "storage", "untyped_storage", "apply_", "map_", "map2_"}
    | {"__repr__", "__format__", "__reduce_ex__", "__deepcopy__"}
    | {"__float__", "__int__", "__index__", "__bool__", "__complex__"}
)
# These read tensors inside Python lists, or index tensors, without dispatching.
_READ_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__")
_READ_INDEX_TENSORS = ("tensor_split", "_pack_padded_sequence", "_pad_packed_sequence")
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


class Tracer:
    """Labels go up to `top`. With `dry`, large products that depend on the input are skipped."""

    def __init__(self, top: int, dry: bool = False) -> None:
        self.shadows = Shadows(top + 1)
        self.bypassed_calls: list[ModuleCall] = []
        self.operations: list[object] = []
        """Those that the model ran, and not those that they were decomposed into."""
        self._dry, self._decomposing = dry, 0
        self._operations = private.OperationMode(self._handle)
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
        for module in modules:
            for weight in module.parameters(recurse=False):
                self.shadows.fill(weight, WEIGHT)
        with ExitStack() as stack:
            if torch.cuda.is_initialized():  # Its fused kernels have no rules.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.callback(
                    setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled
                )
                torch.backends.cudnn.enabled = False
            for module in bypassed:
                forward = partial(self._bypassing, module, module.forward)
                stack.enter_context(patch.object(module, "forward", forward))
            for owner, name, why in _UNSEEN_WORK:
                noticing = self._noticing(getattr(owner, name), why)
                stack.enter_context(patch.object(owner, name, noticing))
            stack.enter_context(private.FunctionMode(self._handle_function))
            stack.enter_context(self._operations)
            output = call()
        if self._abstained:
            raise self._abstained
        # What no operation made must be the model's own, and so must outlive the call.
        if any(outsider() is None for outsider in self.shadows.outsiders):
            raise Abstain("it uses a tensor that another thread or an extension made")
        return output

    def _abstain(self, what: str, why: object) -> Abstain:
        if self._abstained is None:
            self._abstained = Abstain(f"{what} at {calling_line()}: {why}")
            self._abstained.inside = private.running_modules()
        return self._abstained

    @contextmanager
    def _unobserved(self, what: str) -> Iterator[None]:
        """For our own operations."""
        self._busy = True
        try:
            yield
        except Abstain as why:
            raise self._abstain(what, why) from None
        finally:
            self._busy = False

    def _bypassing(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._bypass:
            return forward(*args, **kwargs)
        with self._unobserved(type(module).__name__):
            bypass = Bypass(module, (args, kwargs), self.shadows)
        self._bypass = bypass
        try:
            output = forward(*args, **kwargs)
        finally:
            self._bypass = None
        with self._unobserved(type(module).__name__):
            bypass.label(output)
        self.bypassed_calls.append(bypass.call)
        return output

    def _noticing(self, method: Callable[..., Any], why: str) -> Callable[..., Any]:
        tracing = threading.get_ident()

        def noticed(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == tracing and not self._busy:
                self._abstain("a call", why)
            return method(*args, **kwargs)

        return noticed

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
        if leaving and not (self._busy or self._bypass):
            self._busy = True
            try:
                varies = self._varies(leaving)
            finally:
                self._busy = False
            if varies:
                raise self._abstain(name, "a value of the input or the weights reaches Python")
        return func(*args, **kwargs)

    def _handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._busy:
            return func(*args, **kwargs)
        if not self._decomposing:
            self.operations.append(func)
        name = func.overloadpacket.__name__.removesuffix("_")
        op = Operation(func, name, private.bound_arguments(func, args, kwargs), self.shadows)
        with self._unobserved(str(func)):
            if self._bypass:
                result = self._result(op, args, kwargs, self._bypass.reads_the_input(op))
                self._bypass.note(op, result)
                return result
            result = self._apply(op, args, kwargs)
        if result is not NotImplemented:
            return result
        self._decomposing += 1
        try:
            with self._operations:
                result = func.decompose(*args, **kwargs)
                if result is NotImplemented and (definition := private.decomposition(func)):
                    result = definition(*args, **kwargs)
        finally:
            self._decomposing -= 1
        if result is NotImplemented:
            raise self._abstain(str(func), "the operation is unknown")
        return result

    def _apply(self, op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operation and label what it writes. NotImplemented if it needs decomposing."""
        func, shadows = op.func, self.shadows
        if func.namespace != "aten":
            raise Abstain("it is a custom kernel")
        if op.name == "lift_fresh" and not shadows.knows(op.first):
            shadows.fill(op.first, CONSTANT)
        inputs = [op.shadow(tensor) for tensor in op.tensors()]
        if op.name in ("set", "resize", "resize_as") and op.first.numel():
            raise Abstain("it changes a tensor's storage")
        if torch.Tag.inplace_view in func.tags or op.name in _SAME_STORAGE:
            return func(*args, **kwargs)
        if func.is_view:  # Some, such as reshape under inference_mode, may copy after all.
            return NotImplemented if private.is_composite(func) else func(*args, **kwargs)
        labels = self._labels(op, inputs)
        if labels is None:
            return NotImplemented
        overflows = self._overflows(op, inputs)
        first = labels[0] if isinstance(labels, tuple) else labels
        is_from_input = self._dry and op.name in SKIPPED and bool(first[0].min() >= FIRST_INPUT)
        result = self._result(op, args, kwargs, is_from_input)
        outputs = result if isinstance(result, list | tuple) else [result]
        in_place = private.written_names(func)
        each = labels if isinstance(labels, tuple) else [labels] * len(outputs)
        for output, shadow in zip(outputs, each, strict=True):
            if isinstance(output, Tensor):
                if in_place and not output.untyped_storage().resizable() and shadow.any():
                    raise Abstain("it writes to memory that NumPy can read")
                shadows.write(output, shadow.to(output.device))
                if overflows and output.is_floating_point():
                    shadows.unbounded.add(output.untyped_storage())
            elif shadow.any() and (output is not None or in_place):
                raise Abstain("a value of the input or the weights reaches Python")
        return result

    def _result(
        self, op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any], is_from_input: bool
    ) -> Any:
        result = made_up(op.func, args, kwargs) if self._dry and is_from_input else None
        return op.func(*args, **kwargs) if result is None else result

    def _overflows(self, op: Operation, inputs: list[Shadow]) -> bool:
        """Whether this is an exponential of the input, or passes one on element by element."""
        if op.name in _OVERFLOW:
            return bool(inputs[0][0].max() >= FIRST_INPUT)
        passes_on = op.name == "_to_copy" or torch.Tag.pointwise in op.func.tags
        storages = (tensor.untyped_storage() for tensor in op.tensors())
        return (
            passes_on
            and op.name not in _BOUNDED
            and any(s in self.shadows.unbounded for s in storages)
        )

    def _labels(self, op: Operation, inputs: list[Shadow]) -> Shadow | tuple[Shadow, ...] | None:
        def scalar(latest: int, earliest: int = 0) -> Shadow:
            return torch.tensor([latest, earliest], dtype=self.shadows.dtype, device="cpu")

        tags = op.func.tags
        if op.name in _READ_THE_SIGN_OF_ZERO:
            raise Abstain("it reads the sign of zero")
        if op.name in _SHAPE_ONLY:
            return scalar(CONSTANT)
        if op.name in _UNINITIALISED:
            return scalar(self.shadows.top, self.shadows.top)
        overwrites = op.name.endswith("_like") or private.written_names(op.func) == ["self"]
        if op.name in _DRAWS and overwrites and len(inputs) == 1:
            return scalar(WEIGHT)  # Like a weight, a random draw may hold anything but the input.
        highest = max((int(shadow[0].max()) for shadow in inputs), default=CONSTANT)
        is_random = torch.Tag.nondeterministic_seeded in tags and op.name not in RULES
        if highest == CONSTANT:
            return scalar(WEIGHT if is_random else CONSTANT)
        if op.name in RULES:
            return RULES[op.name](op)
        if torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags:
            raise Abstain("a value of the input or the weights reaches Python, or sets a shape")
        if torch.Tag.pointwise in tags:
            return elementwise.pointwise(op)
        if (
            highest == WEIGHT
            and not private.written_names(op.func)
            and op.name != "native_batch_norm"
        ):
            op.note_extremes(*op.arguments.values())
            return joined(*map(overall, inputs))
        return None
