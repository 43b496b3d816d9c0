"""Every private name of torch that maskspec uses."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def write_count(tensor: Tensor) -> int:
    """Rises with each in-place write."""
    return tensor._version


class OperationMode(TorchDispatchMode):
    """Sends every ATen operation to `handle`."""

    def __init__(self, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes longer than most audits.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(func, args, kwargs or {})


def bound_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operation's arguments by name, with defaults."""
    return {
        formal.name: args[place]
        if place < len(args)
        else kwargs.get(formal.name, formal.default_value)
        for place, formal in enumerate(operation._schema.arguments)
    }


def written_names(operation: Any) -> list[str]:
    formals = operation._schema.arguments
    return [formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write]


def decomposition(operation: Any) -> Callable[..., Any] | None:
    """torch's own definition of an operation in simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operation)


def is_composite(operation: Any) -> bool:
    return bool(
        operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    )


def uncompiled() -> AbstractContextManager[object]:
    """torch.compile would compile anew for each setting, and cannot follow swapped weights."""
    if not sys.modules.keys() & {"torch._dynamo", "torch.nn.attention.flex_attention"}:
        return nullcontext()
    if hasattr(torch.compiler, "set_stance"):
        stack = ExitStack()
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        return stack
    patched: AbstractContextManager[object] = import_module("torch._dynamo").config.patch(
        disable=True
    )
    return patched
