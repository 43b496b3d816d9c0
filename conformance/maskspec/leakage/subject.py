"""Calling the user's model on a batch, under some conditions."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from maskspec.auditing.plan import SMALL_MODEL
from maskspec.core.arrays import Arrays, dtype_name, native, to_numpy
from maskspec.core.targets import describe_error
from maskspec.leakage.outputs import arrays_in, as_tensor, untrimmed
from maskspec.reporting import progress
from maskspec.runtime import private, rewrites
from maskspec.runtime.devices import has_float64
from maskspec.runtime.isolation import Isolation
from maskspec.runtime.randomness import (
    fingerprint,
    fingerprint_if_unused,
    global_generators,
    reseed,
)
from maskspec.runtime.variants import COMPILED, EXTRA, FLOAT64, GRADIENTS, Conditions, named
from maskspec.taint.bypass import Bypassed
from maskspec.taint.dry_run import DryRun
from maskspec.taint.labelling import Labelled
from maskspec.taint.memo import Memo
from maskspec_spec.batch import Batch
from maskspec_spec.errors import SetupError
from maskspec_spec.interface import OPTIONAL_INPUTS, Interface, valid_name
from maskspec_spec.law import Violation
from maskspec_spec.models import Experiment
from maskspec_spec.oracle import position_ids
from maskspec_spec.streams import TIME

_LABEL_BYTES = 2**27
_MADE_UP_BYTES = 2**28


@dataclass(frozen=True)
class Output:
    values: Mapping[str, Tensor]
    """Each judged array by its path, as (B, width, features)."""
    dtypes: Mapping[str, str]
    changed_input: str | None
    torch_draws: int
    """A hash of the state that torch's generators were left in, or 0 if nothing was drawn."""
    other_draws: int


