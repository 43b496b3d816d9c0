"""Cases for general masks: who may see whom."""

from typing import Any

import numpy as np

from maskspec_spec.cases import Case
from maskspec_spec.floats import FLOATS
from maskspec_strategies import batches
from maskspec_strategies.batches import LONGEST, MANY_ROWS, PADDINGS, UNEVEN
from maskspec_strategies.mask_cases import HALVES, dtype_input
from maskspec_strategies.picking import TILE_EDGES, Edge, Pick, grid
from maskspec_strategies.recipe import Setup, giving, recipe

_WIDEST_BUILT_IN = 4096


def _past_built_ins(setup: Setup) -> list[int]:
    """Lengths at which a built-in window, chunk or prefix matters."""
    sizes = (setup.built_in(name) for name in ("window", "chunk", "prefix_len"))
    return [size + 3 for size in sizes if size and size <= _WIDEST_BUILT_IN]


def sight_inputs(
    pick: Pick, setup: Setup, square: bool = False, rows: int = 0
) -> tuple[int, int, int, dict[str, Any], frozenset[str]]:
    """Rows, q_len and kv_len, the inputs that limit sight, and which of those are withheld."""
    options, inputs, withheld = setup.options, dict[str, Any](), set()
    most = max([LONGEST, *_past_built_ins(setup)])
    kv_len = q_len = batches.length(pick, options, most=most)
    for name, least in (("window", 1), ("chunk", 1), ("prefix_len", 0)):
        pinned = getattr(options, name)
        if setup.passes(pick, name):
            high = 0 if name == "prefix_len" and options.causal is False else LONGEST
            inputs[name] = pick.integer(name, least, kv_len + 1, high) if pinned is None else pinned
        elif setup.built_in(name) is not None:
            inputs[name] = setup.built_in(name)
            withheld.add(name)
    if not rows and {"valid", "segment_ids", "mask"} & set(setup.takes):
        rows = batches.row_count(pick)
    valid = np.ones((rows, kv_len), bool)
    if setup.passes(pick, "valid"):
        valid = inputs["valid"] = batches.validity(pick, options, rows, kv_len)
    if setup.passes(pick, "segment_ids"):
        inputs["segment_ids"] = batches.segments(pick, valid)
    if options.align != "square" and not square and pick.flag("rectangular"):
        q_len = batches.length(pick, options, name="queries", most=most)
        if options.see or inputs.keys() & {"segment_ids", "chunk", "prefix_len"}:
            q_len = min(q_len, kv_len)  # A query outside the keys has no position among them.
    return rows, q_len, kv_len, inputs, frozenset(withheld)


