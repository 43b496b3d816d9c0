"""What an audit runs: one table, the same for every model whatever its size."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, get_args

from maskspec.auditing.conditions import EXTRA
from maskspec.core.keywords import Mode
from maskspec.runtime.variants import Gradients, Variant
from maskspec.runtime.weights import JITTERED_BACK
from maskspec_spec.interface import Interface
from maskspec_strategies.model_cases import LONG, MOST_ROWS, Layout, edges_of, rows_at
from maskspec_strategies.picking import Edge

Length = Literal["shortest", "middle", "longest", "further", "example", "random"]
Action = Literal["prove", "perturb", "compare", "compare thoroughly"]


@dataclass(frozen=True)
class Row:
    length: Length
    modes: Literal["first", "others", "each"]
    gradients: Literal["usual", "other"]
    """It is usual to have them on in a mode that trains, and off in any other."""
    change: Literal["", "float64", "autocast", "compiled"]
    rows: Literal["one", "several", "many"]
    layouts: Sequence[Layout]
    actions: Sequence[Action]
    compared: Sequence[str] = ()
    """The laws to compare calls for, if not all."""
    single_steps: int = 3
    """How many steps a cache takes one at a time."""


PLAIN: list[Layout] = ["plain"]
APART: list[Layout] = ["padded", "packed"]
BOTH: list[Layout] = ["packed and padded"]
EVERY: list[Layout] = [layout for layout in get_args(Layout) if layout != "gaps"]
PROVE: list[Action] = ["prove"]
COMPARE: list[Action] = ["compare"]
ALL: list[Action] = ["prove", "perturb", "compare"]
OF_LAYOUT = ["model.padding", "model.documents", "model.cache"]
OF_LENGTH = ["model.length", "model.cache"]

# fmt: off
PLAN = (
    Row("shortest", "first",  "usual", "",         "several", PLAIN, ["prove", "perturb", "compare thoroughly"], single_steps=300),
    Row("shortest", "first",  "usual", "",         "several", APART, ["prove", "perturb", "compare thoroughly"], single_steps=300),
    Row("shortest", "first",  "usual", "",         "several", EVERY, PROVE + COMPARE, OF_LAYOUT),
    Row("shortest", "first",  "usual", "",         "several", ["gaps"], ["compare thoroughly"], ["model.cache"], 12),
    Row("shortest", "first",  "usual", "",         "many",    BOTH,  PROVE),
    Row("random",   "first",  "usual", "",         "several", PLAIN * 3, ["perturb", "compare"]),
    Row("shortest", "others", "usual", "",         "several", PLAIN, ALL),
    Row("shortest", "others", "usual", "",         "several", EVERY, PROVE + COMPARE, OF_LAYOUT),
    Row("shortest", "each",   "other", "",         "several", PLAIN, ALL),
    Row("shortest", "each",   "other", "",         "several", APART, PROVE + COMPARE, OF_LAYOUT),
    Row("shortest", "each",   "other", "",         "several", EVERY, PROVE),
    Row("shortest", "each",   "usual", "",         "one",     PLAIN, PROVE),
    Row("shortest", "each",   "usual", "autocast", "several", EVERY, PROVE),
    Row("shortest", "each",   "other", "autocast", "several", BOTH,  PROVE),
    Row("shortest", "each",   "usual", "float64",  "several", PLAIN, COMPARE),
    Row("shortest", "each",   "usual", "float64",  "several", APART, COMPARE, OF_LAYOUT),
    Row("shortest", "each",   "usual", "compiled", "several", EVERY, PROVE),
    Row("shortest", "each",   "other", "compiled", "several", EVERY, PROVE),
    Row("example",  "first",  "usual", "",         "several", PLAIN, ALL),
    Row("example",  "others", "usual", "",         "several", PLAIN, ["prove", "perturb"]),
    Row("middle",   "each",   "usual", "",         "several", PLAIN, PROVE + COMPARE, OF_LENGTH),
    Row("middle",   "each",   "usual", "",         "one",     APART, PROVE + COMPARE, OF_LAYOUT),
    Row("middle",   "each",   "other", "",         "one",     PLAIN, PROVE),
    Row("middle",   "each",   "usual", "compiled", "several", PLAIN, PROVE),
    Row("longest",  "each",   "usual", "",         "several", PLAIN, ALL),
    Row("longest",  "first",  "usual", "",         "one",     PLAIN, COMPARE, ["model.cache"], 260),
    Row("longest",  "first",  "usual", "",         "several", BOTH,  PROVE),
    Row("longest",  "each",   "usual", "",         "one",     ["bare"], PROVE),
    Row("longest",  "each",   "usual", "",         "one",     APART, PROVE + COMPARE, OF_LAYOUT),
    Row("longest",  "each",   "other", "",         "one",     PLAIN, PROVE + COMPARE, ["model.length"]),
    Row("longest",  "each",   "other", "",         "one",     APART, PROVE + COMPARE, OF_LAYOUT[:2]),
    Row("longest",  "each",   "usual", "autocast", "one",     PLAIN + BOTH, PROVE),
    Row("longest",  "first",  "usual", "float64",  "one",     PLAIN, COMPARE, OF_LENGTH),
    Row("longest",  "first",  "usual", "float64",  "one",     APART, COMPARE, OF_LAYOUT[:2]),
    Row("longest",  "each",   "usual", "compiled", "several", PLAIN + BOTH, PROVE),
    Row("further",  "first",  "usual", "",         "several", PLAIN, ALL, single_steps=12),
)
# fmt: on


@dataclass(frozen=True)
class Facts:
    """What the first calls showed, as far as the plan needs it."""

    interface: Interface
    lengths: Sequence[int]
    further_lengths: Sequence[int]
    modes: Mapping[Mode, tuple[Gradients, ...]]
    """Each that differs from those before it, with its usual gradients and then any other."""
    fewest_rows: int = 1
    is_torch: bool = True
    is_compiled: bool = False


@dataclass(frozen=True)
class Entry:
    """A row of the plan, for one variant and layout."""

    row: Row
    variant: Variant
    edge: Edge
    proves: bool


def entries(facts: Facts) -> list[Entry]:
    """No call is traced twice, though several layouts are one to a model that takes no pads."""
    found: list[Entry] = []
    for row in PLAN:
        for variant, edge in product(_variants(row, facts), _edges(row, facts)):
            same = [each for each in found if (each.variant, each.edge) == (variant, edge) and edge]
            proves = "prove" in row.actions and not any(each.proves for each in same)
            is_covered = any(_covers(each.row, row) for each in same)
            if proves or not (is_covered or row.actions == PROVE):
                found.append(
                    Entry(replace(row, actions=PROVE) if is_covered else row, variant, edge, proves)
                )
    return found


def _covers(earlier: Row, row: Row) -> bool:
    """Whether an earlier row on the same call has made this one's comparisons."""
    compares = any(action.startswith("compare") for action in earlier.actions)
    has_the_laws = not earlier.compared or set(row.compared or [""]) <= set(earlier.compared)
    return compares and has_the_laws and earlier.single_steps >= row.single_steps


