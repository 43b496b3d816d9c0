"""First calls: which arrays, modules, lengths and modes a model takes, and how its output lies."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from maskspec.auditing.alignment import Shapes, lined_up
from maskspec.auditing.plan import is_costly
from maskspec.core.arrays import Arrays, is_tensor
from maskspec.leakage.observation import checking_ids
from maskspec.leakage.outputs import as_tensor
from maskspec.leakage.subject import Model
from maskspec.runtime import private
from maskspec.runtime.variants import (
    EVAL,
    NO_GRADIENTS,
    TRAIN,
    Condition,
    Conditions,
)
from maskspec_spec.batch import Batch
from maskspec_spec.errors import SetupError
from maskspec_spec.interface import Interface
from maskspec_spec.law import Violation
from maskspec_spec.streams import rule_matrix
from maskspec_strategies.model_cases import axis_lengths, plain_batch, rows_at

# Short, a multiple of the usual chunk sizes, and past 256. Of each, the first that runs is used.
_LADDERS = ((12, 16, 8, 6, 4), (128, 64, 32), (300, 512, 256, 200, 100, 70, 50, 20))
# A model of one fixed width takes one step more if it shifts its input.
_FIXED = tuple(n + more for n in (10, 24, 48, 96, 1024, *sum(_LADDERS, ())) for more in (0, 1))
_MEND = "it must return (B, T', ...), and is given (B, T, ...): transpose both if it is time-first"


@dataclass(frozen=True)
class Probe:
    model: Model
    """With what its first calls showed."""
    lengths: list[int]
    more_lengths: list[int]
    """Those that are only tried briefly."""
    notes: list[str]
    doubts: list[str]
    """Why no law can be settled, if a length that matters did not run."""


def probed(model: Model, mode: Condition, more: Sequence[int]) -> Probe:
    interface, conditions = model.interface, (mode, NO_GRADIENTS)
    example = interface.example_shape and interface.example_shape[1]
    more = [*more, example] if example and not interface.pinned else more
    ladders = [(length,) for length in interface.pinned] if interface.pinned else [*_LADDERS]
    ladders += [(length,) for length in more]
    fixed = [] if interface.pinned else [_FIXED]
    refusals: dict[int, Violation] = {}
    equal = replace(model, interface=replace(interface, equal_axes=True))
    for candidate in (model, equal) if interface.other_axes else (model,):
        for attempt in (ladders, fixed):
            model, shapes = _climbed(candidate, conditions, attempt, refusals)
            if shapes:
                break
        if shapes:
            break
    else:
        raise _never_ran(model, conditions, refusals)
    lengths = sorted(shapes)
    for length in (lengths[0] - 1, lengths[0] - 2, lengths[0] + 1):  # Two show any stride.
        if length > 0 and len(shapes) < len(lengths) + 2 and not _follows_its_input(model, shapes):
            with suppress(Violation):
                shapes[length] = _shapes(model, conditions, length)
    model = lined_up(model, shapes, cache(partial(_width, model, conditions)))
    if len(shapes) == 1:  # It takes no other length, or is to run at no other.
        model = replace(model, interface=replace(model.interface, pinned=lengths))
    # A model that is given x[:, :-1] sees a multiple of 64 only if x is one step longer.
    for shifted in [
        n + model.interface.lag for n in lengths if n in _LADDERS[1] and model.interface.lag
    ]:
        if not model.interface.pinned and _runs(model, conditions, shifted):
            lengths = sorted({*lengths, shifted})
    refused = [ladder[0] for ladder in ladders if ladder[0] not in shapes]
    notes = [f"length {length} was not run: the model {refusals[length]}" for length in refused]
    # Between two lengths that run, a refusal is no limit: the usual chunk sizes break it.
    odd = [_LADDERS[1][0]] if {_LADDERS[0][0], _LADDERS[2][0]} <= shapes.keys() else []
    doubts = [
        f"at length {length} the model {refusals[length]}; declare only lengths that it takes"
        for length in interface.pinned or odd
        if length in refused
    ]
    doubts += _doubts_about_rules(model.interface, lengths)
    if model.unjudged:
        paths = sorted(model.unjudged)
        rest = f" and {len(paths) - 4} more" if paths[4:] else ""
        notes.append(f"not judged, having other rows or steps: {', '.join(paths[:4])}{rest}")
    usual = [n for n in lengths if n not in more or n in sum(_LADDERS, ())] or lengths[:1]
    model = replace(model, warm_up=_warm_up(model, conditions, usual[-1]))
    return Probe(model, usual, [length for length in lengths if length not in usual], notes, doubts)


def _follows_its_input(model: Model, shapes: Mapping[int, Shapes]) -> bool:
    """Whether the output's second axis is plainly the input's, with no need of more lengths."""
    leading = {length: next(iter(found.values())) for length, found in shapes.items()}
    if any(shape[1:2] != (length,) for length, shape in leading.items()):
        return False
    [(length, shape), *_], arrays = leading.items(), {len(found) for found in shapes.values()}
    is_only_axis_so_long = arrays == {1} and len(shape) == 3 and shape[2] != length
    is_spared = is_costly(model.size, [length]) and model.interface.pinned
    return any(n - 1 in shapes for n in shapes) or bool(is_spared and is_only_axis_so_long)


def _climbed(
    model: Model,
    conditions: Conditions,
    ladders: Sequence[Sequence[int]],
    refusals: dict[int, Violation],
) -> tuple[Model, dict[int, Shapes]]:
    """The output shapes at the first length of each ladder that the model takes."""
    shapes: dict[int, Shapes] = {}
    for ladder in ladders:
        for length in ladder:
            try:
                model = model if shapes else _with_its_arrays(model, conditions, length)
                shapes[length] = _shapes(model, conditions, length)
                break
            except Violation as refusal:
                refusals.setdefault(length, refusal)
    return model, shapes


def _runs(model: Model, conditions: Conditions, length: int) -> bool:
    with suppress(Violation):
        return bool(_shapes(model, conditions, length))
    return False


def _width(model: Model, conditions: Conditions, path: str, length: int) -> int | None:
    """The columns of one output array. None if the length is refused."""
    with suppress(Violation):
        if length > 0:
            shapes = _shapes(model, conditions, length)
            return shapes.get(path, next(iter(shapes.values())))[1]
    return None


def _doubts_about_rules(interface: Interface, lengths: Sequence[int]) -> Iterator[str]:
    for name, stream in interface.streams.items():
        if stream.has_rule:
            sizes = [(n, axis_lengths(interface, n).get(str(stream.axis), n)) for n in lengths]
            matrices = [
                rule_matrix(name, stream, len(interface.output_steps(n)), s) for n, s in sizes
            ]
            if not any(matrix.any() for matrix in matrices):
                raise SetupError(
                    f'the rule of {name} allows nothing: mend it, or declare see="never"'
                )
            if all(matrix.all() for matrix in matrices):
                yield (
                    f"the rule of {name} hides nothing up to length {max(lengths)}: "
                    'set a length at which it does, or declare see="all"'
                )


def probe_batch(interface: Interface, length: int, extremes: bool = True) -> Batch:
    """With `extremes`, the ids hold both ends of their range. Else they are all the second."""
    batch = plain_batch(interface, rows_at(length), length, 0)
    for name, stream in interface.streams.items():
        if stream.kind == "ids" and extremes and not stream.rising:
            batch.values[name][0, 0], batch.values[name][1, -1] = stream.high - 1, stream.low
        elif stream.kind == "ids" and not extremes:
            batch.values[name][:] = stream.low + 1
    return batch


def first_arrays(model: Model, conditions: Conditions, batch: Batch) -> dict[str, Any]:
    """One call, which adopts the modules that it meets and refuses ids past an embedding."""
    training = {EVAL: False, TRAIN: True}.get(conditions[0])
    model.before_call(f"a first call of length {batch.length}", batch.length)
    for watched in (True, False):
        model.make_ready(conditions)
        inputs = model.inputs(batch, conditions)
        guard = private.OperationMode(checking_ids) if watched else nullcontext()
        is_dry = watched and model.gains_from_dry_runs(conditions)
        try:
            with (
                model.isolation.adopting(training),
                model.calling(conditions, 0),
                model.dry_run(inputs).running() if is_dry else nullcontext(),
                guard,
            ):
                arrays = model.invoke(batch, inputs)
            break
        except Violation as refusal:
            if isinstance(refusal.__cause__, SetupError):
                raise refusal.__cause__ from None
            if not watched or isinstance(refusal.__cause__, IndexError):
                raise
    for array in model.judged(arrays, batch).values():
        if not is_tensor(array):
            as_tensor(array)  # Raises Violation if it holds no numbers.
    return arrays


def _shapes(model: Model, conditions: Conditions, length: int) -> Shapes:
    arrays = first_arrays(model, conditions, probe_batch(model.interface, length))
    return {path: tuple(array.shape) for path, array in arrays.items()}


def _with_its_arrays(model: Model, conditions: Conditions, length: int, ends: bool = True) -> Model:
    """Torch tensors are tried first. A function that answers in NumPy or JAX is given those."""
    kinds: list[Arrays] = ["torch", "numpy", "jax"] if "jax" in sys.modules else ["torch", "numpy"]
    working, refusals = list[Model](), list[Violation]()
    # The first call may find modules, and with them the device and dtype for the second.
    for kind in ("torch", *kinds):
        candidate = replace(model, arrays=kind)
        try:
            arrays = first_arrays(candidate, conditions, probe_batch(model.interface, length, ends))
        except Violation as refusal:
            refusals.append(refusal)
            continue
        library = type(next(iter(arrays.values()))).__module__
        if kind in library or (kind == "torch" and model.isolation.roots):
            return candidate
        working.append(candidate)
    if working:
        return working[-1]
    # A refusal of ours, about the output, tells more than the model's own error about the input.
    raise min(refusals[1:], key=lambda refusal: refusal.__cause__ is not None)


def _never_ran(
    model: Model, conditions: Conditions, refusals: Mapping[int, Violation]
) -> SetupError:
    declared = ", ".join(str(s) for s in model.interface.streams.values() if s.kind == "ids")
    length, refusal = next(iter(refusals.items()))
    for each in list(refusals)[:5] if declared else ():
        with suppress(Violation):
            _with_its_arrays(model, conditions, each, ends=False)
            return SetupError(
                f"on {declared} the model {refusals[each]}: declare only the ids that its "
                "embedding holds, with ids(n, low=...)"
            )
    mend = (
        "check its streams and that it is batch-first, or set length"
        if refusal.__cause__
        else _MEND
    )
    what = "never ran" if refusal.__cause__ else "gave no usable output"
    return SetupError(f"the model {what}: at length {length} it {refusal}; {mend}")


def _warm_up(model: Model, conditions: Conditions, length: int) -> int:
    if model.isolation.weights:
        return 0
    try:
        output = model.run(probe_batch(model.interface, length), conditions, 0)
    except Violation:
        return 0
    finite = next(iter(output.values.values())).isfinite().any(2).any(0)
    return int(finite.int().argmax())
