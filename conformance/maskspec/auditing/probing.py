"""First calls: which arrays, modules and lengths a model takes, and where its time axis is."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from maskspec.arrays import Arrays
from maskspec.auditing.model import Model, Refusal, Run
from maskspec.auditing.plan import AS_GIVEN
from maskspec.auditing.steering import EmbeddingGuard
from maskspec_spec.errors import SetupError
from maskspec_strategies import streams

ROWS = 3
# Short, past 64, and past 256. Of each ladder, the first length that the model takes is used.
_LADDERS = ((12, 16, 8, 6, 4), (70, 64, 50, 32, 20), (300, 512, 256, 200, 128, 100))
_MEND = "it must return (B, T', ...), with the last column about the last step"


@dataclass(frozen=True)
class Shape:
    lengths: list[int]
    first_steps: dict[int, int]
    """By length, the first step that has an output."""
    lag: int
    notes: list[str]


def rows_at(length: int) -> int:
    """Never 1, on which some models crash, and never the length, which would hide swapped axes."""
    return 2 if length == ROWS or length > 100 else ROWS


def probe(model: Model, pinned: Sequence[int] | None) -> Shape:
    ladders = [(length,) for length in pinned] if pinned else _LADDERS
    shapes: dict[int, tuple[int, ...]] = {}
    refusals: dict[int, Refusal] = {}
    for ladder in ladders:
        for length in ladder:
            try:
                run = (_call if shapes else _first_call)(model, length)
                shapes[length], model.always_steered = run.shape, bool(run.drawn.torch)
                del run  # An output can be as large as the weights.
                break
            except Refusal as error:
                refusals[length] = error
    if not shapes:
        _blame_ids(model, refusals)
        length, refusal = next(iter(refusals.items()))
        mend = _MEND if str(refusal).startswith("returned") else "check its streams, or set length"
        raise SetupError(
            f"the model never ran: at length {length} it {refusal}; {mend}"
        ) from refusal
    lag = _lag(model, shapes)
    refused = [ladder[0] for ladder in ladders if ladder[0] in refusals]
    notes = [f"length {length} was not run: the model {refusals[length]}" for length in refused]
    return Shape(sorted(shapes), {n: n - shape[1] for n, shape in shapes.items()}, lag, notes)


def _call(model: Model, length: int, extremes: bool = True) -> Run:
    """With `extremes`, the ids hold both ends of their range. Else they are all the second."""
    batch = streams.plain(model.streams, rows_at(length), length, np.random.default_rng(0))
    values = dict(batch.values)
    for name, stream in model.streams.items():
        if stream.kind == "ids" and extremes:
            values[name][0, 0], values[name][1, -1] = stream.high - 1, stream.low
        elif stream.kind == "ids":
            values[name][:] = stream.low + 1
    known = len(model.sandbox.modules)
    batch = replace(batch, values=values)
    try:
        with model.sandbox.adopting():
            try:
                with EmbeddingGuard():
                    return model.run(batch)
            except Refusal as refusal:
                if isinstance(refusal.__cause__, SetupError):
                    raise refusal.__cause__ from None
                if isinstance(refusal.__cause__, IndexError):
                    raise
            return model.run(batch)  # Some calls work only on the fused path, which a guard ends.
    finally:
        if len(model.sandbox.modules) != known:
            model.sandbox.enter(AS_GIVEN)


def _first_call(model: Model, length: int, extremes: bool = True) -> Run:
    """Torch tensors are tried first. A function that answers in NumPy or JAX is given those."""
    model.arrays, refusal, run = "torch", None, None
    try:
        run = _call(model, length, extremes)
    except Refusal as error:
        refusal = error
    if model.sandbox.modules:  # Now that they are known, so are their device and dtype.
        with suppress(Refusal):
            return run or _call(model, length, extremes)
    if run and issubclass(model.output_type, torch.Tensor):
        return run
    kinds: list[Arrays] = ["numpy", "jax"] if "jax" in sys.modules else ["numpy"]
    for kind in kinds:
        model.arrays = kind
        try:
            answer = _call(model, length, extremes)
            if kind == "jax" or "jax" not in model.output_type.__module__:
                return answer
        except Refusal as error:
            if str(error).startswith("returned") and not run:
                refusal = error
    model.arrays = "torch"
    if run:
        return run
    raise refusal or Refusal("takes no kind of array")


def _blame_ids(model: Model, refusals: dict[int, Refusal]) -> None:
    """Raises SetupError if the model does run, once its ids are all small."""
    declared = ", ".join(str(stream) for stream in model.streams.values() if stream.kind == "ids")
    for length, refusal in list(refusals.items())[:5] if declared else ():
        with suppress(Refusal):
            _first_call(model, length, extremes=False)
            raise SetupError(
                f"on {declared} the model {refusal}: declare only the ids that its embedding "
                "holds, with ids(n, low=...)"
            ) from refusal


def _lag(model: Model, shapes: dict[int, tuple[int, ...]]) -> int:
    """How many first steps have no output. Refuses an output whose second axis is not time."""
    shapes, length = dict(shapes), min(shapes)
    if len(shapes) == 1 and length - shapes[length][1] > 1:
        with suppress(Refusal):
            shapes[length - 1] = _call(model, length - 1).shape
    lags = {n - shape[1] for n, shape in shapes.items()}
    if len(lags) == 1 and (len(shapes) > 1 or max(lags) <= 1 or len(shapes[length]) > 2):
        return lags.pop()
    if len({shape[1:] for shape in shapes.values()}) == 1 and len(shapes[length]) > 2:
        return 0  # Only the last few steps, however long the input.
    seen = " and ".join(f"{shape} for length {n}" for n, shape in list(shapes.items())[:2])
    raise SetupError(f"the output has no time axis, being {seen}: {_MEND}")
