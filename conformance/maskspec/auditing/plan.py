"""What an audit runs, as a list of edges. It is set by count, and needs no model to compute."""

from collections.abc import Sequence
from typing import Literal

from maskspec.runtime.variants import (
    COMPILED,
    EXTRA,
    FLOAT64,
    JITTERED,
    JITTERED_BACK,
    NO_DROPOUT,
    PEAKED,
    Conditions,
    scaled,
)
from maskspec_spec.interface import Interface
from maskspec_spec.models import ModelCase
from maskspec_spec.tolerance import SCALES
from maskspec_strategies.model_cases import MOST_ROWS, layouts
from maskspec_strategies.picking import Edge

Task = Literal[
    "trace",  # Try to prove each law that has a dependency.
    "confirm",  # Make an edit even where there is a proof, since the trace runs other kernels.
    "compare",  # Run the experiments that change a call's shape or order.
    "compare layout",  # Only those about pads, documents and caches.
    "briefly",  # Make each kind of change once.
    "unless held",  # Confirm and compare only what did not hold in this mode at this length.
    "sweep",  # Try every cut that no proof covers, and not just a few.
    "sweep each layout",  # The same, and again with pads, with documents, and with both.
    "sweep if suspected",  # Only where the last condition alone is what leaves a trace in doubt.
    "sample",  # Try one cut. The model may refuse the batch, which is drawn at random.
]
Run = tuple[ModelCase, Conditions, frozenset[Task]]

SMALL_MODEL = 300_000
"""Up to this many parameters, time goes to Python and not to products, so none is skipped."""
_MIDDLING_MODEL = 3_000_000
"""Past this many, a long case makes each kind of change once."""
LARGE_MODEL = 20_000_000
"""Past this many parameters, comparisons are made in fewer places."""
_SHORT = 12
_MIDDLING = 64
_LONG = 256
_SINGLE_STEPS = 132
"""Past the 64 or 128 that a cache's buffer often holds."""
_RANDOM_BATCHES = 8
_PEAKED_BATCHES = 5
"""A weak fill shows only where all of a query's scores are low, which one batch may lack."""
_CROWDED_BATCHES = 3
"""Where nothing is proved, batches of one token fill an expert's capacity if any can."""
_RANDOM_SEEDS = 32
"""A mask that is lost on one draw in five then escapes less than one audit in a thousand."""


def is_costly(parameters: int | None, lengths: Sequence[int]) -> bool:
    """Whether even the shortest call is worth sparing: the model is large, or only run long."""
    return (parameters or 0) * lengths[0] > LARGE_MODEL * _SHORT


