"""One backward pass: which of a script's tensors are its predictions, and how they were scored."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskspec.watching import gradients
from maskspec.watching.module_calls import ModuleCall, Place, tensors_in
from maskspec_spec import tolerance
from maskspec_spec.training import Scoring


@dataclass(frozen=True, eq=False)
class Reading:
    call: ModuleCall
    place: Place
    scoring: Scoring
    class_axis: int | None
    """The axis of the tensor that holds classes or features. None if it has no such axis."""


@dataclass
class BackwardPass:
    readings: list[Reading] = field(default_factory=list)
    """One for each head whose targets could be read. Else the last output's, which has none."""
    is_finite: bool = True


def arranged(tensor: Tensor, class_axis: int | None) -> Tensor:
    """As (B, width, features). Flat predictions count as rows of one step."""
    tensor = tensor[..., None] if class_axis is None else tensor.movedim(class_axis, -1)
    return tensor[:, None] if tensor.ndim == 2 else tensor.flatten(2)


@contextmanager
def reading(calls: Sequence[ModuleCall], found: BackwardPass) -> Iterator[None]:
    """Read each gradient as it passes, the latest tensor's first, so that none has to be kept."""

    behind_a_head: set[object] = set()

    def read(
        call: ModuleCall, place: Place, values: Tensor, node: Any, gradient: Tensor | None
    ) -> None:
        if gradient is None or node in behind_a_head:
            return
        with torch.no_grad(), torch.autocast(values.device.type, enabled=False):
            new = _read(call, place, values, gradient)
        if new.scoring.targets is not None:
            behind_a_head.update(_nodes_behind(node))
            found.readings = [r for r in found.readings if r.scoring.targets is not None] + [new]
        elif not found.readings:
            found.readings = [new]

    with ExitStack() as stack:
        for call in calls:
            for place, tensor in call.last_outputs:
                hook = partial(read, call, place, tensor.detach(), tensor.grad_fn)
                stack.enter_context(tensor.register_hook(hook))
        yield
    # Beside a head of classes, one that only looks binary is a regression, such as a value head.
    if any(r.scoring.targets is not None and not r.scoring.is_binary for r in found.readings):
        found.readings = [
            r
            for r in found.readings
            if not r.scoring.is_binary or r.scoring.error < tolerance.EQUAL_WEIGHTS
        ]
    for call in calls:
        call.last_outputs.clear()
        call.outputs.clear()
    if len(found.readings) > 1:  # Each call's loss may rightly be a mean of its own.
        found.readings = [
            replace(r, scoring=replace(r.scoring, weights=None)) for r in found.readings
        ]


def _nodes_behind(last: Any) -> set[object]:
    """A node of the autograd graph, and all that it was computed from."""
    found, waiting = {last}, [last]
    while waiting:
        for node, _ in getattr(waiting.pop(), "next_functions", ()):
            if node not in found:
                found.add(node)
                waiting.append(node)
    return found


def leaves_behind(losses: Any) -> set[Tensor]:
    """The tensors that a backward pass gives a gradient to."""
    nodes: Any = (node for _, loss in tensors_in(losses) for node in _nodes_behind(loss.grad_fn))
    return {node.variable for node in nodes if hasattr(node, "variable")}


def _read(call: ModuleCall, place: Place, values: Tensor, gradient: Tensor) -> Reading:
    inputs = call.inputs().values()
    is_per_step = values.ndim == 2 and any(
        t.shape[:1] == values.shape[:1] and t.ndim > 1 and 0 <= t.shape[1] - values.shape[1] <= 1
        for t in inputs
    )
    class_axis = None if is_per_step else -1
    shaped = arranged(values, class_axis), arranged(gradient, class_axis)
    base = gradients.unread(shaped[1])
    unread = Reading(call, place, base, class_axis)
    if not (base.is_finite and base.scored.any()) or values.ndim > 3:
        return unread
    is_picked = gradients.picks_one_feature(shaped[1])
    may_be_channels_first = values.ndim == 3 and not is_picked
    axes = [-1, 1] if may_be_channels_first else [-1]
    for axis in axes:
        logits, pull = arranged(values, axis), arranged(gradient, axis)
        scored = base if axis == class_axis else gradients.unread(pull)
        if not gradients.picks_one_feature(pull) and (
            scoring := gradients.from_logits(logits, pull, scored)
        ):
            return Reading(call, place, scoring, axis)
    if is_picked:
        scoring = gradients.from_probabilities(*shaped, base)
        return replace(unread, scoring=scoring or gradients.from_binary(*shaped, base) or base)
    ids = [t.flatten().to(values.device) for t in inputs if t.dtype in (torch.int64, torch.int32)]
    likely = torch.cat([torch.zeros(0, dtype=torch.int64, device=values.device), *ids]).unique()
    best = None
    for head in _heads(call, values.shape[-1]):
        bias = getattr(head, "bias", None)
        scoring = gradients.from_hidden(*shaped, base, head.weight, bias, likely)
        if scoring and (best is None or scoring.error < best.error):
            best = scoring
        if best and best.error < tolerance.SURE_MISFIT:
            break
    return replace(unread, scoring=best or base)


def _heads(call: ModuleCall, width: int) -> list[nn.Linear | nn.Embedding]:
    """What a fused loss may have used: linear layers that were not called, or tied tables."""
    parts = dict.fromkeys(part for owner in (call.module, *call.nearby) for part in owner.modules())
    unused = [part for part in parts if isinstance(part, nn.Linear) and not call.counts[part]]
    tables: list[nn.Linear | nn.Embedding] = [
        *unused,
        *(p for p in parts if isinstance(p, nn.Embedding)),
    ]
    fitting = [
        table
        for table in tables
        if table.weight.shape[1:] == (width,) and type(table.weight) is nn.Parameter
    ]
    return sorted(fitting, key=lambda table: -len(table.weight))[:3]
