"""Cases for attention kernels."""

from dataclasses import replace
from typing import Any

import numpy as np

from maskspec_spec.cases import Case
from maskspec_spec.conventions import Options
from maskspec_spec.floats import FLOATS, Array, Bools, rounded
from maskspec_spec.oracle.masks import attention_mask
from maskspec_spec.tolerance import largest_product
from maskspec_strategies import batches
from maskspec_strategies.attention_cases import (
    CORNERS,
    LONG_SIGHT_EDGES,
    PLAIN,
    SIGHT_EDGES,
    around_built_ins,
    sight_inputs,
)
from maskspec_strategies.batches import MANY_ROWS, UNEVEN
from maskspec_strategies.mask_cases import written
from maskspec_strategies.picking import Edge, Pick, grid
from maskspec_strategies.recipe import LAYOUTS, NO_DEFAULT, Setup, giving, recipe


def _given_mask(pick: Pick, options: Options, rows: int, q_len: int, kv_len: int) -> Bools:
    kind = pick.choice("mask", ("causal", "all", "padded", "random"))
    align = "top_left" if options.align == "top_left" else "bottom_right"
    sight: dict[str, Any] = {"align": align, "diagonal": options.diagonal, "see": options.see}
    causal = attention_mask(q_len, kv_len, form="keep", **sight)
    visible = np.ones((rows, 1, q_len, kv_len), bool)
    if kind == "padded":
        visible &= batches.validity(pick, options, rows, kv_len)[:, None, None]
    elif kind == "random":
        visible &= pick.generator().random(visible.shape) < 0.6
    # A subject that is declared causal may or may not add the triangle to a mask that has it.
    has_triangle = kind in ("causal", "padded") or options.causal or options.see
    return visible & causal if has_triangle else visible


def _heads(pick: Pick, options: Options) -> tuple[int, int]:
    """How many heads the queries have, and how many the keys."""
    if options.heads and options.key_heads:
        return options.heads, options.key_heads
    groups: tuple[int, ...] = (1, 2, 3, 1, 1, 1) if options.grouped_heads else (1,)
    if options.heads:
        divisors = [n for n in range(2, options.heads + 1) if options.heads % n == 0]
        groups = (1, *divisors[:1], *divisors[-2:], 1, 1) if options.grouped_heads else (1,)
    group = groups[pick.integer("group", 0, len(groups) - 1)]
    if options.heads:
        return options.heads, options.heads // group
    key_heads = options.key_heads or pick.integer("heads", 1, 3)
    return key_heads * group, key_heads


def _scores(
    pick: Pick, options: Options, rows: int, q_len: int, kv_len: int, dtype: str
) -> dict[str, Array]:
    """q, k and v. Large scores are exactly +s or -s, so that rounding cannot reorder them."""
    heads, key_heads = _heads(pick, options)
    head_size = options.head_size or pick.choice("head_size", (1, 2, 4, 8, 16, 3))
    q, k = np.zeros((rows, heads, q_len, head_size)), np.zeros((rows, key_heads, kv_len, head_size))
    v = (2 * np.arange(k.size).reshape(k.shape) + 1) % 23 + 0.0
    kind = pick.choice("scores", ("equal", "random", "rising", "spiked", "offset"))
    if kind in ("random", "offset"):
        generator = pick.generator()
        q, k = generator.standard_normal(q.shape), generator.standard_normal(k.shape)
        v = generator.uniform(-1, 1, v.shape)
        if kind == "offset" and dtype in ("float32", "float64"):
            # Softmax ignores what all scores share, and a clamp does not.
            q[..., 0], k[..., 0] = 8 * head_size**0.5, 8 + k[..., 0] / 8
    elif kind != "equal":
        product = largest_product(dtype, head_size, options.fill)
        high = np.arange(kv_len) == kv_len - 1
        if kind == "spiked":
            high = pick.generator().random(k.shape[:3]) < 0.3
        q[..., 0], k[..., 0] = 128, np.where(high, product, -product) / 128
    return {name: rounded(values, dtype) for name, values in {"q": q, "k": k, "v": v}.items()}


_SMALL: Edge = {**PLAIN, "length": 3, "heads": 2, "head_size": 2, "mask": "causal", "group": 0}
_NARROW: Edge = {"with mask": False, "mask": "causal", "heads": 1, "group": 0}
_MASKED: Edge = {**_SMALL, **giving("mask")}
_GROUPED: Edge = {**_SMALL, "scores": "random", "dtype": "float32", "group": 1}
_EDGES: list[Edge] = [
    *({"scores": "random", "with mask": False, "group": 0, **edge} for edge in SIGHT_EDGES),
    *({**_NARROW, **edge} for edge in LONG_SIGHT_EDGES),
    *grid(_SMALL, dtype=FLOATS, scores=("random", "rising"), gradients=(False, True)),
    *grid({**_SMALL, "head_size": 1, "scores": "rising"}, dtype=FLOATS),
    *grid({**_SMALL, "scores": "random"}, layout=LAYOUTS),
    *grid({**_SMALL, "length": 66}, dtype=FLOATS, gradients=(False, True)),
    {**_SMALL, "scores": "offset", "dtype": "float32"},
    *grid(_GROUPED, heads=(1, 2, 3), group=(1, 2), gradients=(False, True)),
    *grid({**_GROUPED, "with *": True, **UNEVEN, "cuts": 1, "window": 50}, length=(6, 64)),
    *grid({**_GROUPED, "length": 128, "rows": 1}, dtype=("float32", "bfloat16")),
    {**_GROUPED, **CORNERS[0], "length": 9},
]


