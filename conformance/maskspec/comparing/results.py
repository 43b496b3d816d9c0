"""Any result as a plain copy: dicts, lists, arrays of numbers, and values that `==` compares."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from maskspec.core.arrays import dtype_name, is_tensor, to_numpy
from maskspec.core.precision import precision_of, typical_size
from maskspec.reporting.pictures import listed
from maskspec_spec.errors import SetupError
from maskspec_spec.floats import Array

_LONGEST_SHOWN = 200


@dataclass(frozen=True)
class Numbers:
    values: Array
    precision: str
    typical: float
    """The size of a cell of the whole array, of which this may be a row."""

    def rows(self) -> list["Numbers"]:
        return [replace(self, values=np.asarray(row)) for row in self.values]


def plain(value: Any) -> Any:
    if value is None or isinstance(value, str | bytes | Enum | type):
        return value
    if isinstance(value, Mapping):
        return {key: plain(part) for key, part in value.items()}
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, tuple):  # Its numbers are unrelated, as a loss and a count are.
        return list(map(plain, value))
    if isinstance(value, Sequence | Iterator):
        items = list(value)
        kinds = set(map(type, items))
        are_numbers = kinds and all(issubclass(kind, int | float | np.number) for kind in kinds)
        if are_numbers and (array := np.array(items)).dtype != object:
            return plain(array)
        return list(map(plain, items))
    if is_tensor(value):
        if value.is_nested:
            return plain(value.unbind())
        value = value.to_dense()
        if value.is_complex():
            return plain(value.numpy(force=True))
        return _numbers(to_numpy(value), dtype_name(value.dtype))
    if hasattr(value, "toarray"):  # A sparse matrix.
        return plain(value.toarray())
    if isinstance(value, Real | complex) or hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind == "c":
            array = np.stack([array.real, array.imag], axis=-1)
        if array.dtype.kind in "biuf" or array.dtype.name == "bfloat16":
            return _numbers(to_numpy(array), array.dtype.name)
        if array.dtype.kind in "mM":
            array = array.astype(str)
        return plain(array.tolist()) if array.ndim else array.item()
    if not isinstance(value, SimpleNamespace) and _equals_its_copy(value):
        return deepcopy(value)
    if getattr(value, "__dict__", None):
        return plain(vars(value))
    raise SetupError(f"a {type(value).__name__} cannot be compared: return its numbers or text")


def _equals_its_copy(value: Any) -> bool:
    try:
        return bool(deepcopy(value) == value)
    except Exception:  # It holds an array, whose `==` is no single truth value.
        return False


def _numbers(values: Array, dtype: str) -> Numbers:
    return Numbers(values, precision_of(values, dtype), typical_size(values))


def as_list(result: Any) -> list[Any] | None:
    """The items of a list, or the rows of an array."""
    if isinstance(result, Numbers) and result.values.ndim:
        return result.rows()
    return result if isinstance(result, list) else None


def rows_at(alone: Any, batch: Any, place: int, count: int, path: str = "") -> tuple[Any, Any]:
    """One example's part of its result alone, and of the result for a batch of `count`.

    Two items may be two examples, or two fields such as (ids, scores). The result alone tells.
    """
    if (alone is None or (path and isinstance(alone, str))) and alone == batch:  # A constant field.
        return None, None
    ones, rows = as_list(alone), as_list(batch)
    if ones is not None and rows is not None and (len(ones), len(rows)) == (1, count):
        return ones[0], rows[place]
    if isinstance(alone, Numbers) and rows is not None and len(rows) == count:
        row = rows[place]
        if isinstance(row, Numbers) and row.values.ndim == alone.values.ndim:  # After `squeeze()`.
            return alone, row
    if isinstance(alone, dict) and isinstance(batch, dict) and alone.keys() == batch.keys():
        pairs = {k: rows_at(alone[k], batch[k], place, count, f"{path}[{k!r}]") for k in alone}
        return {k: one for k, (one, _) in pairs.items()}, {k: row for k, (_, row) in pairs.items()}
    if isinstance(alone, list) and isinstance(batch, list) and len(alone) == len(batch) > 0:
        parts = rows_at(dict(enumerate(alone)), dict(enumerate(batch)), place, count, path)
        return list(parts[0].values()), list(parts[1].values())
    raise SetupError(
        f"fn must return one result for each example, but result{path} is {outline(batch)} for "
        f"{count} examples, and {outline(alone)} for 1. To judge one value for a whole batch, "
        "give a second route to it as against="
    )


def outline(result: Any) -> str:
    if isinstance(result, Numbers):
        return f"of shape {result.values.shape}" if result.values.ndim else "one number"
    if isinstance(result, dict):
        return f"a dict of {shown(list(result))}"
    return f"a list of {len(result)}" if isinstance(result, list) else shown(result)


def leaves(result: Any, field: str = "") -> Iterator[tuple[str, Any]]:
    """Each array or value that is not empty or None, with the keys of the dicts that hold it."""
    if isinstance(result, dict):
        for key, part in result.items():
            yield from leaves(part, f"{field}[{key!r}]")
    elif isinstance(result, list):
        for part in result:
            yield from leaves(part, field)
    elif result.values.size if isinstance(result, Numbers) else result is not None:
        yield field, result


def is_all_nan(leaf: Any) -> bool:
    return isinstance(leaf, Numbers) and bool((leaf.values != leaf.values).all())


def longest_row(alone: Any, is_batch: bool = True) -> int:
    """In the result for a batch of one example, whose outermost length of 1 is no row's."""
    if isinstance(alone, dict):
        return max((longest_row(part, is_batch) for part in alone.values()), default=0)
    if isinstance(alone, Numbers):
        shape = alone.values.shape
        return max(shape[1:] if is_batch and shape[:1] == (1,) else shape, default=0)
    if not isinstance(alone, list):
        return 0
    if is_batch and len(alone) == 1:
        return longest_row(alone[0], is_batch=False)
    return max([len(alone), *(longest_row(part, is_batch) for part in alone)])


def shown(value: Any) -> str:
    """On one short line."""
    if isinstance(value, Numbers):
        text = listed(value.values)
    elif isinstance(value, dict):
        text = "{" + ", ".join(f"{key!r}: {shown(part)}" for key, part in value.items()) + "}"
    elif isinstance(value, list):
        text = "[" + ", ".join(map(shown, value[:_LONGEST_SHOWN])) + "]"
    else:
        text = repr(value)
    half = _LONGEST_SHOWN // 2
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:half]} ... {text[-half:]}"
