"""Cases for general masks, and for the kernels that apply them."""

from typing import Any

import numpy as np

from maskspec_spec.cases import Case
from maskspec_spec.conventions import Options
from maskspec_spec.floats import FLOATS, Array, Bools, rounded
from maskspec_spec.oracle.masks import attention_mask
from maskspec_strategies import batches
from maskspec_strategies.batches import LONGEST, PADDINGS, UNEVEN
from maskspec_strategies.mask_cases import HALVES, dtype_input, written
from maskspec_strategies.picking import TILE_EDGES, Edge, Pick, grid
from maskspec_strategies.recipe import LAYOUTS, Setup, giving, recipe

_WIDEST_BUILT_IN = 4096


def _past_built_ins(setup: Setup) -> list[int]:
    """Lengths at which a built-in window, chunk or prefix matters."""
    sizes = (setup.built_in(name) for name in ("window", "chunk", "prefix_len"))
    return [size + 3 for size in sizes if size and size <= _WIDEST_BUILT_IN]


def _sight(
    pick: Pick, setup: Setup, square: bool = False
) -> tuple[int, int, int, dict[str, Any], frozenset[str]]:
    """Rows, q_len and kv_len, the inputs that limit sight, and which of those are withheld."""
    options, inputs, withheld = setup.options, dict[str, Any](), set()
    # The oracle holds every head's scores at once.
    most = max([LONGEST, *_past_built_ins(setup)]) if (options.heads or 1) <= 4 else 300
    kv_len = q_len = batches.length(pick, options, most=most)
    for name, least in (("window", 1), ("chunk", 1), ("prefix_len", 0)):
        pinned = getattr(options, name)
        if setup.passes(pick, name):
            high = 0 if name == "prefix_len" and options.causal is False else LONGEST
            inputs[name] = pick.integer(name, least, kv_len + 1, high) if pinned is None else pinned
        elif setup.built_in(name) is not None:
            inputs[name] = setup.built_in(name)
            withheld.add(name)
    rows = batches.row_count(pick) if {"valid", "segment_ids", "mask"} & set(setup.takes) else 0
    valid = np.ones((rows, kv_len), bool)
    if setup.passes(pick, "valid"):
        valid = inputs["valid"] = batches.validity(pick, options, rows, kv_len)
    if setup.passes(pick, "segment_ids"):
        inputs["segment_ids"] = batches.segments(pick, valid)
    if options.align != "square" and not square and pick.flag("rectangular"):
        q_len = batches.length(pick, options, name="queries", most=most)
        if inputs.keys() & {"segment_ids", "chunk", "prefix_len"}:
            q_len = min(q_len, kv_len)  # A query outside the keys has no document.
    return rows, q_len, kv_len, inputs, frozenset(withheld)


