"""Who does see whom: read from a mask, or recovered from a kernel by calls with chosen values."""

from dataclasses import replace

import numpy as np

from maskspec_spec.floats import Array, Bools, epsilon, lowest, rounded
from maskspec_spec.law import require
from maskspec_spec.oracle.masks import visible_in
from maskspec_spec.sight import expected_sight, lengths
from maskspec_spec.tolerance import FADED, coarse_softmax_error, largest_product
from maskspec_spec.trial import Trial, once

_WIDEST_PROBE = 64
_MOST_PROBES = 5
_MOST_INEXACT_PROBES = 40
"""Without the oracle's values to compare with, only the probes can show a leak."""


def _probed_keys(trial: Trial, width: int) -> Array:
    """All keys if there is room. Else the first, the last and some between."""
    keys = np.arange(lengths(trial)[1])
    calls = _MOST_PROBES if len(keys) < 1000 else min(_MOST_PROBES, -(-_WIDEST_PROBE // width))
    room = width * (calls if trial.options.exact else _MOST_INEXACT_PROBES)
    if len(keys) <= room:
        return keys
    end = max(room // 4, 1)
    return np.unique([*keys[:end], *keys[-end:], *keys[:: len(keys) // (2 * end) + 1]])


def _zeros(trial: Trial, width: int) -> dict[str, Array]:
    case = trial.case
    return {name: np.zeros((*case[name].shape[:3], width), case[name].dtype) for name in "qkv"}


@once
def recovered_weights(trial: Trial) -> tuple[Array, Array]:
    """The weights that a kernel applies when all scores are equal, and the keys that they are of.

    With one-hot values, each output is a row of weights. A call shows a head's width of keys.
    """
    width = trial.options.head_size or min(-(-lengths(trial)[1] // 8) * 8, _WIDEST_PROBE)
    keys, weights = _probed_keys(trial, width), []
    for start in range(0, len(keys), width):
        shown, inputs = keys[start : start + width], _zeros(trial, width)
        inputs["v"][:, :, shown, range(len(shown))] = 1
        weights.append(replace(trial, case=trial.case.but(**inputs)).result[..., : len(shown)])
    return np.concatenate(weights, axis=-1), keys


def among_all_keys(trial: Trial, values: Array) -> Array:
    """From a value for each probed key to one for each key, with 0 for the others."""
    keys, kv_len = recovered_weights(trial)[1], lengths(trial)[1]
    if values.shape[1] > 1 and (values == values[:, :1]).all():
        values = values[:, :1]  # One head then stands for all.
    if len(keys) == kv_len:
        return values
    spread = np.zeros((*values.shape[:-1], kv_len), values.dtype)
    spread[..., keys] = values
    return spread


@once
def received_sight(trial: Trial) -> tuple[Bools, Bools]:
    """Who sees whom in the subject, and which of those cells are judged."""
    sight = expected_sight(trial)
    if trial.case["q"] is None:
        seen = visible_in(trial.result, trial.options.form)
        return seen[None, None] if seen.ndim == 2 else seen, sight.judged
    weights, keys = recovered_weights(trial)
    seen, readable = weights != 0, ~np.isnan(weights)  # Empty rows and NaN have laws of their own.
    if (unaltered := trial.with_dropout()) is not trial:
        seen |= (recovered_weights(unaltered)[0] != 0) & ~sight.visible[..., keys]
    visible = sight.visible[..., keys]
    if (missed := visible & sight.real_queries & readable & ~seen).any():
        # A bias such as ALiBi's takes a far key's weight below the smallest number, to 0.
        cell = _most_abrupt(trial, missed)
        if abs(_weights_if_favoured(trial, keys[cell[3]])[cell[:3]]) > 0 and _fades(trial, cell):
            readable &= ~missed
    if not trial.options.exact:
        # A key just past a window may be leaking, with a weight that a bias has taken to 0.
        for place in np.flatnonzero(~visible[0, 0, -1, :-1] & visible[0, 0, -1, 1:])[-1:]:
            favoured = np.abs(_weights_if_favoured(trial, keys[place])) > 0
            seen[..., place] |= favoured & ~visible[..., place]
    judged = sight.judged & among_all_keys(trial, readable) & ~sight.empty_rows
    return among_all_keys(trial, seen), judged


def _most_abrupt(trial: Trial, missed: Bools) -> tuple[np.intp, ...]:
    """The key without weight that lies beside the largest weight, or in a row that has none."""
    weights, keys = recovered_weights(trial)
    beside = np.pad(np.nan_to_num(np.abs(weights)), ((0, 0), (0, 0), (0, 0), (1, 1)))
    abruptness = np.maximum(beside[..., :-2], beside[..., 2:])
    if len(keys) == lengths(trial)[1]:
        abruptness[~weights.any(axis=-1)] = 1
    return np.unravel_index(np.where(missed, abruptness, -1).argmax(), missed.shape)


def _fades(trial: Trial, cell: tuple[np.intp, ...]) -> bool:
    """Whether a bias may explain a missing weight. A mask that hides with a weak fill does not."""
    weights, key = recovered_weights(trial)[0][cell[:3]], cell[3]
    beside = weights[max(key - 1, 0) : key + 2].max()
    return not trial.options.exact or bool(0 < beside < FADED * weights.max())


def _weights_if_favoured(trial: Trial, key: int) -> Array:
    """Each query's weight for one key that scores far above all others, as (B, H, q_len)."""
    inputs, dtype = _zeros(trial, trial.options.head_size or 8), trial.case.dtypes["k"]
    product = largest_product("float16", 1, trial.options.fill)
    inputs["q"][..., 0], inputs["k"][:, :, key, 0] = 128, rounded(product / 128, dtype)
    inputs["v"][:, :, key, 0] = 1
    return replace(trial, case=trial.case.but(**inputs)).result[..., 0]


@once
def real_precision(trial: Trial) -> str | None:
    """The format that a kernel rounds its values to, if that is coarser than their dtype.

    Under autocast or TF32, values that differ by less than one of its steps give equal outputs.
    Unlike torch's settings, this also shows what a Triton kernel or another framework does.
    """

    def output(value: float) -> Array:
        inputs = _zeros(trial, trial.case["q"].shape[3])
        inputs["v"] += value
        return replace(trial, case=trial.case.but(**inputs)).result

    own, ones = epsilon(trial.case.dtypes["v"]), output(1)
    for coarser in ("bfloat16", "tf32") if np.nan_to_num(ones).any() else ():
        step = epsilon(coarser) / 4
        if own <= step and np.array_equal(output(1 + step), ones, equal_nan=True):
            overflows = coarser == "tf32" and not np.isfinite(output(2**17)[ones > 0]).all()
            return "float16" if overflows else coarser
    return None


def loosened_to(precision: str, trial: Trial) -> Trial:
    """The same trial, for a kernel that is known to round to `precision`."""
    q, k = (np.abs(trial.case[name].astype(np.float64)) for name in "qk")
    product = float(q.max(axis=(0, 1, 2)) @ k.max(axis=(0, 1, 2)))
    require(precision != "float16" or product < -lowest("float16"), "float16 overflows")
    score = float(q.max() * k.max() / q.shape[-1] ** 0.5)
    return replace(trial, coarse_error=coarse_softmax_error(precision, score))