def schedule(
    interface: Interface,
    lengths: Sequence[int],
    paths: Sequence[Conditions],
    *,
    parameters: int | None,
    compiled: bool = False,
    drawing: Sequence[Conditions] = (),
    more_lengths: Sequence[int] = (),
) -> list[Edge]:
    """`paths` pair a mode with gradients on or off. The first of each mode is its main one.

    `parameters` is None for a function that is not torch's. `drawing` paths use random numbers.
    """
    main = list({path[0]: path for path in reversed(paths)}.values())[::-1]
    large, edges = (parameters or 0) > LARGE_MODEL, list[Edge]()
    costly = large or is_costly(parameters, lengths)
    jittered = (JITTERED,) if parameters else ()
    for length in lengths:
        every, is_first = layouts(interface, length), length == lengths[0]
        for path in sorted(paths, key=lambda path: path not in main):
            # Where a layout is not traced, nothing could spare it a sweep.
            traced = every if is_first or path in main or not large else every[:1]
            if costly:
                edges += _sparingly(path, main, traced, lengths, interface)
            else:
                edges += _unaltered(path, main, traced, is_first)
            each_layout = not large and length < _LONG
            edges += _edges(
                (*path, *jittered), traced, "sweep each layout" if each_layout else "sweep"
            )
            if parameters is not None and (path in main or is_first):
                edges += _in_float64(path, main, every, is_first, large, parameters)
        if large and interface.pinned and length in lengths[1:2]:  # The first has no prefix to run.
            conditions = (*main[0], FLOAT64, NO_DROPOUT, JITTERED_BACK)
            edges += _edges(conditions, every[:1], "compare", "briefly")
        if parameters:
            edges += _scaled(main, every, is_first)
            crowds = [{**every[0], "one value": 1}] * _CROWDED_BATCHES
            edges += [edge for path in main for edge in _edges(path, crowds, "sample")]
        for extra in (
            EXTRA if parameters is not None and length in (lengths[0], lengths[-1]) else ()
        ):
            for path in paths if is_first and length < _LONG else main:
                edges += _edges((*path, extra), every[:1] if large else every, "trace")
                widened = (*path, FLOAT64, NO_DROPOUT, *jittered, extra)
                edges += _edges(widened, every[:1], "sweep if suspected")
        for path in (paths if is_first else main) if compiled else ():
            edges += _edges((*path, COMPILED), every, "trace", "sweep")
        if is_first:
            edges += _at_random(
                main, every[0], [(*p, *jittered) for p in main if p in drawing], costly
            )
        if is_first and length <= _MIDDLING:
            edges += _edges(main[0], [{**every[-1], "rows": MOST_ROWS}], "trace", "sample")
    for length in more_lengths:
        tasks: list[Task] = ["trace", "confirm", "compare"]
        tasks += ["briefly"] if costly else []
        edges += _edges(main[0], layouts(interface, length)[:1], *tasks, steps=12)
    if interface.example_shape:
        rows, steps = interface.example_shape
        length = steps if steps and steps in (*lengths, *more_lengths) else lengths[0]
        example = [{**layouts(interface, length)[0], "example": True, "rows": rows}]
        edges += _edges(main[0], example, "trace", "confirm", "sweep", "compare")
        edges += [
            e for path in main[1:] for e in _edges(path, example, "trace", "confirm", "sweep")
        ]
    if (parameters or 0) > _MIDDLING_MODEL:
        edges = [_briefly(e) if e.get("length", 0) >= _MIDDLING else e for e in edges]
    if large:  # Each change of mode or of weights copies them all.
        edges.sort(key=lambda edge: _order(edge, lengths[0], main))
    return edges


def _briefly(edge: Edge) -> Edge:
    [tasks] = edge["tasks"]
    steps = min(edge["single steps"], _SINGLE_STEPS)
    return {**edge, "tasks": (tasks | {"briefly"},), "single steps": steps}


def _order(edge: Edge, first_length: int, main: Sequence[Conditions]) -> tuple[bool, int, bool]:
    [conditions] = edge["conditions"]
    mode = [path[0] for path in main].index(conditions[0])
    return edge.get("length", first_length) != first_length, mode, any(c.alters for c in conditions)


def _edges(
    conditions: Conditions, where: Sequence[Edge], *tasks: Task, steps: int = 3
) -> list[Edge]:
    stated = {"conditions": (conditions,), "tasks": (frozenset(tasks),), "single steps": steps}
    return [{**layout, **stated} for layout in where]


def _unaltered(
    path: Conditions, main: Sequence[Conditions], every: Sequence[Edge], is_first: bool
) -> list[Edge]:
    """The model as it is, traced on every path."""
    if path == main[0]:  # A cache takes its long run of single steps.
        return _edges(path, every, "trace", "confirm", "compare", steps=300)
    if is_first or path in main:
        return _edges(path, every, "trace", "confirm", "compare")
    return _edges(path, every, "trace", "confirm")


