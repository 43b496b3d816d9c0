"""One backward pass: which of a script's tensors are its predictions, and how they were scored."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from maskspec.watching import gradients
from maskspec.watching.module_calls import ModuleCall, Place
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
    """One for each call whose targets could be read. Else the last output's, which has none."""
    is_finite: bool = True


def arranged(tensor: Tensor, class_axis: int | None) -> Tensor:
    """As (B, width, features). Flat predictions count as rows of one step."""
    tensor = tensor[..., None] if class_axis is None else tensor.movedim(class_axis, -1)
    return tensor[:, None] if tensor.ndim == 2 else tensor.flatten(2)


@contextmanager
def reading(calls: Sequence[ModuleCall], found: BackwardPass) -> Iterator[None]:
    """Read each gradient as it passes, the latest tensor's first, so that none has to be kept."""

    def read(call: ModuleCall, place: Place, values: Tensor, gradient: Tensor | None) -> None:
        known = [each for each in found.readings if each.scoring.targets is not None]
        is_covered = any(
            call in each.call.chain() or each.call.module is not call.module for each in known
        )
        if gradient is None or is_covered:
            return
        with torch.no_grad(), torch.autocast(values.device.type, enabled=False):
            new = _read(call, place, values, gradient)
        if new.scoring.targets is not None or not found.readings:
            found.readings = [*known, new]

    with ExitStack() as stack:
        for call in calls:
            for place, tensor in call.last_outputs:
                stack.enter_context(
                    tensor.register_hook(partial(read, call, place, tensor.detach()))
                )
        yield
    for call in calls:
        call.last_outputs.clear()
        call.outputs.clear()
    if len(found.readings) > 1:  # Each call's loss may rightly be a mean of its own.
        found.readings = [
            replace(r, scoring=replace(r.scoring, weights=None)) for r in found.readings
        ]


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
    axes = [-1] if values.ndim == 2 else [] if is_picked else [-1, 1]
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
    for head in _heads(call, values.shape[-1]):
        bias = getattr(head, "bias", None)
        if scoring := gradients.from_hidden(*shaped, base, head.weight, bias, likely):
            return replace(unread, scoring=scoring)
    return unread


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
    return sorted(fitting, key=lambda table: -len(table.weight))[:2]
