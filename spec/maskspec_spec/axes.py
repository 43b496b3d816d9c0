"""The orders of axes that attention kernels take. Laws see every kernel as (B, H, L, D)."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from maskspec_spec.floats import Array

HeadAxes = Literal["BHLD", "BLHD"]
Axes = Literal[HeadAxes, "NHD"]
"""NHD is one packed row, whose documents are given as `cu_seqlens`."""


def as_given(values: Array, axes: Axes) -> Array:
    """From (B, H, L, D) to the subject's own order."""
    if axes == "BHLD":
        return values
    return values.swapaxes(1, 2) if axes == "BLHD" else values[0].swapaxes(0, 1)


def as_judged(values: Array, axes: Axes) -> Array:
    """From the subject's own order to (B, H, L, D)."""
    if axes == "BHLD":
        return values
    return values.swapaxes(1, 2) if axes == "BLHD" else values.swapaxes(0, 1)[None]


def inputs_as_given(inputs: Mapping[str, Any], axes: Axes) -> dict[str, Any]:
    given = dict(inputs)
    if axes != "BHLD":
        given |= {name: as_given(inputs[name], axes) for name in "qkv"}
    if axes == "NHD":
        [segment_ids] = given.pop("segment_ids")
        starts = np.flatnonzero(np.diff(segment_ids)) + 1
        given["cu_seqlens"] = np.array([0, *starts, len(segment_ids)], np.int32)
    return given
