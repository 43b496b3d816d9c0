"""Recording every operation of one call, with its line, its module and its result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from maskspec.core.targets import calling_line
from maskspec.runtime import private

_MOST_KEPT = 2**26
"""Past this many elements, results are no longer kept."""


@dataclass(frozen=True)
class Record:
    name: str
    line: str
    module: nn.Module | None
    inputs: list[int]
    """The numbers of the records that made its arguments."""
    axes: list[int]
    is_pointwise: bool
    writes_an_input: bool
    value: Tensor


@contextmanager
def recording(
    records: list[Record], given: list[Any], fused: bool
) -> Iterator[Callable[[Tensor], int]]:
    """Gives a function that finds a tensor's record, or -1. `given` are the call's inputs."""
    modules: list[nn.Module] = []
    makers: dict[int, int] = {}
    writers: dict[int, int] = {}
    of_inputs, room = {_storage(tensor) for tensor in given}, _MOST_KEPT

    def maker(tensor: Tensor) -> int:
        return max(makers.get(id(tensor), -1), writers.get(_storage(tensor), -1))

    def record(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal room
        named = private.bound_arguments(func, args, kwargs)
        tensors = _plain_tensors(list(named.values()))
        inputs, result = [n for n in map(maker, tensors) if n >= 0], func(*args, **kwargs)
        if func.is_view and tensors and isinstance(tensors[0], nn.Parameter):
            return result
        axes, writes = named.get("dim", named.get("dims")), bool(private.written_names(func))
        for output in _plain_tensors([result]):
            makers[id(output)] = len(records)
            if writes:
                writers[_storage(output)] = len(records)
            room -= 0 if func.is_view else output.numel()
            records.append(
                Record(
                    func.overloadpacket.__name__,
                    calling_line(),
                    modules[-1] if modules else None,
                    inputs,
                    [axes] if isinstance(axes, int) else list(axes or ()),
                    torch.Tag.pointwise in func.tags,
                    writes and _storage(output) in of_inputs,
                    output.detach().clone() if room > 0 else torch.empty(0),
                )
            )
        return result

    own_thread = get_ident()

    def enter(module: nn.Module, _: object) -> None:
        if get_ident() == own_thread:
            # A helper that the model calls but does not hold, such as a kernel's, has no name.
            is_named = not modules or module in modules[-1].modules() or bool(module.state_dict())
            modules.append(module if is_named else modules[-1])

    def leave(*_: object) -> None:
        if get_ident() == own_thread:
            modules.pop()

    with ExitStack() as stack:
        # Global hooks, since a hook on a module turns off torch's fused path through it.
        stack.enter_context(register_module_forward_pre_hook(enter))
        stack.enter_context(register_module_forward_hook(leave, always_call=True))
        if not fused:
            stack.enter_context(private.FunctionMode(lambda f, args, kwargs: f(*args, **kwargs)))
        stack.enter_context(private.OperationMode(record))
        yield maker


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _plain_tensors(values: list[Any]) -> list[Tensor]:
    parts = [p for value in values for p in (value if isinstance(value, list | tuple) else [value])]
    tensors = (part for part in parts if type(part) in (Tensor, nn.Parameter))
    return [tensor for tensor in tensors if not tensor.is_nested and tensor.layout == torch.strided]


def moved(base: list[Record], other: list[Record]) -> list[Tensor]:
    """For each record of `base`, the elements that differ in another call of the same shape."""
    masks = [torch.full_like(r.value, "empty" not in r.name, dtype=torch.bool) for r in base]
    for number, (a, b) in enumerate(zip(base, other, strict=False)):
        if a.name == b.name and a.value.shape == b.value.shape:
            masks[number] &= (a.value != b.value) & ~(a.value.isnan() & b.value.isnan())
    return masks
