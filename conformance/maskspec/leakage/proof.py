"""From traced calls to evidence: proved, covered round step-wise modules, or unproved."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from operator import and_
from typing import Any, NamedTuple

from torch import nn

from maskspec.auditing.plan import Run
from maskspec.core.findings import Evidence
from maskspec.leakage.alone import CrowdsOut, Mixes
from maskspec.leakage.calls import Calls
from maskspec.leakage.stepwise import check_stepwise
from maskspec.leakage.subject import Model
from maskspec.leakage.traced_call import FusedPath, Traced, traced_at_these_values, traced_call
from maskspec.runtime.variants import EXTRA, FLOAT64, NO_GRADIENTS, Conditions, named
from maskspec.taint.shadows import Abstain
from maskspec_spec.dependency import Dependency
from maskspec_spec.law import Violation
from maskspec_spec.laws import LAWS
from maskspec_spec.models import ModelCase

_CROWDS_OUT = (
    "called alone, {} changes a step when later ones crowd its experts, though no batch that was "
    "tried crowds them so: lift its limit on capacity, or let earlier steps go first"
)


class Place(NamedTuple):
    """What one trace covers."""

    path: Conditions
    shape: tuple[int, ...]
    layout: Hashable


def place_of(case: ModelCase, conditions: Conditions) -> Place:
    batch, path = case.batch, tuple(c for c in conditions if not c.alters)
    layout = [a.tobytes() for a in (batch.valid, batch.segment_ids, *batch.other_valid.values())]
    return Place(path, batch.valid.shape, (tuple(layout), batch.omitted))


def proofs(
    calls: Calls, run: Run, allowed: Mapping[str, Dependency], earlier: Sequence[Evidence]
) -> Iterator[Evidence]:
    """One trace for all the laws. If that leaves doubt, one for each, to tell whose it is."""
    (case, conditions, tasks), model = run, calls.model
    place = place_of(case, conditions)
    where: dict[str, Any] = {"condition": named(conditions), "place": place}
    # If these cannot be traced, a proof stands without them.
    is_optional = conditions[-1] in EXTRA or "sample" in tasks
    if "sample" in tasks and any(e.place == place for e in earlier):
        return
    if "sample" in tasks and "confirm" not in tasks and model.bypassed.modules:
        return  # Each further shape would test the modules anew.
    plain, reason = None, "the trace could not rule a leak out"
    if _may_take_another_path(model, conditions, earlier):
        with suppress(Violation):
            plain = calls.first(case.batch, conditions)
    # A path is chosen by the conditions and the shape, so each is compared in its first layout.
    places = (each.place for each in earlier if isinstance(each.place, Place))
    is_new = all((each.path, each.shape) != (place.path, place.shape) for each in places)
    call = partial(traced_call, model, case, conditions, plain=plain, compares_operations=is_new)
    trace = partial(_bypassing, model, conditions, call, briefly="sample" in tasks)
    try:
        found = dict.fromkeys(allowed, trace(reduce(and_, allowed.values())))
        if len(allowed) > 1 and any(each.suspects for each in found.values()):
            found = {law_id: trace(dependency) for law_id, dependency in allowed.items()}
    except Abstain as why:
        if isinstance(why, FusedPath) and conditions[-1] in EXTRA:
            yield from (Evidence(law_id, "fused", **where) for law_id in allowed)
        if is_optional and not isinstance(why, Mixes):
            return
        if isinstance(why, CrowdsOut):  # It stands unless an experiment fails the law.
            doubt = _CROWDS_OUT.format(type(why.call.module).__name__)
            yield from (
                Evidence(law_id, "unsure", doubt) for law_id in allowed if LAWS[law_id].by_cuts
            )
        # A module that mixes steps shows where to look first.
        moved = [step % len(case.columns) for step in why.moved] if isinstance(why, Mixes) else []
        columns = tuple(dict.fromkeys([*moved, *case.columns.tolist()]))
        found, reason = dict.fromkeys(allowed, Traced(columns)), str(why)
    for law_id, traced in found.items():
        evidence = partial(Evidence, law_id, size=case.batch.length, **where)
        if traced.suspects:
            yield evidence(outcome="unproved", reason=reason, columns=traced.suspects)
        elif traced.bypassed:
            yield evidence(outcome="covered", sampled=_kinds(traced), draws=traced.draws)
        else:
            yield evidence(outcome="proved")


def cleared_at_these_values(
    calls: Calls, run: Run, allowed: Dependency, columns: Sequence[int]
) -> Evidence | None:
    """The columns at which a sweep could find nothing, by one trace of the batch it would edit."""
    (case, conditions, _), model = run, calls.model
    path = tuple(condition for condition in conditions if not condition.alters)
    in_its_dtype = tuple(each for each in conditions if each in (*path, FLOAT64))
    try:
        plain = calls.first(case.batch, conditions)
        trace = partial(traced_at_these_values, model, case, conditions, plain=plain)
        traced = _bypassing(model, in_its_dtype, trace, allowed, briefly=FLOAT64 in conditions)
    except (Abstain, Violation):
        return None
    if traced.draws:  # One draw shows too little of a module that is only sampled.
        return None
    cleared = tuple(sorted(set(columns) - set(traced.suspects)))
    where: dict[str, Any] = {"condition": named(path), "size": case.batch.length}
    return Evidence("", "cleared", columns=cleared, sampled=_kinds(traced), **where)


def _kinds(traced: Traced) -> tuple[str, ...]:
    return tuple(sorted({type(call.module).__name__ for call in traced.bypassed}))


def _may_take_another_path(
    model: Model, conditions: Conditions, earlier: Sequence[Evidence]
) -> bool:
    """Whether a traced call's values are compared with a plain call's, which needs both in full.

    Kernels are fused only without gradients. A model whose traces are dry is compared in this way
    until one gives a proof, and from then on by its operations.
    """
    if NO_GRADIENTS not in conditions or model.arrays != "torch":
        return False
    if not model.gains_from_dry_runs(conditions):
        return True
    outcomes = {each.outcome for each in earlier}
    return "unproved" in outcomes or not outcomes & {"proved", "covered"}


def _bypassing(
    model: Model,
    conditions: Conditions,
    trace: Callable[[Dependency], Traced],
    allowed: Dependency,
    briefly: bool,
) -> Traced:
    """Where the trace gives up inside a module, try again round it, and then round its parents.

    Each attempt bypasses one more kind of module or rules one out, so there are only so many.
    """
    bypassed, isolation = model.bypassed, model.isolation
    first_reason: Abstain | None = None
    candidates: Sequence[nn.Module] = ()
    while True:
        try:
            traced = trace(allowed)
            if traced.bypassed:
                return replace(
                    traced, draws=check_stepwise(model, traced.bypassed, conditions, briefly)
                )
            return traced
        except Violation as refusal:
            raise Abstain(f"it {refusal}") from refusal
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
