"""Cases for the loss, and for per-token log-probabilities."""

from typing import Any

import numpy as np

from maskspec_spec.cases import Case
from maskspec_spec.floats import FLOATS, Array, rounded
from maskspec_spec.oracle.losses import step_targets
from maskspec_strategies import batches
from maskspec_strategies.batches import LONGEST, LOSS_MASKS, MANY_ROWS, PADDINGS, UNEVEN
from maskspec_strategies.picking import Edge, Pick, grid
from maskspec_strategies.recipe import LAYOUTS, Setup, giving, recipe

_MOST_CLASSES = 2**18
_EVERY: Edge = {"with *": True, "loss_mask": "turns"}
_LONG_HALF: Edge = {**MANY_ROWS[0], "length": LONGEST, "classes": 32, "gradients": False}
"""Enough targets for their summed loss to pass 65504, the largest float16."""
_EDGES: list[Edge] = [
    *grid({"rows": 2, "length": 3, "left": LONGEST}, gradients=(False, True), dtype=FLOATS),
    *grid({**UNEVEN, "length": 8}, gradients=(False, True), dtype=FLOATS, spread=(2, 200)),
    *grid({**PADDINGS[3], "length": 3, "classes": 3}, layout=LAYOUTS),
    *grid({**UNEVEN, "dtype": "float32", "gradients": True}, length=(17, 65, 129, 258, 2050)),
    *grid({**UNEVEN, **_EVERY, "dtype": "float32", "gradients": True}, length=(64, 128, 1152)),
    *grid({**PADDINGS[3], "length": 4, "dtype": "float32"}, classes=(300, 2**16)),
    *({**many, **_EVERY, "gradients": True} for many in MANY_ROWS),
    *grid(
        {**PADDINGS[5], **giving("loss_mask"), "length": 5, "completion": (2, 0, 4)},
        loss_mask=LOSS_MASKS,
        gradients=(False, True),
    ),
    {**PADDINGS[3], **giving(), "length": 6, "dtype": "float32", "special": True},
]


def _shape(pick: Pick, setup: Setup) -> tuple[int, int]:
    """Rows and steps. A declared vocabulary leaves room for few of them."""
    rows, room = batches.row_count(pick), _MOST_CLASSES // (setup.options.vocabulary or 1)
    longest = max(room, 6) if rows <= 9 else max(room * 4 // rows, 2)
    return rows, batches.length(pick, setup.options, most=min(longest, LONGEST))


def _logits_and_ids(pick: Pick, setup: Setup, shape: tuple[int, ...]) -> tuple[Array, Array, str]:
    """Logits, ids that line up with them, and the logits' dtype."""
    options = setup.options
    classes = options.vocabulary or pick.integer("classes", 2, 7, 2**16)
    # A subject's own ids need so many classes that only an edge asks for them.
    special = [number for number in options.special_ids if number < _MOST_CLASSES]
    special = special if pick.integer("special", 0, 0, 1) else []
    classes = max([classes, *(number + 1 for number in special)])
    generator, dtype = pick.generator(), pick.choice("dtype", setup.dtypes)
    ids = generator.integers(0, classes, shape)
    if special:
        ids[:, 1:] = np.resize(special, ids[:, 1:].shape)
    # A wide spread overflows a bare exp.
    spread = pick.choice("spread", (2, 200)) if shape[1] < 20 else 2
    if options.vocabulary and pick.integer("large losses", 0, 0, 1):
        spread = 4000
    logits = generator.integers(-4 * spread, 4 * spread + 1, (*shape, classes), np.int32) / 4
    return rounded(logits, dtype), ids, dtype


def _few_large_losses(setup: Setup) -> list[Edge]:
    """A declared vocabulary leaves no room for a long batch, so few targets make the large sum."""
    edge: Edge = {**_LONG_HALF, **giving(), "length": 6, "holes": False, "dtype": "float16"}
    return [{**edge, "large losses": 1}] if setup.options.vocabulary else []


@recipe(
    "loss",
    *(
        {**padding, **giving(*given), "length": length}
        for length in (1, 2, 4)
        for padding in PADDINGS
        for given in ((), ("total_targets",))
    ),
    *grid({**PADDINGS[0], **giving(), "length": 3, "holes": False}, gradients=(False, True)),
    *_EDGES,
    *grid({**_LONG_HALF, **giving(), "holes": False}, dtype=("bfloat16", "float16")),
    fitted=_few_large_losses,
)
def loss(pick: Pick, setup: Setup) -> Case:
    options = setup.options
    scored = batches.validity(pick, options, *_shape(pick, setup))
    logits, ids, dtype = _logits_and_ids(pick, setup, scored.shape)
    if pick.flag("holes"):
        scored[:, 1::3] = False
    labels = np.where(scored, ids, options.ignore_index)
    inputs: dict[str, Any] = {"logits": logits, "labels": labels}
    if setup.passes(pick, "loss_mask"):
        inputs["loss_mask"] = batches.loss_mask(pick, labels.shape)
    if setup.passes(pick, "total_targets"):
        ignored = options.ignore_index
        targets = step_targets(labels, options.shifted, ignored, inputs.get("loss_mask"))
        count = int(np.sum(targets != ignored))
        inputs["total_targets"] = max(count + pick.integer("more targets", 0, 9), 1)
    gradients = setup.gradients and pick.flag("gradients")
    return setup.case(pick, inputs, dtypes={"logits": dtype}, gradients=gradients)


@recipe(
    "token_logprobs",
    *({**padding, **giving("valid"), "length": n} for n in (1, 2, 4) for padding in PADDINGS),
    *grid({**PADDINGS[5], **giving("valid", "segment_ids"), "length": 6}, cuts=(1, 2)),
    *_EDGES,
    *grid({**_LONG_HALF, **UNEVEN, **_EVERY}, dtype=("bfloat16", "float16")),
)
def token_logprobs(pick: Pick, setup: Setup) -> Case:
    valid = np.ones(_shape(pick, setup), bool)
    logits, tokens, dtype = _logits_and_ids(pick, setup, valid.shape)
    inputs: dict[str, Any] = {"logits": logits, "tokens": tokens}
    if setup.passes(pick, "valid"):
        valid = inputs["valid"] = batches.validity(pick, setup.options, *valid.shape)
    if setup.passes(pick, "loss_mask"):
        inputs["loss_mask"] = batches.loss_mask(pick, valid.shape)
    if setup.passes(pick, "segment_ids"):
        inputs["segment_ids"] = batches.segments(pick, valid)
    gradients = setup.gradients and pick.flag("gradients")
    return setup.case(pick, inputs, dtypes={"logits": dtype}, gradients=gradients)
