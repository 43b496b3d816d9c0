"""Running one operation, and labelling what it writes.

Layers repeat, and so do traces. An operation that is given what an earlier one was given takes that
one's labels, and its rule does not run again.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from maskspec.runtime import private
from maskspec.runtime.dispatched import Dispatched
from maskspec.runtime.rewrites import products_in_float32
from maskspec.taint import (
    elementwise,
    mixing,  # noqa: F401  (it fills RULES)
    selecting,  # noqa: F401  (so does this)
)
from maskspec.taint.memo import Memo
from maskspec.taint.operation import RULES, Operation
from maskspec.taint.shadows import (
    CONSTANT,
    FIRST_INPUT,
    WEIGHT,
    Abstain,
    Cells,
    Shadow,
    Shadows,
    fills_its_storage,
    joined,
    overall,
)

_DRAWS = {"rand_like", "randn_like", "randint_like", "normal", "uniform", "bernoulli", "random"}
_DRAWS |= {"exponential", "log_normal", "cauchy", "geometric"}
_OVERFLOW = ("exp", "exp2", "expm1", "sinh", "cosh")
_BOUNDED = ("sigmoid", "tanh", "clamp", "clamp_max", "minimum", "nan_to_num", "reciprocal")
# x * 0 counts as a constant, but its sign is x's.
_READ_THE_SIGN_OF_ZERO = ("copysign", "signbit", "atan2", "angle")


@dataclass(frozen=True)
class Labelled:
    """All that labelling one operation did."""

    cells: list[Cells | None]
    overflows: bool
    extremes: bool


@dataclass(frozen=True)
class Labeller:
    shadows: Shadows
    memo: Memo[Labelled]

    def result(self, call: Dispatched) -> Any:
        """Without labels."""
        result = products_in_float32(call.func, call.args, call.kwargs)
        returns_what_it_writes = call.tensors and result is call.tensors[0]
        # The schema of batch norm does not say that it writes to its statistics.
        if (
            call.operator.writes or "batch_norm" in call.operator.name
        ) and not returns_what_it_writes:
            self.shadows.forget_contents(call.tensors)
        return result

    def labelled_result(self, call: Dispatched) -> Any:
        """NotImplemented if the operation needs decomposing."""
        func, name, shadows = call.func, call.operator.name, self.shadows
        if func.namespace != "aten":
            raise Abstain("it is a custom kernel")
        if name == "lift_fresh" and not shadows.knows(call.tensors[0]):
            shadows.fill(call.tensors[0], CONSTANT)
        if name in ("set", "resize", "resize_as") and call.tensors[0].numel():
            raise Abstain("it changes a tensor's storage")
        if call.operator.is_view:
            for tensor in call.tensors:
                shadows.meet(tensor)
            # Some, such as reshape under inference_mode, may copy after all.
            return NotImplemented if call.operator.may_copy else call.run()
        key = self._key(call)
        if key is not None and (known := self.memo.get(key)):
            return self._as_before(call, known)
        return self._by_its_rule(call, key)

    def _key(self, call: Dispatched) -> Hashable:
        """Everything that a rule can read. None if that cannot be told."""
        shadows = self.shadows
        if shadows.at_these_values:
            return None
        if call.operator.writes and not fills_its_storage(call.tensors[0]):
            return None
        contents = [shadows.contents(tensor) for tensor in call.tensors]
        if None in contents:
            return None
        return call.signature, shadows.top, shadows.extremes, *contents

    def _as_before(self, call: Dispatched, known: Labelled) -> Any:
        result = self.result(call)
        outputs = _outputs(result)
        for output, cells in zip(outputs, known.cells, strict=True):
            if cells is not None:
                self.shadows.assign(output, cells)
        self.shadows.extremes = known.extremes
        self._note_overflow(outputs, known.overflows)
        return result

    def _by_its_rule(self, call: Dispatched, key: Hashable) -> Any:
        shadows, writes = self.shadows, call.operator.writes
        arguments = private.bound_arguments(call.func, call.args, call.kwargs)
        op = Operation(call.func, call.operator.name, arguments, shadows)
        inputs = [op.shadow(tensor) for tensor in op.tensors()]
        labels = _labels(op, call, inputs)
        if labels is None:
            return NotImplemented
        overflows = _overflows(op, inputs)
        distinct = labels if isinstance(labels, tuple) else (labels,)
        has_constants = any(not shadow[0].all() for shadow in distinct)
        constants_id = object() if has_constants else None
        result = self.result(call)
        outputs = _outputs(result)
        each = labels if isinstance(labels, tuple) else [labels] * len(outputs)
        for place, (output, shadow) in enumerate(zip(outputs, each, strict=True)):
            if isinstance(output, Tensor):
                if writes and not output.untyped_storage().resizable() and shadow.any():
                    raise Abstain("it writes to memory that NumPy can read")
                made_by = (constants_id, place) if has_constants else None
                shadows.write(output, shadow.to(output.device), made_by)
            elif shadow.any() and (output is not None or writes):
                raise Abstain("a value of the input or the weights reaches Python")
        self._note_overflow(outputs, overflows)
        tensors = [output for output in outputs if isinstance(output, Tensor)]
        if key is not None and all(map(fills_its_storage, tensors)):
            cells = [shadows.shared(o) if isinstance(o, Tensor) else None for o in outputs]
            known = Labelled(cells, overflows, shadows.extremes)
            self.memo.keep(key, known, sum(c.labels.nbytes for c in cells if c is not None))
        return result

    def _note_overflow(self, outputs: Sequence[Any], overflows: bool) -> None:
        for output in outputs if overflows else ():
            if isinstance(output, Tensor) and output.is_floating_point():
                self.shadows.unbounded.add(output.untyped_storage())


def _outputs(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else [result]


def _overflows(op: Operation, inputs: list[Shadow]) -> bool:
    """Whether this is an exponential of the input, or passes one on element by element."""
    if op.name in _OVERFLOW:
        return bool(inputs[0][0].max() >= FIRST_INPUT)
    passes_on = op.name == "_to_copy" or torch.Tag.pointwise in op.func.tags
    storages = (tensor.untyped_storage() for tensor in op.tensors())
    return (
        passes_on and op.name not in _BOUNDED and any(s in op.shadows.unbounded for s in storages)
    )


def _may_read_a_zero(op: Operation) -> bool:
    """A zero that copysign gives its sign to makes no difference but to that zero's sign."""
    if not op.shadows.at_these_values:
        return True
    if op.name == "copysign":
        return bool(((op["other"] == 0) & (op["self"] != 0)).any())
    return any(bool((tensor == 0).any()) or tensor.is_complex() for tensor in op.tensors())


