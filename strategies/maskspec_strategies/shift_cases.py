"""Cases for shifts, labels and positions."""

from dataclasses import replace
from typing import Any

import numpy as np

from maskspec_spec.cases import Case
from maskspec_spec.errors import SetupError
from maskspec_strategies import batches
from maskspec_strategies.batches import (
    ID_KINDS,
    LONGEST,
    LOSS_MASKS,
    MANY_ROWS,
    PADDINGS,
    UNEVEN,
    VOCABULARY,
)
from maskspec_strategies.picking import EDGE_SIZES, Edge, Pick, grid
from maskspec_strategies.recipe import LAYOUTS, Setup, giving, recipe

_PACKINGS: list[Edge] = [
    {"cuts": 1, "cut": 2},
    {"cuts": 2, "cut": (1, 2)},
    {"cuts": (1, 2), "cut": (3, 1, 4)},
]
_BATCH_EDGES: list[Edge] = [
    *(
        {**padding, **giving(*given), "length": length, "cuts": 0, "cut every": 0}
        for length in (1, 2, 4)
        for padding in PADDINGS
        for given in (("pad_value",), ("valid", "pad_value"))
    ),
    *(
        {**padding, **packing, **giving("valid", "segment_ids"), "length": 6}
        for padding in (PADDINGS[0], PADDINGS[5])
        for packing in _PACKINGS
    ),
    *(
        edge
        for given in ((), ("pad_value",), ("valid",), ("valid", "pad_value"))
        for edge in grid(
            {**PADDINGS[4], **giving(*given), "length": 5, "cuts": 0}, ids=ID_KINDS, pad=(0, 2)
        )
    ),
    *grid({**UNEVEN, "length": 7}, layout=LAYOUTS, ids=("from zero", "wide")),
    *grid({**UNEVEN, "cuts": (0, 2), "ids": "wide"}, length=EDGE_SIZES[5:]),
    *grid({**UNEVEN, "with *": True, "cuts": 2, "cut": (40, 1030)}, length=(64, 128, 1152)),
    *({**many, **giving("valid", "pad_value")} for many in MANY_ROWS),
    *({**many, "with *": True, "cuts": 1, "cut": (1, 2, 3)} for many in MANY_ROWS),
    *grid({**UNEVEN, **giving("valid", "segment_ids"), "length": 800}, **{"cut every": (1, 3)}),
]


def _without(*names: str) -> list[Edge]:
    """The edges of a batch, for a contract that lacks these choices."""
    return [{name: edge[name] for name in edge if name not in names} for edge in _BATCH_EDGES]


def _pad_id(pick: Pick, setup: Setup, *more: int, nan: bool = False) -> Any:
    options = setup.options
    if options.pad_value != options.pad_value and not nan:
        raise SetupError("pad_value can be NaN only for shift: give an id")
    if options.pad_value is not None:
        return options.pad_value
    return pick.choice("pad", (0, 2, (options.vocabulary or VOCABULARY) - 1, *more))


def _packed(pick: Pick, setup: Setup, inputs: dict[str, Any]) -> dict[str, Any]:
    if setup.passes(pick, "segment_ids"):
        return {**inputs, "segment_ids": batches.segments(pick, inputs["valid"])}
    return inputs


@recipe("shift", *_BATCH_EDGES, *grid({**UNEVEN, "length": 7, "pad": -1}, layout=LAYOUTS))
def shift(pick: Pick, setup: Setup) -> Case:
    options = setup.options
    withheld = {name for name in ("pad_value", "valid") if not setup.passes(pick, name)}
    own_pad = setup.default_number("pad_value")
    if "pad_value" not in withheld or "valid" not in withheld or options.pad_value is not None:
        pad = _pad_id(pick, setup, -1, nan=True)
    else:
        pad = own_pad or 0
        if own_pad is None and setup.takes.keys() & withheld:
            options = replace(options, pad_side="none")  # It can be told of pads, and is not.
    batch = batches.padded(pick, options, pad, collisions="valid" not in withheld)
    pad_value = pad if options is setup.options else None
    inputs = {"tokens": batch.tokens, "valid": batch.valid, "pad_value": pad_value}
    return setup.case(pick, _packed(pick, setup, inputs), withheld=frozenset(withheld))


@recipe(
    "collate",
    *grid({"rows": 1}, length=(1, 2, 3)),
    *grid({"rows": 2}, length=((1, 1), (1, 2), (2, 1), (2, 2), (2, 4), (4, 2), (0, 3), (0, 0))),
    *grid({"rows": 3, "length": (3, 5, 4)}, ids=ID_KINDS, layout=LAYOUTS),
    *({"rows": 2, "length": (3, size), "ids": "wide"} for size in EDGE_SIZES[5:]),
    *grid({"rows": 2, "length": (3, 5)}, dtype=("int64", "float32", "float64")),
    *({"rows": many["rows"], "length": (3, 5, 2, 4, 6)} for many in MANY_ROWS),
)
def collate(pick: Pick, setup: Setup) -> Case:
    floats = [dtype for dtype in ("float32", "float64") if dtype in setup.dtypes]
    later_dtype = pick.choice("dtype", ("int64", *floats))
    return setup.case(pick, {"batch": batches.ragged(pick, setup.options, later_dtype)})


