"""Testing one module alone for being position-wise, as a block of experts should be.

Each step is changed by a different half of the perturbations. For any two steps, one of them then
changes the first and leaves the second, whose output must not move.
With n perturbations there are comb(n, n // 2) halves, so 12 are enough for 924 steps.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, count, islice
from math import comb
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskspec.core.arrays import dtype_name, to_numpy
from maskspec.core.targets import describe_error
from maskspec.leakage.alone import Mixes, Perturbation, RefusesAlone, outputs_alone
from maskspec.leakage.subject import Subject
from maskspec.runtime import private
from maskspec.runtime.dispatched import Dispatched
from maskspec.runtime.state import held_by
from maskspec.runtime.variants import Variant
from maskspec.runtime.weights import JITTERED, JITTERED_BACK, scaled
from maskspec.taint.bypass import ModuleCall, step_axes
from maskspec.taint.labelling import Labelled
from maskspec.taint.memo import Memo
from maskspec.taint.shadows import FIRST_INPUT, Abstain
from maskspec.taint.tracer import Tracer
from maskspec_spec.floats import Array, Bools
from maskspec_spec.models import ModelCase
from maskspec_spec.tolerance import SCALES, regrouping_error, sure_movement
from maskspec_strategies.model_cases import LONG

_UNCONFIRMED = (
    "called alone, {} lets {} depend on steps that it may not read, though no batch that was tried "
    "showed it in the whole model: {}"
)


class _KeepsItsInput(Abstain):
    """The module keeps a number made from its input. That ends this proof, and no later one."""


@dataclass
class ExpertTests:
    _passed: dict[Hashable, tuple[ModuleCall, list[object]]] = field(default_factory=dict)
    """For each module and kind of call, one such call, and its behaviour wherever it passed."""

    def check(
        self,
        subject: Subject,
        case: ModelCase,
        calls: Sequence[ModuleCall],
        variant: Variant,
        memo: Memo[Labelled],
    ) -> bool:
        """Raises Abstain. Returns whether any of the modules draws random numbers."""
        subject.prepare(case.batch, variant)
        for call in calls:
            if held_by(call.module) != call.state:
                raise Mixes(call, "is changed by the call that it is part of")
        own, draws, doubt = replace(variant, dropout="on", weights=(JITTERED,)), False, None
        untested = self._untested(subject, calls, own, in_float64=False)
        for call in untested:
            try:
                _check_router(subject, call, own, memo)
                perturbations = [*_overloading(call.steps), *_covering(call.steps)]
                draws = _test(subject, call, own, perturbations, in_float64=False) or draws
            except _KeepsItsInput as why:  # A later layer may still overload its experts.
                doubt = why
        if doubt:
            raise doubt
        # At long lengths the plan has a single row too, on which this test costs half as much.
        if case.batch.length < LONG or len(case.batch.valid) <= subject.fewest_rows:
            self._test_in_float64(subject, list(untested), replace(own, weights=(JITTERED_BACK,)))
        self._note_passed(untested, in_float64=False)
        return draws

    def _test_in_float64(
        self, subject: Subject, calls: Sequence[ModuleCall], variant: Variant
    ) -> None:
        """A leak as small as rounding shows here, and larger weights set off guards on size."""
        large = replace(variant, weights=(JITTERED, scaled(SCALES[-1])))
        untested: dict[ModuleCall, object] = {}
        # A module need not have float64. The whole model then has none, which the report says.
        for call in calls:
            with suppress(RefusesAlone):
                untested |= self._untested(subject, [call], variant, in_float64=True)
        for weights, most in ((variant, None), (large, 1)):
            for call in untested:
                with suppress(RefusesAlone):
                    _test(subject, call, weights, _covering(call.steps)[:most], in_float64=True)
        self._note_passed(untested, in_float64=True)

    def _untested(
        self, subject: Subject, calls: Sequence[ModuleCall], variant: Variant, in_float64: bool
    ) -> dict[ModuleCall, object]:
        """Each call whose module does not behave as it did in a test that it passed, with how."""
        found = {}
        for call in calls:
            sample, passed = self._passed.get((_kind_of(call), in_float64), (call, []))
            behaviour = None
            if not call.keeps_a_number:
                behaviour = _behaviour(subject, sample, variant, in_float64)
            if behaviour is None or behaviour not in passed:
                found[call] = behaviour
        return found

    def _note_passed(self, behaviours: Mapping[ModuleCall, object], in_float64: bool) -> None:
        for call, behaviour in behaviours.items():
            self._passed.setdefault((_kind_of(call), in_float64), (call, []))[1].append(behaviour)


def separating(steps: int) -> Bools:
    """(perturbations, steps). For any steps a and b, some perturbation changes a and not b."""
    number = next(n for n in count(2) if comb(n, n // 2) >= steps)
    chosen = np.zeros((number, steps), bool)
    for step, half in enumerate(islice(combinations(range(number), number // 2), steps)):
        chosen[half, step] = True
    # Shuffled, so that each is spread over the whole sequence.
    return chosen[:, np.random.default_rng(0).permutation(steps)]


def _covering(steps: int) -> list[Perturbation]:
    return [Perturbation(changed, seed=seed) for seed, changed in enumerate(separating(steps))]


def _overloading(steps: int) -> list[Perturbation]:
    """Most steps become one, and push others out of its experts if capacity is limited."""
    step, last = np.arange(steps), steps - 1
    groups = [(step > steps // 32, 0), (step < last - steps // 16, last), (step < last, last)]
    return [Perturbation(changed, source, noise=0) for changed, source in groups]


def _kind_of(call: ModuleCall) -> Hashable:
    """The module, the shapes of its inputs, and the values of its other arguments."""

    def described(place: int, value: Any) -> object:
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, int | float | str | None) else id(value)
        is_fixed = place in call.constants or place in call.weights
        return value.shape, value.dtype, is_fixed and hash(to_numpy(value).tobytes())

    return call.module, *(described(*pair) for pair in enumerate(call.arguments))


def _behaviour(subject: Subject, call: ModuleCall, variant: Variant, in_float64: bool) -> object:
    """Its settings, operations and outputs, on varied steps and overloaded. None if it draws.

    A module that does all the same in another variant runs the same code there.
    """
    seen: list[object] = []

    def record(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dispatched = Dispatched(func, args, kwargs)
        if not dispatched.operator.is_view:  # Gradients add views, and their strides show anyway.
            seen.append(dispatched.signature)
        return dispatched.run()

    for each in (Perturbation(np.ones(call.steps, bool)), _overloading(call.steps)[-1]):
        recording = private.OperationMode(record)
        outputs, draws = outputs_alone(
            subject, call, variant, each, in_float64=in_float64, within=recording
        )
        if draws:
            return None
        seen += [hash(to_numpy(output).tobytes()) for output in outputs]
    held = held_by(call.module, tensors=False)
    return {path: value for path, value in held.items() if path[-1] != "training"}, seen


def _check_router(
    subject: Subject, call: ModuleCall, variant: Variant, memo: Memo[Labelled]
) -> None:
    """Trace the module as far as that goes. A small nudge to a router's scores changes few routes,
    so perturbations would miss it.
    """
    steps = np.arange(call.steps)
    tracer = Tracer(FIRST_INPUT + call.steps, memo, ignores_reads=True)
    subject.make_ready(variant)
    arguments = [each.clone() if type(each) is Tensor else each for each in call.arguments]
    for place in call.by_step:
        leading = arguments[place].shape[: step_axes(arguments[place], call.steps)]
        tracer.label(arguments[place], *[FIRST_INPUT + steps.reshape(leading)] * 2)
    args, kwargs = call.rebuild(arguments)
    try:
        with suppress(Abstain), subject.running(variant, 0):
            tracer.run(partial(call.module.forward, *args, **kwargs), call.module.modules())
    except Exception as error:
        raise Mixes(call, f"{describe_error(error)} when its router was traced") from error
    for ends in tracer.selections:
        if ends[0].size == call.steps and (ends[1] >= FIRST_INPUT).all():
            read = np.stack(ends).reshape(2, -1).clip(max=FIRST_INPUT + steps[-1]) - FIRST_INPUT
            others = steps[(read != steps).any(axis=0)]
            if wrong := [
                step for step in others.tolist() if not call.may_read(step, read[:, step]).all()
            ]:
                mend = "route each step by its own scores, or by statistics of earlier steps"
                doubt = _UNCONFIRMED.format(type(call.module).__name__, "a step's route", mend)
                raise Mixes(call, "mixes steps in its router", wrong, doubt)


def _test(
    subject: Subject,
    call: ModuleCall,
    variant: Variant,
    perturbations: Sequence[Perturbation],
    in_float64: bool,
) -> bool:
    """Raises Abstain. Returns whether the module draws random numbers."""
    base, draws = outputs_alone(subject, call, variant, None, in_float64=in_float64)
    if draws:  # Dropout inside an expert draws as many numbers as the expert has steps.
        variant = replace(variant, dropout="steady")
        base, _ = outputs_alone(subject, call, variant, None, in_float64=in_float64)

    def movement(perturbation: Perturbation) -> Array:
        outputs, _ = outputs_alone(subject, call, variant, perturbation, in_float64=in_float64)
        if [each.shape for each in outputs] != [each.shape for each in base] or not base:
            raise Mixes(call, "has no output of one shape for each step")
        pairs = zip(base, outputs, strict=True)
        in_errors = [_movement(a, b) / regrouping_error(_precision(a, variant)) for a, b in pairs]
        return np.where(perturbation.steps, 0, np.max(in_errors, axis=0))

    kept = _numbers_kept(call)
    for perturbation in perturbations:
        if not (moved := movement(perturbation)).max() <= 1:
            victim, doubt = int(np.nan_to_num(moved).argmax()), ""
            # It may mix steps as it should, as attention does.
            hidden = perturbation.steps & ~call.may_read(victim, slice(None))
            least = sure_movement(_precision(base[0], variant))
            if movement(replace(perturbation, steps=hidden))[victim] > least:
                mend = "lift any limit on its experts' capacity, or let earlier steps go first"
                doubt = _UNCONFIRMED.format(type(call.module).__name__, "a step", mend)
            raise Mixes(call, "mixes steps", np.flatnonzero(~(moved <= 1)).tolist(), doubt)
        if _numbers_kept(call) != kept:
            name = type(call.module).__name__
            raise _KeepsItsInput(f"{name} keeps a number that depends on the input")
    return draws


def _precision(output: Tensor, variant: Variant) -> str:
    if output.dtype != torch.float32:
        return dtype_name(output.dtype)
    return "bfloat16" if variant.condition else private.product_precision(output.device.type)


def _numbers_kept(call: ModuleCall) -> object:
    return call.keeps_a_number and held_by(call.module, tensors=False)


def _movement(before: Tensor, after: Tensor) -> Array:
    """For each step, relative to its own largest output."""
    wide = torch.promote_types(before.dtype, torch.float32)
    change = (before.to(wide) - after.to(wide)).abs().masked_fill(before == after, 0).amax(1)
    size = before.to(wide).abs().nan_to_num(torch.nan, 0).amax(1)
    return np.asarray((change / size.clamp(min=torch.finfo(wide).tiny)).numpy(force=True))
