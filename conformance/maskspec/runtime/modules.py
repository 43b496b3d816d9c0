"""Finding the torch modules that a callable uses, and setting their mode."""

import sys
from types import ModuleType
from typing import Any

from maskspec.core.targets import read_signature
from maskspec.runtime.references import referred_to


def modules_of(fn: object) -> list[Any]:
    """The modules that a subject is or refers to, itself or as an attribute of some object."""
    if not (torch := sys.modules.get("torch")):
        return []
    found = []
    for value in referred_to(fn):
        is_holder = not isinstance(value, torch.nn.Module | ModuleType | type)
        parts = getattr(value, "__dict__", {}).values() if is_holder else [value]
        found += [part for part in parts if isinstance(part, torch.nn.Module)]
    return list(dict.fromkeys(found))


def set_training(root: Any, training: bool) -> None:
    """Some models override `train` with their training loop, which must not be run."""
    try:
        if next(iter(read_signature(root.train).parameters), "") in ("mode", "args", "training"):
            root.train(training)
            return
    except Exception:  # An inner module has such a loop.
        pass
    for part in root.modules():
        part.training = training
