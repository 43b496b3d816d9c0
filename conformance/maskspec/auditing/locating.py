"""Where information first crosses: the module by twin runs, and the line by the trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from maskspec.auditing.judging import Finding, rounding_floor
from maskspec.auditing.model import Model, Refusal
from maskspec.auditing.proof import Numbering, traced
from maskspec.auditing.trace.shadows import Abstain, Shadow
from maskspec.auditing.trace.tracer import calling_line
from maskspec.targets import location_of
from maskspec_spec.models import Batch

_LARGEST_KEPT = 2**22

Stack = list[nn.Module]
"""The modules being called, the outermost first."""


def crossing(model: Model, finding: Finding, cell: tuple[str, int, int]) -> dict[str, str]:
    names = {
        module: f"{name} ({type(module).__name__})" if name else type(module).__name__
        for root in model.sandbox.roots
        for name, module in root.named_modules(prefix="model" * isinstance(root, nn.Sequential))
    }
    stack: Stack | None = None
    with suppress(Refusal):
        stack = _by_twin_runs(model, finding, cell[1] != finding.gap.row)
    traced_stack, line = _by_trace(model, finding) if cell[2] > finding.gap.step else ([], "")
    # The trace also sees into modules whose tensors have no time axis to compare.
    if line and traced_stack[: len(stack or ())] == (stack or []):
        stack = traced_stack
    else:
        line = location_of(stack[-1] if stack else model.fn)
    where = f"in {names.get(stack[-1], 'a new module')}" if stack else "outside any module"
    found = {"crosses": where * bool(names), "line": line * (not line.startswith("torch/"))}
    return {label: text for label, text in found.items() if text}


@contextmanager
def _hooked(after: Callable[..., None], before: Callable[..., None]) -> Iterator[None]:
    """Global hooks, since a hook on a module turns off torch's fused path through it."""
    handles = register_module_forward_pre_hook(before), register_module_forward_hook(after)
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _passing(model: Model, batch: Batch) -> list[tuple[Stack, Tensor]]:
    """Each tensor that enters or leaves a module, with the modules that had made it."""
    passing, stack = [], Stack()

    def keep(value: Any) -> None:
        value = value[0] if isinstance(value, tuple | list) and value else value
        if isinstance(value, Tensor) and not value.is_nested and value.numel() <= _LARGEST_KEPT:
            passing.append(
                (
                    stack[:],
                    value.detach().to(torch.promote_types(value.dtype, torch.int8), copy=True),
                )
            )

    def enter(module: nn.Module, inputs: Any) -> None:
        keep(inputs)
        stack.append(module)

    def leave(module: nn.Module, inputs: Any, output: Any) -> None:
        keep(output)
        stack.pop()

    with _hooked(leave, enter):
        model.run(batch)
    return passing


def _by_twin_runs(model: Model, finding: Finding, across_rows: bool) -> Stack | None:
    """Where a tensor first differs at the step, or in the row, that should not know."""
    experiment, gap = finding.experiment, finding.gap
    rows, length = experiment.first.valid.shape
    twins = zip(_passing(model, experiment.first), _passing(model, experiment.second), strict=False)
    for (stack, a), (other, b) in twins:
        if stack != other or a.shape != b.shape or not a.numel() or a.is_complex():
            continue
        floor = rounding_floor(str(a.dtype).removeprefix("torch."), experiment)
        differs = (a - b).abs() > floor * a.double().abs().nan_to_num(0, 0, 0).mean()
        sizes = (rows,) if across_rows else (length, length - 1)
        axes = [axis for axis, size in enumerate(a.shape) if size in sizes]
        # Counted from the end, a tensor of T - 1 steps lines up as the output does.
        at = gap.row if across_rows else gap.step - length
        if axes and all(at >= -a.shape[x] and differs.select(x, at).any() for x in axes):
            return stack
    return None


def _by_trace(model: Model, finding: Finding) -> tuple[Stack, str]:
    """The modules and line of the first operation after which some step is no element's latest.

    Up to a leak, each step has elements that know it and nothing later. The leak ends that.
    """
    batch, stack = finding.experiment.first, Stack()
    base = int(Numbering(batch).base[finding.gap.row, 0])
    found: list[tuple[Stack, str]] = []

    def steps_in(shadow: Shadow) -> set[int]:
        steps = (torch.unique(shadow[0]).long() - base) // 2
        return {step for step in steps.tolist() if 0 <= step < batch.length}

    def watch(inputs: list[Shadow], output: Shadow) -> None:
        if not found and (after := steps_in(output)) and max(after) > finding.gap.step:
            lost = set().union(*map(steps_in, inputs)) - after
            if any(step <= finding.gap.step for step in lost):
                found.append((stack[:], calling_line()))

    def leave(*_: Any) -> None:
        stack.pop()

    with suppress(Abstain), _hooked(leave, lambda module, _: stack.append(module)):
        traced(model, batch, watch)
    return found[0] if found else ([], "")
