"""From one traced call to the output columns that might break a dependency."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import and_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maskspec.auditing.calls import Calls
from maskspec.auditing.conditions import COMPILED, EXTRA, NO_GRADIENTS, Conditions, named
from maskspec.auditing.model import Model, Output
from maskspec.auditing.outputs import untrimmed
from maskspec.auditing.schedule import Run
from maskspec.auditing.stepwise import Mixes, check_stepwise
from maskspec.auditing.trace.bypass import ModuleCall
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


@dataclass(frozen=True)
class Traced:
    suspects: tuple[int, ...]
    """The output columns that may break the dependency. None left is a proof."""
    bypassed: Sequence[ModuleCall] = ()
    """The calls that were not traced, but taken to be step-wise."""
    draws: bool = False
    """Whether those draw random numbers."""


def place_of(case: ModelCase, conditions: Conditions) -> Hashable:
    """What one trace covers: a code path and a layout."""
    batch, path = case.batch, tuple(c for c in conditions if not c.alters)
    layout = [a.tobytes() for a in (batch.valid, batch.segment_ids, *batch.other_valid.values())]
    return path, batch.length, *layout, batch.omitted


def proofs(
    calls: Calls, run: Run, allowed: Mapping[str, Dependency], earlier: Sequence[Evidence]
) -> Iterator[Evidence]:
    """One trace for all the laws. If that leaves doubt, one for each, to tell whose it is."""
    (case, conditions, tasks), model = run, calls.model
    where: dict[str, Any] = {"condition": named(conditions), "place": place_of(case, conditions)}
    # A proof does not claim these, unless it could be made.
    is_optional = conditions[-1] in EXTRA or "sample" in tasks
    if "sample" in tasks and (
        model.bypassed.modules or any(e.place == where["place"] for e in earlier)
    ):
        return
    plain, reason = None, "the trace could not rule a leak out"
    if _may_take_another_path(model, conditions, earlier):
        with suppress(Violation):
            plain = calls.first(case.batch, conditions)
    trace = partial(_round_stepwise_modules, model, case, conditions, plain=plain)
    try:
        found = dict.fromkeys(allowed, trace(reduce(and_, allowed.values())))
        if len(allowed) > 1 and any(each.suspects for each in found.values()):
            found = {law_id: trace(dependency) for law_id, dependency in allowed.items()}
    except Abstain as why:
        if is_optional:
            return
        # A module that mixes steps shows where to look first.
        moved = [step % len(case.columns) for step in why.moved] if isinstance(why, Mixes) else []
        columns = tuple(dict.fromkeys([*moved, *case.columns.tolist()]))
        found, reason = dict.fromkeys(allowed, Traced(columns)), str(why)
    for law_id, traced in found.items():
        evidence = partial(Evidence, law_id, size=case.batch.length, **where)
        if traced.suspects:
            if "sample" not in tasks:
                yield evidence(outcome="unproved", reason=reason, columns=traced.suspects)
        elif traced.bypassed:
            kinds = ", ".join(sorted({type(call.module).__name__ for call in traced.bypassed}))
            condition = "" if is_optional else named(conditions)
            yield evidence(
                outcome="covered", reason=kinds, condition=condition, detail=traced.draws
            )
        elif "sample" in tasks:
            yield evidence(outcome="proved", condition="")
        else:
            yield evidence(outcome="proved")


def _may_take_another_path(
    model: Model, conditions: Conditions, earlier: Sequence[Evidence]
) -> bool:
    """Whether a traced call's values are compared with a plain call's, which needs both in full.

    Kernels are fused only without gradients. A costly model is compared once, unless it holds
    torch's own attention, whose fused path a trace turns off.
    """
    if NO_GRADIENTS not in conditions or model.arrays != "torch":
        return False
    if not model.gains_from_dry_runs(conditions):
        return True
    is_first = not any(each.outcome in ("proved", "covered") for each in earlier)
    fuses = any(isinstance(part, nn.MultiheadAttention) for part in model.isolation.modules)
    return (is_first or fuses) and conditions[-1] not in EXTRA


def _round_stepwise_modules(
    model: Model, case: ModelCase, conditions: Conditions, allowed: Dependency, plain: Output | None
) -> Traced:
    """Where the trace gives up inside a module, try again round it, and then round its parents."""
    bypassed, isolation = model.bypassed, model.isolation
    first_reason: Abstain | None = None
    candidates: Sequence[nn.Module] = ()
    while True:
        try:
            traced = traced_call(model, case, conditions, allowed, plain)
            if traced.bypassed and conditions[-1] not in EXTRA:
                return replace(traced, draws=check_stepwise(model, traced.bypassed, conditions))
            return traced
        except Abstain as why:
            if first_reason and isinstance(why, Mixes) and not isinstance(first_reason, Mixes):
                why.args, first_reason = (f"{first_reason}, and {why}",), why
            first_reason = first_reason or why
            if conditions[-1] in EXTRA or not (why.inside or isinstance(why, Mixes)):
                raise first_reason from None
            if isinstance(why, Mixes):
                failing = why.call.module
                candidates = [m for m in reversed(isolation.modules) if failing in m.modules()]
            else:
                candidates = why.inside
        kinds = {type(module) for module in candidates if module in bypassed.modules}
        bypassed.mixing |= kinds
        bypassed.modules = {module for module in bypassed.modules if type(module) not in kinds}
        inner = (m for m in candidates if m in isolation.modules and m not in isolation.roots)
        untried = next((m for m in inner if type(m) not in bypassed.mixing and _is_block(m)), None)
        if untried is None:
            raise first_reason
        bypassed.modules |= {m for m in isolation.modules if type(m) is type(untried)}


def _is_block(module: nn.Module) -> bool:
    """Containers are never called, and one Sequential says nothing of another."""
    return type(module) not in (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def traced_call(
    model: Model,
    case: ModelCase,
    conditions: Conditions,
    allowed: Dependency,
    plain: Output | None,
    dry: bool = True,
) -> Traced:
    """Find the columns that may read what is not `allowed`, or another row.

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
    dry = dry and plain is None and model.gains_from_dry_runs(conditions)
    tracer = Tracer(int(column_zero.max()) + width, dry)
    in_full = partial(traced_call, model, case, conditions, allowed, plain, dry=False)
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
            call = partial(model.invoke, batch, inputs)
            arrays = tracer.run(call, model.isolation.modules, model.bypassed.modules)
        arrays = model.judged(arrays, batch)
    except Violation as refusal:
        if dry:  # It may be the made-up values that it refuses.
            return in_full()
        raise Abstain(f"under the trace it {refusal}") from refusal
    if draws[1]:
        raise Abstain("it draws from a generator of Python or NumPy, and may branch on that")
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
    return Traced(suspects, tracer.bypassed_calls)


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
