"""Where an array lies: on which device, and how in memory."""

from typing import Any, TypeVar

import numpy as np

from maskspec_spec.cases import Layout

ArrayT = TypeVar("ArrayT")


def present_devices() -> list[str]:
    import torch

    return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]


def laid_out(array: ArrayT, layout: Layout) -> ArrayT:
    """The same values, from a NumPy array or a torch tensor, with another order in memory."""
    values: Any = array
    if layout == "contiguous" or values.ndim == 0:
        return array
    is_numpy = isinstance(values, np.ndarray)
    if layout == "transposed" and values.ndim > 1:
        # As when (B, L, H, D) is viewed as (B, H, L, D), or (T, B) as (B, T).
        axes = (1, 2) if values.ndim == 4 else (0, 1)
        swapped = values.swapaxes(*axes)
        values = (swapped.copy() if is_numpy else swapped.contiguous()).swapaxes(*axes)
    else:
        values = (values.repeat(2, -1) if is_numpy else values.repeat_interleave(2, -1))[..., ::2]
    result: ArrayT = values
    return result
