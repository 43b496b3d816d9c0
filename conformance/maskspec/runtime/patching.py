"""Replacing another library's function for a while, whenever and however it is imported."""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import Any
from unittest.mock import patch


class _NotifyingLoader:
    """Stands in for a module's loader until the module starts to run."""

    def __init__(self, loader: Any, on_import: Callable[[], object]) -> None:
        self._loader, self._on_import = loader, on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._on_import()


class _NotifyingFinder:
    def __init__(self, names: Sequence[str], on_import: Callable[[str], object]) -> None:
        self._names, self._on_import = names, on_import

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                loader: Any = spec.loader and _NotifyingLoader(spec.loader, lambda: self.tell(name))
                spec.loader = loader
                return spec
        return None

    def tell(self, name: str) -> None:
        if self in sys.meta_path:
            self._on_import(name)


@contextmanager
def when_imported(names: Sequence[str], on_import: Callable[[str], object]) -> Iterator[None]:
    """Call `on_import` for each of these modules: now if it is loaded, or else once it is."""
    finder = _NotifyingFinder(names, on_import)
    sys.meta_path.insert(0, finder)
    try:
        for name in names:
            if sys.modules.get(name) is not None:
                on_import(name)
        yield
    finally:
        sys.meta_path.remove(finder)


def is_immutable(kind: type) -> bool:
    return bool(kind.__flags__ & 1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE


@contextmanager
def method_replaced(kind: type, name: str, method: object) -> Iterator[None]:
    """Of a compiled class too, whose instances are often made by compiled code."""
    if not is_immutable(kind):
        with patch.object(kind, name, method):
            yield
        return
    [attributes] = gc.get_referents(vars(kind))
    original = attributes[name]

    def put(value: object) -> None:
        attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))

    put(method)
    try:
        yield
    finally:
        put(original)


@contextmanager
def replaced_everywhere(replacements: Sequence[tuple[Any, Any]]) -> Iterator[None]:
    """Replace each (old, new) in every module, which covers `from library import function`."""
    _rebind(replacements)
    try:
        yield
    finally:
        _rebind([(new, old) for old, new in replacements])


def _rebind(replacements: Sequence[tuple[Any, Any]]) -> None:
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    # `vars` would load a lazy module.
    namespaces = [object.__getattribute__(module, "__dict__") for module in modules]
    for old, new in replacements:
        name = old.__name__
        for namespace in namespaces:
            # Compiled modules look up one another's classes by name, and rely on their layout.
            if namespace.get(name) is old and not (isinstance(old, type) and _is_native(namespace)):
                namespace[name] = new


def _is_native(namespace: dict[str, Any]) -> bool:
    return isinstance(namespace.get("__loader__"), ExtensionFileLoader)
