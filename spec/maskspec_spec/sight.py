"""Who should see whom in a trial."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from maskspec_spec.conventions import fill_value, first_query, holds_fill
from maskspec_spec.floats import Bools, rounded
from maskspec_spec.oracle.masks import position_ids, sight_rules, visible_in
from maskspec_spec.trial import Trial, once


@dataclass(frozen=True)
class Sight:
    """Arrays that broadcast to (B, H, q_len, kv_len)."""

    rules: dict[str, Bools]
    visible: Bools
    real_queries: Bools
    judged: Bools

    @property
    def empty_rows(self) -> Bools:
        return np.asarray(~self.visible.any(axis=-1, keepdims=True))


def lengths(trial: Trial) -> tuple[int, int]:
    """q_len and kv_len."""
    both = trial.contract.lengths(trial.case)
    return both[0], both[-1]


@once
def expected_sight(trial: Trial) -> Sight:
    case, options = trial.case, trial.options
    q_len, kv_len = lengths(trial)
    stated = sight_rules(
        q_len,
        kv_len,
        *(case[name] for name in ("window", "chunk", "prefix_len", "valid", "segment_ids")),
        **trial.sight,
        align=options.align,
        window_counts_self=options.window_counts_self,
    )
    rules = {name: np.array(rule, copy=False, ndmin=3)[:, None] for name, rule in stated.items()}
    if case["mask"] is not None:
        rules["mask"] = visible_in(case["mask"], options.form)
    visible = reduce(np.logical_and, rules.values(), np.ones((1, 1, q_len, kv_len), bool))

    real = np.ones((1, kv_len), bool) if case["valid"] is None else case["valid"]
    query = np.arange(q_len) + first_query(q_len, kv_len, options.align)
    with_outside = np.pad(real, ((0, 0), (1, 1)), constant_values=True)
    judged = real_queries = with_outside[:, None, query.clip(-1, kv_len) + 1, None]
    if case["prefix_len"] and (limits := [rules[n] for n in ("window", "chunk") if n in rules]):
        # Libraries differ on whether a window or a chunk can hide part of the prefix.
        rows = np.broadcast_to(real, (len(visible), kv_len))
        prefix = position_ids(rows, case["segment_ids"])[:, None, None] < case["prefix_len"]
        judged = judged & (~prefix | reduce(np.logical_and, limits))
    return Sight(rules, visible, real_queries, judged)


def mask_values(trial: Trial, dtype: str) -> tuple[float, float]:
    """What a mask of `dtype` holds for a visible key, and for a hidden one."""
    form, fill = trial.options.form, trial.options.fill
    if form != "additive":
        return (1, 0) if form == "keep" else (0, 1)
    if dtype == "list":
        dtype = trial.case["dtype"] or trial.case.dtypes.get("a", "float64")
    dtype = dtype if holds_fill(dtype, fill) else "float64"
    return 0, float(rounded(fill_value(fill, dtype), dtype))
