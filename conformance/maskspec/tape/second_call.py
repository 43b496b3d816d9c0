"""Calling a module again in the middle of a replay, where Python chose what to run."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from maskspec.core.targets import describe_error
from maskspec.runtime import private
from maskspec.runtime.bounds import check_indices
from maskspec.runtime.dispatched import tensors_in
from maskspec.runtime.randomness import reseed
from maskspec.runtime.rewrites import in_float64, without_dropout
from maskspec.tape import arguments
from maskspec.tape.graph import ModuleCall, Value


class CannotCall(Exception):
    """Gives the reason."""


def called_again(
    call: ModuleCall,
    tensor_of: Callable[[Value], Tensor],
    wanted: Sequence[Value],
    dtype: torch.dtype | None,
) -> dict[Value, Tensor]:
    """Its outputs, and those of `wanted` that it computes on the way.

    Dropout is off, since how many numbers it draws may depend on what Python chooses.
    """
    name, weights = type(call.module).__name__, list(call.module.parameters())
    if not all(type(each) is nn.Parameter and each.untyped_storage().nbytes() for each in weights):
        raise CannotCall(f"{name} needs the other ranks to run: watch it on one process")
    inside = [v for v in wanted if call.start < v.number < call.end and v not in call.outputs]
    found: dict[Value, Tensor] = {}

    def run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "c10d" in func.namespace:
            raise CannotCall(f"{name} needs the other ranks to run: watch it on one process")
        check_indices(func, args, kwargs)
        result = func(*args, **kwargs)
        for value in inside:
            node = value.node
            is_its_operation = node and (node.func, node.site) == (func, arguments.calling_site())
            if (
                is_its_operation
                and (made := tensors_in([result])[value.place]).shape == value.shape
            ):
                found[value] = made.clone()
        return result

    args, kwargs = arguments.mapped(call.arguments, Value, lambda value: tensor_of(value).clone())
    is_narrow = any(each.element_size() < 4 for each in weights)
    with ExitStack() as stack:
        for part, was_training in call.modes.items():
            stack.callback(setattr, part, "training", part.training)
            part.training = was_training
        reseed(0)
        stack.enter_context(private.FunctionMode(without_dropout))
        if dtype == torch.float64 or is_narrow:
            for weight in (each for each in weights if each.is_floating_point()):
                stack.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.double()
            stack.enter_context(private.FunctionMode(in_float64))
        stack.enter_context(private.OperationMode(run, blames=False))
        try:
            output = call.module.forward(*args, **kwargs)
        except Exception as error:
            raise CannotCall(f"called again, {name} {describe_error(error)}") from error
    outputs = [tensor for _, tensor in arguments.leaves(output)]
    pairs = [*zip(call.outputs, outputs, strict=False)]
    if len(outputs) != len(call.outputs) or len(found) < len(inside):
        raise CannotCall(f"called again, {name} computes other things")
    found |= {value: tensor for value, tensor in pairs if tensor.shape == value.shape}
    return {value: _laid_out(tensor, value, dtype) for value, tensor in found.items()}


def _laid_out(tensor: Tensor, value: Value, dtype: torch.dtype | None) -> Tensor:
    """As the operations after it expect it."""
    is_real = value.dtype.is_floating_point
    return tensor.to(torch.promote_types(value.dtype, dtype) if dtype and is_real else value.dtype)
