"""A subject's torch modules: finding them, calling it in each mode, and putting them back."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from maskspec.core.request import MODES
from maskspec.runtime.modules import modules_of, set_training
from maskspec.runtime.randomness import torch_random_state
from maskspec.runtime.references import referred_to
from maskspec_spec.cases import Case, Outcome
from maskspec_spec.errors import SetupError, check_choice
from maskspec_spec.law import require

Call = Callable[[Case, Outcome | None], Outcome]


def is_compiled(fn: object) -> bool:
    if "torch" not in sys.modules:
        return False
    from maskspec.runtime.private import is_compiled_callable

    parts = [*referred_to(fn), *(part for root in modules_of(fn) for part in root.modules())]
    return any(map(is_compiled_callable, parts))


def modes_of(fn: object, asked: Sequence[str] | None) -> Sequence[str | None]:
    flags = {part.training for root in modules_of(fn) for part in root.modules()}
    for mode in asked or ():
        check_choice("each of modes", mode, MODES)
    if asked and not flags:
        raise SetupError("modes needs a subject that is a torch module, or refers to one")
    if not flags:
        return [None]
    return asked or (MODES if len(flags) > 1 else MODES[:2])


def in_each_mode(call: Call, roots: Sequence[Any]) -> Call:
    """Calls in the case's mode, and without dropout unless the case asks for it."""
    from maskspec.runtime import private, rewrites  # These load torch.

    found = {part: part.training for root in roots for part in root.modules()}
    current: str | None = "as_found"
    modes_with_dropout: set[str | None] = set()

    def without_dropout(case: Case, reusing: Outcome | None) -> Outcome:
        with private.compilation(False), private.FunctionMode(rewrites.without_dropout):
            return replace(call(case, reusing), dropout_removed=True)

    def call_in_mode(case: Case, reusing: Outcome | None) -> Outcome:
        nonlocal current
        if case.mode != current:
            current = case.mode
            for root in roots:
                set_training(root, found[root] if current == "as_found" else current == "train")
            for part, training in found.items() if current == "as_found" else ():
                part.training = training
        before = torch_random_state()
        if case.dropout or case.mode not in modes_with_dropout:
            outcome = call(case, reusing)
            if case.dropout or case.mode == "eval" or torch_random_state() == before:
                return outcome
            modes_with_dropout.add(case.mode)
            before = torch_random_state()
        outcome = without_dropout(case, reusing)
        if torch_random_state() != before:
            pairs = zip(outcome.results(), without_dropout(case, None).results(), strict=False)
            require(
                all(np.array_equal(one, other, equal_nan=True) for one, other in pairs),
                f"in {case.mode} mode it draws random numbers other than by torch's dropout, so "
                'its values cannot be compared: turn that off, or declare modes=["eval"]',
            )
        return outcome

    return call_in_mode


@contextmanager
def left_as_found(fn: object) -> Iterator[None]:
    """Put back the subject's modes, attributes, buffers and gradients. Compile without limit."""
    if "torch" not in sys.modules:
        yield
        return
    import torch

    from maskspec.runtime import private
    from maskspec.runtime.snapshot import Snapshot

    roots = modules_of(fn)
    parts = [part for root in roots for part in root.modules()]
    tensors = [value for value in referred_to(fn) if isinstance(value, torch.Tensor)]
    # An overridden `train` may change weights, as it does to merge a LoRA.
    overriding = [part for part in parts if type(part).train is not torch.nn.Module.train]
    changeable = {buffer for root in roots for buffer in root.buffers()}
    changeable |= {weight for part in overriding for weight in part.parameters()}
    with ExitStack() as stack:
        for weight in [*tensors, *(weight for root in roots for weight in root.parameters())]:
            if weight.requires_grad and weight.is_leaf:
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
        for tensor in changeable:
            if not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor)):
                stack.callback(_put_back, tensor, tensor.detach().clone())
        stack.callback(Snapshot(parts).restore)
        stack.enter_context(private.compiling_freely(is_compiled(fn)))
        yield


def _put_back(tensor: Any, saved: Any) -> None:
    if not tensor.equal(saved):
        tensor.data.resize_(saved.shape).copy_(saved)
