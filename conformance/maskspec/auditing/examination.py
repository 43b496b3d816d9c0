"""One audit from start to end: probe the model, run the schedule, and explain what failed."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from maskspec.auditing import behaviour
from maskspec.auditing.notes import notes_on
from maskspec.auditing.plan import LARGE_MODEL, Run, is_costly, schedule
from maskspec.auditing.probe import Probe, probed
from maskspec.core import engine
from maskspec.core.findings import Evidence
from maskspec.core.request import Request
from maskspec.core.verdict import with_unmoved_settled
from maskspec.leakage.calls import Calls
from maskspec.leakage.counterexamples import counterexample, with_hint
from maskspec.leakage.judge import judge
from maskspec.leakage.reach import idle_streams, reaches, reaches_back
from maskspec.leakage.subject import Model
from maskspec.reporting.report import Counterexample, Reach
from maskspec.runtime.isolation import Isolation
from maskspec.runtime.randomness import is_generator, random_state_kept
from maskspec.runtime.references import referred_to
from maskspec.runtime.variants import INFERENCE, MODES, NO_GRADIENTS, Conditions
from maskspec_spec.errors import SetupError
from maskspec_spec.interface import Interface
from maskspec_spec.law import Law
from maskspec_strategies.model_cases import model_case
from maskspec_strategies.picking import Edge, Pick


@dataclass(frozen=True)
class Examination:
    evidence: list[Evidence]
    counterexamples: dict[str, Counterexample]
    lengths: list[int]
    notes: list[str]
    reach: dict[str, Reach]


def examine(
    request: Request,
    interface: Interface,
    by_name: bool,
    step: Callable[..., Any] | None,
    modules: Any,
    modes: Sequence[str],
    more_lengths: Sequence[int],
) -> Examination:
    given = modules if isinstance(modules, list | tuple) else [] if modules is None else [modules]
    if not all(isinstance(module, torch.nn.Module) for module in given):
        raise SetupError("model must be a torch module, or a list of them")
    held = list(referred_to((request.fn, step, *given), depth=5))
    generators = tuple(dict.fromkeys(filter(is_generator, held)))
    in_inference_mode = torch.is_inference_mode_enabled()
    with (
        random_state_kept(generators),
        torch.inference_mode(False),
        np.errstate(all="ignore"),
        warnings.catch_warnings(),
        closing(Isolation()) as isolation,
    ):
        warnings.filterwarnings("ignore", ".*global hooks")  # Ours, which find modules.
        for module in (value for value in held if isinstance(value, torch.nn.Module)):
            isolation.adopt(module)
        model = Model(request.fn, by_name, step, interface, isolation, generators)
        probe = probed(model, MODES[modes[0]], more_lengths)
        paths = list(
            behaviour.paths_through(probe.model, [MODES[m] for m in modes], probe.lengths[0])
        )
        if in_inference_mode and probe.model.arrays == "torch":
            paths = [(mode, INFERENCE if way == NO_GRADIENTS else way) for mode, way in paths]
        return _examined(request, probe, paths)


def _examined(request: Request, probe: Probe, paths: Sequence[Conditions]) -> Examination:
    model, lengths = probe.model, probe.lengths
    model, drawing, compiled = behaviour.surveyed(model, paths, lengths)
    size = model.size if model.arrays == "torch" else None
    large, every_length = (size or 0) > LARGE_MODEL, sorted(lengths + probe.more_lengths)
    facts: dict[str, Any] = {"compiled": compiled, "drawing": drawing}
    edges = schedule(
        model.interface, lengths, paths, parameters=size, more_lengths=probe.more_lengths, **facts
    )
    drawn = engine.cases(
        _builder(model.interface, edges, every_length[-1], paths), edges, request.seed
    )
    runs = [run for _, run in drawn]

    measured_at = lengths[:2][-1] if large else lengths[-1]
    measured = [r for r in runs if r[0].batch.length == measured_at and "trace" in r[2]]
    costly, timed = is_costly(size, lengths), replace(model, before_call=request.tick)
    begun = [Calls(model, measured[0][0].seed)]
    reach = reaches_back(begun[0], measured[0]) if costly else None
    # The first case need not make again the call that was just made for it.
    begun = [replace(begun[0], model=timed)] if measured[0] is runs[0] else []
    evidence = list(engine.search(drawn, request.laws, partial(judge, timed, begun=begun)))
    if reach is None or not _is_proved_causal(request.laws, evidence):
        with_rows = next(run for run in measured if len(run[0].batch.valid) > 1)
        reach = reaches(model, with_rows, one_row=costly)
    idle = idle_streams(model, runs, read=[name for name in reach if reach[name].is_read])
    for name, stream in model.interface.streams.items():
        if stream.see != "never" and name not in idle:
            reach[name] = replace(reach[name], is_read=True)
    doubts = [*probe.doubts, *([_doubt_about(idle, model.interface)] if idle else [])]
    applicable = sorted({each.law for each in evidence if each.outcome != "not applicable"})
    evidence += [Evidence(law_id, "unsure", why) for why in doubts for law_id in applicable]
    evidence = with_unmoved_settled(evidence)

    shown: dict[str, Counterexample] = {}
    for law, failure in request.failures(evidence):
        attempts = (80 if large else 400) // (4 if shown else 1)
        found = counterexample(model, request.name, law, failure, attempts, not shown)
        shown[law.id] = with_hint(found, failure.detail, model.interface, reach, paths[0][0])
    notes = [*probe.notes, *notes_on(model, evidence, lengths, probe.more_lengths, costly)]
    return Examination(evidence, shown, every_length, notes, reach)


def _doubt_about(idle: Sequence[str], interface: Interface) -> str:
    mend = 'leave it out, or declare it with see="never"'
    if any(interface.streams[name].rising for name in idle):
        mend += ", or as the clock= if only its order counts"
    return f"changing {', '.join(idle)} moves no output, so no leak could show: {mend}"


def _is_proved_causal(laws: Sequence[Law[Any]], evidence: Sequence[Evidence]) -> bool:
    """Whether traces show that no output reaches further ahead than it may."""
    by_cuts = {law.id for law in laws if law.by_cuts}
    outcomes = {each.outcome for each in evidence if each.law in by_cuts}
    return bool(outcomes & {"proved", "covered"}) and not outcomes & {"unproved", "failed"}


def _builder(
    interface: Interface, edges: Sequence[Edge], longest: int, paths: Sequence[Conditions]
) -> engine.Build[Run]:
    choices = {
        name: [*dict.fromkeys(e[name][0] for e in edges)] for name in ("conditions", "tasks")
    }
    # A mode that trains is mostly run with gradients on.
    trains = {mode: way != NO_GRADIENTS for mode, way in reversed(paths)}

    def build(pick: Pick) -> Run:
        conditions, tasks = (pick.choice(name, options) for name, options in choices.items())
        steps = pick.integer("single steps", 1, 3, longest)
        case = model_case(pick, interface, longest)
        case = replace(case, single_steps=steps, brief="briefly" in tasks)
        return replace(case, training=trains[conditions[0]]), conditions, tasks

    return build
