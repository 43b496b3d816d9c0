"""One operation as a rule sees it, and the table of rules."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from maskspec.taint.shadows import CONSTANT, Shadow, Shadows
from maskspec_spec.tolerance import EXTREME, HIDING


@dataclass
class Operation:
    func: Any
    name: str
    arguments: dict[str, Any]
    shadows: Shadows

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def first(self) -> Any:
        return next(iter(self.arguments.values()))

    def tensors(self) -> Iterator[Tensor]:
        for name, value in self.arguments.items():
            for part in value if isinstance(value, list | tuple) else [value]:
                if isinstance(part, Tensor) and name != "out":
                    yield part

    def shadow(self, value: Any) -> Shadow:
        if isinstance(value, Tensor):
            return self.shadows.read(value)
        return torch.zeros(2, dtype=self.shadows.dtype, device="cpu")

    def dense(self, tensor: Tensor) -> Shadow:
        return self.shadow(tensor).expand(2, *tensor.shape)

    def is_constant(self, tensor: Tensor) -> bool:
        return not self.shadow(tensor)[0].any()

    def constants(self, value: Any, test: Callable[[Any], Any]) -> Tensor | None:
        """Where `value` is a constant that passes `test`. None for nowhere.

        Only constants cut a dependence: a weight that is 0 today may not be tomorrow.
        """
        if not isinstance(value, Tensor):
            return torch.tensor(True, device="cpu") if value is not None and test(value) else None
        constant = self.shadow(value)[0] == CONSTANT
        if not constant.any():
            return None
        unexpanded = value[tuple(slice(None if stride else 1) for stride in value.stride())]
        found: Tensor = constant & test(unexpanded)
        return found if found.any() else None

    def fixed(self, value: Any, test: Callable[[Any], Any]) -> Tensor | None:
        """As `constants`, but of any cell in a trace at these values."""
        if not (self.shadows.at_these_values and isinstance(value, Tensor)):
            return self.constants(value, test)
        found: Tensor = test(value)
        return found if found.any() else None

    def is_fixed(self, index: Tensor) -> bool:
        return self.shadows.at_these_values or self.is_constant(index)

    def zeros(self, value: Any, times: Any, *, only_constants: bool = False) -> Tensor | None:
        """Where `value` is a fixed 0, which makes its product with `times` one too."""
        if isinstance(times, Tensor) and times.untyped_storage() in self.shadows.unbounded:
            return None
        return (self.constants if only_constants else self.fixed)(value, lambda v: v == 0)

    def hides(self, value: Any) -> Any:
        return value == -torch.inf if self.shadows.extremes else _widened(value) <= HIDING

    def note_extremes(self, *values: Any, reaching: Tensor | None = None) -> None:
        is_needed = not (self.shadows.extremes or self.shadows.at_these_values)
        for value in values if is_needed else ():
            inexact = (
                value.is_floating_point() if isinstance(value, Tensor) else type(value) is float
            )
            huge = self.constants(value, lambda v: abs(v) >= EXTREME) if inexact else None
            if huge is not None and (reaching is None or (huge & reaching).any()):
                self.shadows.extremes = True


def _widened(value: Any) -> Any:
    """In float16, HIDING itself would round to -inf."""
    return value.float() if getattr(value, "dtype", None) == torch.float16 else value


Rule = Callable[[Operation], Shadow | tuple[Shadow, ...]]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """A rule gives the shadow of each output, or one for all. It runs before the operation."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