_SQUARE: Edge = {"rectangular": False, "rows": 2, "left": 0, "right": 0, "cuts": 0, "cut every": 0}
PLAIN: Edge = {**_SQUARE, **giving(), "window": LONGEST}
_PACKED: Edge = {"cuts": (2, 1), "cut": (1, 3, 2)}
_EVERY: Edge = {"with *": True}
CORNERS = [{"rectangular": True, "queries": q, "length": kv} for q, kv in ((1, 2), (2, 4), (3, 2))]
SIGHT_EDGES: list[Edge] = [
    *grid(PLAIN, length=(1, 2, 3)),
    *({**PLAIN, **corner} for corner in CORNERS),
    *({**PLAIN, **giving("valid"), **padding, "length": 4} for padding in PADDINGS),
    *grid({**PLAIN, **giving("window")}, length=(3, 4), window=(1, 2, 3)),
    *({**PLAIN, **giving("window"), **corner, "window": 2} for corner in CORNERS),
    *({**PLAIN, **giving("valid"), **corner, "left": (0, 1)} for corner in CORNERS),
    *grid({**PLAIN, **giving("segment_ids"), **_PACKED}, length=(2, 5)),
    {**PLAIN, **giving("segment_ids"), **_PACKED, **CORNERS[1]},
    *grid({**_EVERY, **UNEVEN, **_PACKED, "length": 9}, rectangular=(False, True)),
    *({**PLAIN, **giving("valid"), **many} for many in MANY_ROWS[:2]),
    {**PLAIN, **_EVERY, **_PACKED, **MANY_ROWS[2]},
]
_LONG: Edge = {**PLAIN, "rows": 1, "dtype": "float32"}
_DECODING: Edge = {"rectangular": True, "length": LONGEST}
_LATE_DOCUMENTS: Edge = {"length": 1152, "cuts": 3, "cut": (100, 700, 1050)}
LONG_SIGHT_EDGES: list[Edge] = [
    *grid({**PLAIN, "rows": 1}, length=(*TILE_EDGES, 258)),
    *grid({**_EVERY, **UNEVEN, "rectangular": False}, length=(17, 65, 129)),
    *grid({**PLAIN, **giving("valid"), "left": (0, 66), "right": (3, 0)}, length=(70, 130)),
    *grid({**PLAIN, **giving("window"), "rows": 1, "length": 131}, window=(16, 64, 65)),
    *grid({**PLAIN, "rectangular": True, "length": 130, "rows": 1}, queries=(1, 17, 65)),
    # Lengths that fill whole tiles often take a path of their own.
    *grid({**PLAIN, **giving("valid"), **UNEVEN}, length=(64, 128, 256)),
    *grid({**PLAIN, **giving("valid"), **UNEVEN, **_DECODING, "length": 128}, queries=(1, 64)),
    *grid({**PLAIN, **giving("segment_ids"), "cuts": 2, "cut": (40, 100)}, length=(64, 256)),
    # In each, one row has whole tiles that the other lacks.
    *grid({**PLAIN, **giving("segment_ids"), "length": 260, "cut": 128}, cuts=((0, 1), (1, 0))),
    *grid({**PLAIN, **giving("valid"), "length": 260}, left=((0, 130), (130, 0))),
    {**PLAIN, **giving("window"), "length": 256, "rows": 1, "window": 130},
    {**PLAIN, **_EVERY, **UNEVEN, **_PACKED, "length": 128, "window": 100},
    {**_LONG, **giving("valid", "segment_ids"), **_LATE_DOCUMENTS, "left": 5, "right": 3},
    *({**_LONG, **half} for half in HALVES),
    {**_LONG, **giving("segment_ids"), "length": 300, "cut every": 1},
    {**_LONG, **giving("window"), "length": 300, "window": 256},
    *(
        {**_LONG, **giving(*given), **_DECODING, "queries": queries, "window": 1024, "left": 300}
        for queries in (1, 3)
        for given in ((), ("window",), ("valid",))
    ),
]


def around_built_ins(setup: Setup) -> list[Edge]:
    shapes: tuple[Edge, ...] = ({}, {**_DECODING, "queries": 1}, {**_DECODING, "queries": 3})
    return [{**_LONG, **shape, "length": n} for n in _past_built_ins(setup) for shape in shapes]


@recipe(
    "attention_mask",
    *SIGHT_EDGES,
    *({"ask dtype": True, **edge} for edge in LONG_SIGHT_EDGES),
    *grid({**PLAIN, "length": 3, "ask dtype": True, "ask device": True}, dtype=FLOATS),
    *(
        {**PLAIN, **giving(name, *beside), **UNEVEN, **_PACKED, **shape, name: size, "length": 9}
        for name in ("chunk", "prefix_len")
        for size in (1, 2, 3)
        for beside in ((), ("valid",), ("segment_ids",))
        for shape in ({}, CORNERS[1])
    ),
    *({**_LONG, **giving(name), "length": 300, name: 256} for name in ("chunk", "prefix_len")),
    fitted=around_built_ins,
)
def attention_mask_case(pick: Pick, setup: Setup) -> Case:
    _, q_len, kv_len, inputs, withheld = sight_inputs(pick, setup)
    inputs = {"q_len": q_len, "kv_len": kv_len, **inputs, **dtype_input(pick, setup)}
    return setup.case(pick, inputs, withheld=withheld)
