"""The first place at which two plain results differ."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, product
from typing import Any

import numpy as np

from maskspec.comparing.results import Numbers, as_list, outline, shown
from maskspec_spec.floats import epsilon
from maskspec_spec.law import spell

_DECODED_PADS = r"(?:\s|<[^<>\s]+>|\[[A-Z]+\])*"
"""Text that goes on in any other way is a longer answer, and not a padded one."""
_FEW_CELLS = 8


@dataclass(frozen=True)
class Difference:
    path: str
    expected: str
    received: str
    size: float | None = None
    """How far apart two floats are. None for what rounding can change only through a choice."""
    precision: str = "float64"


@dataclass(frozen=True)
class Comparer:
    allowed: Callable[[str], float]
    """The relative error that floats of each precision may have."""
    is_padded: bool
    """Whether what is received may be longer, at one end."""
    negligible: float = 0.0
    """An absolute error that any float may have."""

    def first(self, expected: Any, received: Any, path: str = "") -> Difference | None:
        if isinstance(expected, Numbers) and isinstance(received, Numbers):
            return self._of_numbers(expected, received, path)
        if isinstance(expected, str) and isinstance(received, str):
            return self._of_text(expected, received, path)
        if isinstance(expected, dict) and isinstance(received, dict):
            if expected.keys() != received.keys():
                return Difference(path, outline(expected), outline(received))
            found = (self.first(expected[k], received[k], f"{path}[{k!r}]") for k in expected)
            return next(filter(None, found), None)
        ones, others = as_list(expected), as_list(received)
        if ones is not None and others is not None:
            return self._of_lists(ones, others, path)
        if type(expected) is type(received) and (expected is received or expected == received):
            return None
        return Difference(path, shown(expected), shown(received))

    def _of_text(self, expected: str, received: str, path: str) -> Difference | None:
        pads = (received.removeprefix(expected), received.removesuffix(expected))
        is_inside = self.is_padded and expected in received
        if expected == received or (
            is_inside and any(re.fullmatch(_DECODED_PADS, rest) for rest in pads)
        ):
            return None
        at = next(at for at in count() if expected[at : at + 1] != received[at : at + 1])
        return Difference(f"{path}[{at}:]", shown(expected[at:]), shown(received[at:]))

    def _of_lists(self, expected: list[Any], received: list[Any], path: str) -> Difference | None:
        def starting_at(start: int) -> Difference | None:
            pairs = enumerate(zip(expected, received[start:], strict=False))
            found = (self.first(one, other, f"{path}[{at}]") for at, (one, other) in pairs)
            return next(filter(None, found), None)

        extra = len(received) - len(expected)
        # A further record, such as an entity that was found, is an answer and not a pad.
        may_be_longer = self.is_padded and not any(isinstance(item, dict) for item in received)
        if extra < 0 or (extra and not may_be_longer):
            return starting_at(0) or Difference(path, outline(expected), outline(received))
        found = starting_at(0)
        return None if found and extra and not starting_at(extra) else found

    @np.errstate(all="ignore")
    def _of_numbers(self, expected: Numbers, received: Numbers, path: str) -> Difference | None:
        ones, others = expected.values, received.values
        if ones.size == others.size == 1:
            others = others.reshape(ones.shape)
        sizes = list(zip(ones.shape, others.shape, strict=False))
        fits = all(n == m or (n < m and self.is_padded) for n, m in sizes)
        if ones.ndim != others.ndim or not fits:
            return Difference(path, outline(expected), outline(received))
        precision = max(expected.precision, received.precision, "float64", key=epsilon)
        are_floats = "f" in (ones.dtype.kind, others.dtype.kind)
        # The batch's typical size may be that of its pads, so it counts only beside few cells.
        typical = max(expected.typical, received.typical if ones.size < _FEW_CELLS else 0)
        if precision == "float64":  # It keeps a small cell exact beside a large one.
            typical = min(typical, 1 + typical * 1e-6)
        allowed = np.maximum(np.abs(ones.astype(np.float64)), typical) * self.allowed(precision)
        found = []
        for starts in product(*(sorted({0, m - n}) for n, m in sizes)):
            part = others[tuple(slice(s, s + n) for s, n in zip(starts, ones.shape, strict=True))]
            gaps = np.abs(ones.astype(np.float64) - part)
            wrong = (ones != part) & ((ones == ones) | (part == part))
            if are_floats:
                wrong &= ~(np.isfinite(gaps) & (gaps <= np.maximum(allowed, self.negligible)))
            if not wrong.any():
                return None
            cell = np.unravel_index(wrong.argmax(), wrong.shape)
            at = f"{path}[{', '.join(map(str, cell))}]" if cell else path
            size = float(gaps[cell]) if are_floats else None
            difference = Difference(at, spell(ones[cell]), spell(part[cell]), size, precision)
            found.append(((wrong.sum(), np.nansum(gaps)), difference))
        return min(found, key=lambda each: each[0])[1]  # That of the end which fits best.
