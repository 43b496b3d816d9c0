"""Cases for the square mask, and for applying and combining masks."""

from typing import Any

import numpy as np

from maskspec_spec.cases import Case
from maskspec_spec.conventions import Options, fill_value
from maskspec_spec.floats import FLOATS, Array, Bools, rounded
from maskspec_strategies import batches
from maskspec_strategies.picking import EDGE_SIZES, Pick, grid
from maskspec_strategies.recipe import LAYOUTS, Setup, recipe

HALVES = [{"length": 258, "dtype": "bfloat16"}, {"length": 2050, "dtype": "float16"}]


def dtype_input(pick: Pick, setup: Setup) -> dict[str, Any]:
    return (
        {"dtype": pick.choice("dtype", setup.dtypes)} if setup.passes(pick, "dtype", "ask") else {}
    )


@recipe(
    "causal_mask",
    *grid(length=EDGE_SIZES[:-1]),
    *grid({"ask dtype": False, "ask device": False}, length=(0, 1, 2, 3, 258, 2050)),
    *grid({"ask dtype": True, "ask device": True}, length=(0, 1, 2, 3, 17), dtype=FLOATS),
    *({**half, "ask dtype": True} for half in HALVES),
)
def causal_mask(pick: Pick, setup: Setup) -> Case:
    size = batches.length(pick, setup.options, least=0)
    return setup.case(pick, {"size": size, **dtype_input(pick, setup)})


def _flags(pick: Pick, name: str, shape: tuple[int, ...]) -> Bools:
    kind = pick.choice(name, ("none", "all", "alternating", "lower", "random"))
    if kind == "random":
        return pick.generator().random(shape) < 0.6
    *_, query, key = np.indices((1, *shape))
    patterns = {"lower": key <= query, "alternating": (key + query) % 2 == 0}
    return np.asarray(patterns.get(kind, np.full(key.shape, kind == "all"))[0])


@recipe(
    "apply_mask",
    *grid(
        {"length": 3, "rows": 2, "axes": 2},
        keep=("none", "all", "alternating"),
        values=("counting", "non-finite", "fractions"),
        dtype=("int64", *FLOATS),
    ),
    *grid({"keep": "random"}, length=EDGE_SIZES, dtype=("int64", "float32")),
    *grid({"keep": "random", "length": 3, "rows": 3}, axes=(1, 2, 3), layout=LAYOUTS),
)
def apply_mask(pick: Pick, setup: Setup) -> Case:
    steps = batches.length(pick, setup.options, least=0)
    axes = pick.choice("axes", (2, 1, 3))
    shape = (*(batches.row_count(pick) for _ in range(axes - 1)), steps)
    keep = _flags(pick, "keep", shape)
    dtype = pick.choice("dtype", ("int64", *setup.dtypes))
    if dtype == "int64":
        values = batches.ids(pick, setup.options, shape) * pick.choice("sign", (1, -1))
        return setup.case(pick, {"values": values, "keep": keep})
    values = np.arange(1.0, keep.size + 1) % 251
    kind = pick.choice("values", ("counting", "non-finite", "fractions"))
    if kind == "non-finite":
        values = np.resize([np.nan, np.inf, -np.inf, 1, np.nan], keep.size)
    elif kind == "fractions":
        values = pick.generator().standard_normal(keep.size) * np.resize([1, 1e-20, 1e3], keep.size)
    inputs = {"values": rounded(values.reshape(shape), dtype), "keep": keep}
    return setup.case(pick, inputs, dtypes={"values": dtype})


def written(visible: Bools, options: Options, dtype: str) -> Array:
    if options.form != "additive":
        return rounded(visible == (options.form == "keep"), dtype)
    return rounded(np.where(visible, 0, fill_value(options.fill, dtype)), dtype)


@recipe(
    "combine_masks",
    *grid({"length": 3, "queries": 3}, a=("none", "all", "lower"), b=("none", "all", "random")),
    *grid({"length": 3, "a": "lower", "b": "alternating"}, dtype=FLOATS, layout=LAYOUTS),
    *grid({"a": "random", "b": "random", "queries": 2}, length=EDGE_SIZES),
)
def combine_masks(pick: Pick, setup: Setup) -> Case:
    keys = batches.length(pick, setup.options, least=0)
    queries = batches.length(pick, setup.options, name="queries")
    shape = (batches.row_count(pick), 1, queries, keys) if pick.flag("batched") else (queries, keys)
    dtype = pick.choice("dtype", setup.dtypes)
    inputs = {name: written(_flags(pick, name, shape), setup.options, dtype) for name in "ab"}
    return setup.case(pick, inputs, dtypes=dict.fromkeys("ab", dtype) if dtype in FLOATS else {})
