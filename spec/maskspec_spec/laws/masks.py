"""Laws of who sees whom, for masks and for the kernels that apply them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from maskspec_spec import oracle
from maskspec_spec.floats import Array, Bools
from maskspec_spec.law import Comparison, Rank, expect_equal, expect_none, law, require
from maskspec_spec.oracle.kernels import softmax
from maskspec_spec.oracle.masks import visible_in
from maskspec_spec.probes import received_sight
from maskspec_spec.sight import expected_sight, lengths, mask_values
from maskspec_spec.trial import Trial

_MASKS = ("causal_mask", "attention_mask")
_PADDED = ("attention_mask", "attention")
_GENERAL = (*_PADDED, "varlen_attention")
_AXES = ("query", "key")


def expect_sight(trial: Trial, wrong: Bools, message: str) -> None:
    seen, judged = received_sight(trial)
    if (wrong := wrong & judged).any():
        visible, seen, wrong = np.broadcast_arrays(expected_sight(trial).visible, seen, wrong)
        expect_none(wrong, message, Comparison(visible, seen, wrong, sight=True), _AXES)


def _expect_hidden(trial: Trial, rule: str, message: str) -> None:
    allowed = expected_sight(trial).rules.get(rule, np.ones((), bool))
    require(not allowed.all(), "no case hides a key by this rule")
    require((received_sight(trial)[1] & ~allowed).any(), "no hidden key could be judged")
    expect_sight(trial, received_sight(trial)[0] & ~allowed, message)


@law("mask.no-future", "causal_mask", *_GENERAL)
def hides_the_future(trial: Trial) -> None:
    """A query must not see a later key.

    A model that sees its answer has a wonderful loss, and cannot generate. If `see` is
    declared, it says which keys a query must not see.
    """
    against = ", which the rule hides" if trial.options.see else ""
    _expect_hidden(trial, "causal", "query {query} sees key {key}" + against)


@law("mask.given", "attention", needs="mask")
def applies_the_mask(trial: Trial) -> None:
    """A query must not see a key that the given mask hides.

    A mask is lost on one path, read in another form, or applied to another row or head.
    """
    _expect_hidden(trial, "mask", "query {query} sees key {key}, which the mask hides")


@law("mask.no-pads", *_PADDED, needs="valid")
def hides_pads(trial: Trial) -> None:
    """A real query must not see a pad.

    Otherwise a row's output depends on the longest row in its batch.
    """
    _expect_hidden(trial, "valid", "query {query} sees key {key}, a pad")


@law("mask.documents", *_GENERAL, needs="segment_ids")
def hides_other_documents(trial: Trial) -> None:
    """A query must not see another document.

    Packed documents share a row only to save time.
    """
    _expect_hidden(trial, "segment_ids", "query {query} sees key {key}, in another document")


@law("mask.window", *_GENERAL, needs="window")
def hides_beyond_the_window(trial: Trial) -> None:
    """A query must not see past its window.

    A cache that keeps w tokens cannot repeat a training run that showed w + 1.
    """
    _expect_hidden(trial, "window", "query {query} sees key {key}, outside its window")


@law("mask.chunk", "attention_mask", needs="chunk")
def hides_other_chunks(trial: Trial) -> None:
    """A query must not see another chunk.

    Chunks count from a document's first real token, or padding would move their edges.
    """
    _expect_hidden(trial, "chunk", "query {query} sees key {key}, in another chunk")


@law("mask.sees-the-rest", "causal_mask", *_GENERAL)
def shows_the_rest(trial: Trial) -> None:
    """A query sees every key that no rule hides.

    Hiding too much leaks nothing, and costs accuracy without a sign.
    """
    visible = expected_sight(trial).visible
    require((received_sight(trial)[1] & visible).any(), "no visible key could be judged")
    expect_sight(trial, visible & ~received_sight(trial)[0], "query {query} misses key {key}")


@law("mask.values", *_MASKS, "combine_masks", rank=Rank.DETAIL)
def holds_two_values(trial: Trial) -> None:
    """A mask holds exactly its form's two values: by default 0 and -inf.

    A weak fill loses to a large score, two lowest values overflow, and 0 times -inf is NaN.
    """
    mask = trial.result
    require(mask.size, "every mask was empty")
    shown, hidden = np.array(mask_values(trial, trial.outcome.dtypes[0]))
    judged = expected_sight(trial).judged if trial.contract.broadcasts else True
    if ((mask != shown) & (mask != hidden) & judged).any():
        expected = np.where(visible_in(mask, trial.options.form), shown, hidden)
        expect_equal(mask, expected, "it holds {got} in place of {want}", where=judged)


@law("mask.softmax", *_MASKS, rank=Rank.RELATION)
def leaves_no_weight(trial: Trial) -> None:
    """Softmax gives a hidden key exactly no weight.

    Trained scores reach 1e5, so hidden keys are tried that far ahead. A declared numeric fill is
    tried on equal scores. A leak of 1e-6 is enough to learn from.
    """
    sight, options = expected_sight(trial), trial.options
    require(options.form == "additive", "only an additive mask goes into a softmax")
    require(trial.size <= 300 and not sight.visible.all(), "no case hides a key")
    half = trial.outcome.dtypes[0] == "float16"
    lead = {"min": 1e4 if half else 1e5, -np.inf: 1e5}.get(options.fill, 0)
    scores = np.where(sight.visible, 0.0, lead) + trial.result
    weights = softmax(scores, scores != -np.inf)
    hidden = sight.judged & ~sight.visible & (sight.judged & sight.visible).any(-1, keepdims=True)
    message = "query {query} gives weight {got} to key {key}"
    expect_equal(weights, 0, message, where=hidden, axes=_AXES)


@law("mask.corner", "causal_mask", rank=Rank.RELATION)
def smaller_is_a_corner(trial: Trial) -> None:
    """A smaller mask is the corner of a larger one.

    What a token sees must not depend on how many tokens follow it.
    """
    require(size := trial.size // 2, "no case is large enough")
    message = f"the mask of size {size} has {{got}} where this one has {{want}}"
    expect_equal(trial.but(size=size).result, trial.result[:size, :size], message)


def _part(trial: Trial, rows: slice, queries: slice, keys: slice) -> Trial:
    """The same call on some of the rows, queries and keys."""
    case = trial.case
    q_len, kv_len = lengths(trial)
    inputs = {n: case[n][rows, keys] for n in ("valid", "segment_ids") if case[n] is not None}
    if "segment_ids" in inputs:
        inputs["segment_ids"] = inputs["segment_ids"] - inputs["segment_ids"][:, :1]
    if case["q"] is None:
        return trial.but(
            q_len=len(range(q_len)[queries]), kv_len=len(range(kv_len)[keys]), **inputs
        )
    if case["mask"] is not None:
        inputs["mask"] = case["mask"][rows, :, queries, keys]
    q, k, v = case["q"][rows, :, queries], case["k"][rows, :, keys], case["v"][rows, :, keys]
    return trial.but(q=q, k=k, v=v, **inputs)


def _expect_part(trial: Trial, rows: slice, queries: slice, keys: slice, what: str) -> None:
    trial.require_exact()
    part = _part(trial, rows, queries, keys)
    sight, inside = expected_sight(part), trial.result[rows, :, queries]
    message = what + ", query {query} has {got} for {want}"
    if trial.case["q"] is None:
        expect_equal(part.result, inside[..., keys], message, where=sight.judged, axes=_AXES)
    else:
        judged = sight.real_queries & ~sight.empty_rows
        within = 2 * trial.tolerance * np.abs(trial.case["v"]).max()
        expect_equal(part.result, inside, message, where=judged, within=within, axes=_AXES)


@law("mask.cached-equals-full", *_PADDED, rank=Rank.RELATION)
def last_rows_of_the_square(trial: Trial) -> None:
    """Fewer queries give the last rows of the square result (the first, under `top_left`).

    Decoding with a cache must compute what training did.
    """
    q_len, kv_len = lengths(trial)
    require(trial.options.align != "square", "align is square")
    require(q_len == kv_len > 1, "no square case is large enough")
    count = (q_len + 1) // 2
    queries = slice(count) if trial.options.align == "top_left" else slice(-count, None)
    _expect_part(trial, slice(None), queries, slice(None), f"with {count} of the queries")


def real_spans(valid: Bools, segment_ids: Array | None) -> Iterator[tuple[slice, slice]]:
    """The row and the columns of each document's real tokens."""
    for row, real in enumerate(valid):
        document = np.zeros(len(real), int) if segment_ids is None else segment_ids[row]
        for number in np.unique(document[real]):
            steps = np.flatnonzero(real & (document == number))
            yield slice(row, row + 1), slice(steps[0], steps[-1] + 1)


