"""One forward pass, as it is taken off the tape."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from maskspec.tape import arguments
from maskspec.tape.graph import Guard, Value, ancestors
from maskspec.tape.memory import BEFORE_THE_TAPE
from maskspec.tape.recorder import Tape

_LARGEST_VARIABLE = 2**22
"""Cells. A variable beside the batch may mark its pads or documents, but not if it is larger."""


@dataclass(eq=False)
class Pass:
    losses: dict[Value, Tensor]
    """With what each came to."""
    guards: Sequence[Guard]
    arguments: Sequence[Value]
    beside: dict[str, Tensor]
    """The script's other variables that may belong to this batch."""
    is_finite: bool = True
    has_gradient: bool = True

    @cached_property
    def values(self) -> list[Value]:
        return ancestors(self.losses)

    @property
    def gap(self) -> str:
        """Why the tape does not hold all that the loss was computed from."""
        is_unseen = any(not loss.is_learned for loss in self.losses)
        gaps = (value.gap for value in self.values)
        return next(filter(None, gaps), BEFORE_THE_TAPE if is_unseen else "")


def taken_off(tape: Tape, losses: Sequence[Tensor]) -> Pass:
    """Call this with the tape paused, while the script's variables are still those of the pass."""
    values = {tape.tensors.value_of(loss): loss.detach().clone() for loss in losses}
    found = Pass(values, tape.guards[:], tape.arguments[:], {})
    found.is_finite = all(loss.isfinite().all() for loss in losses)
    used = {*found.values}
    made = [value.number for value in found.values if value.is_learned and value.reads_batch]
    found.guards = [guard for guard in found.guards if _is_during(guard, made)]
    # Arguments of other calls, such as those of a second batch, say nothing about this one.
    calls = {value.given_in for value in found.arguments if value in used}
    found.arguments = [value for value in found.arguments if value.given_in in calls]
    for frame in arguments.calling_frames():
        for name, variable in list(frame.f_locals.items()):
            is_a_batch = isinstance(variable, Tensor) or not isinstance(variable, list)
            held = dict(arguments.leaves(variable, name, depth=1)) if is_a_batch else {}
            known = {path: tape.tensors.known(tensor) for path, tensor in held.items()}
            for path, value in known.items():
                if value and not value.variable:
                    value.variable = path
            if isinstance(variable, Tensor) or used.intersection(known.values()):
                found.beside |= {p: t.clone() for p, t in held.items() if _may_mark_steps(t)}
    tape.tensors.keep_safe({*used, *found.arguments, *(guard.value for guard in found.guards)})
    return found


def _is_during(guard: Guard, numbers: Sequence[int]) -> bool:
    """Whether it belongs to the pass that made the values with these numbers, in their order."""
    if not guard.calls:
        return guard.sets_a_shape or bisect(numbers, guard.number) > 0
    outermost = guard.calls[0]
    is_its_call = bisect(numbers, outermost.start) < bisect(numbers, outermost.end or guard.number)
    return is_its_call or guard.sets_a_shape


def _may_mark_steps(tensor: Tensor) -> bool:
    is_whole = not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_meta)
    return type(tensor) is Tensor and is_whole and 1 < tensor.numel() <= _LARGEST_VARIABLE
