"""One call of a subject: what goes in, and what comes back."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from maskspec_spec.axes import Axes, inputs_as_given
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
    axes: Axes = "BHLD"
    """How `arguments` lays out q, k and v, which `inputs` always holds as (B, H, L, D)."""
    mode: str | None = None
    """What the subject's torch modules are set to, if it has any: "eval", "train" or "as_found"."""
    dropout: bool = False
    """Whether the modules keep their dropout. Values can be compared only without it."""

    def __getitem__(self, name: str) -> Any:
        """An input, or None if the case has none of that name."""
        return self.inputs.get(name)

    @property
    def arguments(self) -> dict[str, Any]:
        """The inputs that the subject is given."""
        given = inputs_as_given(self.inputs, self.axes)
        return {name: value for name, value in given.items() if name not in self.withheld}

    @property
    def has_grouped_heads(self) -> bool:
        return "k" in self.inputs and self["k"].shape[1] < self["q"].shape[1]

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
    """From a cotangent to each floating input's gradient, once. Raises NoEvidence if off."""
    dropout_removed: bool = False
    """The subject has dropout, which this call left out."""


@dataclass
class Subject:
    call: Callable[[Case, Outcome | None], Outcome]
    """Raises Violation if the subject does. Given an earlier call, it refills that one's arrays."""
    shares_memory: bool = True
    """False for another process, which can neither change an argument nor keep a result."""
    has_meta_device: bool = False
    causal_without_mask: bool | None = None
    """Settled by the first `either` case that can tell, and then binding on all others."""
