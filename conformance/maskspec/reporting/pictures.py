"""Arrays as a report shows them: small, and around the cell that matters."""

from typing import Any

import numpy as np

from maskspec.reporting.report import Picture
from maskspec_spec.floats import Array, Bools
from maskspec_spec.law import Comparison, spell

_MOST_LISTED = 40


def listed(value: Any) -> str:
    """An input on one line. A large one is cut to its ends."""
    if isinstance(value, list | tuple):
        inside = ", ".join(map(listed, value))
        return f"[{inside}]" if isinstance(value, list) else f"({inside})"
    if not isinstance(value, np.ndarray):
        return str(value)
    text = np.array2string(
        value,
        separator=", ",
        threshold=_MOST_LISTED,
        edgeitems=3 if value.ndim < 3 else 1,
        formatter={"all": spell},
        legacy=False,
    )
    return " ".join(text.split()) + (f" of shape {value.shape}" if "..." in text else "")


def cropped(title: str, values: Array, wrong: Bools, most: int, symbols: str = "") -> Picture:
    """The part of the last two axes around the first wrong cell. `symbols` spells whole numbers."""
    values, wrong = np.atleast_2d(values, wrong)
    *outer, row, column = (int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape))
    window, caption = [], []
    for name, index, size in zip(("rows", "columns"), (row, column), wrong.shape[-2:], strict=True):
        start = max(0, min(index - most // 2, size - most))
        window.append(slice(start, start + most))
        if size > most:
            caption.append(f"{name} {start} to {start + most - 1}")
    if any(size > 1 for size in wrong.shape[:-2]):
        caption.insert(0, f"at {outer}")
    part: Any = (*outer, *window)
    shown = values[part]
    cells = [[symbols[int(cell)] if symbols else spell(cell) for cell in line] for line in shown]
    return Picture(title, cells, wrong[part].tolist(), ", ".join(caption))


def side_by_side(comparison: Comparison, titles: tuple[str, str]) -> list[Picture]:
    """In a picture of sight, `.` is visible and `x` is hidden."""
    most, symbols = (16, "x.") if comparison.sight else (6, "")
    arrays = comparison.expected, comparison.received
    return [
        cropped(title, values, comparison.wrong, most, symbols)
        for title, values in zip(titles, arrays, strict=True)
    ]