@dataclass(frozen=True)
class Model:
    fn: Callable[..., Any]
    by_name: bool
    step: Callable[..., Any] | None
    interface: Interface
    isolation: Isolation
    generators: tuple[Any, ...] = ()
    """Random generators that `fn` refers to."""
    arrays: Arrays = "torch"
    unjudged: frozenset[str] = frozenset()
    """The paths of output arrays that have no time axis."""
    per_row: frozenset[str] = frozenset()
    """The paths of those with one value for each row, as a pooler gives. Each column repeats it."""
    per_key: frozenset[str] = frozenset()
    """The paths of those with a second time axis, such as attention weights."""
    features: int = 0
    """The last axis of the first output array."""
    warm_up: int = 0
    """How many first columns are NaN whatever the input, as those of a rolling mean are."""
    moving_state: str = ""
    """The name of anything in its modules that each call moves on, such as a counter."""
    bypassed: Bypassed = field(default_factory=Bypassed)
    labelled: Memo[Labelled] = field(default_factory=lambda: Memo(_LABEL_BYTES))
    made_up: Memo[Any] = field(default_factory=lambda: Memo(_MADE_UP_BYTES))
    before_call: Callable[[str, int], None] = field(default=progress.announce)

    def inputs(self, batch: Batch, conditions: Conditions) -> dict[str, Any]:
        """On the model's device, and in its dtype unless an example had its own."""
        like, interface = self._first_tensor(), self.interface
        extras = {"valid": batch.valid, "segment_ids": batch.segment_ids}
        extras |= {valid_name(axis): valid for axis, valid in batch.other_valid.items()}
        if "position_ids" in (*interface.takes, *(interface.step_takes or ())):
            extras["position_ids"] = position_ids(batch.valid, batch.segment_ids)
        inputs = {
            name: native(v, self.arrays, None, str(like.device)) for name, v in extras.items()
        }
        for name, stream in interface.streams.items():
            values, dtype = batch.values[name] if stream.axis else batch.values[name][:, 0], None
            if values.dtype.kind == "f":
                dtype = (
                    "float64" if FLOAT64 in conditions else stream.dtype or dtype_name(like.dtype)
                )
            inputs[name] = native(values, self.arrays, dtype, str(like.device))
        return inputs

    @property
    def size(self) -> int:
        return sum(weight.numel() for weight in self.isolation.weights)

    def is_worth_sparing(self, conditions: Conditions) -> bool:
        return self.arrays == "torch" and COMPILED not in conditions and self.size > SMALL_MODEL

    def gains_from_dry_runs(self, conditions: Conditions) -> bool:
        return self.is_worth_sparing(conditions) and self._first_tensor().is_cpu

    def dry_run(self, inputs: Mapping[str, Any]) -> DryRun:
        return DryRun((inputs[name] for name in self.interface.streams), self.made_up)

    def _given(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        interface = self.interface
        return {name: inputs[name] for name in interface.streams if name not in interface.ungiven}

    def _first_tensor(self) -> Tensor:
        roots = self.isolation.roots
        tensors = (
            t for kind in ("parameters", "buffers") for r in roots for t in getattr(r, kind)()
        )
        return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))

    def invoke(self, batch: Batch, inputs: Mapping[str, Any]) -> dict[str, Any]:
        given = [name for name in self.interface.takes if name not in batch.omitted]
        streams = self._given(inputs)
        leading, by_name = ([], streams) if self.by_name else (streams.values(), {})
        with _blaming_the_model():
            output = self.fn(*leading, **by_name, **{name: inputs[name] for name in given})
        arrays = arrays_in(output)
        per_step = [a for path, a in arrays.items() if path not in self.unjudged | self.per_row]
        for path in self.per_row & arrays.keys():
            rows, width = per_step[0].shape[:2]
            arrays[path] = as_tensor(arrays[path]).reshape(rows, 1, -1).expand(-1, width, -1)
        return arrays

    def make_ready(self, conditions: Conditions) -> None:
        """Put the modules in the state that every call under these conditions starts from."""
        if FLOAT64 in conditions and not has_float64(self._first_tensor().device):
            raise Violation("is on a device that has no float64")
        state = [c for c in conditions if c.prepare or c == FLOAT64]
        if self.isolation.state == state and self.isolation.reset():
            return
        if FLOAT64 in conditions:  # Its copy of the weights needs the room.
            self.made_up.clear()
        try:
            with self.isolation.making_ready(state, FLOAT64 in conditions):
                for condition in filter(lambda c: c.prepare, state):
                    condition.prepare(self.isolation)  # type: ignore[misc]
        except (MemoryError, torch.cuda.OutOfMemoryError) as error:
            raise Violation(f"does not fit in memory: {error}") from error

    @contextmanager
    def calling(self, conditions: Conditions, seed: int) -> Iterator[list[int]]:
        """Around one call. Afterwards the list holds `torch_draws` and `other_draws`."""
        generators, draws = (*self.generators, *self.isolation.generators), list[int]()
        before = fingerprint_if_unused(seed, generators, len(global_generators()))
        reseed(seed, generators)
        device_type = self._first_tensor().device.type
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)  # Else it lasts while any autocast does.
            stack.enter_context(private.compilation(COMPILED in conditions))
            for condition in conditions:
                try:
                    stack.enter_context(condition.around_call(device_type))
                except RuntimeError as error:  # Not every device has autocast.
                    raise Violation(describe_error(error)) from error
            if set(conditions) & set(EXTRA) and self.gains_from_dry_runs(conditions):
                stack.enter_context(private.OperationMode(rewrites.products_in_float32))
            yield draws
        draws += [0 if a == b else a for a, b in zip(fingerprint(generators), before, strict=True)]

    def run(
        self,
        batch: Batch,
        conditions: Conditions,
        seed: int,
        *,
        pieces: Experiment | None = None,
        fresh: bool = True,
        dry: bool = False,
        within: AbstractContextManager[object] | None = None,
    ) -> Output:
        """Raises Violation if the model gives no usable output."""
        run = partial(self._run, batch, conditions, seed, pieces, fresh, dry)
        # What a backward pass would need takes more memory than all else, and none is made.
        if GRADIENTS in conditions and within is None and self.is_worth_sparing(conditions):
            with suppress(Violation):  # It may take a gradient of its own.
                return run(saved_tensors_hooks(lambda _: None, _refuse_gradients))
        return run(within or nullcontext())

    def _run(
        self,
        batch: Batch,
        conditions: Conditions,
        seed: int,
        pieces: Experiment | None,
        fresh: bool,
        dry: bool,
        within: AbstractContextManager[object],
    ) -> Output:
        self.before_call(f"a call of length {batch.length} ({named(conditions)})", batch.length)
        if fresh:
            self.make_ready(conditions)
        inputs = self.inputs(batch, conditions)
        given = {name: to_numpy(value) for name, value in inputs.items()}
        with (
            self.calling(conditions, seed) as draws,
            self.dry_run(inputs).running() if dry else nullcontext(),
            within,
        ):
            arrays = self.stepped(inputs, pieces) if pieces else self.invoke(batch, inputs)
        judged, width = self.judged(arrays, batch), len(self.interface.output_steps(batch.length))
        values = {
            path: array.detach() if dry and isinstance(array, Tensor) else as_tensor(array)
            for path, array in judged.items()
        }
        same = {n: np.array_equal(to_numpy(inputs[n]), given[n], equal_nan=True) for n in inputs}
        return Output(
            {p: untrimmed(self.by_columns(v), batch, width) for p, v in values.items()},
            {
                path: dtype_name(getattr(judged[path], "dtype", v.dtype))
                for path, v in values.items()
            },
            next((name for name in inputs if not same[name]), None),
            *draws,
        )

    def rehearse(self, batch: Batch, conditions: Conditions, seed: int, **how: Any) -> Output:
        """As `run`, where the output's values are not wanted."""
        if self.gains_from_dry_runs(conditions):
            with suppress(Violation):  # It may be the made-up values that it refuses.
                return self.run(batch, conditions, seed, dry=True, **how)
        return self.run(batch, conditions, seed, **how)

    def judged(self, arrays: Mapping[str, Any], batch: Batch) -> dict[str, Any]:
        """The first array, and every other with its rows and steps."""
        timed = {path: array for path, array in arrays.items() if path not in self.unjudged}
        shape, rows = tuple(next(iter((timed or arrays).values())).shape), len(batch.valid)
        if not timed or shape[:1] != (rows,) or 0 in shape:
            hint = ", as if time came first" if shape[:2] == (batch.length, rows) else ""
            raise Violation(f"returned shape {shape} for {rows} rows of {batch.length} steps{hint}")
        axes = 1 if self.interface.pooled else 2
        alike = {
            path: array
            for path, array in timed.items()
            if tuple(array.shape[:axes]) == shape[:axes]
        }
        return {path: array for path, array in alike.items() if 0 not in array.shape}

    def by_columns(self, values: Tensor) -> Tensor:
        """As (B, columns, features)."""
        is_one_column = self.interface.pooled or values.ndim < 2
        return values.reshape(len(values), 1 if is_one_column else values.shape[1], -1)

    def stepped(self, inputs: Mapping[str, Any], experiment: Experiment) -> dict[str, Any]:
        assert self.step is not None and experiment.splits is not None
        state, outputs, axes = None, [], experiment.second.axes
        cut = {*OPTIONAL_INPUTS, *(name for name in axes if axes[name] == TIME)} - experiment.uncut
        for start, stop in pairwise(accumulate(experiment.splits, initial=0)):
            piece = {n: _own_copy(v[:, start:stop] if n in cut else v) for n, v in inputs.items()}
            by_name = {name: piece[name] for name in self.interface.step_takes or ()}
            with _blaming_the_model():
                answer = self.step(*self._given(piece).values(), state, **by_name)
            if not isinstance(answer, tuple | list) or len(answer) != 2:
                raise SetupError("step must return a pair: (output, state)")
            outputs.append({path: as_tensor(array) for path, array in arrays_in(answer[0]).items()})
            state = answer[1]
        first = next(iter(outputs[0]))
        joined = {}
        for path in outputs[0].keys() - self.per_key - self.unjudged | {first}:
            parts = [output[path] for output in outputs if path in output]
            if len({(part.shape[:1], part.shape[2:]) for part in parts}) == 1 and parts[0].ndim > 1:
                joined[path] = torch.cat(parts, 1)[:, -experiment.judged.shape[1] :]
        if first not in joined:
            raise Violation("gave pieces from step that do not join along their second axis")
        return {first: joined[first]} | joined


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        with progress.running_the_subject():
            yield
    except (Exception, SystemExit) as error:
        if getattr(error, "is_maskspecs", False):
            raise Violation(
                f"could not be run, since maskspec's own handling {describe_error(error)}"
            ) from error
        raise Violation(describe_error(error)) from error


def _refuse_gradients(_: None) -> Tensor:
    raise RuntimeError("nothing was saved for a backward pass")


def _own_copy(array: Any) -> Any:
    return array.clone() if isinstance(array, Tensor) else array.copy()
