"""Testing one module alone for being step-wise, with a few edits that cover every pair of steps.

Each step gets a different half of the edits. For any two steps, some edit then changes the first
and leaves the second, whose output must not move. Twelve edits serve 924 steps.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations, count, islice
from math import comb
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maskspec.auditing.plan import SMALL_MODEL
from maskspec.core.arrays import dtype_name, to_numpy
from maskspec.leakage.alone import CrowdsOut, Edit, Mixes, outputs_alone
from maskspec.leakage.subject import Model
from maskspec.runtime import private
from maskspec.runtime.dispatched import Dispatched
from maskspec.runtime.snapshot import Snapshot
from maskspec.runtime.variants import (
    EXTRA,
    JITTERED,
    JITTERED_BACK,
    STEADY_DRAWS,
    Conditions,
    scaled,
)
from maskspec.taint.bypass import Behaviour, ModuleCall, Tested
from maskspec.taint.shadows import Abstain
from maskspec_spec.floats import Array, Bools
from maskspec_spec.tolerance import DROPPED, SCALES, regrouping_error

_MOST_COMPARED = 2
"""If layers all differ, comparing each with every other would cost more than testing them."""


class _KeepsItsInput(Abstain):
    """No proof. Unlike one that mixes steps, such a module is still tested in every other mode."""


def separating_edits(steps: int) -> Bools:
    """(edits, steps). No step's edits are all among another's."""
    edits = next(n for n in count(2) if comb(n, n // 2) >= steps)
    chosen = np.zeros((edits, steps), bool)
    for step, half in enumerate(islice(combinations(range(edits), edits // 2), steps)):
        chosen[half, step] = True
    # Shuffled, so that every edit is spread over the whole sequence.
    return chosen[:, np.random.default_rng(0).permutation(steps)]


def _covering_edits(steps: int) -> list[Edit]:
    return [Edit(changed, seed=seed) for seed, changed in enumerate(separating_edits(steps))]


def _crowding_edits(steps: int) -> list[Edit]:
    """Most steps become one, and crowd others out of its experts if capacity is limited."""
    step, last = np.arange(steps), steps - 1
    crowds = [(step > steps // 32, 0), (step < last - steps // 16, last), (step < last, last)]
    return [Edit(changed, source, noise=0) for changed, source in crowds]


def check_stepwise(
    model: Model, calls: Sequence[ModuleCall], conditions: Conditions, briefly: bool
) -> bool:
    """Raises Abstain. Returns whether any of the modules draws random numbers.

    Layers and modes mostly run one function, so one that behaves as a tested one is not tested.
    """
    model.make_ready(conditions)
    for call in calls:
        if Snapshot(call.module.modules()).summary() != call.state:
            raise Mixes(call, "is changed by the call that it is part of")
    draws, doubt = False, None
    for call in calls:
        tested = model.bypassed.tested.setdefault((_kind_of(call, conditions), briefly), [])
        try:
            draws = _check_one(model, call, conditions, tested, briefly) or draws
        except _KeepsItsInput as why:  # A later layer may still crowd a step out.
            doubt = why
    if doubt:
        raise doubt
    return draws


def _check_one(
    model: Model, call: ModuleCall, conditions: Conditions, tested: list[Tested], briefly: bool
) -> bool:
    """`tested` holds the calls of this kind that passed."""
    jittered = (*conditions, JITTERED)
    for other in [] if call.keeps_a_number else tested[-_MOST_COMPARED:]:
        behaviour, first = _behaviour(model, other.call, jittered, call.module), other.behaviours[0]
        if behaviour is None or call.operations - behaviour.counts:
            continue  # Its own input takes it down a path that the other's does not.
        if behaviour in other.behaviours:
            return False
        # Other operations may give the very same outputs, as those for a backward pass do.
        if (behaviour.settings, behaviour.outputs) == (first.settings, first.outputs):
            if not briefly:
                _test_in_float64(model, call, conditions, rounds=False)
            other.behaviours.append(behaviour)
            return False
    edits = [*_crowding_edits(call.steps), *_covering_edits(call.steps)]
    largest, draws = _tested(model, call, jittered, edits)
    if not briefly:
        _test_in_float64(model, call, conditions, rounds=bool(largest))
    if not draws and (behaviour := _behaviour(model, call, jittered, call.module)):
        tested.append(Tested(call, [behaviour]))
    return draws


def _test_in_float64(model: Model, call: ModuleCall, conditions: Conditions, rounds: bool) -> None:
    """A leak as small as rounding shows here, and larger weights set off guards on large values.

    `rounds` says that unedited steps were seen to move at all.
    """
    if conditions[-1] in EXTRA and _names(model, call, conditions[:-1]) == _names(
        model, call, conditions
    ):
        return
    covering = _covering_edits(call.steps)
    ways = {
        (JITTERED_BACK,): covering if rounds or model.size <= SMALL_MODEL else covering[:1],
        (JITTERED, scaled(SCALES[-1])): covering[:1],
    }
    for way, edits in ways.items():
        try:
            _tested(model, call, (*conditions, *way), edits, in_float64=True)
        except Mixes as mixes:
            if len(mixes.moved) or rounds:
                raise


def _kind_of(call: ModuleCall, conditions: Conditions) -> object:
    """The module's class, the shapes of its inputs, and the values of its other arguments."""

    def described(place: int, value: Any) -> object:
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, int | float | str | None) else id(value)
        is_fixed = place in call.constants or place in call.weights
        return value.shape, value.dtype, is_fixed and hash(to_numpy(value).tobytes())

    described_arguments = (described(*pair) for pair in enumerate(call.arguments))
    return type(call.module), conditions[2:], *described_arguments