def _expect_alone(trial: Trial, valid: Bools, segment_ids: Array | None) -> None:
    require(not trial.options.see, "a rule counts positions from the first column")
    q_len, kv_len = lengths(trial)
    spans = [(r, s) for r, s in real_spans(valid, segment_ids) if s.stop - s.start < kv_len]
    require(q_len == kv_len and spans, "no square case is padded or packed")
    row, steps = spans[-1]
    what = f"with steps {steps.start} to {steps.stop - 1} of row {row.start} alone"
    _expect_part(trial, row, steps, steps, what)


@law("mask.padded-equals-alone", *_PADDED, rank=Rank.RELATION, needs="valid")
def padding_changes_nothing(trial: Trial) -> None:
    """A padded row gives its real tokens what they get alone.

    Code that assumes right padding passes training and fails batched generation.
    """
    require(trial.case["valid"] is not None, "no case is padded")
    _expect_alone(trial, trial.case["valid"], None)


@law("mask.packed-equals-separate", *_GENERAL, rank=Rank.RELATION, needs="segment_ids")
def packing_changes_nothing(trial: Trial) -> None:
    """A packed document gets what it gets alone.

    Its chunks and its prefix start where it starts.
    """
    valid, segment_ids = trial.case["valid"], trial.case["segment_ids"]
    require(segment_ids is not None and segment_ids.any(), "no case is packed")
    _expect_alone(trial, np.ones(segment_ids.shape, bool) if valid is None else valid, segment_ids)


