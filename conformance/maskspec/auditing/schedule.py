"""What an audit runs, as a list of edges. It is set by count, and needs no model to compute."""

from collections.abc import Sequence
from typing import Literal

from maskspec.auditing.conditions import (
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
from maskspec_spec.models import Interface, ModelCase
from maskspec_strategies.model_cases import layouts
from maskspec_strategies.picking import Edge

Task = Literal[
    "trace",  # Try to prove each law that has a dependency.
    "confirm",  # Make an edit even where there is a proof, since the trace runs other kernels.
    "compare",  # Run the experiments that change a call's shape or order.
    "sweep",  # Try every cut that no proof covers, and not just a few.
    "sample",  # Try one cut. The model may refuse the batch, which is drawn at random.
]
Run = tuple[ModelCase, Conditions, frozenset[Task]]

LARGE_MODEL = 20_000_000
"""Past this many parameters, comparisons are made in fewer places."""
_RANDOM_BATCHES = 8
_RANDOM_SEEDS = 32
"""A mask that is lost on one draw in five then escapes less than one audit in a thousand."""


def schedule(
    interface: Interface,
    lengths: Sequence[int],
    paths: Sequence[Conditions],
    *,
    parameters: int | None,
    compiled: bool = False,
    drawing: Sequence[object] = (),
) -> list[Edge]:
    """`paths` pair a mode with gradients on or off. The first of each mode is its main one.

    `parameters` is None for a function that is not torch's. `drawing` paths use random numbers.
    """
    is_torch, large = parameters is not None, (parameters or 0) > LARGE_MODEL
    main = list({path[0]: path for path in reversed(paths)}.values())[::-1]
    jittered, back = ((JITTERED,), (JITTERED_BACK,)) if parameters else ((), ())
    edges: list[Edge] = []

    def add(
        conditions: Conditions, where: Sequence[Edge], *tasks: Task | None, steps: int = 3
    ) -> None:
        stated = {"conditions": (conditions,), "tasks": (frozenset(filter(None, tasks)),)}
        edges.extend({**layout, **stated, "single steps": steps} for layout in where)

    for length in lengths:
        every, is_first = layouts(interface, length), length == lengths[0]
        is_middle = length == lengths[min(1, len(lengths) - 1)]
        for path in sorted(paths, key=lambda path: path not in main):
            leads, thorough = path == main[0], is_first or (path in main and not large)
            compare: Task | None = "compare" if thorough else None
            if leads and (thorough or is_middle):
                add(path, every, "trace", "confirm", "compare", steps=80 if large else 300)
            elif leads:
                add(path, every[:1], "trace", "confirm", "compare")
                add(path, every[1:], "trace")
            else:
                where = every[:1] if large and not is_first and path not in main else every
                add(path, where, "trace", "confirm" if is_first or not large else None, compare)
            add((*path, *jittered), every, "sweep")
            if is_torch and (path in main or is_first):
                wide = (*path, FLOAT64, NO_DROPOUT, *back)
                compares = (leads and (is_first or not large)) or (is_first and not large)
                add(wide, every, None if large else "sweep", "compare" if compares else None)
        factors = [scaled(5), scaled(12), PEAKED] if is_first else [scaled(5)]
        for factor in factors if parameters else ():
            add((*main[0], FLOAT64, NO_DROPOUT, *jittered, factor), every)
        for path in main[1:] if parameters and is_first else ():
            add((*path, FLOAT64, NO_DROPOUT, *back, scaled(8)), every)
        for extra in EXTRA if is_torch and length in (lengths[0], lengths[-1]) else ():
            add((*main[0], extra), every[:1] if large else every, "trace")
        for path in main if compiled else ():
            add((*path, COMPILED), every, "trace", "sweep")
        if is_first:
            for path in (path for path in main if path in drawing):
                add((*path, *jittered), [every[0]] * _RANDOM_SEEDS, "sample")
            add(main[0], [{}] * (2 if large else _RANDOM_BATCHES), "sample", "compare", steps=24)
    return edges
