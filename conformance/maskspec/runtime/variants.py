"""The ways that a model is run. Each is there for leaks that the others hide."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from maskspec.core.keywords import Mode
from maskspec.runtime import private, rewrites
from maskspec.runtime.counters import Counter
from maskspec.runtime.weights import WeightChange

Gradients = Literal["off", "on", "frozen", "inference"]
""" "frozen" is "on" with no weight asking for one, for a model that has no backward pass.
"inference" stands for "off" where the audit is itself called under `torch.inference_mode`.
"""
_GRADIENT_NAMES = {"on": "gradients on", "frozen": "gradients on but weights frozen"}


@dataclass(frozen=True)
class Condition:
    """A further way that people run a model, such as under autocast."""

    name: str
    around_call: Callable[[str], AbstractContextManager[object]] = field(compare=False)
    """Is given the type of the model's device, and entered for each call."""


@dataclass(frozen=True)
class Variant:
    mode: Mode = "eval"
    gradients: Gradients = "off"
    condition: Condition | None = None
    compiled: bool = False
    """Otherwise compiled code runs eagerly, since each other variant would compile it anew."""
    earlier_calls: int = 0
    """How many calls on another batch have moved the model's state on."""
    counters: tuple[Counter, ...] = ()
    """These are set as all those calls would leave them, so that only a few need be made."""
    earlier_length: int = 0
    """The length of one earlier call, which may have left a cache behind."""
    float64: bool = False
    """A leak of 1e-6 then stands far above rounding."""
    dropout: Literal["on", "off", "steady"] = "on"
    """Calls of other shapes draw other masks, so they are compared with it "off". "steady" is for
    draws that depend on the input, as those of dropout inside routed experts do.
    """
    weights: tuple[WeightChange, ...] = ()

    @property
    def has_gradients(self) -> bool:
        return self.gradients in _GRADIENT_NAMES

    @property
    def is_scaled(self) -> bool:
        return any(change.scale != 1 for change in self.weights)

    def with_weights(self, *changes: WeightChange) -> "Variant":
        return replace(self, weights=(*self.weights, *changes))

    def __str__(self) -> str:
        parts = [self.mode, _GRADIENT_NAMES.get(self.gradients, "no gradients"), *self.changes()]
        return ", ".join(parts)

    def changes(self) -> Iterator[str]:
        """In words, all but the mode and the gradients."""
        if self.float64:
            yield "float64"
        if self.dropout != "on":
            yield "no dropout" if self.dropout == "off" else "fixed draws"
        yield from (change.name for change in self.weights)
        if self.earlier_calls:
            calls = "calls" if self.earlier_calls > 1 else "call"
            yield f"after {self.earlier_calls:,} earlier {calls}"
        if self.earlier_length:
            yield f"after a call of length {self.earlier_length}"
        if self.compiled:
            yield "compiled"
        if self.condition:
            yield self.condition.name

    @contextmanager
    def around_call(self, device_type: str) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)  # Else it lasts while any autocast does.
            stack.enter_context(private.compilation(self.compiled))
            if self.gradients == "inference":
                stack.enter_context(torch.inference_mode())
            else:
                stack.enter_context(torch.set_grad_enabled(self.has_gradients))
            if self.float64:
                stack.enter_context(private.FunctionMode(rewrites.in_float64))
            if self.dropout != "on":
                rewrite = rewrites.without_dropout if self.dropout == "off" else rewrites.steadily
                stack.enter_context(private.FunctionMode(rewrite))
            if self.condition:
                stack.enter_context(self.condition.around_call(device_type))
                if device_type == "cpu":
                    stack.enter_context(private.OperationMode(rewrites.products_in_float32))
            yield
