"""Calling one module alone, on an edit of what it was given in a traced call."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maskspec.core.targets import describe_error
from maskspec.leakage.subject import Model
from maskspec.reporting import progress
from maskspec.runtime import private
from maskspec.runtime.variants import FLOAT64, Conditions
from maskspec.taint.bypass import ModuleCall, step_axes
from maskspec.taint.shadows import Abstain
from maskspec_spec.floats import Bools
from maskspec_spec.tolerance import JITTER

_OUTLIER = 8
_OUTLIERS = 0.05
"""The share of the edited steps that get so much larger values."""


class Mixes(Abstain):
    """A bypassed module is not step-wise, or could not be shown to be."""

    def __init__(self, call: ModuleCall, why: str, moved: Sequence[int] = ()) -> None:
        super().__init__(f"{type(call.module).__name__} {why}")
        self.call, self.moved = call, moved


class CrowdsOut(Mixes):
    """Steps that an earlier one may not read have crowded it out of its experts."""


@dataclass(frozen=True)
class Edit:
    steps: Bools
    """Those that change."""
    source: int | None = None
    """The step that they all copy, at twice its size. None for a different one each."""
    noise: float = 1
    """What is added to their features, as a share of a typical one."""
    seed: int = 0


def outputs_alone(
    model: Model,
    call: ModuleCall,
    conditions: Conditions,
    edit: Edit | None,
    *,
    in_float64: bool = False,
    substitute: nn.Module | None = None,
    within: AbstractContextManager[object] | None = None,
) -> tuple[list[Tensor], bool]:
    """Each output that has steps, as (steps, features), and whether the call drew numbers.

    A `substitute` is called in the module's place, and is lent its learnt weights.
    """
    module = call.module if substitute is None else substitute
    model.before_call(f"a call of {type(module).__name__} alone", call.steps)
    model.make_ready(conditions)
    if module is not call.module:
        _lend_weights(call.module, module)
    arguments = list(_edited(call, edit or Edit(np.zeros(call.steps, bool), noise=0)))
    for place in call.weights:  # Its parent may hand it a gate, which is jittered like its own.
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
        with (
            model.calling(conditions, 0) as draws,
            progress.running_the_subject(),
            within or nullcontext(),
        ):
            output = module.forward(*args, **kwargs)
    except Exception as error:
        raise Mixes(call, f"{describe_error(error)} when called alone") from error
    leaves = [leaf for leaf in private.flattened(output)[0] if step_axes(leaf, call.steps)]
    return [leaf.detach().reshape(call.steps, -1).clone() for leaf in leaves], any(draws)


def _lend_weights(lender: nn.Module, borrower: nn.Module) -> None:
    """Until the model is next made ready. Masks of whole numbers stay, and so do single gates."""
    lent = dict(lender.named_parameters())
    for name, own in list(borrower.named_parameters()):
        other = lent.get(name, own)
        if own.numel() > 1 and all(_is_learnt(each, like=own) for each in (own, other)):
            owner, _, attribute = name.rpartition(".")
            setattr(borrower.get_submodule(owner), attribute, other)


def _is_learnt(weight: Tensor, like: Tensor) -> bool:
    is_alike = (weight.shape, weight.dtype, weight.device) == (like.shape, like.dtype, like.device)
    is_alike = is_alike and weight.requires_grad == like.requires_grad
    return is_alike and weight.is_floating_point() and bool(weight.flatten()[:4096].frac().all())


def _edited(call: ModuleCall, edit: Edit) -> Iterator[Any]:
    """Edited steps take another step's values in every argument, with noise on the first."""
    changed, random = edit.steps, np.random.default_rng(edit.seed)
    others = random.integers(call.steps, size=call.steps) if edit.source is None else edit.source
    taken = torch.from_numpy(np.where(changed, others, np.arange(call.steps)))
    is_first = True
    for place, value in enumerate(call.arguments):
        if place not in call.by_step:
            yield value.clone() if type(value) is Tensor else value
            continue
        steps = value.reshape(call.steps, -1)[taken.to(value.device)]
        if is_first and value.is_floating_point():
            is_first = False
            if edit.source is not None:  # They then outscore the step that they copy.
                steps = steps * torch.from_numpy(1 + changed[:, None]).to(steps)
            if edit.noise:
                is_outlier = random.random(call.steps) < _OUTLIERS
                sizes = edit.noise * changed * np.where(is_outlier, _OUTLIER, 1)
                factors = np.outer(sizes, random.standard_normal(steps.shape[1])).astype(np.float32)
                steps = steps + torch.from_numpy(factors).to(steps) * steps.abs().mean()
        yield steps.view(value.shape)
