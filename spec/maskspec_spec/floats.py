"""Floating-point formats by name. NumPy has no bfloat16, so its values travel as float32."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Bools = NDArray[np.bool_]

FLOATS = ("float32", "float64", "bfloat16", "float16")


def epsilon(dtype: str) -> float:
    """The relative size of one rounding step. Whole numbers have none."""
    if dtype in ("bfloat16", "tf32"):
        return 2.0**-7 if dtype == "bfloat16" else 2.0**-10
    return float(np.finfo(dtype).eps) if dtype in FLOATS else 0.0


def lowest(dtype: str) -> float:
    return -(2 - 2.0**-7) * 2.0**127 if dtype == "bfloat16" else float(np.finfo(dtype).min)


def smallest(dtype: str) -> float:
    """The step between numbers near 0. Only float16's is large enough to matter."""
    return float(np.finfo(carrier(dtype)).smallest_subnormal)


def carrier(dtype: str) -> str:
    """The NumPy dtype that holds values of `dtype`."""
    return "float32" if dtype == "bfloat16" else dtype


def rounded(values: ArrayLike, dtype: str) -> Array:
    """The nearest values that `dtype` can hold."""
    held = np.array(values, dtype=carrier(dtype))
    if dtype != "bfloat16":
        return held
    fraction, exponent = np.frexp(held)
    return np.array(np.ldexp(np.rint(fraction * 256) / 256, exponent), dtype=np.float32)