_SQUARE: Edge = {"rectangular": False, "rows": 2, "left": 0, "right": 0, "cuts": 0, "cut every": 0}
_PLAIN: Edge = {**_SQUARE, **giving(), "window": LONGEST}
_PACKED: Edge = {"cuts": (2, 1), "cut": (1, 3, 2)}
_EVERY: Edge = {"with *": True}
_CORNERS = [{"rectangular": True, "queries": q, "length": kv} for q, kv in ((1, 2), (2, 4), (3, 2))]
_SIGHT_EDGES: list[Edge] = [
    *grid(_PLAIN, length=(1, 2, 3)),
    *({**_PLAIN, **corner} for corner in _CORNERS),
    *({**_PLAIN, **giving("valid"), **padding, "length": 4} for padding in PADDINGS),
    *grid({**_PLAIN, **giving("window")}, length=(3, 4), window=(1, 2, 3)),
    *({**_PLAIN, **giving("window"), **corner, "window": 2} for corner in _CORNERS),
    *({**_PLAIN, **giving("valid"), **corner, "left": (0, 1)} for corner in _CORNERS),
    *grid({**_PLAIN, **giving("segment_ids"), **_PACKED}, length=(2, 5)),
    {**_PLAIN, **giving("segment_ids"), **_PACKED, **_CORNERS[1]},
    *grid({**_EVERY, **UNEVEN, **_PACKED, "length": 9}, rectangular=(False, True)),
]
_LONG: Edge = {**_PLAIN, "rows": 1, "dtype": "float32"}
_DECODING: Edge = {"rectangular": True, "length": LONGEST}
_LONG_SIGHT_EDGES: list[Edge] = [
    *grid({**_PLAIN, "rows": 1}, length=(*TILE_EDGES, 258)),
    *grid({**_EVERY, **UNEVEN, "rectangular": False}, length=(17, 65, 129)),
    *grid({**_PLAIN, **giving("valid"), "left": (0, 66), "right": (3, 0)}, length=(70, 130)),
    *grid({**_PLAIN, **giving("window"), "rows": 1, "length": 131}, window=(16, 64, 65)),
    *grid({**_PLAIN, "rectangular": True, "length": 130, "rows": 1}, queries=(1, 17, 65)),
    *({**_LONG, **half} for half in HALVES),
    {**_LONG, **giving("segment_ids"), "length": 300, "cut every": 1},
    {**_LONG, **giving("window"), "length": 300, "window": 256},
    *(
        {**_LONG, **giving(*given), **_DECODING, "queries": queries, "window": 1024, "left": 300}
        for queries in (1, 3)
        for given in ((), ("window",), ("valid",))
    ),
]


def _around_built_ins(setup: Setup) -> list[Edge]:
    shapes: tuple[Edge, ...] = ({}, {**_DECODING, "queries": 1}, {**_DECODING, "queries": 3})
    return [{**_LONG, **shape, "length": n} for n in _past_built_ins(setup) for shape in shapes]


@recipe(
    "attention_mask",
    *_SIGHT_EDGES,
    *({"ask dtype": True, **edge} for edge in _LONG_SIGHT_EDGES),
    *grid({**_PLAIN, "length": 3, "ask dtype": True, "ask device": True}, dtype=FLOATS),
    *(
        {**_PLAIN, **giving(name, *beside), **UNEVEN, **_PACKED, **shape, name: size, "length": 9}
        for name in ("chunk", "prefix_len")
        for size in (1, 2, 3)
        for beside in ((), ("valid",), ("segment_ids",))
        for shape in ({}, _CORNERS[1])
    ),
    *({**_LONG, **giving(name), "length": 300, name: 256} for name in ("chunk", "prefix_len")),
    fitted=_around_built_ins,
)
def attention_mask_case(pick: Pick, setup: Setup) -> Case:
    _, q_len, kv_len, inputs, withheld = _sight(pick, setup)
    inputs = {"q_len": q_len, "kv_len": kv_len, **inputs, **dtype_input(pick, setup)}
    return setup.case(pick, inputs, withheld=withheld)


def _given_mask(pick: Pick, options: Options, rows: int, q_len: int, kv_len: int) -> Bools:
    kind = pick.choice("mask", ("causal", "all", "padded", "random"))
    align = "top_left" if options.align == "top_left" else "bottom_right"
    causal = attention_mask(q_len, kv_len, form="keep", align=align, diagonal=options.diagonal)
    visible = np.ones((rows, 1, q_len, kv_len), bool)
    if kind == "padded":
        visible &= batches.validity(pick, options, rows, kv_len)[:, None, None]
    elif kind == "random":
        visible &= pick.generator().random(visible.shape) < 0.6
    # A subject that is declared causal may or may not add the triangle to a mask that has it.
    return visible & causal if kind in ("causal", "padded") or options.causal else visible


