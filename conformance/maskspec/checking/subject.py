"""Calling a user's function on a case."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from maskspec.checking.block_masks import as_flex_attention_applies, is_block_mask
from maskspec.checking.mask_parameters import Names, in_its_own_terms
from maskspec.core import arrays as boundary
from maskspec.core.arrays import Arrays, is_tensor, to_numpy
from maskspec.core.targets import describe_error, name_of
from maskspec.reporting import progress
from maskspec_spec.axes import as_given, as_judged
from maskspec_spec.cases import Case, Outcome
from maskspec_spec.contract import Contract
from maskspec_spec.floats import Array
from maskspec_spec.law import NoEvidence, Raised, Violation, require

_MOST_PIECES = 100_000


def call(
    fn: Callable[..., object],
    contract: Contract,
    arrays: Arrays,
    case: Case,
    reusing: Outcome | None,
    names: Names | None = None,
) -> Outcome:
    given = in_its_own_terms(case.arguments, names or {})
    progress.announce(_described(fn, case, given), contract.size(case))
    with _autograd(arrays, case):
        arguments = {n: _native(contract, arrays, case, n, value) for n, value in given.items()}
        if reusing and not reusing.changed_arguments():
            arguments = {n: _refilled(reusing.arguments[n], new) for n, new in arguments.items()}
        named = {name: value for name, value in arguments.items() if name not in contract.required}
        positional = [arguments[name] for name in contract.required]
        try:
            with progress.running_the_subject():
                result = fn(*positional, **named)
                if isinstance(result, Iterator):
                    result = list(islice(result, _MOST_PIECES))
        except (Violation, NoEvidence):
            raise
        except (Exception, SystemExit) as error:
            raise Raised(describe_error(error)) from error
    parts = _parts(
        contract, as_flex_attention_applies(result, case) if is_block_mask(result) else result
    )
    return Outcome(
        arguments,
        dtypes=[boundary.dtype_name(getattr(part, "dtype", "list")) for part in parts],
        devices=[str(part.device) if is_tensor(part) else "cpu" for part in parts],
        detached=case.gradients and not getattr(parts[0], "requires_grad", False),
        results=partial(_results, parts),
        changed_arguments=lambda: [n for n, now in arguments.items() if not _same(now, given[n])],
        edited=partial(_edited, parts),
        gradients=partial(_gradients, case, arguments, parts),
    )


def _described(fn: object, case: Case, given: Mapping[str, Any]) -> str:
    def outline(name: str, value: Any) -> str:
        if isinstance(value, np.ndarray):
            return f"{name} of shape {value.shape}"
        return f"{name} of {len(value)} rows" if isinstance(value, list) else f"{name}={value}"

    arguments = ", ".join(outline(name, value) for name, value in given.items())
    conditions = [*dict.fromkeys(case.dtypes.values()), *filter(None, [case.mode])]
    return ", in ".join([f"{name_of(fn)}({arguments})", *conditions])


def _autograd(arrays: Arrays, case: Case) -> AbstractContextManager[object]:
    if arrays != "torch":
        return nullcontext()
    import torch

    torch.clear_autocast_cache()  # It would serve a refilled argument's old values.
    stack = ExitStack()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.set_grad_enabled(case.gradients))
    return stack


def _native(contract: Contract, arrays: Arrays, case: Case, name: str, value: Any) -> Any:
    def convert(values: Array) -> Any:
        return boundary.native(values, arrays, case.dtypes.get(name), case.device, case.layout)

    if name == "dtype":
        return boundary.native_dtype(value, arrays)
    if name == "device":
        return boundary.native_device(value, arrays)
    if isinstance(value, list):
        return [tuple(map(convert, row)) for row in value]
    if case.gradients and name in contract.differentiable:
        return convert(value).requires_grad_()
    return convert(value) if isinstance(value, np.ndarray) else value


def _parts(contract: Contract, result: Any) -> list[Any]:
    if result is None:
        raise Violation(f"returned None, expected {contract.returns}")
    if not contract.many:
        return [result]
    stacked = contract.shapes is None and getattr(result, "ndim", 0) > 0
    if not (stacked or isinstance(result, tuple | list)):
        raise Violation(f"returned a {type(result).__name__}, expected {contract.returns}")
    if contract.grouped and len(result) == 3 and all(map(_is_group, result[:2])):
        return [*result[0], *result[1], result[2]]
    return list(result)


def _is_group(part: Any) -> bool:
    """Whether this holds one (B, T) array for each stream, rather than being one."""
    if not (isinstance(part, tuple | list) and part):
        return False
    if isinstance(part[0], list):
        return bool(part[0]) and isinstance(part[0][0], list)
    return getattr(part[0], "ndim", 0) == 2


def _results(parts: list[Any]) -> tuple[Array, ...]:
    try:
        return tuple(map(to_numpy, parts))
    except (TypeError, ValueError, RuntimeError) as error:
        raise Violation(f"its result cannot be read: {error}") from error


@contextmanager
def _edited(parts: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(boundary.overwritten(part))
        yield


def _gradients(
    case: Case, arguments: dict[str, Any], parts: list[Any], cotangent: Array
) -> dict[str, Array]:
    require(case.gradients, "no gradients: they need torch arrays and gradients=True")
    if not getattr(output := parts[0], "requires_grad", False):
        raise Violation("its result is detached from its inputs, so nothing would train")
    import torch

    leaves = {n: v for n, v in arguments.items() if getattr(v, "requires_grad", False)}
    given = np.array(as_given(cotangent, case.axes), order="C")
    weights, inputs = torch.from_numpy(given).to(output), list(leaves.values())
    try:
        with progress.running_the_subject():
            if _has_own_backward(output):
                output.backward(weights)
                found = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
            else:
                found = list(torch.autograd.grad(output, inputs, weights, materialize_grads=True))
    except Exception as error:
        raise Raised(f"its backward pass {describe_error(error)}") from error
    return {n: as_judged(to_numpy(x), case.axes) for n, x in zip(leaves, found, strict=True)}


def _has_own_backward(output: Any) -> bool:
    """Whether a backward pass written in Python is on its way.

    A reentrant checkpoint's refuses `autograd.grad`, which leaves other tensors' `.grad` alone.
    """
    from torch.autograd.function import BackwardCFunction

    seen, nodes = set(), {output.grad_fn} - {None}
    while nodes:
        if any(isinstance(node, BackwardCFunction) for node in nodes):
            return True
        seen |= nodes
        nodes = {after for node in nodes for after, _ in node.next_functions} - seen - {None}
    return False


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


def _refilled(old: Any, new: Any) -> Any:
    if isinstance(old, tuple) or (isinstance(old, list) and old and isinstance(old[0], tuple)):
        return type(old)(map(_refilled, old, new))
    if not (is_tensor(old) or isinstance(old, np.ndarray | list)):
        return new
    boundary.assign(old, new)
    return old
