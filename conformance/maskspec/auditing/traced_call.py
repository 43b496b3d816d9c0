"""From one traced call to the output columns that might break a dependency."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from maskspec.auditing.conditions import COMPILED, Conditions, named
from maskspec.auditing.model import Model, Output
from maskspec.auditing.outputs import untrimmed
from maskspec.auditing.trace.bypass import ModuleCall
from maskspec.auditing.trace.shadows import FIRST_INPUT, Abstain
from maskspec.auditing.trace.tracer import Tracer
from maskspec_spec.dependency import Dependency
from maskspec_spec.law import Violation
from maskspec_spec.models import ModelCase
from maskspec_spec.tolerance import same_path_error

_FEATURES = 256
"""So many of each step are enough to tell that two calls took one path."""


@dataclass(frozen=True)
class Traced:
    suspects: tuple[int, ...]
    """The output columns that may break the dependency. None left is a proof."""
    bypassed: Sequence[ModuleCall] = ()
    """The calls that were not traced, but taken to be step-wise."""
    draws: bool = False
    """Whether those draw random numbers."""
    computation: object = None
    """Equal for two calls that run the same operations on the same constants."""


def traced_call(
    model: Model,
    case: ModelCase,
    conditions: Conditions,
    allowed: Dependency,
    plain: Output | None,
    dry: bool = True,
    compares_operations: bool = False,
) -> Traced:
    """Find the columns that may read what is not `allowed`, or another row.

    Each input cell is labelled with the first and the last column that may read it, numbered across
    rows. An output must lie within the labels of all that it depends on. `plain` is the same call
    without the trace, to show that both take one path. A `dry` trace has no values to compare with
    it, so it compares operations instead. Raises Abstain if there can be no proof.
    """
    if model.arrays != "torch":
        raise Abstain(f"a function of {model.arrays} arrays allows only experiments")
    if COMPILED in conditions:
        raise Abstain("compiled code cannot be traced")
    if model.moving_state:
        raise Abstain(f"each call changes its {model.moving_state}, so a later one may differ")
    if model.interface.clock:
        raise Abstain("which steps are one event depends on the clock's values")
    if allowed.gaps:
        raise Abstain(
            f"the outputs that may read a step of {min(allowed.gaps)} are no unbroken range"
        )
    batch, width = case.batch, allowed.width
    column_zero = FIRST_INPUT + 1 + (width + 2) * np.arange(len(batch.valid))[:, None]
    model.before_call(f"a trace of length {batch.length} ({named(conditions)})", batch.length)
    dry = dry and plain is None and model.gains_from_dry_runs(conditions)
    in_full = partial(traced_call, model, case, conditions, allowed, plain, dry=False)
    try:
        model.make_ready(conditions)
        inputs = model.inputs(batch, conditions)
        with model.calling(conditions, case.seed) as draws:
            top = int(column_zero.max()) + width
            tracer = Tracer(top, model.labelled, model.dry_run(inputs) if dry else None)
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
        if dry:  # It may be the made-up values that it refuses.
            return in_full()
        raise Abstain(f"under the trace it {refusal}") from refusal
    if draws[1]:
        raise Abstain("it draws from a generator of Python or NumPy, and may branch on that")
    if (
        dry
        and compares_operations
        and tracer.was_noticed
        and not _runs_the_same(model, case, conditions, tracer.operations)
    ):
        try:
            plain = model.run(batch, conditions, case.seed)
        except Violation as refusal:
            raise Abstain(f"without the trace it {refusal}") from refusal
        return traced_call(model, case, conditions, allowed, plain)
    doubtful = np.zeros(case.real.shape, bool)
    for path, array in arrays.items():
        bounds = np.stack(tracer.interval(array, 1 if model.interface.pooled else 2), axis=-1)
        by_column = torch.from_numpy(bounds).reshape(len(bounds), -1, 2)
        last, first = np.moveaxis(untrimmed(by_column, batch, width).numpy(), -1, 0)
        doubtful |= (column_zero + case.columns < first) | (last < column_zero + case.columns)
        try:
            _check_values(model.by_columns(array.detach()), case, plain, path)
        except Abstain:
            if not dry:
                raise
            return in_full()
    suspects = tuple(np.flatnonzero((doubtful & case.real).any(axis=0)).tolist())
    if suspects and dry:  # A made-up NaN may have spoilt a constant.
        return in_full()
    return Traced(suspects, tracer.bypassed_calls, computation=tracer.computation(arrays.values()))


def _runs_the_same(
    model: Model, case: ModelCase, conditions: Conditions, traced: Sequence[object]
) -> bool:
    """Whether a plain call runs the operations that the traced one did, and no fused path."""
    model.make_ready(conditions)
    inputs = model.inputs(case.batch, conditions)
    with suppress(Violation), model.calling(conditions, case.seed):
        dry = model.dry_run(inputs)
        with dry.running(guarded=False):
            model.invoke(case.batch, inputs)
        return dry.operations == traced
    return False


def _check_values(array: Tensor, case: ModelCase, plain: Output | None, path: str) -> None:
    real = torch.from_numpy(case.real).to(array.device)
    traced = untrimmed(array[..., :_FEATURES], case.batch, real.shape[1])[real]
    if traced.isnan().any():
        raise Abstain("its output holds NaN")
    if plain is not None and path in plain.values and traced.numel() and not traced.is_complex():
        expected = plain.values[path][..., :_FEATURES][real]
        wide = torch.promote_types(expected.dtype, torch.float32)
        expected, traced = expected.to(wide), traced.to(wide)
        scale = expected.abs().clamp(min=float(expected.nan_to_num(0, 0, 0).abs().median()))
        close = (traced - expected).abs() <= same_path_error(plain.dtypes[path]) * scale
        if not (close | (traced == expected)).all():
            raise Abstain("its traced call takes another path than its plain one")