def _scores(
    pick: Pick, options: Options, shape: tuple[int, ...], kv_len: int, dtype: str
) -> dict[str, Array]:
    """q, k and v. Large scores are exactly +s or -s, so that rounding cannot reorder them."""
    q, k = np.zeros(shape), np.zeros((*shape[:2], kv_len, shape[3]))
    v = (2 * np.arange(k.size).reshape(k.shape) + 1) % 23 + 0.0
    kind = pick.choice("scores", ("equal", "random", "rising", "spiked", "offset"))
    if kind in ("random", "offset"):
        generator = pick.generator()
        q, k = generator.standard_normal(q.shape), generator.standard_normal(k.shape)
        v = generator.uniform(-1, 1, v.shape)
        if kind == "offset" and dtype in (
            "float32",
            "float64",
        ):  # Softmax ignores it; a clamp won't.
            q[..., 0], k[..., 0] = 8 * shape[3] ** 0.5, 8 + k[..., 0] / 8
    elif kind != "equal":
        # A plain float16 kernel overflows past 65504, and a declared fill is trusted that far.
        product = 2.4e4 if dtype == "float16" else 1e5 * shape[3] ** 0.5
        if "min" != options.fill != -np.inf:
            product = min(product, -float(options.fill) / 8)
        high = np.arange(kv_len) == kv_len - 1
        if kind == "spiked":
            high = pick.generator().random(k.shape[:3]) < 0.3
        q[..., 0], k[..., 0] = 128, np.where(high, product, -product) / 128
    return {name: rounded(values, dtype) for name, values in {"q": q, "k": k, "v": v}.items()}


_SMALL: Edge = {**_PLAIN, "length": 3, "heads": 2, "head_size": 2, "mask": "causal"}
_NARROW: Edge = {"with mask": False, "mask": "causal", "heads": 1}
_MASKED: Edge = {**_SMALL, **giving("mask")}


@recipe(
    "attention",
    *({"scores": "random", "with mask": False, **edge} for edge in _SIGHT_EDGES),
    *({**_NARROW, **edge} for edge in _LONG_SIGHT_EDGES),
    *grid(_SMALL, dtype=FLOATS, scores=("random", "rising"), gradients=(False, True)),
    *grid({**_SMALL, "head_size": 1, "scores": "rising"}, dtype=FLOATS),
    *grid(
        {**_SMALL, **giving("valid", "mask"), "left": (1, 3), "right": (0, 3), "mask": "padded"},
        dtype=FLOATS,
        gradients=(False, True),
    ),
    *grid({**_MASKED, "scores": "rising"}, dtype=FLOATS),
    *grid(_MASKED, mask=("all", "padded", "random"), gradients=(False, True)),
    *({**_MASKED, **corner, "mask": "random"} for corner in _CORNERS),
    *grid({**_MASKED, "dtype": "float64", "narrow mask": True}, length=(17, 65)),
    *grid({**_SMALL, "scores": "random"}, layout=LAYOUTS),
    *grid({**_SMALL, "length": 66}, dtype=FLOATS, gradients=(False, True)),
    {**_SMALL, "scores": "offset", "dtype": "float32"},
    fitted=lambda setup: [{**_NARROW, **edge} for edge in _around_built_ins(setup)],
)
def attention(pick: Pick, setup: Setup) -> Case:
    options = setup.options
    masked = setup.passes(pick, "mask")
    # Unless `causal` is declared, what a subject does without its mask is open: see Case.either.
    either = "mask" in setup.takes and not masked and options.causal is None
    rows, q_len, kv_len, inputs, withheld = _sight(pick, setup, square=either)
    rows = rows or batches.row_count(pick)
    heads = options.heads or pick.integer("heads", 1, 3)
    head_size = options.head_size or pick.choice("head_size", (1, 2, 4, 8, 16, 3))
    dtype = pick.choice("dtype", setup.dtypes)
    dtypes = dict.fromkeys("qkv", dtype)
    inputs = _scores(pick, options, (rows, heads, q_len, head_size), kv_len, dtype) | inputs
    if masked:
        if options.form == "additive":
            dtypes["mask"] = "float32" if dtype == "float64" and pick.flag("narrow mask") else dtype
        visible = _given_mask(pick, options, rows, q_len, kv_len)
        inputs["mask"] = written(visible, options, dtypes.get("mask", "bool"))
    gradients = setup.gradients and pick.flag("gradients")
    return setup.case(
        pick, inputs, withheld=withheld, dtypes=dtypes, gradients=gradients, either=either
    )
