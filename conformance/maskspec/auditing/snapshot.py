"""Remembering everything that modules hold, so that it can be put back."""

import sys
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import is_
from random import Random
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Generator, Tensor, nn
from torch.jit import ScriptModule

_DEPTH = 4
_LARGEST_CONTAINER = 10_000  # Larger ones are vocabularies, not state.
_MAPPINGS = (dict, OrderedDict, defaultdict)
_SEQUENCES = (list, deque, set)


class Snapshot:
    """The containers that modules hold, and what was in each. No tensor is copied."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._mappings: list[tuple[Any, dict[Any, Any]]] = []
        self._sequences: list[tuple[Any, list[Any]]] = []
        self._scripted: list[tuple[Any, dict[str, Any]]] = []
        self._undo: list[Callable[[], object]] = []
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
        if id(value) in self._seen or not depth:
            return
        inside: Iterable[Any] = ()
        if type(value) in (*_MAPPINGS, *_SEQUENCES) and len(value) <= _LARGEST_CONTAINER:
            if type(value) in _MAPPINGS:
                self._mappings.append((value, dict(value)))
                inside = value.values()
            else:
                self._sequences.append((value, list(value)))
                inside = value
        elif undo := _undoing(value):
            self._undo.append(undo)
        elif _is_plain_object(value):
            inside = [vars(value)]
        else:
            return
        self._seen.add(id(value))
        for part in inside:
            self._keep(part, depth - 1)

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for mapping, saved in self._mappings:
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
        lists = (
            (live, dict(enumerate(old))) for live, old in self._sequences if type(live) is list
        )
        for container, saved in (*self._mappings, *lists):
            for key, value in saved.items():
                if isinstance(value, Tensor):
                    container[key] = stand_in(value)
        for module, attributes in self._scripted:
            for name, value in attributes.items():
                setattr(module, name, stand_in(value) if isinstance(value, Tensor) else value)


def _undoing(value: object) -> Callable[[], object] | None:
    """How to put back a value that is changed in place, and is no container or tensor."""
    if isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _LARGEST_CONTAINER:
        return partial(np.copyto, value, value.copy())
    if isinstance(value, Generator | np.random.RandomState):
        state: Any = value.get_state()
        return partial(value.set_state, state)
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is Random else None


def _is_plain_object(value: object) -> bool:
    """A config or a cache, say. Loggers, locks and files are not the model's to roll back."""
    if isinstance(value, SimpleNamespace | Namespace):
        return True
    package = type(value).__module__.partition(".")[0]
    is_own = package == "__main__" or package not in (*sys.stdlib_module_names, "torch", "numpy")
    return (
        is_own and hasattr(value, "__dict__") and not isinstance(value, nn.Module | Tensor | type)
    )
