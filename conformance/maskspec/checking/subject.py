"""Calling a user's function on a case."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from maskspec import arrays as boundary
from maskspec.arrays import Arrays, is_tensor, to_numpy
from maskspec.targets import describe_error
from maskspec_spec.cases import Case, Outcome
from maskspec_spec.contracts import Contract
from maskspec_spec.floats import Array
from maskspec_spec.law import Detached, Halt, Violation, require

_MOST_PIECES = 100_000


@dataclass(frozen=True)
class Call:
    case: Case
    arguments: dict[str, Any]
    parts: list[Any]

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(boundary.dtype_name(getattr(part, "dtype", "list")) for part in self.parts)

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(str(part.device) if is_tensor(part) else "cpu" for part in self.parts)

    def results(self) -> tuple[Array, ...]:
        try:
            return tuple(map(to_numpy, self.parts))
        except Exception as error:
            raise Violation(f"its result cannot be read: {error}") from error

    def changed_arguments(self) -> list[str]:
        return [name for name, now in self.arguments.items() if not _same(now, self.case[name])]

    @contextmanager
    def edited(self) -> Iterator[None]:
        with ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(boundary.overwritten(part))
            yield

    def gradients(self, cotangent: Array) -> dict[str, Array]:
        output = self.parts[0]
        require(self.case.gradients, "no gradients: they need torch arrays and gradients=True")
        if not getattr(output, "requires_grad", False):
            raise Detached("its result is detached from its inputs, so nothing would train")
        import torch

        leaves = {n: v for n, v in self.arguments.items() if getattr(v, "requires_grad", False)}
        weights = torch.tensor(cotangent, dtype=output.dtype, device=output.device)
        try:
            found = torch.autograd.grad(
                output, list(leaves.values()), weights, retain_graph=True, materialize_grads=True
            )
        except Exception as error:
            raise Violation(f"its backward pass {describe_error(error)}") from error
        return dict(zip(leaves, map(to_numpy, found), strict=True))


def _same(now: Any, given: Any) -> bool:
    if isinstance(given, list | tuple):
        return len(now) == len(given) and all(map(_same, now, given))
    if not isinstance(given, np.ndarray):
        return True
    try:
        values = to_numpy(now)
    except (TypeError, ValueError):  # A list that the subject made ragged.
        return False
    return not (values.size or given.size) or np.array_equal(values, given, equal_nan=True)


@dataclass
class Function:
    """A Python callable as a subject."""

    fn: Callable[..., object]
    contract: Contract
    arrays: Arrays
    has_meta_device: bool
    shares_memory: bool = True
    causal_without_mask: bool | None = None
    halted: bool = False
    calls: int = 0
    seconds: float = 0.0

    def call(self, case: Case, reusing: Outcome | None = None) -> Call:
        require(not self.halted, "the subject broke down")
        with self._autograd(case):
            arguments = {name: self._native(name, case) for name in case.arguments}
            if isinstance(reusing, Call) and not reusing.changed_arguments():
                arguments = {
                    n: _refilled(reusing.arguments[n], new) for n, new in arguments.items()
                }
            required = self.contract.required
            named = {name: value for name, value in arguments.items() if name not in required}
            started = perf_counter()
            try:
                result = self.fn(*(arguments[name] for name in required), **named)
                parts = self._parts(result)
            except Violation as violation:
                self.halted = isinstance(violation, Halt)
                raise
            except (Exception, SystemExit) as error:
                raise Violation(describe_error(error)) from error
            finally:
                self.calls += 1
                self.seconds += perf_counter() - started
        return Call(case, arguments, parts)

    def _autograd(self, case: Case) -> AbstractContextManager[object]:
        if self.arrays != "torch":
            return nullcontext()
        import torch

        stack = ExitStack()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(case.gradients))
        return stack

    def _native(self, name: str, case: Case) -> Any:
        def convert(values: Array) -> Any:
            dtype = case.dtypes.get(name)
            return boundary.native(values, self.arrays, dtype, case.device, case.layout)

        value = case[name]
        if name == "dtype":
            return boundary.native_dtype(value, self.arrays)
        if name == "device":
            return boundary.native_device(value, self.arrays)
        if name == "batch":
            return [tuple(map(convert, row)) for row in value]
        if case.gradients and name in self.contract.differentiable:
            return convert(value).requires_grad_()
        return convert(value) if isinstance(value, np.ndarray) else value

    def _parts(self, result: Any) -> list[Any]:
        if result is None:
            raise Violation(f"returned None, expected {self.contract.returns}")
        if not self.contract.many:
            return [result]
        ordered = isinstance(result, tuple | list | Iterator)
        if not ordered and not (self.contract.shapes is None and hasattr(result, "shape")):
            kind = type(result).__name__
            raise Violation(f"returned a {kind}, expected {self.contract.returns}")
        parts = [part for _, part in zip(range(_MOST_PIECES), result, strict=False)]
        if self.contract.name == "collate" and len(parts) == 3 and _is_group(parts[0]):
            return [*parts[0], *parts[1], parts[2]]
        return parts


def _is_group(part: Any) -> bool:
    """Whether this holds one (B, T) array for each stream, rather than being one."""
    return isinstance(part, tuple | list) and len(part) > 0 and np.ndim(part[0]) == 2


def _refilled(old: Any, new: Any) -> Any:
    if isinstance(old, tuple) or (isinstance(old, list) and old and isinstance(old[0], tuple)):
        return type(old)(map(_refilled, old, new))
    if not (is_tensor(old) or isinstance(old, np.ndarray | list)):
        return new
    boundary.assign(old, new)
    return old
