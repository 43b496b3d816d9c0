"""What a callable holds on to."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from inspect import getclosurevars, iscode, isfunction, ismethod
from itertools import islice
from typing import Any


def referred_to(value: Any, depth: int = 4) -> Iterator[Any]:
    """The modules, constants and other values that a callable refers to."""
    yield value
    inside: Iterable[Any] = ()
    if isfunction(value):
        with suppress(ValueError):  # A closure cell that is still empty.
            names = getclosurevars(value)
            inside = (*names.nonlocals.values(), *names.globals.values(), value.__defaults__)
            # A comprehension is code of its own, whose global names getclosurevars leaves out.
            nested = [each for each in value.__code__.co_consts if iscode(each)]
            used = [value.__globals__.get(name) for code in nested for name in code.co_names]
            inside = (*inside, value.__code__, *used)
    elif ismethod(value):
        inside = [value.__self__, value.__func__]
    elif isinstance(value, partial):
        inside = (value.func, *value.args, *value.keywords.values())
    elif callable(value) and not (isinstance(value, type) or hasattr(type(value), "named_modules")):
        inside = list(getattr(value, "__dict__", {}).values())
    elif isinstance(value, tuple | list | dict | set | frozenset):
        inside = islice(value.values() if isinstance(value, dict) else value, 100)
    elif iscode(value):
        inside = value.co_consts
    for part in inside if depth else ():
        yield from referred_to(part, depth - 1)
