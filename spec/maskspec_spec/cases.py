"""One call of a subject: what goes in, and what comes back."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from maskspec_spec.floats import Array

Layout = Literal["contiguous", "transposed", "strided"]


@dataclass(frozen=True, eq=False)
class Case:
    """Plain NumPy data for one call."""

    inputs: Mapping[str, Any]
    withheld: frozenset[str] = frozenset()
    """Inputs that hold for the case but are not passed, such as a built-in window."""
    dtypes: Mapping[str, str] = field(default_factory=dict)
    """The dtype of each floating input, by name: the arrays alone cannot say bfloat16."""
    device: str = "cpu"
    layout: Layout = "contiguous"
    gradients: bool = False
    either: bool = False
    """The subject's `mask` is left out and `causal` is not declared: causal or two-way is right."""

    def __getitem__(self, name: str) -> Any:
        """An input, or None if the case has none of that name."""
        return self.inputs.get(name)

    @property
    def arguments(self) -> dict[str, Any]:
        """The inputs that the subject is given."""
        return {name: value for name, value in self.inputs.items() if name not in self.withheld}

    def passes(self, name: str) -> bool:
        return name in self.inputs and name not in self.withheld

    def but(self, **inputs: Any) -> "Case":
        return replace(self, inputs={**self.inputs, **inputs})


@dataclass(frozen=True)
class Outcome:
    """A finished call, which still holds the subject's own arguments and results."""

    arguments: Mapping[str, Any]
    dtypes: list[str]
    devices: list[str]
    detached: bool
    """The case has gradients on, and the result has none."""
    results: Callable[[], tuple[Array, ...]]
    """Copies of the results as they are now."""
    changed_arguments: Callable[[], list[str]]
    edited: Callable[[], AbstractContextManager[object]]
    """Overwrite the results in place for a while, as a careless caller might."""
    gradients: Callable[[Array], dict[str, Array]]
    """From a cotangent to each floating input's gradient. Raises NoEvidence if they are off."""


@dataclass
class Subject:
    call: Callable[[Case, Outcome | None], Outcome]
    """Raises Violation if the subject does. Given an earlier call, it refills that one's arrays."""
    shares_memory: bool = True
    """False for another process, which can neither change an argument nor keep a result."""
    has_meta_device: bool = False
    causal_without_mask: bool | None = None
    """Settled by the first `either` case that can tell, and then binding on all others."""
