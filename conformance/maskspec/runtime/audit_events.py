"""Listening to Python's audit events (PEP 578), which announce an action before it is taken."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

Listener = Callable[..., object]
"""Is given the event's arguments. If it raises, the action is not taken."""

_listeners: dict[str, tuple[Listener, ...]] = {}


def _tell(event: str, arguments: tuple[Any, ...], listeners: Any = _listeners) -> None:
    if event in listeners:
        for listener in listeners[event]:
            listener(*arguments)


@cache
def _install() -> None:
    """Python cannot remove an audit hook, so one serves every listener."""
    sys.addaudithook(_tell)


@contextmanager
def listening(by_event: Mapping[str, Listener]) -> Iterator[None]:
    _install()
    for event, listener in by_event.items():
        _listeners[event] = (*_listeners.get(event, ()), listener)
    try:
        yield
    finally:
        for event, listener in by_event.items():
            _listeners[event] = tuple(each for each in _listeners[event] if each is not listener)