def _variants(row: Row, facts: Facts) -> Iterator[Variant]:
    modes = {"first": [*facts.modes][:1], "others": [*facts.modes][1:], "each": [*facts.modes]}
    for mode in modes[row.modes]:
        usual, *other = facts.modes[mode]
        for gradients in [usual] if row.gradients == "usual" else other:
            variant = Variant(mode, gradients)
            if not row.change:
                yield variant
            elif row.change == "compiled" and facts.is_compiled:
                yield replace(variant, compiled=True)
            elif row.change == "autocast" and facts.is_torch:
                yield from (replace(variant, condition=condition) for condition in EXTRA)
            elif row.change == "float64" and facts.is_torch:
                yield replace(variant, float64=True, dropout="off", weights=(JITTERED_BACK,))


def _edges(row: Row, facts: Facts) -> list[Edge]:
    interface, found = facts.interface, list[Edge]()
    for length, layout in product(_lengths(row, facts), row.layouts):
        counts = {"one": facts.fewest_rows, "several": rows_at(length), "many": MOST_ROWS}
        if row.length == "random":
            found.append({})
        elif row.length == "example" and interface.example_shape:
            edges = edges_of(layout, interface, interface.example_shape[0], length)
            found += [{**edge, "example": True} for edge in edges]
        elif row.rows != "many" or length <= LONG // 4:
            found += edges_of(layout, interface, counts[row.rows], length)
    return found


def _lengths(row: Row, facts: Facts) -> Sequence[int]:
    """A model that is only run long gets no row for the shortest length."""
    short = [length for length in facts.lengths[:1] if length < LONG]
    rest, example = facts.lengths[len(short) :], facts.interface.example_shape
    if row.length == "example":
        is_run = example and example[1] in (*facts.lengths, *facts.further_lengths)
        return [example[1] if is_run and example[1] else facts.lengths[0]] if example else []
    return {
        "shortest": short,
        "random": short,
        "middle": rest[:-1],
        "longest": rest[-1:],
        "further": facts.further_lengths,
    }[row.length]
