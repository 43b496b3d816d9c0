"""Laws of attention kernels, beyond who sees whom."""

from collections.abc import Mapping

import numpy as np

from maskspec_spec.floats import Array
from maskspec_spec.law import Rank, expect_equal, law, require
from maskspec_spec.oracle.kernels import softmax
from maskspec_spec.probes import among_all_keys, recovered_weights
from maskspec_spec.sight import expected_sight
from maskspec_spec.tolerance import LARGE_SCORE, OWN_ROUNDING
from maskspec_spec.trial import Trial

_KERNELS = ("attention", "varlen_attention")
_LONGEST_GRADIENT = 300
"""Past this, only the zeros of a gradient are judged: its values need all scores at once."""


@law("attention.grouped-heads", *_KERNELS)
def neighbouring_heads_share_a_key_head(trial: Trial) -> None:
    """With fewer key heads, each serves a run of neighbouring query heads, and no other.

    `repeat` in place of `repeat_interleave` has the right shape, and pairs a checkpoint's queries
    with the wrong keys. A kernel may refuse fewer key heads by raising an error.
    """
    case = trial.case
    heads, key_heads = case["q"].shape[1], case["k"].shape[1]
    require(1 < key_heads < heads, "it answered no case with fewer key heads")
    served_by = np.arange(heads) // (heads // key_heads)
    sight, within = expected_sight(trial), trial.tolerance * np.abs(case["v"]).max()
    for key_head in (0, key_heads - 1):
        chosen = (np.arange(key_heads) == key_head)[:, None, None]
        edited = trial.but(**{name: np.where(chosen, -case[name], case[name]) for name in "kv"})
        others = (served_by != key_head)[:, None, None] & sight.real_queries & ~sight.empty_rows
        message = f"query head {{head}} of {heads} reads key head {key_head} of {key_heads}"
        axes = ("head", "query", "feature")
        expect_equal(edited.result, trial.result, message, where=others, within=within, axes=axes)


@law("attention.empty-rows", "attention")
def empty_rows_give_zero(trial: Trial) -> None:
    """A query that sees no key gives 0, and a padded one takes nothing from a real key.

    Softmax over nothing is NaN. With a finite fill it is the mean of all values, future included.
    """
    sight, valid = expected_sight(trial), trial.case["valid"]
    require(trial.options.empty_rows == "zero", "empty_rows is any")
    require(sight.empty_rows.any(), "no case has a query without a key")
    message = "query {query} sees no key, but gives {got}"
    judged = sight.empty_rows & (sight.real_queries | np.isnan(trial.result))
    expect_equal(trial.result, 0, message, where=judged, axes=("query", "feature"))
    if valid is not None:
        message = "padded query {query} sees no key, but gives weight {got} to real key {key}"
        judged = sight.empty_rows & valid[:, None, None, :]
        weights = among_all_keys(trial, recovered_weights(trial)[0])
        expect_equal(weights, 0, message, where=judged, axes=("query", "key"))


@law("attention.finite", *_KERNELS)
def stays_finite(trial: Trial) -> None:
    """Every output is finite, a padded query's too.

    The next layer multiplies a pad's NaN by 0, and every real token becomes NaN.
    """
    exempt = expected_sight(trial).empty_rows & (trial.options.empty_rows == "any")
    judged = ~np.isfinite(trial.result) & ~exempt
    message = "query {query} gives {got}"
    if judged.any():
        axes = ("query", "feature")
        expect_equal(trial.result, trial.expected[0], message, where=judged, axes=axes)


@law("attention.large-scores", *_KERNELS, rank=Rank.DETAIL)
def hidden_values_move_nothing(trial: Trial) -> None:
    """A hidden key moves no output, however high it scores.

    A fill of -1e4 hides nothing from a model whose scores have grown past it.
    """
    case, sight = trial.case, expected_sight(trial)
    hidden = ~sight.visible[:, :, :1].swapaxes(-1, -2)
    judged = (sight.real_queries & ~sight.empty_rows)[:, :, :1]
    require(
        np.abs(case["k"]).max() > LARGE_SCORE and (hidden & judged).any(),
        "no case has large scores",
    )
    # A kernel with its own rounding may scale all values by the largest, so sizes are kept.
    others = -8 - case["v"] if trial.options.exact else -case["v"]
    edited = trial.but(v=np.where(hidden, others, case["v"]))
    message = "the output of query 0 moves from {want} to {got} when its hidden values change"
    first, moved = trial.result[:, :, :1], edited.result[:, :, :1]
    expect_equal(moved, first, message, where=judged, within=trial.tolerance)


