"""Calling one module alone, on a perturbation of what it was given in a traced call."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskspec.core.targets import describe_error
from maskspec.leakage.subject import Subject
from maskspec.reporting import progress
from maskspec.runtime import private
from maskspec.runtime.variants import Variant
from maskspec.taint.bypass import ModuleCall, step_axes
from maskspec.taint.shadows import Abstain
from maskspec_spec.floats import Bools
from maskspec_spec.tolerance import JITTER

_OUTLIER = 8
_OUTLIERS = 0.05
"""The share of the perturbed steps that get so much larger values."""


class Mixes(Abstain):
    """A bypassed module is not position-wise, or could not be shown to be.

    It has a `doubt` if it was seen to let a step depend on what that step may not read.
    """

    def __init__(
        self, call: ModuleCall, why: str, moved: Sequence[int] = (), doubt: str = ""
    ) -> None:
        super().__init__(f"{type(call.module).__name__} {why}")
        self.call, self.moved, self.doubt = call, moved, doubt


class RefusesAlone(Mixes):
    """It raises an error when it is called alone."""


@dataclass(frozen=True)
class Perturbation:
    steps: Bools
    """Those that change."""
    source: int | None = None
    """The step that they all copy, at twice its size. None for a different one each."""
    noise: float = 1
    """What is added to their features, as a share of a typical one."""
    seed: int = 0


def outputs_alone(
    subject: Subject,
    call: ModuleCall,
    variant: Variant,
    perturbation: Perturbation | None,
    *,
    in_float64: bool = False,
    within: AbstractContextManager[object] | None = None,
) -> tuple[list[Tensor], bool]:
    """Each output that has steps, as (steps, features), and whether the call drew numbers."""
    module = call.module
    subject.before_call(f"a call of {type(module).__name__} alone", call.steps)
    subject.make_ready(variant)
    arguments = list(
        _perturbed(call, perturbation or Perturbation(np.zeros(call.steps, bool), noise=0))
    )
    for place in call.weights:  # Its parent may hand it a gate, which is jittered like its own.
        if (weight := arguments[place]).is_floating_point():
            is_still = (weight == 0) | (weight.min() == weight.max())
            arguments[place] = weight + is_still * (-JITTER if in_float64 else JITTER)
    if in_float64:  # The variant widens each weight as it is used, so the model is not copied.
        variant = replace(variant, float64=True)
        for place in call.by_step:
            if arguments[place].is_floating_point():
                arguments[place] = arguments[place].double()
    args, kwargs = call.rebuild(arguments)
    try:
        with (
            subject.running(variant, 0) as draws,
            progress.running_the_subject(),
            within or nullcontext(),
        ):
            output = module.forward(*args, **kwargs)
    except Exception as error:
        raise RefusesAlone(call, f"{describe_error(error)} when called alone") from error
    leaves = [leaf for leaf in private.flattened(output)[0] if step_axes(leaf, call.steps)]
    return [leaf.detach().reshape(call.steps, -1).clone() for leaf in leaves], any(draws)


def _perturbed(call: ModuleCall, perturbation: Perturbation) -> Iterator[Any]:
    """Perturbed steps take another step's values in every argument, with noise on the first."""
    changed, random = perturbation.steps, np.random.default_rng(perturbation.seed)
    others = (
        random.integers(call.steps, size=call.steps)
        if perturbation.source is None
        else perturbation.source
    )
    taken = torch.from_numpy(np.where(changed, others, np.arange(call.steps)))
    is_first = True
    for place, value in enumerate(call.arguments):
        if place not in call.by_step:
            yield value.clone() if type(value) is Tensor else value
            continue
        steps = value.reshape(call.steps, -1)[taken.to(value.device)]
        if is_first and value.is_floating_point():
            is_first = False
            if perturbation.source is not None:  # They then outscore the step that they copy.
                steps = steps * torch.from_numpy(1 + changed[:, None]).to(steps)
            if perturbation.noise:
                is_outlier = random.random(call.steps) < _OUTLIERS
                sizes = perturbation.noise * changed * np.where(is_outlier, _OUTLIER, 1)
                factors = np.outer(sizes, random.standard_normal(steps.shape[1])).astype(np.float32)
                steps = steps + torch.from_numpy(factors).to(steps) * steps.abs().mean()
        yield steps.view(value.shape)