_PROMPTS: Edge = {"completion": (2, 0, 4, 3), "prompt_len": (2, 1, 0, 3), "loss_mask": "completion"}


def _each_never_scored(setup: Setup) -> list[Edge]:
    plain = {**PADDINGS[0], **giving(), "length": 4, "cuts": 0, "cut every": 0, "prompt_len": 0}
    mixed = {**PADDINGS[5], "with *": True, "length": 9, "cuts": 1, "prompt_len": 1}
    return [
        {**edge, "loss_mask": "all", "placeholders": 1, "placeholder": placeholder}
        for placeholder in setup.options.never_scored
        for edge in (plain, mixed, {**mixed, **giving(), "length": 130})
    ]


@recipe(
    "labels",
    *_without("with valid"),
    *(
        {**padding, **giving(*given), **_PROMPTS, "length": length, "cuts": 1}
        for length in (3, 6)
        for padding in PADDINGS
        for given in (("loss_mask",), ("prompt_len",))
    ),
    *grid({**PADDINGS[5], "with *": True, "length": 9, "prompt_len": 1}, loss_mask=LOSS_MASKS),
    *grid({**UNEVEN, **giving("prompt_len"), "length": 6}, prompt_len=(0, 1, 5, LONGEST)),
    {**UNEVEN, **giving("prompt_len"), "length": LONGEST, "prompt_len": (300, 1030)},
    fitted=_each_never_scored,
)
def labels(pick: Pick, setup: Setup) -> Case:
    batch = batches.padded(pick, setup.options, _pad_id(pick, setup), collisions=True)
    inputs: dict[str, Any] = {"tokens": batch.tokens, "valid": batch.valid}
    if never_scored := setup.options.never_scored:
        placeholder = pick.choice("placeholder", never_scored)
        if pick.integer("placeholders", 0, 0, 1):  # Only on edges of their own: they hide targets.
            batch.tokens[batch.valid & (np.arange(batch.valid.shape[1]) % 3 == 1)] = placeholder
    if (ignored := setup.options.ignore_index) >= 0:
        batch.tokens[batch.valid & (batch.tokens == ignored)] = 1 + (ignored == 1)
    if setup.passes(pick, "pad_value"):
        inputs["pad_value"] = batch.pad_value
    if setup.passes(pick, "loss_mask"):
        inputs["loss_mask"] = batches.loss_mask(pick, batch.valid.shape)
    if setup.passes(pick, "prompt_len"):
        counts = batch.valid.sum(axis=1).tolist()
        prompts = [min(pick.integer("prompt_len", 0, count, LONGEST), count) for count in counts]
        inputs["prompt_len"] = np.array(prompts, np.int64)
    return setup.case(pick, _packed(pick, setup, inputs))


@recipe("position_ids", *_without("with valid", "with pad_value", "ids", "pad"))
def position_ids(pick: Pick, setup: Setup) -> Case:
    steps = batches.length(pick, setup.options)
    valid = batches.validity(pick, setup.options, batches.row_count(pick), steps)
    return setup.case(pick, _packed(pick, setup, {"valid": valid}))


@recipe(
    "shift_right",
    *_without("with valid", "with pad_value", "with segment_ids", "cuts", "cut", "cut every"),
    *grid({**UNEVEN, "length": 6}, start=(0, 1, 2), pad=(0, 2)),
)
def shift_right(pick: Pick, setup: Setup) -> Case:
    options, pad = setup.options, _pad_id(pick, setup)
    steps = batches.length(pick, options)
    valid = batches.validity(pick, options, batches.row_count(pick), steps)
    tokens = batches.ids(pick, options, valid.shape, colliding=pad, never=options.ignore_index)
    start_id = pick.choice("start", [n for n in (1, 0, 2, 3) if n != options.ignore_index])
    labels = np.where(valid, tokens, options.ignore_index)
    return setup.case(pick, {"labels": labels, "start_id": start_id, "pad_value": pad})


@recipe(
    "windows",
    *grid({"ids": "counting"}, length=range(10), width=(2, 3, 4)),
    *grid({"length": 9, "width": 4}, ids=ID_KINDS),
    *grid({"ids": "wide"}, length=EDGE_SIZES[9:], width=(16, 64)),
    *grid({"ids": "wide", "length": LONGEST}, width=(512, 1024, 2048)),
)
def windows(pick: Pick, setup: Setup) -> Case:
    steps = batches.length(pick, setup.options, least=0)
    width = pick.integer("width", 2, steps + 1, LONGEST)
    return setup.case(pick, {"tokens": batches.ids(pick, setup.options, (steps,)), "width": width})
