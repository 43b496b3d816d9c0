"""From one traced call to the output columns that might break a dependency."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from maskspec.leakage.outputs import untrimmed
from maskspec.leakage.subject import Model, Output
from maskspec.runtime.variants import COMPILED, Conditions, named
from maskspec.taint.bypass import ModuleCall
from maskspec.taint.shadows import FIRST_INPUT, Abstain
from maskspec.taint.tracer import Tracer
from maskspec_spec.dependency import Dependency
from maskspec_spec.law import Violation
from maskspec_spec.models import ModelCase
from maskspec_spec.tolerance import same_path_error

_FEATURES = 256
"""So many of each step are enough to tell that two calls took one path."""


class _Unreadable(Abstain):
    """The traced call gave no output that can be judged."""


class FusedPath(Abstain):
    """The trace finds nothing, but the plain call may take a fused path, and gives other values."""


@dataclass(frozen=True)
class Traced:
    suspects: tuple[int, ...]
    """The output columns that may break the dependency. None left is a proof."""
    bypassed: Sequence[ModuleCall] = ()
    """The calls that were not traced, but taken to be step-wise."""
    draws: bool = False
    """Whether those draw random numbers."""


def traced_call(
    model: Model,
    case: ModelCase,
    conditions: Conditions,
    allowed: Dependency,
    plain: Output | None,
    compares_operations: bool = False,
) -> Traced:
    """Find the columns that may read what is not `allowed`, or another row, for any values.

    `plain` is the same call without the trace, to show that both take one path. Without it the
    trace may be dry, and can then only compare operations. Raises Abstain if there is no proof.
    """
    if model.moving_state:
        raise Abstain(f"each call changes its {model.moving_state}, so a later one may differ")
    trace = partial(_traced, model, case, conditions, allowed)
    if plain is None and model.gains_from_dry_runs(conditions):
        # It may be the made-up values that the model refuses, or that spoil a constant.
        with suppress(_Unreadable):
            traced, tracer = trace(None, dry=True)
            if compares_operations and tracer.asked_for_overrides:
                plain = _plain_if_it_differs(model, case, conditions, tracer.operations)
            if plain is None and not traced.suspects:
                return traced
    return trace(plain)[0]


def traced_at_these_values(
    model: Model, case: ModelCase, conditions: Conditions, allowed: Dependency, plain: Output
) -> Traced:
    """The same for this batch, these weights and these draws, where a sweep would try as much."""
    traced, tracer = _traced(model, case, conditions, allowed, plain, at_these_values=True)
    if tracer.asked_for_overrides:
        raise Abstain("its plain call may take a fused path")
    return traced


def _traced(
    model: Model,
    case: ModelCase,
    conditions: Conditions,
    allowed: Dependency,
    plain: Output | None,
    *,
    dry: bool = False,
    at_these_values: bool = False,
) -> tuple[Traced, Tracer]:
    """Each input cell is labelled with the first and the last column that may read it, numbered
    across rows. An output must lie within the labels of all that it depends on.
    """
    _check_traceable(model, conditions, allowed)
    batch, width = case.batch, allowed.width
    column_zero = FIRST_INPUT + 1 + (width + 2) * np.arange(len(batch.valid))[:, None]
    model.before_call(f"a trace of length {batch.length} ({named(conditions)})", batch.length)
    try:
        model.make_ready(conditions)
        inputs = model.inputs(batch, conditions)
        with model.calling(conditions, case.seed) as draws:
            top, skipping = int(column_zero.max()) + width, model.dry_run(inputs) if dry else None
            tracer = Tracer(top, model.labelled, skipping, at_these_values=at_these_values)
            for name, first in allowed.first.items():
                last = column_zero + allowed.last[name].clip(-1, width)
                labels = [last, column_zero + first.clip(0, width)]
                tracer.label(
                    inputs[name], *(each if batch.axes[name] else each[:, 0] for each in labels)
                )
            call = partial(model.invoke, batch, inputs)
            arrays = tracer.run(call, model.isolation.modules, model.bypassed.modules)
        arrays = model.judged(arrays, batch)
    except Violation as refusal:
        raise _Unreadable(f"under the trace it {refusal}") from refusal
    if draws[1] and not at_these_values:
        raise Abstain("it draws from a generator of Python or NumPy, and may branch on that")
    doubtful, agrees = np.zeros(case.real.shape, bool), True
    for path, array in arrays.items():
        bounds = np.stack(tracer.interval(array, 1 if model.interface.pooled else 2), axis=-1)
        by_column = torch.from_numpy(bounds).reshape(len(bounds), -1, 2)
        last, first = np.moveaxis(untrimmed(by_column, batch, width).numpy(), -1, 0)
        doubtful |= (column_zero + case.columns < first) | (last < column_zero + case.columns)
        agrees = agrees and _agrees(model.by_columns(array.detach()), case, plain, path)
    suspects = tuple(np.flatnonzero((doubtful & case.real).any(axis=0)).tolist())
    if not agrees:
        kind = FusedPath if tracer.asked_for_overrides and not suspects else Abstain
        raise kind("its traced call takes another path than its plain one")
    return Traced(suspects, tracer.bypassed_calls), tracer


def _check_traceable(model: Model, conditions: Conditions, allowed: Dependency) -> None:
    if model.arrays != "torch":
        raise Abstain(f"a function of {model.arrays} arrays allows only experiments")
    if COMPILED in conditions:
        raise Abstain("compiled code cannot be traced")
    if model.interface.clock:
        raise Abstain("which steps are one event depends on the clock's values")
    if allowed.gaps:
        raise Abstain(
            f"the outputs that may read a step of {min(allowed.gaps)} are no unbroken range"
        )


def _plain_if_it_differs(
    model: Model, case: ModelCase, conditions: Conditions, traced: Sequence[object]
) -> Output | None:
    """The plain call, unless it runs the operations that the traced one did, and no fused path."""
    model.make_ready(conditions)
    inputs = model.inputs(case.batch, conditions)
    with suppress(Violation), model.calling(conditions, case.seed):
        dry = model.dry_run(inputs)
        with dry.running(guarded=False):
            model.invoke(case.batch, inputs)
        if dry.operations == traced:
            return None
    try:
        return model.run(case.batch, conditions, case.seed)
    except Violation as refusal:
        raise Abstain(f"without the trace it {refusal}") from refusal


def _agrees(array: Tensor, case: ModelCase, plain: Output | None, path: str) -> bool:
    real = torch.from_numpy(case.real).to(array.device)
    traced = untrimmed(array[..., :_FEATURES], case.batch, real.shape[1])[real]
    if traced.isnan().any():
        raise _Unreadable("its output holds NaN")
    if plain is not None and path in plain.values and traced.numel() and not traced.is_complex():
        expected = plain.values[path][..., :_FEATURES][real]
        wide = torch.promote_types(expected.dtype, torch.float32)
        expected, traced = expected.to(wide), traced.to(wide)
        scale = expected.abs().clamp(min=float(expected.nan_to_num(0, 0, 0).abs().median()))
        close = (traced - expected).abs() <= same_path_error(plain.dtypes[path]) * scale
        return bool((close | (traced == expected)).all())
    return True