@law("attention.hidden-inputs", *_KERNELS, rank=Rank.DETAIL)
def only_visible_inputs_move_a_query(trial: Trial) -> None:
    """A query's output ignores the other queries, the other rows, and its hidden keys and values.

    A kernel can give the right keys weight, and still mix later steps into its scores.
    """
    case, sight = trial.case, expected_sight(trial)
    require(trial.size <= 4 or not trial.options.exact, "the oracle judges longer cases")
    require(case["q"][..., -1].any(), "no case has unequal scores")
    rows, _, q_len, _ = case["q"].shape
    in_row = (np.arange(rows) == 0)[:, None, None, None]
    query = (q_len - 1) // 2
    kept = {"q": in_row & (np.arange(q_len) == query)[:, None]}
    kept["k"] = kept["v"] = in_row & sight.visible[:, :, query, :, None]
    judged = kept["q"] & sight.real_queries & ~sight.empty_rows
    require(judged.any(), "no query could be judged")
    edited = trial.edited(**{n: np.where(keep, case[n], -case[n]) for n, keep in kept.items()})
    error = trial.tolerance if trial.options.exact else max(trial.tolerance, OWN_ROUNDING)
    message = f"query {query} moves from {{want}} to {{got}} when all that it may not see changes"
    within = error * np.abs(case["v"]).max()
    expect_equal(edited.result, trial.result, message, where=judged, within=within)


@law("attention.gradient", *_KERNELS, rank=Rank.DETAIL)
def hidden_keys_get_no_gradient(trial: Trial) -> None:
    """Gradients are finite, exactly 0 for hidden keys and values, and follow the weights.

    A backward kernel has its own copy of the mask, and NaN that the forward pass hid returns there.
    """
    require(trial.case.gradients, "no gradients: they need torch arrays and gradients=True")
    case, sight, trial = trial.case, expected_sight(trial), trial.with_dropout()
    require(trial.options.empty_rows == "zero" or not sight.empty_rows.any(), "empty_rows is any")
    q_len = case["q"].shape[2]
    # Asking only the first half of the queries leaves later keys hidden from all that ask.
    asking = sight.real_queries & (np.arange(q_len) < (q_len + 1) // 2)[:, None]
    cotangent = np.resize([1, -0.5, 1], trial.result.shape) * asking
    gradients = trial.outcome.gradients(cotangent)
    unseen = ~(sight.visible & asking).any(axis=-2)[..., None]
    for name, silent in {"v": unseen, "k": unseen, "q": ~asking | sight.empty_rows}.items():
        gradient = gradients[name]
        message = f"{name}[{{step}}] should get no gradient, but gets {{got}}"
        expect_equal(gradient, 0, message, where=silent, axes=("step", "feature"))
        message = f"{name}[{{step}}] gets the gradient {{got}}"
        expect_equal(gradient, 0, message, where=np.isnan(gradient), axes=("step", "feature"))
    if not trial.options.exact:
        _expect_gradient_of_a_weighted_sum(trial, cotangent, gradients["v"])
    if q_len <= _LONGEST_GRADIENT:
        _expect_gradients_of_softmax(trial, cotangent, gradients)


def _expect_gradient_of_a_weighted_sum(trial: Trial, cotangent: Array, of_values: Array) -> None:
    """Whatever its weights, an output is linear in the values: `v . dv` is `output . cotangent`."""
    values = trial.case["v"].astype(np.float64)
    terms = np.where(cotangent != 0, trial.result * cotangent, 0).reshape(*values.shape[:2], -1)
    if np.abs(trial.case["k"]).max() <= LARGE_SCORE:
        error = max(OWN_ROUNDING, trial.tolerance)
        within = error * (np.abs(terms).sum(axis=-1) + np.abs(values).max())
        message = "v of key head {head} gets a gradient that explains {got} of an output of {want}"
        received = (of_values * values).sum(axis=(2, 3))
        expect_equal(received, terms.sum(axis=-1), message, within=within, axes=("row", "head"))


def _expect_gradients_of_softmax(
    trial: Trial, cotangent: Array, gradients: Mapping[str, Array]
) -> None:
    case = trial.case
    heads = case["q"].shape[1]
    q, k, v = (case[n].astype(np.float64).repeat(heads // case[n].shape[1], axis=1) for n in "qkv")
    scale = q.shape[-1] ** -0.5
    scores, exact = q @ k.swapaxes(-1, -2) * scale, trial.options.exact
    # Kernels rebuild large scores' weights from a rounded sum, and a wrong output has its own law.
    if case.dropout or np.abs(scores).max() >= LARGE_SCORE:
        return
    error = np.abs((trial.result - trial.expected[0]) * cotangent).max() if exact else 0
    if not error <= trial.tolerance * np.abs(v).max():
        return
    weights, pull = softmax(scores, expected_sight(trial).visible), cotangent @ v.swapaxes(-1, -2)
    of_scores = weights * (pull - (weights * pull).sum(axis=-1, keepdims=True)) * scale
    rounding = weights * np.abs(v).sum(axis=-1).max() * scale
    for name, factor, size, other in (
        ("v", weights.swapaxes(-1, -2), weights.swapaxes(-1, -2), cotangent),
        ("k", of_scores.swapaxes(-1, -2), rounding.swapaxes(-1, -2), q),
        ("q", of_scores, rounding, k),
    ):
        rows, own_heads, *rest = case[name].shape
        expected = (factor @ other).reshape(rows, own_heads, -1, *rest).sum(axis=2)
        within = 2 * trial.tolerance * max(1, (size @ np.abs(other)).max()) * heads / own_heads
        message = name + " gets gradient {got} for {want}"
        judged = exact or not gradients[name].any()  # Whatever its bias, it must have some.
        expect_equal(gradients[name], expected, message, where=judged, within=within)
