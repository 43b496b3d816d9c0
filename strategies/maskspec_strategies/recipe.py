"""How a contract's cases are made, and what is known of the subject that they are for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from numbers import Integral
from typing import Any, get_args

from maskspec_spec.cases import Case, Layout
from maskspec_spec.conventions import Options
from maskspec_spec.floats import FLOATS
from maskspec_strategies.picking import Edge, Pick

LAYOUTS: tuple[Layout, ...] = get_args(Layout)
NO_DEFAULT = Parameter.empty


@dataclass(frozen=True)
class Setup:
    options: Options
    takes: Mapping[str, object] = field(default_factory=dict)
    """The optional inputs that the subject names, with their defaults."""
    dtypes: Sequence[str] = FLOATS
    devices: Sequence[str] = ("cpu",)
    layouts: Sequence[Layout] = LAYOUTS
    gradients: bool = True

    def passes(self, pick: Pick, name: str) -> bool:
        """Whether this case passes an optional input. One with a default is sometimes left out."""
        return name in self.takes and (self.takes[name] is NO_DEFAULT or pick.flag(f"with {name}"))

    def default_number(self, name: str) -> int | None:
        default = self.takes.get(name)
        return int(default) if isinstance(default, Integral) else None

    def built_in(self, name: str) -> int | None:
        """The window, chunk or prefix that applies when none is passed."""
        declared: int | None = getattr(self.options, name)
        return declared if declared is not None else max(self.default_number(name) or 0, 0) or None

    def case(self, pick: Pick, inputs: dict[str, Any], **details: Any) -> Case:
        """Finish a case: choose its device and its memory layout."""
        device = pick.choice("device", self.devices)
        if self.passes(pick, "device"):
            inputs = {**inputs, "device": device}
        has_arrays = any(
            hasattr(value, "shape") or name == "batch" for name, value in inputs.items()
        )
        layout = pick.choice("layout", self.layouts) if has_arrays else "contiguous"
        return Case(inputs, device=device, layout=layout, **details)


Build = Callable[[Pick, Setup], Case]


@dataclass(frozen=True)
class Recipe:
    build: Build
    edges: Sequence[Edge]
    """Choices that every run tries, whatever its seed."""
    fitted_edges: Callable[[Setup], Sequence[Edge]]
    """More of them, which depend on what is built into the subject."""


RECIPES: dict[str, Recipe] = {}


def recipe(
    contract: str, *edges: Edge, fitted: Callable[[Setup], Sequence[Edge]] = lambda _: ()
) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        RECIPES[contract] = Recipe(build, edges, fitted)
        return build

    return register


def giving(*names: str) -> Edge:
    """The edge that passes these optional inputs, and leaves out all others that it can."""
    every = ("window", "chunk", "prefix_len", "valid", "segment_ids", "mask", "pad_value")
    return {f"with {name}": name in names for name in every}