def _behaviour(
    model: Model, call: ModuleCall, conditions: Conditions, module: nn.Module
) -> Behaviour | None:
    """Of `module`, with the call's weights, on the call's arguments. None if it draws numbers."""
    operations: list[tuple[object, object]] = []

    def record(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dispatched = Dispatched(func, args, kwargs)
        if not dispatched.operator.is_view:  # Gradients add views, and their strides show anyway.
            operations.append((func, dispatched.signature))
        return dispatched.run()

    hashes, counts = [], Counter[object]()
    for edit in (Edit(np.ones(call.steps, bool)), _crowding_edits(call.steps)[-1]):
        recording = private.OperationMode(record)
        outputs, draws = outputs_alone(
            model, call, conditions, edit, substitute=module, within=recording
        )
        if draws:
            return None
        counts = counts or Counter(func for func, _ in operations)
        hashes += [hash(to_numpy(output).tobytes()) for output in outputs]
    held = Snapshot(module.modules()).summary(tensors=False)
    settings = [(name, value) for name, value in held if name != "training"]
    return Behaviour(settings, hashes, operations, counts)


def _names(model: Model, call: ModuleCall, conditions: Conditions) -> Counter[object]:
    """How often each function is called. Autocast's own casts are not among them."""
    names: Counter[object] = Counter()

    def record(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names[getattr(func, "__name__", "")] += 1
        return func(*args, **kwargs)

    outputs_alone(model, call, (*conditions, JITTERED), None, within=private.FunctionMode(record))
    return names


def _tested(
    model: Model,
    call: ModuleCall,
    conditions: Conditions,
    edits: Sequence[Edit],
    in_float64: bool = False,
) -> tuple[float, bool]:
    """The most that an unedited step moves, and whether the module draws random numbers."""
    base, draws = outputs_alone(model, call, conditions, None, in_float64=in_float64)
    if draws:  # Dropout inside an expert draws as many numbers as the expert has steps.
        conditions = (*conditions, STEADY_DRAWS)
        base, _ = outputs_alone(model, call, conditions, None, in_float64=in_float64)
    kept = _numbers_kept(call)
    largest, is_autocast = 0.0, bool(set(conditions) & set(EXTRA))
    for edit in edits:
        outputs, _ = outputs_alone(model, call, conditions, edit, in_float64=in_float64)
        if [each.shape for each in outputs] != [each.shape for each in base] or not base:
            raise Mixes(call, "has no output of one shape for each step")
        for before, after in zip(base, outputs, strict=True):
            moved = np.where(edit.steps, 0, _movement(before, after))
            precision = dtype_name(before.dtype)
            if precision == "float32":
                precision = (
                    "bfloat16" if is_autocast else private.product_precision(before.device.type)
                )
            if not moved.max() <= (floor := regrouping_error(precision)):
                kind = CrowdsOut if _crowds_out(call, edit, moved) else Mixes
                raise kind(call, "mixes steps", np.flatnonzero(~(moved <= floor)).tolist())
            largest = max(largest, float(moved.max()))
        if _numbers_kept(call) != kept:
            name = type(call.module).__name__
            raise _KeepsItsInput(f"{name} keeps a number that depends on the input")
    return largest, draws


def _numbers_kept(call: ModuleCall) -> object:
    return call.keeps_a_number and Snapshot(call.module.modules()).summary(tensors=False)


def _crowds_out(call: ModuleCall, edit: Edit, moved: Array) -> bool:
    """Whether a crowd moves some step far, though that step may read none of the crowd."""
    step = int(np.nan_to_num(moved).argmax())
    if edit.source is None or not moved[step] > DROPPED:
        return False
    labels = call.labels.numpy(force=True)
    may_read = (labels[:, edit.steps] <= labels[:, step, None]).all(axis=0)
    return not may_read.any()


def _movement(before: Tensor, after: Tensor) -> Array:
    """For each step, relative to its own largest output."""
    wide = torch.promote_types(before.dtype, torch.float32)
    change = (before.to(wide) - after.to(wide)).abs().masked_fill(before == after, 0).amax(1)
    size = before.to(wide).abs().nan_to_num(torch.nan, 0).amax(1)
    return np.asarray((change / size.clamp(min=torch.finfo(wide).tiny)).numpy(force=True))
