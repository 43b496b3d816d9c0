"""Calling the user's model on a batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from maskspec.arrays import Arrays, dtype_name, native, to_numpy
from maskspec.auditing.sandbox import Sandbox
from maskspec.auditing.steering import Steering, steered
from maskspec.randomness import Drawn, drawn_since, fingerprint, reseed
from maskspec.targets import describe_error
from maskspec_spec.errors import SetupError
from maskspec_spec.floats import Array
from maskspec_spec.models import Batch, Stream
from maskspec_spec.oracle import position_ids


class Misuse(SetupError):
    """A mistake in the call of `audit` that shows only while the model runs."""


class Refusal(Exception):
    """The model gave no usable output for a call."""


@dataclass(frozen=True)
class Run:
    values: Array
    """(B, T', features)."""
    first_step: int
    dtype: str
    shape: tuple[int, ...]
    changed_input: str | None
    drawn: Drawn
    peak: float

    def at(self, row: int, step: int) -> Array:
        return np.asarray(self.values[row, step - self.first_step])


@dataclass
class Model:
    fn: Callable[..., Any]
    streams: Mapping[str, Stream]
    by_name: bool
    takes: Mapping[str, object]
    step: Callable[..., Any] | None
    sandbox: Sandbox
    arrays: Arrays = "torch"
    calls: int = 0
    on_call: Callable[[], None] = field(default=lambda: None)
    output_type: type = object
    seed: int = 0
    """Each call starts from the same random state, which this chooses."""
    always_steered: bool = False
    """For a model that has dropout even in eval."""
    is_unsteady: bool = False
    """Equal calls were seen to differ, even with all that can be restored put back."""
    _seeded: Drawn = field(default_factory=fingerprint)

    def inputs(self, batch: Batch) -> dict[str, Any]:
        """On the model's device, and in its dtype."""
        tensors = self.sandbox.tensors()
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
        wide = self.sandbox.setting.wide or self.arrays == "numpy"
        dtype, device = "float64" if wide else dtype_name(like.dtype), str(like.device)
        extras: dict[str, Callable[[], Array]] = {
            "valid": lambda: batch.valid,
            "segment_ids": lambda: batch.segment_ids,
            "position_ids": lambda: position_ids(batch.valid, batch.segment_ids),
        }
        given = {name: extras[name]() for name in self.takes if name not in batch.omitted}
        return {
            name: native(values, self.arrays, dtype if values.dtype.kind == "f" else None, device)
            for name, values in {**batch.values, **given}.items()
        }

    def invoke(self, inputs: dict[str, Any]) -> Any:
        named = dict(inputs)
        leading = [] if self.by_name else [named.pop(name) for name in self.streams]
        return _array_in(self.fn(*leading, **named))

    @contextmanager
    def calling(self, *, fresh: bool = True, seed: int = 0) -> Iterator[Steering]:
        """The conditions of one call. Whatever the model raises becomes a Refusal."""
        if fresh:
            self.sandbox.reset()
        reseed(self.sandbox.seed * 1000 + self.seed + seed)
        self._seeded = fingerprint()
        self.calls += 1
        self.on_call()
        try:
            with steered(self.sandbox.setting, self.always_steered) as steering:
                yield steering
        except (Refusal, Misuse):
            raise
        except (Exception, SystemExit) as error:
            raise Refusal(describe_error(error)) from error

    def drawn(self) -> Drawn:
        """What the last call drew from the random generators."""
        return drawn_since(self._seeded)

    def run(
        self,
        batch: Batch,
        *,
        splits: tuple[int, ...] | None = None,
        fresh: bool = True,
        seed: int = 0,
    ) -> Run:
        inputs = self.inputs(batch)
        given = {name: to_numpy(value) for name, value in inputs.items()}
        with self.calling(fresh=fresh, seed=seed) as steering:
            outputs = [self.invoke(inputs)] if splits is None else self._stepped(inputs, splits)
        self.output_type = type(outputs[0])
        try:
            arrays = [to_numpy(output) for output in outputs]
            values = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1)
        except (TypeError, ValueError, RuntimeError) as error:
            raise Refusal(f"gave an output that cannot be read: {error}") from error
        rows, shape = len(batch.valid), values.shape
        if values.ndim < 2 or shape[0] != rows or not values.size or shape[1] > batch.length:
            raise Refusal(f"returned shape {shape} for {rows} rows of {batch.length} steps")
        changed = (n for n in inputs if not np.array_equal(to_numpy(inputs[n]), given[n]))
        return Run(
            values.reshape(*shape[:2], -1),
            batch.length - shape[1],
            dtype_name(getattr(outputs[0], "dtype", values.dtype)),
            shape,
            next(changed, None),
            self.drawn(),
            steering.peak,
        )

    def _stepped(self, inputs: dict[str, Any], splits: tuple[int, ...]) -> list[Any]:
        assert self.step is not None
        state, outputs = None, []
        for start, stop in pairwise(accumulate(splits, initial=0)):
            piece = [_own_copy(inputs[name][:, start:stop]) for name in self.streams]
            answer = self.step(*piece, state)
            if not isinstance(answer, tuple | list) or len(answer) != 2:
                raise Misuse("step must return a pair: (output, state)")
            output, state = answer
            outputs.append(_own_copy(_array_in(output)))
        return outputs


def _own_copy(array: Any) -> Any:
    return array.clone() if isinstance(array, torch.Tensor) else array.copy()


def _array_in(output: Any) -> Any:
    """An output is an array, a tuple that starts with one, or an object with `.logits`."""
    if getattr(output, "logits", None) is not None:
        return output.logits
    if isinstance(output, tuple | list) and output and hasattr(output[0], "shape"):
        return output[0]
    if not hasattr(output, "shape"):
        raise Refusal(
            f"returned a {type(output).__name__}, not an array, a tuple that starts with one, "
            "or an object with .logits"
        )
    return output
