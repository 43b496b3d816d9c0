"""Bypassing a module that the rules cannot follow, on the assumption that it is position-wise.

A module is position-wise if each step of its output reads only that step of its input, as a block
of experts does. A step is whatever the leading axes count, rows included.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any
from weakref import WeakSet

import numpy as np
from torch import Tensor, UntypedStorage, nn

from maskspec.runtime import private
from maskspec.runtime.dispatched import Dispatched, tensors_in
from maskspec.runtime.state import held_by
from maskspec.taint.shadows import (
    FIRST_INPUT,
    WEIGHT,
    Abstain,
    Shadow,
    Shadows,
    joined,
    over,
    overall,
)
from maskspec_spec.floats import Bools


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """One call of a bypassed module, which can be made again on other values."""

    module: nn.Module
    steps: int
    arguments: list[Any]
    rebuild: Callable[[list[Any]], Any]
    """From `arguments` to the pair (args, kwargs)."""
    by_step: list[int]
    """Which of `arguments` hold a value for each step that depends on the model's input."""
    weights: list[int]
    """Which of them are weights, or made of weights."""
    constants: list[int]
    state: object
    labels: Shadow
    """(2, steps): what each step depends on."""
    keeps_a_number: bool = False
    """The trace cannot follow such a number, so it must be seen not to depend on the input."""

    def may_read(self, reader: int, steps: Any) -> Bools:
        """Whether each of `steps` depends on nothing that step `reader` does not."""
        labels = self.labels.numpy(force=True)
        return np.asarray((labels[:, steps] <= labels[:, [reader]]).all(axis=0))


def step_axes(tensor: Any, steps: int) -> int | None:
    """How many leading axes of a tensor count the steps. None if it has no value for each."""
    if not isinstance(tensor, Tensor) or not tensor.numel():
        return None
    fitting = (n for n in range(1, tensor.ndim + 1) if prod(tensor.shape[:n]) == steps)
    return next(fitting, None)


class Bypass:
    """The labels of one call, from when a module is entered until it returns."""

    def __init__(self, module: nn.Module, given: Any, shadows: Shadows) -> None:
        self._shadows = shadows
        leaves, rebuild = private.flattened(given)
        varying = [n for n, x in enumerate(leaves) if isinstance(x, Tensor) and self._varies(x)]
        features = [leaves[n] for n in varying if leaves[n].is_floating_point()]
        if not features or features[0].ndim < 2:
            raise Abstain("it is given no features for each step")
        steps = prod(features[0].shape[:-1])
        by_step = [n for n in varying if step_axes(leaves[n], steps)]
        self._labels = joined(
            shadows.uniform(features[0], WEIGHT).view(2, 1),
            *(self._of_each_step(leaves[n], steps) for n in by_step),
            *(overall(shadows.read(leaves[n])) for n in varying if n not in by_step),
        ).clone()
        copies = [x.detach().clone() if n in varying else x for n, x in enumerate(leaves)]
        state = held_by(module)
        fixed = [n for n, x in enumerate(leaves) if isinstance(x, Tensor) and n not in varying]
        weights = [n for n in fixed if shadows.read(leaves[n])[0].any()]
        constants = [n for n in fixed if n not in weights]
        self.call = ModuleCall(
            module,
            steps,
            copies,
            rebuild,
            by_step,
            weights,
            constants,
            state,
            self._labels.expand(2, steps),
        )
        self._numbers = held_by(module, tensors=False)
        self.own: WeakSet[UntypedStorage] = WeakSet(leaves[n].untyped_storage() for n in varying)
        """Its arguments that depend on the input, and all that it makes."""

    def _varies(self, tensor: Tensor) -> bool:
        shadows = self._shadows
        return shadows.knows(tensor) and bool(shadows.read(tensor)[0].max() >= FIRST_INPUT)

    def _of_each_step(self, tensor: Tensor, steps: int) -> Shadow:
        axes = step_axes(tensor, steps) or 0
        shadow = over(self._shadows.read(tensor), *range(axes, tensor.ndim))
        return shadow.expand(2, *tensor.shape[:axes], *shadow.shape[axes + 1 :]).reshape(2, steps)

    def note(self, call: Dispatched, result: Any) -> None:
        """What it makes or overwrites may depend on anything, unless it returns that."""
        given = {tensor.untyped_storage(): tensor for tensor in call.tensors}
        if any(storage not in self.own and self._varies(x) for storage, x in given.items()):
            raise Abstain("it reads a value of the input that it was not given")
        for output in tensors_in([result]):
            if output.untyped_storage() not in given or call.operator.writes:
                self._shadows.fill(output, self._shadows.top, self._shadows.top)
                self.own.add(output.untyped_storage())

    def label(self, output: Any) -> None:
        if held_by(self.call.module, tensors=False) != self._numbers:
            self.call = replace(self.call, keeps_a_number=True)
        for leaf in private.flattened(output)[0]:
            if not isinstance(leaf, Tensor | None):
                raise Abstain(f"it returns a {type(leaf).__name__}, which may depend on the input")
            if not isinstance(leaf, Tensor) or leaf.untyped_storage() not in self.own:
                continue
            if axes := step_axes(leaf, self.call.steps):
                shape = (2, *leaf.shape[:axes], *[1] * (leaf.ndim - axes))
                self._shadows.write(leaf, self._labels.expand(2, self.call.steps).reshape(shape))
