"""Testing one module alone for being step-wise, with a few edits that cover every pair of steps.

Each step gets a different half of the edits. For any two steps, some edit then changes the first
and leaves the second, whose output must not move. Twelve edits serve 924 steps.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, count, islice, product
from math import comb
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskspec import progress
from maskspec.arrays import dtype_name, to_numpy
from maskspec.auditing import private
from maskspec.auditing.conditions import (
    EXTRA,
    FLOAT64,
    JITTERED,
    JITTERED_BACK,
    STEADY_DRAWS,
    Conditions,
    scaled,
)
from maskspec.auditing.model import Model
from maskspec.auditing.schedule import SMALL_MODEL
from maskspec.auditing.snapshot import Snapshot
from maskspec.auditing.trace.bypass import ModuleCall, step_axes
from maskspec.auditing.trace.shadows import Abstain
from maskspec.targets import describe_error
from maskspec_spec.floats import Array, Bools
from maskspec_spec.tolerance import JITTER, SCALES, regrouping_error

Edit = tuple[Bools, int | None]
"""The steps that change, and the step whose values they all take. None for new values."""

_OUTLIER = 8


class Mixes(Abstain):
    """A bypassed module is not step-wise, or could not be shown to be."""

    def __init__(self, call: ModuleCall, why: str, moved: Sequence[int] = ()) -> None:
        super().__init__(f"{type(call.module).__name__} {why}")
        self.call, self.moved = call, moved


def separating_edits(steps: int) -> Bools:
    """(edits, steps). No step's edits are all among another's."""
    edits = next(n for n in count(2) if comb(n, n // 2) >= steps)
    chosen = np.zeros((edits, steps), bool)
    for step, half in enumerate(islice(combinations(range(edits), edits // 2), steps)):
        chosen[half, step] = True
    # Shuffled, so that every edit is spread over the whole sequence.
    return chosen[:, np.random.default_rng(0).permutation(steps)]


def _crowding_edits(steps: int) -> list[Edit]:
    """Most steps become one, and crowd others out of its experts if capacity is limited."""
    step, last = np.arange(steps), steps - 1
    return [(step < last - steps // 16, last), (step > steps // 16, 0), (step < last, last)]


def check_stepwise(model: Model, calls: Sequence[ModuleCall], conditions: Conditions) -> bool:
    """Raises Mixes. Returns whether any of the modules draws random numbers."""
    model.make_ready(conditions)
    for call in calls:
        if Snapshot(call.module.modules()).summary() != call.state:
            raise Mixes(call, "is changed by the call that it is part of")
    jittered, draws, fresh = (*conditions, JITTERED), False, []
    for call in calls:
        alike = model.bypassed.tested.setdefault(_kind_of(call, conditions), [])
        # One that gives just what an earlier call gave is the same function, in another mode.
        if not any(digest and _digest(model, other, jittered) == digest for other, digest in alike):
            covering: list[Edit] = [(steps, None) for steps in separating_edits(call.steps)]
            largest, drew = _tested(
                model, call, jittered, [*_crowding_edits(call.steps), *covering]
            )
            is_exact = not largest and model.size > SMALL_MODEL
            digest = None if drew else _digest(model, call, jittered)
            fresh.append((call, covering[:1] if is_exact else covering, largest, digest))
            draws = draws or drew
    # A leak as small as rounding shows in float64, to which autocast does not apply.
    # Larger weights set off what guards against large values.
    ways = [] if conditions[-1] in EXTRA else [(JITTERED_BACK,), (JITTERED, scaled(SCALES[-1]))]
    for way, (call, edits, largest, _) in product(ways, fresh):
        try:
            tried = edits if way == ways[0] else edits[:1]
            _tested(model, call, (*conditions, *way), tried, in_float64=True)
        except Mixes as mixes:
            if len(mixes.moved) or largest:
                raise
    for call, _, _, digest in fresh:
        model.bypassed.tested[_kind_of(call, conditions)].append((call, digest))
    return draws


def _kind_of(call: ModuleCall, conditions: Conditions) -> object:
    """The module, the shapes of its arguments, and the values of those that are constants."""

    def described(place: int, value: Any) -> object:
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, int | float | str | None) else type(value)
        is_fixed = place in call.constants or place in call.weights
        return value.shape, value.dtype, is_fixed and hash(to_numpy(value).tobytes())

    described_arguments = (described(*pair) for pair in enumerate(call.arguments))
    return call.module, conditions[2:], *described_arguments


def _digest(model: Model, call: ModuleCall, conditions: Conditions) -> object:
    """Of its outputs when all steps differ, and when they crowd. None if it draws numbers."""
    edits: list[Edit] = [(np.ones(call.steps, bool), None), _crowding_edits(call.steps)[-1]]
    answers = [_outputs(model, call, conditions, edit) for edit in edits]
    if any(drew for _, drew in answers):
        return None
    return [hash(to_numpy(each).tobytes()) for outputs, _ in answers for each in outputs]


def _tested(
    model: Model,
    call: ModuleCall,
    conditions: Conditions,
    edits: Sequence[Edit],
    in_float64: bool = False,
) -> tuple[float, bool]:
    """The most that an unedited step moves, and whether the module draws random numbers."""
    base, draws = _outputs(model, call, conditions, None, in_float64)
    if draws:  # Dropout inside an expert draws as many numbers as the expert has steps.
        conditions = (*conditions, STEADY_DRAWS)
        base, _ = _outputs(model, call, conditions, None, in_float64)
    largest, is_autocast = 0.0, bool(set(conditions) & set(EXTRA))
    for number, edit in enumerate(edits):
        outputs, _ = _outputs(model, call, conditions, edit, in_float64, seed=number)
        if [each.shape for each in outputs] != [each.shape for each in base] or not base:
            raise Mixes(call, "has no output of one shape for each step")
        for before, after in zip(base, outputs, strict=True):
            moved, precision = _movement(before, after) * ~edit[0], dtype_name(before.dtype)
            if precision == "float32":
                precision = (
                    "bfloat16" if is_autocast else private.product_precision(before.device.type)
                )
            if not moved.max() <= (floor := regrouping_error(precision)):
                raise Mixes(call, "mixes steps", np.flatnonzero(~(moved <= floor)).tolist())
            largest = max(largest, float(moved.max()))
    return largest, draws


def _movement(before: Tensor, after: Tensor) -> Array:
    """For each step, relative to its own largest output."""
    wide = torch.promote_types(before.dtype, torch.float32)
    change = (before.to(wide) - after.to(wide)).abs().masked_fill(before == after, 0).amax(1)
    size = before.to(wide).abs().nan_to_num(torch.nan, 0).amax(1)
    return np.asarray((change / size.clamp(min=torch.finfo(wide).tiny)).numpy(force=True))


def _outputs(
    model: Model,
    call: ModuleCall,
    conditions: Conditions,
    edit: Edit | None,
    in_float64: bool = False,
    seed: int = 0,
) -> tuple[list[Tensor], bool]:
    """Each output that has steps, as (steps, features), and whether the call drew numbers."""
    model.before_call(f"a call of {type(call.module).__name__} alone", call.steps)
    model.make_ready(conditions)
    arguments = list(_edited(call, edit, seed))
    for place in call.weights:  # As a gate that its parent holds is.
        if (weight := arguments[place]).is_floating_point():
            is_still = (weight == 0) | (weight.min() == weight.max())
            arguments[place] = weight + is_still * (-JITTER if in_float64 else JITTER)
    if in_float64:  # The condition widens each weight as it is used, so the model is not copied.
        conditions = (*conditions, FLOAT64)
        for place in call.by_step:
            if arguments[place].is_floating_point():
                arguments[place] = arguments[place].double()
    args, kwargs = call.rebuild(arguments)
    try:
        with model.calling(conditions, 0) as draws, progress.running_the_subject():
            output = call.module.forward(*args, **kwargs)
    except Exception as error:
        raise Mixes(call, f"{describe_error(error)} when called alone") from error
    leaves = [leaf for leaf in private.flattened(output)[0] if step_axes(leaf, call.steps)]
    return [leaf.detach().reshape(call.steps, -1).clone() for leaf in leaves], any(draws)


def _edited(call: ModuleCall, edit: Edit | None, seed: int) -> Iterator[Any]:
    """Edited steps take another step's values in every argument, with noise on the first."""
    changed, source = edit or (np.zeros(call.steps, bool), 0)
    random = np.random.default_rng(seed)
    others = random.integers(call.steps, size=call.steps) if source is None else source
    taken = torch.from_numpy(np.where(changed, others, np.arange(call.steps)))
    is_first = True
    for place, value in enumerate(call.arguments):
        if place not in call.by_step:
            yield value.clone() if type(value) is Tensor else value
            continue
        steps = value.reshape(call.steps, -1)[taken.to(value.device)]
        if is_first and source is not None and value.is_floating_point():
            # They then outscore the step that they copy.
            steps = steps * torch.from_numpy(1 + changed[:, None]).to(steps)
        elif is_first and value.is_floating_point():
            sizes = changed * np.where(random.random(call.steps) < 0.05, _OUTLIER, 1)
            factors = np.outer(sizes, random.standard_normal(steps.shape[1]))
            steps = (
                steps + torch.from_numpy(factors.astype(np.float32)).to(steps) * steps.abs().mean()
            )
        is_first = is_first and not value.is_floating_point()
        yield steps.view(value.shape)