def _labels(
    op: Operation, call: Dispatched, inputs: list[Shadow]
) -> Shadow | tuple[Shadow, ...] | None:
    """None if there is no rule."""

    def scalar(latest: int, earliest: int = 0) -> Shadow:
        return torch.tensor([latest, earliest], dtype=op.shadows.dtype, device="cpu")

    operator, tags = call.operator, op.func.tags
    if op.name in _READ_THE_SIGN_OF_ZERO and _may_read_a_zero(op):
        raise Abstain("it reads the sign of zero")
    if operator.is_shape_only:
        return scalar(CONSTANT)
    if operator.is_uninitialised:
        return scalar(op.shadows.top, op.shadows.top)
    overwrites = op.name.endswith("_like") or operator.writes == ["self"]
    if op.name in _DRAWS and overwrites and len(inputs) == 1:
        return scalar(WEIGHT)  # Like a weight, a random draw may hold anything but the input.
    highest = max((int(shadow[0].max()) for shadow in inputs), default=CONSTANT)
    if highest == CONSTANT:
        return scalar(WEIGHT if operator.draws and op["dropout_p"] != 0 else CONSTANT)
    if op.name in RULES:
        return RULES[op.name](op)
    if torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags:
        raise Abstain("a value of the input or the weights reaches Python, or sets a shape")
    if torch.Tag.pointwise in tags:
        return elementwise.pointwise(op)
    if highest == WEIGHT and not operator.writes and op.name != "native_batch_norm":
        op.note_extremes(*op.arguments.values())
        return joined(*map(overall, inputs))
    return None
