"""Remembering everything that modules hold, so that it can be put back."""

import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import islice
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from maskspec.runtime.randomness import is_generator, set_state, state_of

_DEPTH = 8
_MOST_ITEMS = 10_000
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
        self.generators: dict[Any, Any] = {}
        self._seen: set[int] = set()
        self._scalars: dict[int, float] = {}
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
        elif _is_plain_object(value):
            inside = [vars(value)]
        else:
            return
        self._seen.add(id(value))
        for part in islice(inside, _MOST_ITEMS) if inside else ():
            self._keep(part, depth - 1)

    def restore(self) -> None:
        for generator, state in self.generators.items():
            set_state(generator, state)
        for array, values in self._arrays:
            np.copyto(array, values)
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

    def move_counters_on(self, earlier: "Snapshot", calls: int) -> None:
        """Each number that has changed since `earlier` changes as much again, `calls` times."""
        before = {id(live): saved for live, saved in earlier._mappings}
        for live, saved in self._mappings:
            for name, value in saved.items():
                old = before.get(id(live), {}).get(name)
                if type(value) in (int, float) and type(old) in (int, float):
                    live[name] = value + calls * (value - old)
                elif (
                    isinstance(value, Tensor) and id(old) in earlier._scalars and value.numel() == 1
                ):
                    value.data += calls * (value.item() - earlier._scalars[id(old)])

    def with_scalars(self) -> "Snapshot":
        """Also remember each tensor that holds one number, since it may be changed in place."""
        held = (value for _, saved in self._mappings for value in saved.values())
        self._scalars = {
            id(each): each.item()
            for each in held
            if isinstance(each, Tensor) and each.numel() == 1 and each.dtype != torch.bool
        }
        return self

    def summary(self, tensors: bool = True) -> list[tuple[object, object]]:
        """Each number held, and the sum of each tensor that is no parameter, with its name."""
        held = [pair for _, saved in self._mappings for pair in islice(saved.items(), _MOST_ITEMS)]
        held += [
            ("a list", value)
            for _, items in self._sequences
            for value in (len(items), *items[:_MOST_ITEMS])
        ]
        held += [(name, part) for name, value in held if isinstance(value, tuple) for part in value]
        held += [("an array", float(v.sum())) for _, v in self._arrays if v.dtype.kind in "biuf"]
        return [
            (name, repr(value.detach().sum().item() if type(value) is Tensor else value))
            for name, value in held
            if type(value) in (int, float, bool)
            or (tensors and type(value) is Tensor and not value.is_meta)
        ]


def _is_plain_object(value: object) -> bool:
    """A config or a cache, say. Loggers, locks and files are not the model's to roll back."""
    if isinstance(value, SimpleNamespace | Namespace):
        return True
    package = type(value).__module__.partition(".")[0]
    is_own = package == "__main__" or package not in _LIBRARIES
    return (
        is_own and hasattr(value, "__dict__") and not isinstance(value, nn.Module | Tensor | type)
    )