@law("mask.reduces-to-causal", *_GENERAL, rank=Rank.RELATION)
def reduces_to_the_triangle(trial: Trial) -> None:
    """With nothing left to hide but the future, the mask is `causal_mask`.

    All-true `valid`, one document and a full-length window take shortcuts that lose the triangle.
    """
    case, (q_len, kv_len) = trial.case, lengths(trial)
    require(trial.causal and q_len == kv_len, "no case is causal and square")
    require(not trial.options.see, "see replaces the causal rule")
    neutral: dict[str, Callable[[Any], Any]] = {
        "window": lambda _: kv_len,
        "chunk": lambda _: kv_len,
        "prefix_len": lambda _: 0,
        "valid": np.ones_like,
        "segment_ids": np.zeros_like,
    }
    given = [name for name in neutral if case[name] is not None]
    built_in = [
        name for name in given if getattr(trial.options, name, None) or name in case.withheld
    ]
    require(given and not built_in, "no case has an input that can be made neutral")
    plain = trial.but(**{name: neutral[name](case[name]) for name in given})
    triangle = oracle.causal_mask(kv_len, form="keep", diagonal=trial.options.diagonal)
    message = f"with {' and '.join(given)} hiding nothing, query {{query}} is wrong on key {{key}}"
    expect_sight(plain, received_sight(plain)[0] != triangle, message)
