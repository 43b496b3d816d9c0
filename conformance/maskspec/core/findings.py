"""What one case showed about one law."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal[
    "held",
    "failed",
    "proved",  # A trace rules out what the law's dependency forbids.
    "covered",  # The same, given that some modules keep steps apart, as they did when sampled.
    "unproved",  # A trace does not.
    "cleared",  # A trace rules it out at some columns, for this case's values and weights alone.
    "fused",  # A trace finds nothing, but torch's own fused path rounds too differently to compare.
    "rounding",  # It held, but for a difference that a dtype coarser than float64 may explain.
    "rounding in float64",
    "unmoved",  # Nothing moved where something should. It fails if no case shows better.
    "unsure",  # The law applies, and the case cannot be read either way.
    "unsteady",  # Unsure, because equal calls differ.
    "ambiguous",  # Unsure, because the output could line up in two ways.
    "nothing judged",  # The law applies, but no output is about a step that it could judge.
    "not applicable",
    "untried",  # Something that we changed did not run. The report says so.
]
DOUBTS: tuple[Outcome, ...] = ("unsure", "unsteady", "ambiguous")


@dataclass(frozen=True)
class Evidence:
    law: str
    outcome: Outcome
    reason: str = ""
    condition: str = ""
    size: int = 0
    mode: str = ""
    case: Mapping[str, Any] = field(default_factory=dict)
    """The choices that build the case again."""
    detail: Any = None
    """What failed."""
    place: Hashable = None
    """For a model, the trace or the sweep that this belongs to."""
    columns: tuple[int, ...] = ()
    """The output columns that the trace left open or cleared, or that the sweep tried."""
    sampled: tuple[str, ...] = ()
    """The kinds of module that a trace went round."""
    draws: bool = False
    """Whether those draw random numbers."""
