"""A call of an outermost module, as a script made it, and making it again with other inputs."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from copy import copy
from dataclasses import dataclass, field, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from maskspec.core.targets import read_signature
from maskspec.runtime import private

_LAST_OUTPUTS = 8
"""The predictions are among so many last outputs of a call's modules."""


@dataclass(frozen=True)
class Place:
    """Where a tensor comes from: which call of which module, and where in its output."""

    module: nn.Module
    number: int
    path: str


def base_of(ids: Tensor) -> Tensor:
    """The tensor that this one is a view of, if both have one shape; else itself."""
    base = private.view_base(ids)
    return base if base is not None and base.shape == ids.shape else ids


def _is_record(value: Any) -> bool:
    is_instance = is_dataclass(value) and not isinstance(value, type)
    return (is_instance or isinstance(value, SimpleNamespace)) and hasattr(value, "__dict__")


def mapped(value: Any, change: Callable[[str, Tensor], Any], path: str = "") -> Any:
    """A copy of a tree with each tensor changed. `change` is also given the tensor's path."""

    def part(key: object, inner: Any) -> Any:
        return mapped(inner, change, f"{path}.{key}" if path else str(key))

    if isinstance(value, Tensor):
        return change(path, value)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([part(*each) for each in enumerate(value)])
    if isinstance(value, MutableMapping):
        new = copy(value)
        for key in value:
            new[key] = part(key, value[key])
        return new
    if _is_record(value):
        other = copy(value)
        vars(other).update({key: part(key, inner) for key, inner in vars(value).items()})
        return other
    return value


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor of a tree, with the path that `mapped` gives it."""
    parts: Any = ()
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, tuple | list):
        parts = enumerate(value)
    elif isinstance(value, Mapping):
        parts = value.items()
    elif _is_record(value):
        parts = vars(value).items()
    for key, inner in parts:
        yield from tensors_in(inner, f"{path}.{key}" if path else str(key))


@dataclass(eq=False)
class ModuleCall:
    module: nn.Module
    arguments: dict[str, Any]
    """By parameter name. Tensors are copies, or the (call, path) that made them."""
    positional: list[str]
    autocast: dict[str, torch.dtype]
    training: dict[nn.Module, bool]
    is_replayable: bool = True
    """False if an argument was computed from the weights outside any module."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    last_outputs: deque[tuple[Place, Tensor]] = field(
        default_factory=lambda: deque(maxlen=_LAST_OUTPUTS)
    )
    counts: Counter[nn.Module] = field(default_factory=Counter)
    nearby: list[nn.Module] = field(default_factory=list)
    """Other modules that the calling code holds, such as a head that a fused loss will use."""
    earlier: dict[str, tuple["ModuleCall", str]] = field(default_factory=dict)
    """By path, the arguments that are another call's outputs."""
    embedded: set[str] = field(default_factory=set)
    """The paths of the arguments that go straight into an embedding."""
    _paths: dict[int, str] = field(default_factory=dict)

    @classmethod
    def starting(
        cls,
        module: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        before: Sequence["ModuleCall"],
    ) -> "ModuleCall":
        names = _positional_names(module, len(args))
        devices = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in devices}
        call = cls(module, {}, names, autocast, {part: part.training for part in module.modules()})
        made = {id(t): (other, path) for other in before for path, t in other.outputs.items()}

        def kept(path: str, tensor: Tensor) -> Tensor:
            call._paths.setdefault(id(tensor), path)
            if id(tensor) in made:
                call.earlier[path] = made[id(tensor)]
            elif tensor.grad_fn is not None:
                call.is_replayable = False
            else:
                return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
            return torch.empty(0)

        call.arguments = mapped({**dict(zip(names, args, strict=True)), **kwargs}, kept)
        return call

    def note_input(self, module: nn.Module, args: Sequence[Any]) -> None:
        if (
            isinstance(module, nn.Embedding)
            and args
            and (path := self._paths.get(id(args[0]), self._paths.get(id(base_of(args[0])))))
        ):
            self.embedded.add(path)

    def note_output(self, module: nn.Module, output: Any) -> None:
        for path, tensor in tensors_in(output):
            if tensor.requires_grad and tensor.ndim >= 2 and not tensor.is_nested:
                if not any(tensor is known for _, known in self.last_outputs):
                    self.last_outputs.append((Place(module, self.counts[module], path), tensor))
                break  # Later ones are caches, attention weights or earlier layers.
        self.counts[module] += 1

    def chain(self) -> list["ModuleCall"]:
        """The calls whose outputs this one is given, in order, and then itself."""
        before = [call for other, _ in self.earlier.values() for call in other.chain()]
        return [*dict.fromkeys(before), self]

    def inputs(self) -> dict[str, Tensor]:
        """The tensors that the script gave to the chain, by name."""
        found: dict[str, Tensor] = {}
        for call in self.chain():
            given = tensors_in(call.arguments)
            found |= {
                self._name(call, p): t
                for p, t in given
                if p not in call.earlier and not t.requires_grad
            }
        return found

    def _name(self, call: "ModuleCall", path: str) -> str:
        chain = self.chain()
        return path if call is chain[0] else f"{path} of call {chain.index(call) + 1}"

    def again(self, changed: Mapping[str, Tensor]) -> None:
        outputs: dict[ModuleCall, dict[str, Tensor]] = {}
        for call in self.chain():

            def given(path: str, tensor: Tensor, call: ModuleCall = call) -> Tensor:
                if path in call.earlier:
                    return outputs[call.earlier[path][0]][call.earlier[path][1]]
                return changed.get(
                    self._name(call, path), tensor if tensor.requires_grad else tensor.clone()
                )

            named = mapped(call.arguments, given)
            with call._autocasting():
                output = call.module(*[named.pop(name) for name in call.positional], **named)
            outputs[call] = dict(tensors_in(output))

    def _autocasting(self) -> AbstractContextManager[object]:
        stack = ExitStack()
        for kind, dtype in self.autocast.items():
            stack.enter_context(torch.autocast(kind, dtype))
        return stack


def _positional_names(module: nn.Module, count: int) -> list[str]:
    """A wrapper that takes *args is named after the module that it wraps."""
    names: list[str] = []
    for part in list(module.modules())[:4]:
        with suppress(ValueError):
            formals = read_signature(part.forward).parameters.values()
            names = [
                f.name for f in formals if f.kind in (f.POSITIONAL_ONLY, f.POSITIONAL_OR_KEYWORD)
            ]
        if len(names) >= count:
            break
    return [names[n] if n < len(names) else f"argument {n}" for n in range(count)]
