"""Streams that take their values from a real batch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from maskspec.core.arrays import dtype_name, is_tensor, to_numpy
from maskspec_spec.errors import SetupError
from maskspec_spec.streams import TIME, See, Stream, default_see
from maskspec_strategies.stream_values import differing


def like(example: Any, *, see: See | None = None, axis: str | None = TIME) -> Stream:
    """Values resampled from a real (B, T, ...) array, which is itself among the batches.

    With `axis=None` the example is (B, ...). If no row of it ever falls, as with timestamps, that
    stays so. The example is copied, and never changed.
    """
    try:
        values = to_numpy(example)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SetupError(f"like needs an array of numbers: {error}") from error
    if axis is None and values.ndim:
        values = values[:, None]
    rising = axis is not None and values.ndim == 2 and values.shape[1] > 2 and values.dtype != bool
    rising = rising and bool(
        (values[:, 1:] >= values[:, :-1]).all() and np.ptp(values, axis=1).any()
    )
    dtype = dtype_name(example.dtype) if is_tensor(example) else None
    return Stream("like", default_see(axis, see), axis, rising=rising, example=values, dtype=dtype)


def as_stream(name: str, given: Any) -> Stream:
    """A bare array stands for `like(array)`."""
    if isinstance(given, Stream):
        return given
    if not hasattr(given, "shape"):
        raise SetupError(
            f"streams must be ids(n), reals(...), times(), like(example) or an array, or a dict of "
            f"them by name: {name} is a {type(given).__name__}"
        )
    try:
        return like(given)
    except SetupError as error:
        raise SetupError(f"the stream {name} cannot be used: {error}") from error


def check_examples(streams: Mapping[str, Stream]) -> None:
    examples = {name: s.example for name, s in streams.items() if s.example is not None}
    for name, values in examples.items():
        if values.ndim < 2 or not values.size:
            raise SetupError(
                f"the example of {name} has shape {values.shape}: give a batch, as (B, T, ...), or "
                "declare axis=None for one value in each row"
            )
        if not differing(values, values[:1, :1]).any():
            raise SetupError(
                f"the example of {name} holds a single distinct value, so it cannot be changed: "
                "give one that varies, or pass it to the model yourself"
            )
        for other, others in examples.items():
            axes = 2 if streams[name].axis == streams[other].axis else 1
            if others.ndim >= axes and values.shape[:axes] != others.shape[:axes]:
                what = "rows" if len(values) != len(others) else "steps (give one its own axis=)"
                raise SetupError(
                    f"the examples of {name} and {other} disagree in {what}: their shapes are "
                    f"{values.shape} and {others.shape}"
                )


def with_clock(streams: Mapping[str, Stream], clock: str | None) -> dict[str, Stream]:
    """A clock's values never fall along a row."""
    if clock is None:
        return dict(streams)
    if not isinstance(clock, str) or clock not in streams:
        raise SetupError(f"the clock {clock!r} is no stream: choose from {', '.join(streams)}")
    stream, example = streams[clock], streams[clock].example
    if stream.axis != TIME or stream.shape or (example is not None and example.ndim != 2):
        raise SetupError(f"the clock {clock} must hold one number for each step of the time axis")
    if example is not None and not (example[:, 1:] >= example[:, :-1]).all():
        raise SetupError(
            f"the clock {clock} falls within a row of its example: sort the steps by it"
        )
    return {**streams, clock: replace(stream, rising=True)}