def _sparingly(
    path: Conditions,
    main: Sequence[Conditions],
    every: Sequence[Edge],
    lengths: Sequence[int],
    interface: Interface,
) -> list[Edge]:
    """The same for a costly model: traced everywhere, and really run where that shows most."""
    leads, (plain, *others) = path == main[0], every
    length = plain["length"]
    rank, is_long = lengths.index(length), length >= _LONG
    if rank and not leads:
        return _edges(path, every, "trace")
    manner: list[Task] = [] if leads and length < _MIDDLING else ["briefly"]
    # Comparing calls of other shapes tries the real kernels too, if less finely than an edit.
    confirms = (path in main or not is_long) and (rank == 0 or length == lengths[-1])
    tasks: list[Task] = ["trace", "compare", *manner]
    tasks += ["confirm"] if confirms else []
    # The long run of single steps is made once, and with pads if `step` takes them.
    steps = _SINGLE_STEPS if leads and length == lengths[-1] else 3
    plain_steps = 3 if interface.step_takes and interface.padded_axes else steps
    if leads and length < _MIDDLING:
        plain_steps = length
    edges = []
    if is_long and path in main:  # One row costs half as much, if the model takes it.
        edges += _edges(path, [{**plain, "rows": 1}], *tasks, "sample", steps=plain_steps)
        tasks.append("unless held")
    edges += _edges(path, [plain], *tasks, steps=plain_steps)
    # Between the shortest and the longest, the layout with the most in it stands for the others.
    uncompared = others[:-1] if 0 < rank < len(lengths) - 1 else []
    edges += _edges(path, uncompared, "trace")
    manner += ["confirm"] if leads and rank == 0 else []
    compared = others[len(uncompared) :]
    return edges + _edges(path, compared, "trace", "compare layout", *manner, steps=steps)


def _in_float64(
    path: Conditions,
    main: Sequence[Conditions],
    every: Sequence[Edge],
    is_first: bool,
    large: bool,
    parameters: int,
) -> list[Edge]:
    """Small faults show here. A large model is compared in float64 at its first length only."""
    conditions = (*path, FLOAT64, NO_DROPOUT, *([JITTERED_BACK] if parameters else []))
    tasks: list[Task] = [] if large else ["sweep"]
    leads = path == main[0]
    if (leads and is_first) or (not large and (leads or is_first)):
        if large:
            plain = _edges(conditions, every[:1], "compare", "briefly")
            return plain + _edges(conditions, every[1:], "compare layout", "briefly")
        tasks.append("compare")
    return _edges(conditions, every, *tasks)


def _scaled(main: Sequence[Conditions], every: Sequence[Edge], is_first: bool) -> list[Edge]:
    """With no task, only laws that have no proof are tried."""
    low, middle, high = map(scaled, SCALES)
    ways = [(main[0], JITTERED, low)]
    if is_first:
        ways += [(main[0], JITTERED, high), (main[0], JITTERED, PEAKED)]
        ways += [(path, JITTERED_BACK, middle) for path in main[1:]]
    edges = [e for path, *rest in ways for e in _edges((*path, FLOAT64, NO_DROPOUT, *rest), every)]
    peaked = (*main[0], FLOAT64, NO_DROPOUT, JITTERED, PEAKED)
    return edges + _edges(peaked, [every[0]] * _PEAKED_BATCHES if is_first else [], "sample")


def _at_random(
    main: Sequence[Conditions], plain: Edge, drawing: Sequence[Conditions], costly: bool
) -> list[Edge]:
    """Other seeds for a model that draws, single rows, and batches of Hypothesis's own making."""
    edges = [e for path in drawing for e in _edges(path, [plain] * _RANDOM_SEEDS, "sample")]
    one_row: Edge = {**plain, "rows": 1}
    if not costly:
        edges += [edge for path in main for edge in _edges(path, [one_row] * 3, "trace", "sample")]
        return edges + _edges(main[0], [{}] * _RANDOM_BATCHES, "sample", "compare", steps=24)
    if plain["length"] < _LONG:  # A longer row is run alone anyway.
        edges += [edge for path in main for edge in _edges(path, [one_row], "trace", "sample")]
    batches: list[Edge] = [{"rows": plain["rows"]} if plain["length"] >= _LONG else {}]
    return edges + _edges(main[0], batches, "trace", "sample", "compare", "briefly")
