"""Where a kernel may follow either of two standards, finding which before it is judged.

One reading is chosen on a few small cases, and then binds every case. So a kernel that mixes two
of them fails.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from maskspec.checking.judge import judge_for
from maskspec.core import engine
from maskspec.core.request import Request
from maskspec_spec.cases import Subject
from maskspec_spec.law import Law
from maskspec_spec.laws import laws_of
from maskspec_strategies.attention_cases import SIGHT_EDGES
from maskspec_strategies.picking import Edge
from maskspec_strategies.recipe import Setup, recipe_for

_OF_CORNERS = ("call.returns", "mask.no-future", "mask.sees-the-rest")
_OF_MASKS = ("mask.given", "mask.no-pads")
_TOP_LEFT = (
    "it fits align='top_left', as torch's is_causal does: the first query lines up with the first "
    "key. That is wrong with a KV cache: if it has one, declare align='bottom_right'"
)
_BOTTOM_RIGHT = "it fits align='bottom_right', as a KV cache needs: declare that to pin it"


@dataclass(frozen=True)
class Reading:
    """One way to call a subject and to understand it."""

    subject: Subject
    setup: Setup
    notes: tuple[str, ...]
    doubt: str
    """What it leaves untried, without which no law is settled. Empty if there is nothing."""


def best_fitting(request: Request, readings: Sequence[Reading]) -> Reading:
    """The first of these that holds on small cases, or else the first, with its `align` found."""
    aligned = [_aligned(request, reading) for reading in readings]
    if len(aligned) == 1:
        return aligned[0]
    edges = [
        {**edge, "with mask": True, "mask": "random"} for edge in _small_edges(aligned[0].setup)
    ]
    laws = [law for law in laws_of(request.contract) if law.id in (*_OF_CORNERS, *_OF_MASKS)]
    return next((each for each in aligned if _holds(request, each, laws, edges)), aligned[0])


def _aligned(request: Request, reading: Reading) -> Reading:
    """A kernel may put its diagonal in either corner. A mask must suit a cache, or be declared."""
    setup = reading.setup
    if request.contract != "attention" or setup.declares_align or not reading.subject.shares_memory:
        return reading
    setup = replace(setup, declares_align=True)  # A corner that is found binds as a declared one.
    top_left = replace(setup, options=replace(setup.options, align="top_left"))
    # The square cases show whether it is causal at all, where its optional mask is left out.
    square = (setup.options.min_length or 1) + 1
    edges = [e for e in _small_edges(setup) if e["rectangular"] or e["length"] == square]
    laws = [law for law in laws_of(request.contract) if law.id in _OF_CORNERS]
    corners = {
        _BOTTOM_RIGHT: replace(reading, setup=setup),
        _TOP_LEFT: replace(reading, setup=top_left),
    }
    fitting = [note for note, each in corners.items() if _holds(request, each, laws, edges)]
    if len(fitting) != 1:  # Its sight is two-way or follows a mask, or it fits neither.
        return reading
    return replace(corners[fitting[0]], notes=(*reading.notes, *fitting))


def _small_edges(setup: Setup) -> list[Edge]:
    more = max((setup.options.min_length or 0) - 1, 0)
    plain = {"with mask": False, "mask": "causal", "group": 0, "scores": "random"}
    plain |= {"dtype": "float32", "layout": "contiguous", "gradients": False, "mode": "eval"}
    return [
        {**plain, **edge, **{n: edge[n] + more for n in ("length", "queries") if n in edge}}
        for edge in SIGHT_EDGES
        if edge["length"] <= 4
    ]


def _holds(
    request: Request, reading: Reading, laws: Sequence[Law[Any]], edges: Sequence[Edge]
) -> bool:
    judge = judge_for(request, replace(reading.subject), reading.setup)
    drawn = engine.cases(recipe_for(request.contract, reading.setup)[0], edges, 0)
    found = (each for case in drawn for each in engine.search([case], laws, judge))
    return all(each.status != "failed" for each in found)
