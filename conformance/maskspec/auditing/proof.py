"""From one traced call to the output columns that might break a dependency."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from operator import and_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskspec.auditing.calls import Calls
from maskspec.auditing.conditions import COMPILED, EXTRA, NO_GRADIENTS, Conditions, named
from maskspec.auditing.model import Model, Output
from maskspec.auditing.outputs import untrimmed
from maskspec.auditing.trace.shadows import FIRST_INPUT, Abstain
from maskspec.auditing.trace.tracer import Tracer
from maskspec.evidence import Evidence
from maskspec_spec.dependency import Dependency
from maskspec_spec.law import Violation
from maskspec_spec.models import ModelCase
from maskspec_spec.tolerance import same_path_error

_FEATURES = 256
"""So many of each step are enough to tell that two calls took one path."""
ASSUMED = (
    "a proof covers all token values and weights, at the shapes and modes run; it assumes finite "
    "values, scores below 1e12, other state as it is now, and kernels that do what torch documents"
)


def place_of(case: ModelCase, conditions: Conditions) -> Hashable:
    """What one trace covers: a code path and a layout."""
    batch, path = case.batch, tuple(c for c in conditions if not c.alters)
    layout = [a.tobytes() for a in (batch.valid, batch.segment_ids, *batch.other_valid.values())]
    return path, batch.length, *layout, batch.omitted


def proofs(
    calls: Calls, case: ModelCase, conditions: Conditions, allowed: Mapping[str, Dependency]
) -> Iterator[Evidence]:
    """One trace for all the laws. If that leaves doubt, one for each, to tell whose it is."""
    where: dict[str, Any] = {"condition": named(conditions), "place": place_of(case, conditions)}
    plain, reason = None, "the trace could not rule a leak out"
    if NO_GRADIENTS in conditions and calls.model.arrays == "torch":  # Only then are kernels fused.
        with suppress(Violation):
            plain = calls.first(case.batch, conditions)
    trace = partial(suspects, calls.model, case, conditions, plain=plain)
    try:
        found = dict.fromkeys(allowed, trace(reduce(and_, allowed.values())))
        if len(allowed) > 1 and any(found.values()):
            found = {law_id: trace(dependency) for law_id, dependency in allowed.items()}
    except Abstain as why:
        if conditions[-1] in EXTRA:  # A proof does not claim these, unless it could be made.
            return
        found, reason = dict.fromkeys(allowed, tuple(case.columns.tolist())), str(why)
    for law_id, columns in found.items():
        evidence = partial(Evidence, law_id, size=case.batch.length, columns=columns, **where)
        yield evidence(outcome="unproved", reason=reason) if columns else evidence(outcome="proved")


def suspects(
    model: Model, case: ModelCase, conditions: Conditions, allowed: Dependency, plain: Output | None
) -> tuple[int, ...]:
    """The columns that may read what is not `allowed`, or another row. None left is a proof.

    Each input cell is labelled with the first and the last column that may read it, numbered across
    rows. An output must lie within the labels of all that it depends on. `plain` is the same call
    without the trace, to show that both take one path. Raises Abstain if there can be no proof.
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
    model.before_call(f"a trace of length {batch.length}")
    tracer = Tracer(int(column_zero.max()) + width)
    try:
        model.make_ready(conditions)
        inputs = model.inputs(batch, conditions)
        for name, first in allowed.first.items():
            last = column_zero + allowed.last[name].clip(-1, width)
            labels = [last, column_zero + first.clip(0, width)]
            tracer.label(
                inputs[name], *(each if batch.axes[name] else each[:, 0] for each in labels)
            )
        with model.calling(conditions, case.seed) as draws:
            arrays = tracer.run(lambda: model.invoke(batch, inputs), model.isolation.modules)
        arrays = model.judged(arrays, batch)
    except Violation as refusal:
        raise Abstain(f"under the trace it {refusal}") from refusal
    if draws[1]:
        raise Abstain("it draws from a generator of Python or NumPy, and may branch on that")
    doubtful = np.zeros(case.real.shape, bool)
    for path, array in arrays.items():
        bounds = np.stack(tracer.interval(array, 1 if model.interface.pooled else 2), axis=-1)
        by_column = torch.from_numpy(bounds).reshape(len(bounds), -1, 2)
        last, first = np.moveaxis(untrimmed(by_column, batch, width).numpy(), -1, 0)
        doubtful |= (column_zero + case.columns < first) | (last < column_zero + case.columns)
        _check_values(model.by_columns(array.detach()), case, plain, path)
    return tuple(np.flatnonzero((doubtful & case.real).any(axis=0)).tolist())


def _check_values(array: Tensor, case: ModelCase, plain: Output | None, path: str) -> None:
    real = torch.from_numpy(case.real).to(array.device)
    traced = untrimmed(array[..., :_FEATURES], case.batch, real.shape[1])[real]
    if traced.isnan().any():
        raise Abstain("its output holds NaN")
    if plain is not None and path in plain.values and traced.numel() and not traced.is_complex():
        expected = plain.values[path][..., :_FEATURES][real].double()
        scale = expected.abs().clamp(min=float(expected.nan_to_num(0, 0, 0).abs().median()))
        close = (traced.double() - expected).abs() <= same_path_error(plain.dtypes[path]) * scale
        if not (close | (traced == expected)).all():
            raise Abstain("its traced call takes another path than its plain one")
