"""One audit from start to end: probe the model, run the schedule, and explain what failed."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from maskspec import engine
from maskspec.auditing import probe
from maskspec.auditing.conditions import EVAL, MODES, TRAIN, Conditions
from maskspec.auditing.counterexamples import counterexample
from maskspec.auditing.experiments import idle_streams
from maskspec.auditing.isolation import Isolation, referred_to
from maskspec.auditing.judge import judge
from maskspec.auditing.model import Model
from maskspec.auditing.proof import ASSUMED
from maskspec.auditing.schedule import LARGE_MODEL, Run, schedule
from maskspec.evidence import Evidence
from maskspec.randomness import is_generator, random_state_kept
from maskspec.reporting.report import Counterexample
from maskspec.request import Request
from maskspec_spec.errors import SetupError
from maskspec_spec.models import Interface
from maskspec_strategies.model_cases import model_case
from maskspec_strategies.picking import Edge, Pick


def examine(
    request: Request,
    interface: Interface,
    by_name: bool,
    step: Callable[..., Any] | None,
    modules: Any,
    modes: Sequence[str],
) -> tuple[list[Evidence], dict[str, Counterexample], list[int], list[str]]:
    """The evidence, a counterexample for each law that failed, the lengths run, and notes."""
    given = modules if isinstance(modules, list | tuple) else [] if modules is None else [modules]
    if not all(isinstance(module, torch.nn.Module) for module in given):
        raise SetupError("model must be a torch module, or a list of them")
    held = list(referred_to((request.fn, step, *given), depth=5))
    generators = tuple(dict.fromkeys(filter(is_generator, held)))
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
        model, lengths, notes = probe.probed(model, MODES[modes[0]])
        paths = list(probe.paths_through(model, [MODES[mode] for mode in modes], lengths[0]))
        seen, moving_state = probe.behaviour(model, paths, lengths[0])
        model = replace(probe.with_special_ids(model, seen.compared), moving_state=moving_state)
        size = sum(map(torch.numel, isolation.weights)) if model.arrays == "torch" else None
        edges = schedule(
            model.interface,
            lengths,
            paths,
            parameters=size,
            compiled=seen.compiled,
            drawing=seen.draws,
        )
        runs = engine.cases(
            _builder(model.interface, edges, lengths[-1], paths), edges, request.seed
        )
        idle = idle_streams(model, [run for _, run in runs])
        timed = replace(model, before_call=request.tick)
        evidence = list(engine.search(runs, request.laws, partial(judge, timed)))
        large, shown = (size or 0) > LARGE_MODEL, dict[str, Counterexample]()
        for law, failure in request.failures(evidence):
            attempts = (80 if large else 400) // (4 if shown else 1)
            shown[law.id] = counterexample(model, request.name, law, failure, attempts, not shown)
    if idle:
        why = f"changing {', '.join(idle)} moves no output, so no leak could show"
        why += ': leave it out, or declare it with see="never"'
        applicable = {each.law for each in evidence if each.outcome != "not applicable"}
        evidence += [Evidence(law_id, "unsure", why) for law_id in sorted(applicable)]
    return evidence, shown, lengths, [*notes, *_notes(model, evidence, lengths, large)]


def _builder(
    interface: Interface, edges: Sequence[Edge], longest: int, paths: Sequence[Conditions]
) -> engine.Build[Run]:
    choices = {
        name: [*dict.fromkeys(e[name][0] for e in edges)] for name in ("conditions", "tasks")
    }
    has_eval = paths[0][0] == EVAL

    def build(pick: Pick) -> Run:
        conditions, tasks = (pick.choice(name, options) for name, options in choices.items())
        training = conditions[0] != EVAL if has_eval else conditions[0] == TRAIN
        steps = pick.integer("single steps", 1, 3, longest)
        case = model_case(pick, interface, longest)
        return replace(case, training=training, single_steps=steps), conditions, tasks

    return build


def _notes(
    model: Model, evidence: Sequence[Evidence], lengths: list[int], large: bool
) -> list[str]:
    """What was never tried, and what the verdict rests on."""
    untried = {
        e.reason.partition(":")[0]: e.reason for e in reversed(evidence) if e.outcome == "untried"
    }
    notes, interface = list(reversed(untried.values())), model.interface
    if any(each.outcome == "proved" for each in evidence):
        notes.append(ASSUMED)
    failed = {each.law for each in evidence if each.outcome == "failed"}
    with suppress(StopIteration):
        first = next(e for e in evidence if e.outcome == "unproved" and e.law not in failed)
        notes.append(
            f"no proof ({first.law}, {first.condition}, length {first.size}): {first.reason}"
        )
    never = [f"lengths past {lengths[-1]}", "more than 3 rows"]
    if model.arrays == "torch":
        never.append("the backward pass")
    if "valid" not in interface.takes or interface.pad_side == "none":
        never.append("pads")
    else:
        never.append("pads inside a row")
        if interface.step_takes is not None and "valid" not in interface.step_takes:
            never.append("a cache with pads (step takes no valid)")
    if large and lengths[1:]:
        never.append(
            f"past length {lengths[0]}, pads and packing with gradients the unusual way round"
        )
    if model.arrays == "torch" and not model.isolation.roots:
        never.append("other weights and modes (no module was found: pass model=)")
    return [*notes, f"not tried: {'; '.join(never)}"]
