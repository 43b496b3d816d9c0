"""Remembering everything that modules hold, so that it can be put back."""

import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import cache
from itertools import islice
from operator import is_
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.jit import ScriptModule

from maskspec.runtime.randomness import is_generator, set_state, state_of

_DEPTH = 8
MOST_ITEMS = 10_000
"""A longer container, such as a vocabulary, is restored whole. Only so many items are opened."""
_SHORT = 400
_LARGEST_ARRAY = 2**20
_MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_SEQUENCES = (list, deque, set)
_ATOMS = {int, float, bool, str, type(None)}
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"}


class Snapshot:
    """The containers that modules hold, and what was in each. No tensor is copied."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._mappings: list[tuple[Any, dict[Any, Any]]] = []
        self._sequences: list[tuple[Any, list[Any]]] = []
        self._scripted: list[tuple[Any, dict[str, Any]]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._slots: list[tuple[Any, dict[str, Any]]] = []
        self.generators: dict[Any, Any] = {}
        self._seen: set[int] = set()
        for module in modules:
            if isinstance(module, ScriptModule):  # Its state lives in C++, behind setattr.
                held = (
                    *module.named_parameters(recurse=False),
                    *module.named_buffers(recurse=False),
                )
                self._scripted.append((module, {"training": module.training, **dict(held)}))
            else:
                self._keep(vars(module), _DEPTH)

    def _keep(self, value: Any, depth: int) -> None:
        if type(value) in _ATOMS or id(value) in self._seen or not depth:
            return
        inside: Iterable[Any] = ()
        if type(value) in _MAPPINGS or type(value) in _SEQUENCES:
            if type(value) in _MAPPINGS:
                self._mappings.append((value, dict(value)))
                inside = value.values()
            else:
                self._sequences.append((value, list(value)))
                inside = value
        elif isinstance(value, tuple):
            inside = value
        elif is_generator(value):
            self.generators[value] = state_of(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.size <= _LARGEST_ARRAY:
                self._arrays.append((value, value.copy()))
        elif is_plain_object(value):
            self._slots.append((value, slots := slots_of(value)))
            inside = [getattr(value, "__dict__", None), *slots.values()]
        else:
            return
        self._seen.add(id(value))
        for part in islice(inside, MOST_ITEMS) if inside else ():
            self._keep(part, depth - 1)

    def restore(self) -> None:
        for generator, state in self.generators.items():
            set_state(generator, state)
        for array, values in self._arrays:
            np.copyto(array, values)
        for holder, slots in self._slots:
            for name, value in slots.items():
                if getattr(holder, name, None) is not value:
                    object.__setattr__(holder, name, value)
        for mapping, saved in self._mappings:
            if not mapping and not saved:  # As most of a module's hooks are.
                continue
            if len(mapping) != len(saved) or not all(map(is_, mapping.values(), saved.values())):
                mapping.clear()
                mapping.update(saved)
        for sequence, items in self._sequences:
            if len(sequence) != len(items) or not all(map(is_, sequence, items)):
                sequence.clear()
                (sequence.update if isinstance(sequence, set) else sequence.extend)(items)
        for module, attributes in self._scripted:
            for name, value in attributes.items():
                setattr(module, name, value)

    def replace_tensors(self, stand_in: Callable[[Tensor], Tensor]) -> None:
        def replaced(value: Any) -> Any:
            if isinstance(value, tuple) and any(isinstance(part, Tensor | tuple) for part in value):
                parts = [replaced(part) for part in value]
                try:
                    return getattr(value, "_make", type(value))(parts)
                except TypeError:  # A kind of tuple that is built in some other way.
                    return value
            return stand_in(value) if isinstance(value, Tensor) else value

        items = [(live, saved.items()) for live, saved in self._mappings if saved]
        lists = [(live, enumerate(old)) for live, old in self._sequences if type(live) is not set]
        for container, pairs in (*items, *lists):
            for key, value in pairs:
                if isinstance(value, Tensor | tuple):
                    container[key] = replaced(value)
        for module, attributes in self._scripted:
            for name, value in attributes.items():
                setattr(module, name, replaced(value))

    def whole_numbers(self) -> list[int]:
        """Those held singly, or in a short container or array, such as a set of stop ids."""
        groups: list[Any] = [[*saved.values(), *saved] for _, saved in self._mappings]
        groups += [items for _, items in self._sequences]
        values = [value for group in groups if len(group) <= _SHORT for value in group]
        for value in values[:]:
            if isinstance(value, tuple | frozenset) and len(value) <= _SHORT:
                values += value
            elif type(value) in (Tensor, np.ndarray) and value.ndim == 1 and len(value) <= 8:
                values += value.tolist()
        return [value for value in values if type(value) is int]


def slots_of(value: object) -> dict[str, Any]:
    """The attributes that an object keeps in `__slots__`."""
    kind: type = type(value)
    return {name: getattr(value, name) for name in _slot_names(kind) if hasattr(value, name)}


@cache
def _slot_names(kind: type) -> list[str]:
    attributes = (each for base in kind.__mro__ for each in vars(base).items())
    return [name for name, attribute in attributes if isinstance(attribute, MemberDescriptorType)]


def is_plain_object(value: object) -> bool:
    """A config or a cache, say. Loggers, locks and files are not the model's to roll back."""
    if isinstance(value, SimpleNamespace | Namespace):
        return True
    package = type(value).__module__.partition(".")[0]
    is_own = package == "__main__" or package not in _LIBRARIES
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return is_own and has_attributes and not isinstance(value, nn.Module | Tensor | type)
