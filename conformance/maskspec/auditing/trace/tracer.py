"""Running a call under the rules. Whatever they do not cover ends the attempt."""

import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from maskspec.auditing import private
from maskspec.auditing.trace import elementwise, mixing  # noqa: F401  (they fill RULES)
from maskspec.auditing.trace.operation import RULES, Context, Operation
from maskspec.auditing.trace.shadows import (
    CONSTANT,
    WEIGHT,
    Abstain,
    Shadow,
    Shadows,
    joined,
    overall,
)
from maskspec.targets import is_ours, short_path
from maskspec_spec.floats import Array

Watch = Callable[[list[Shadow], Shadow], None]
"""Is told the input shadows and first output shadow of each operation, but for selections."""

_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero")
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_DRAWS = ("rand_like", "randn_like", "randint_like", "normal", "uniform", "bernoulli", "random")
_SAME_STORAGE = ("_unsafe_view", "lift_fresh", "unsafe_split", "unsafe_split_with_sizes")
_SELECTIONS = ("index", "index_select", "gather")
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


def calling_line() -> str:
    """The innermost line that is neither torch's nor ours."""
    library = str(Path(torch.__file__).parent)
    for frame, line in traceback.walk_stack(None):
        name = frame.f_code.co_filename
        if not name.startswith(library) and not is_ours(name):
            return f"{short_path(name)}:{line}"
    return "an unknown line"


class Tracer(TorchFunctionMode):
    """Labels go up to `top`. As a function mode it sees values leave torch."""

    def __init__(self, top: int, watch: Watch | None = None) -> None:
        super().__init__()
        self.shadows = Shadows(top + 1)
        self._context = Context(self.shadows)
        self._operations = private.OperationMode(self._handle)
        self._watch = watch
        self._busy = False
        self._abstained: Abstain | None = None

    def label(self, tensor: Tensor, earliest: Array, latest: Array) -> None:
        """Labels for the leading axes of an input."""
        labels = torch.from_numpy(np.stack([latest, self.shadows.top - earliest]))
        labels = labels.to(tensor.device, self.shadows.dtype)
        self.shadows.write(tensor, labels[(..., *[None] * (tensor.ndim - earliest.ndim))])

    def interval(self, output: Tensor, axes: int = 2) -> tuple[Array, Array]:
        """The earliest and latest label along the leading axes. A constant's is empty."""
        shadow = self.shadows.read(output)
        shadow = shadow.reshape(*shadow.shape[: axes + 1], -1).amax(-1)
        latest, earliest = shadow.expand(2, *output.shape[:axes]).long().numpy(force=True)
        return self.shadows.top - earliest, latest

    def run(self, call: Callable[[], Any], modules: Iterable[nn.Module] = ()) -> Tensor:
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):
                raise Abstain("TorchScript cannot be traced")
            for weight in module.parameters(recurse=False):
                self.shadows.fill(weight, WEIGHT)
        with ExitStack() as stack:
            if torch.cuda.is_initialized():  # Its fused kernels have no rules.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.callback(
                    setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled
                )
                torch.backends.cudnn.enabled = False
            stack.enter_context(self)
            stack.enter_context(self._operations)
            output = call()
        if self._abstained:
            raise self._abstained
        if not isinstance(output, Tensor) or not self.shadows.knows(output):
            raise Abstain("its output was not made by traced operations")
        # What no operation made must be the model's own, and so must outlive the call.
        if any(outsider() is None for outsider in self.shadows.outsiders):
            raise Abstain("it uses a tensor that another thread or an extension made")
        return output

    def _abstain(self, what: str, why: object) -> Abstain:
        self._abstained = self._abstained or Abstain(f"{what} at {calling_line()}: {why}")
        return self._abstained

    def _varies(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self._varies, value))
        return isinstance(value, Tensor) and bool(self.shadows.read(value)[0].any())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        leaving: Any = ()
        if name in _LEAVE_TORCH:
            leaving = args
        elif name in _READ_LISTS:
            parts = [*args, *kwargs.values()]
            if name.endswith("item__") and isinstance(args[1], tuple):
                parts[1:2] = args[1]
            leaving = [part for part in parts if isinstance(part, list | tuple)]
        elif name in _READ_INDEX_TENSORS:
            leaving = [*args[1:], *kwargs.values()]
        if leaving and not self._busy:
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
        name = func.overloadpacket.__name__.removesuffix("_")
        op = Operation(func, name, private.bound_arguments(func, args, kwargs), self._context)
        self._busy = True
        try:
            result = self._apply(op, args, kwargs)
        except Abstain as why:
            raise self._abstain(str(func), why) from None
        finally:
            self._busy = False
        if result is not NotImplemented:
            return result
        with self._operations:
            result = func.decompose(*args, **kwargs)
            if result is NotImplemented and (definition := private.decomposition(func)):
                result = definition(*args, **kwargs)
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
        result = func(*args, **kwargs)
        outputs = result if isinstance(result, list | tuple) else [result]
        in_place = private.written_names(func)
        each = labels if isinstance(labels, tuple) else [labels] * len(outputs)
        for output, shadow in zip(outputs, each, strict=True):
            if isinstance(output, Tensor):
                if in_place and not output.untyped_storage().resizable() and shadow.any():
                    raise Abstain("it writes to memory that NumPy can read")
                shadows.write(output, shadow.to(output.device))
            elif shadow.any() and (output is not None or in_place):
                raise Abstain("a value of the input or the weights reaches Python")
        if self._watch and inputs and op.name not in _SELECTIONS:
            self._watch(inputs, each[0])
        return result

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
