"""What a result's own numbers tell of its rounding."""

import numpy as np

from maskspec_spec import tolerance
from maskspec_spec.floats import Array, epsilon, rounded

_SAMPLE = 2000
_ENOUGH_FOR_HALF = 32
"""Fewer distinct fractions may all fit in half precision by chance, as 0.5 and 2.25 do."""


def _sample(values: Array) -> Array:
    sizes = np.abs(values.flat[:: values.size // _SAMPLE + 1].astype(np.float64))
    return np.asarray(sizes[(sizes > 0) & np.isfinite(sizes)])


def typical_size(values: Array) -> float:
    """A difference is measured against this where a cell is smaller, as it is if terms cancel."""
    sizes = _sample(values)
    sizes = np.sort(sizes[sizes < tolerance.BANNED_LOGIT])
    return float(sizes[int(tolerance.TYPICAL_QUANTILE * len(sizes))]) if len(sizes) else 0.0


def precision_of(values: Array, dtype: str) -> str:
    """The format that numbers were rounded to. `tolist` and `float` widen them afterwards."""
    sizes = _sample(values)
    fractions = np.unique(sizes[sizes % 1 != 0])
    for narrow, enough in (
        ("bfloat16", _ENOUGH_FOR_HALF),
        ("float16", _ENOUGH_FOR_HALF),
        ("float32", 1),
    ):
        if len(fractions) >= enough and np.array_equal(rounded(fractions, narrow), fractions):
            return max(narrow, dtype, key=epsilon)
    return dtype
