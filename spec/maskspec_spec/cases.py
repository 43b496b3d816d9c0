"""One call of a subject: what goes in, and what comes back."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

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


class Outcome(Protocol):
    """A finished call, which still holds the subject's own arguments and results."""

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The dtype of each result."""

    @property
    def devices(self) -> tuple[str, ...]:
        """The device of each result."""

    def results(self) -> tuple[Array, ...]:
        """Copies of the results as they are now."""

    def changed_arguments(self) -> list[str]:
        """The names of the arguments that no longer equal the case's."""

    def edited(self) -> AbstractContextManager[None]:
        """Overwrite the results in place for a while, as a careless caller might."""

    def gradients(self, cotangent: Array) -> dict[str, Array]:
        """The gradient of each floating input. Raises NoEvidence if the case has them off."""


class Subject(Protocol):
    causal_without_mask: bool | None
    """Settled by the first `either` case that can tell, and then binding on all others."""

    def call(self, case: Case, reusing: Outcome | None = None) -> Outcome:
        """Raises Violation if the subject does. `reusing` refills that call's argument arrays."""

    @property
    def shares_memory(self) -> bool:
        """False for another process, which can neither change an argument nor keep a result."""

    @property
    def has_meta_device(self) -> bool:
        """Whether the subject may be asked for a result on the meta device."""
