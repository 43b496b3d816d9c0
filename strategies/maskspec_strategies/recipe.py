"""How a contract's cases are made, and what is known of the subject that they are for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from inspect import Parameter
from numbers import Integral
from typing import Any, get_args

from maskspec_spec.cases import Case, Layout
from maskspec_spec.contract import contract_named
from maskspec_spec.conventions import Options
from maskspec_spec.floats import FLOATS
from maskspec_strategies.picking import Edge, Pick, check_spelling, grid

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
    modes: Sequence[str | None] = (None,)
    declares_align: bool = False
    narrow_masks: bool = True
    """Whether float64 queries may come with a float32 mask. SDPA's `attn_mask` may not."""

    def passes(self, pick: Pick, name: str, verb: str = "with") -> bool:
        """Whether this case passes an optional input. One with a default is sometimes left out."""
        return name in self.takes and (
            self.takes[name] is NO_DEFAULT or pick.flag(f"{verb} {name}")
        )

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
        dtypes = (*details.get("dtypes", {}).values(), inputs.get("dtype"))
        if device.startswith("mps") and "float64" in dtypes:  # It has no float64.
            device = "cpu"
        if self.passes(pick, "device", "ask"):
            inputs = {**inputs, "device": device}
        has_arrays = any(
            hasattr(value, "shape") or name == "batch" for name, value in inputs.items()
        )
        layout = pick.choice("layout", self.layouts) if has_arrays else "contiguous"
        mode = pick.choice("mode", self.modes)
        return Case(inputs, device=device, layout=layout, mode=mode, **details)


Build = Callable[[Pick, Setup], Case]

Recipe = tuple[Build, Callable[[Setup], list[Edge]]]
RECIPES: dict[str, Recipe] = {}


def recipe(
    contract: str, *edges: Edge, fitted: Callable[[Setup], Sequence[Edge]] = lambda _: ()
) -> Callable[[Build], Build]:
    """Register how a contract's cases are built, and the edges that every run tries.

    `fitted` gives more edges, which depend on what is built into the subject.
    """

    def register(build: Build) -> Build:
        RECIPES[contract] = build, lambda setup: [*edges, *fitted(setup)]
        return build

    return register


@cache
def _check_edges(contract: str, recipe: Recipe) -> None:
    takes_all = Setup(Options(max_length=9), dict.fromkeys(contract_named(contract).optional))
    check_spelling(lambda pick: recipe[0](pick, takes_all), recipe[1](takes_all))


def recipe_for(contract: str, setup: Setup) -> tuple[Callable[[Pick], Case], list[Edge]]:
    """How to build one subject's cases, and their edges on each device and in each mode."""
    build, edges_for = RECIPES[contract]
    _check_edges(contract, RECIPES[contract])
    edges = [
        each
        for edge in edges_for(setup)
        for each in grid(edge, device=setup.devices, mode=setup.modes)
    ]
    return lambda pick: build(pick, setup), edges


def giving(*names: str) -> Edge:
    """The edge that passes these optional inputs, and leaves out all others that it can."""
    return {"with *": False, **{f"with {name}": True for name in names}}
