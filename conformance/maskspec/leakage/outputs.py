"""Finding the arrays in whatever a model returns, and lining them up with its input."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskspec.core.arrays import to_numpy
from maskspec_spec.batch import Batch
from maskspec_spec.law import Violation

_DEPTH = 8
"""How deep arrays are looked for, which also ends a cycle."""


@dataclass(frozen=True)
class OutputLayout:
    """What the first calls showed of a model's output arrays, each of which has a path."""

    unjudged: frozenset[str] = frozenset()
    """Those that have no time axis."""
    per_row: frozenset[str] = frozenset()
    """Those with one value for each row, as a pooler gives. Each column repeats it."""
    per_key: frozenset[str] = frozenset()
    """Those with a second time axis, such as attention weights."""
    warm_up: int = 0
    """How many first columns are NaN whatever the input, as those of a rolling mean are."""


@dataclass(frozen=True)
class Output:
    values: Mapping[str, Tensor]
    """Each judged array by its path, as (B, width, features)."""
    dtypes: Mapping[str, str]
    changed_input: str | None
    torch_draws: int
    """A hash of the state that torch's generators were left in, or 0 if nothing was drawn."""
    other_draws: int


def arrays_in(output: Any) -> dict[str, Any]:
    """Every array in an output, by its path. Logits come first, and scalars such as a loss last."""
    found = dict(_leaves(output, "output", _DEPTH))
    if hasattr(getattr(output, "logits", None), "shape"):
        found = {"output.logits": output.logits} | found
    if not found:
        raise Violation(
            f"returned a {type(output).__name__} with no array in it: return an array, or a tuple, "
            "dict or object that holds some"
        )
    order = sorted(found, key=lambda path: (path != "output.logits", len(found[path].shape) < 2))
    return {path: found[path] for path in order}


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if hasattr(value, "shape") and not callable(value.shape):
        yield path, value
        return
    parts: Any = ()
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, tuple | list):
        parts = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif is_dataclass(value) and not isinstance(value, type):
        parts = ((name, getattr(value, name, None)) for name in value.__dataclass_fields__)
    elif not callable(value) and not isinstance(value, ModuleType):
        parts = getattr(value, "__dict__", {}).items()
    for key, part in parts if depth else ():
        yield from _leaves(
            part, f"{path}.{key}" if isinstance(key, str) else f"{path}[{key}]", depth - 1
        )


def as_tensor(array: Any) -> Tensor:
    """A copy, since a model may return one buffer from every call."""
    try:
        if not isinstance(array, Tensor):
            return torch.from_numpy(np.ascontiguousarray(to_numpy(array)))
        values = torch.view_as_real(array.resolve_conj()) if array.is_complex() else array
        return values.detach().clone(memory_format=torch.contiguous_format)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Violation(f"gave an output that cannot be read: {error}") from error


def untrimmed(values: Tensor, batch: Batch, width: int) -> Tensor:
    """Put back the columns that a model cut off because they hold only pads."""
    missing, used = width - values.shape[1], np.flatnonzero(batch.valid.any(axis=0))
    if not missing:
        return values
    left, right = (used[0], batch.length - 1 - used[-1]) if len(used) else (0, batch.length)
    if missing == left + right or (0 < missing < left + right and not (left and right)):
        before = min(left, missing)
        return torch.nn.functional.pad(values, (0, 0, before, missing - before))
    raise Violation(f"returned {values.shape[1]} columns for {batch.length} steps, not {width}")