def _fitted(setup: Setup) -> list[Edge]:
    return [{**_NARROW, **edge} for edge in around_built_ins(setup)]


def _kernel_case(
    pick: Pick, setup: Setup, rows: int, sight: tuple[int, int, dict[str, Any]], **details: Any
) -> Case:
    q_len, kv_len, inputs = sight
    dtype = pick.choice("dtype", setup.dtypes)
    inputs = _scores(pick, setup.options, rows, q_len, kv_len, dtype) | inputs
    gradients = setup.gradients and pick.flag("gradients")
    dtypes = dict.fromkeys("qkv", dtype)
    return setup.case(pick, inputs, dtypes=dtypes, gradients=gradients, **details)


@recipe(
    "attention",
    *_EDGES,
    *grid(
        {**_SMALL, **giving("valid", "mask"), "left": (1, 3), "right": (0, 3), "mask": "padded"},
        dtype=FLOATS,
        gradients=(False, True),
    ),
    *grid({**_MASKED, "scores": "rising"}, dtype=FLOATS),
    *grid(_MASKED, mask=("all", "padded", "random"), gradients=(False, True)),
    *({**_MASKED, **corner, "mask": "random"} for corner in CORNERS),
    *grid({**_MASKED, "dtype": "float64", "narrow mask": True}, length=(17, 65)),
    *grid({**_MASKED, **UNEVEN, "mask": "padded"}, length=(64, 128)),
    *({**_MASKED, **many, "mask": "padded"} for many in MANY_ROWS[1:]),
    {**_MASKED, "rows": 1, "heads": 1, "length": 1152, "mask": "random", "dtype": "float32"},
    fitted=_fitted,
)
def attention(pick: Pick, setup: Setup) -> Case:
    options = setup.options
    masked = setup.passes(pick, "mask")
    # Unless `causal` is declared, what a subject does without its mask is open: see Case.either.
    either = "mask" in setup.takes and not masked and options.causal is None and not options.see
    square = either and not setup.declares_align
    rows, q_len, kv_len, inputs, withheld = sight_inputs(pick, setup, square)
    rows = rows or batches.row_count(pick)
    details = {"withheld": withheld, "either": either, "axes": options.axes}
    case = _kernel_case(pick, setup, rows, (q_len, kv_len, inputs), **details)
    if not masked:
        return case
    dtypes = dict(case.dtypes)
    if options.form == "additive":
        is_narrow = setup.narrow_masks and dtypes["q"] == "float64" and pick.flag("narrow mask")
        dtypes["mask"] = "float32" if is_narrow else dtypes["q"]
    visible = _given_mask(pick, options, rows, q_len, kv_len)
    mask = written(visible, options, dtypes.get("mask", "bool"))
    return replace(case.but(mask=mask), dtypes=dtypes)


def _as_one_packed_row(edge: Edge) -> Edge:
    lacking: tuple[str, ...] = ("rows", "left", "right", "rectangular", "queries", "mask")
    lacking += ("with mask", "with valid", "with segment_ids")
    return {name: value for name, value in edge.items() if name not in lacking}


@recipe(
    "varlen_attention",
    *(_as_one_packed_row(edge) for edge in _EDGES if not edge.get("rectangular")),
    *grid(_as_one_packed_row({**_GROUPED, "length": 9, "cuts": 2, "cut": (1, 5)}), group=(0, 1)),
    # The first document has the mean length, and the others do not.
    _as_one_packed_row({**_GROUPED, "group": 0, "length": 6, "cuts": 2, "cut": (2, 3)}),
    *grid(_as_one_packed_row({**_NARROW, **PLAIN, "length": 260, "cuts": 2}), cut=((64, 192),)),
    fitted=lambda setup: [*map(_as_one_packed_row, _fitted(setup))],
)
def varlen_attention(pick: Pick, setup: Setup) -> Case:
    packed = replace(setup, takes={**setup.takes, "segment_ids": NO_DEFAULT})
    _, q_len, kv_len, inputs, withheld = sight_inputs(pick, packed, square=True, rows=1)
    return _kernel_case(pick, setup, 1, (q_len, kv_len, inputs), withheld=withheld, axes="NHD")
