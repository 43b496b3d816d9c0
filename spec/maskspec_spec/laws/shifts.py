"""Laws of cutting sequences into inputs and targets."""

from collections import Counter
from itertools import pairwise

import numpy as np

from maskspec_spec.floats import Array, Bools
from maskspec_spec.law import Rank, Violation, expect_equal, law, require, spell
from maskspec_spec.oracle.shifts import scored_pairs
from maskspec_spec.trial import Trial, once

_SHIFTS = ("shift", "collate")


@once
def _given(trial: Trial) -> tuple[Array, Bools]:
    """The tokens of `shift` or `collate`, as (streams, B, T), and which of them are real."""
    case = trial.case
    if case["batch"] is None:
        return case["tokens"][None], case["valid"]
    lengths = np.array(trial.contract.lengths(case))
    valid = np.arange(trial.result.shape[1] + 1) < lengths[:, None]
    tokens = np.zeros((len(case["batch"][0]), *valid.shape))
    tokens[:, valid] = np.concatenate(case["batch"], axis=1)
    return tokens, valid


@once
def _shifted(trial: Trial) -> tuple[Array, Array, Bools]:
    """The subject's inputs and targets, as (streams, B, T-1), and its mask."""
    *parts, mask = trial.results
    inputs, targets = np.array(parts).reshape(2, len(parts) // 2, *mask.shape)
    return inputs, targets, mask != 0


def other_ids(tokens: Array, *avoided: int | None) -> Array:
    """A different small id for each token, and never an `avoided` one."""
    first, second = [number for number in (1, 2, 3, 0) if number not in avoided][:2]
    return np.where(tokens == first, second, first)


@law("shift.no-leak", *_SHIFTS)
def inputs_ignore_their_target(trial: Trial) -> None:
    """No input at or before step t depends on the target of step t.

    Unshifted, a model is asked for what it was just given, and scores perfectly. This is shown by
    changing tokens: equal values prove nothing, since neighbours may be equal by chance.
    """
    case, (tokens, valid), (inputs, _, mask) = trial.case, _given(trial), _shifted(trial)
    require(len(steps := np.flatnonzero(mask.any(axis=0))), "no pair was scored")
    step = steps[len(steps) // 2]
    later = valid & (np.arange(valid.shape[1]) > step)
    tokens = np.where(later, other_ids(tokens, case["pad_value"]), tokens)
    if case["batch"] is None:
        after = trial.but(tokens=tokens[0])
    else:
        rows = [tokens[:, row, real] for row, real in enumerate(valid)]
        after = trial.but(batch=[_like_the_first_row(trial, row) for row in rows])
    message = f"input {{step}} moves from {{want}} to {{got}} when tokens after {step} change"
    new_inputs, _, new_mask = _shifted(after)
    if new_mask.shape != mask.shape:
        raise Violation(f"its width changes when tokens after {step} change")
    judged = mask & new_mask & (np.arange(mask.shape[1]) <= step)
    expect_equal(new_inputs, inputs, message, where=judged)


@law("shift.next-token", *_SHIFTS)
def target_is_next_token(trial: Trial) -> None:
    """Each scored target is the token after its input.

    Shifted twice or never, a model learns another task, and its loss still falls.
    """
    (tokens, valid), (inputs, targets, mask) = _given(trial), _shifted(trial)
    judged = mask & scored_pairs(valid)
    require(judged.any(), "no pair was scored")
    message = "target {step} is {got}, but the next token is {want}"
    expect_equal(targets[0], tokens[0, :, 1:], message, where=judged)
    message = "input {step} is {got}, but token {step} is {want}"
    expect_equal(inputs[0], tokens[0, :, :-1], message, where=judged)


@law("shift.both-ends", *_SHIFTS)
def both_ends_are_real(trial: Trial) -> None:
    """A pair is scored only if both its ends are real and in one document.

    Otherwise a model learns to predict pads, or one document's start from another's end.
    """
    (_, valid), (*_, mask) = _given(trial), _shifted(trial)
    allowed = scored_pairs(valid, trial.case["segment_ids"])
    require(not allowed.all(), "no case is padded or packed")
    message = "pair {step} of row {row} is scored, but has a pad or a document edge in it"
    expect_equal(mask, allowed, message, where=~allowed)


@law("shift.count", *_SHIFTS)
def loses_no_target(trial: Trial) -> None:
    """A document of n tokens gives n - 1 targets.

    Guessing pads from a value silently drops each real token of that value: id 0, or EOS.
    """
    (_, valid), (*_, mask) = _given(trial), _shifted(trial)
    expected = scored_pairs(valid, trial.case["segment_ids"]).sum(axis=1)
    message = "row {row} has {got} targets, and should have {want}"
    expect_equal(mask.sum(axis=1), expected, message, axes=("row",))


@law("shift.aligned", "collate")
def streams_stay_aligned(trial: Trial) -> None:
    """Every stream is shifted as the first is.

    A response that slips by one step is the answer to the next question.
    """
    (streams, valid), (inputs, targets, mask) = _given(trial), _shifted(trial)
    judged = mask & scored_pairs(valid)
    require(len(streams) > 1 and judged.any(), "no pair of two streams was scored")
    for stream, tokens in enumerate(streams[1:], 1):
        message = f"{{step}} of stream {stream} is {{got}}, and should be {{want}}"
        expect_equal(inputs[stream], tokens[:, :-1], "input " + message, where=judged)
        expect_equal(targets[stream], tokens[:, 1:], "target " + message, where=judged)


@law("shift.zero-elsewhere", *_SHIFTS, rank=Rank.DETAIL)
def unscored_is_zero(trial: Trial) -> None:
    """Inputs and targets are 0 wherever no pair is scored.

    A pad of -1 that reaches an embedding crashes it, or reads its last row.
    """
    inputs, targets, mask = _shifted(trial)
    require(not mask.all(), "every pair was scored")
    expect_equal(inputs, 0, "unscored input {step} is {got}", where=~mask)
    expect_equal(targets, 0, "unscored target {step} is {got}", where=~mask)


@law("shift.padding", *_SHIFTS, rank=Rank.RELATION)
def padding_changes_nothing(trial: Trial) -> None:
    """The value, count and side of the pads change no scored pair.

    A row must train the same, whichever rows share its batch.
    """
    other = _beside_a_longer_row(trial) if trial.case["batch"] else _padded_anew(trial)
    (*before, mask), (*after, new_mask) = _shifted(trial), _shifted(other)
    for row, scored in enumerate(mask):
        old = np.array([part[:, row, scored] for part in before])
        new = np.array([part[:, row, new_mask[row]] for part in after])
        if old.shape != new.shape:
            counts = f"{new.shape[-1]} pairs in place of {old.shape[-1]}"
            raise Violation(f"with other padding, row {row} scores {counts}")
        expect_equal(new, old, f"with other padding, row {row} scores {{got}} for {{want}}")


def _beside_a_longer_row(trial: Trial) -> Trial:
    batch = trial.case["batch"]
    longer = _like_the_first_row(trial, np.ones((len(batch[0]), trial.size + 2)))
    return trial.but(batch=[*batch, longer])


def _like_the_first_row(trial: Trial, streams: Array) -> tuple[Array, ...]:
    pairs = zip(streams, trial.case["batch"][0], strict=True)
    return tuple(stream.astype(first.dtype) for stream, first in pairs)


def _padded_anew(trial: Trial) -> Trial:
    case, options = trial.case, trial.options
    pad = case["pad_value"]
    require(options.pad_side != "none" and pad is not None, "no case is padded")
    if case.passes("pad_value") and options.pad_value is None:
        pad = -2 if pad == -1 else -1
    counts = ((0, 0), (2 * options.allows_pads("left"), 1 * options.allows_pads("right")))
    valid = np.pad(case["valid"], counts)
    inputs = {"valid": valid, "tokens": np.where(valid, np.pad(case["tokens"], counts), pad)}
    if case["segment_ids"] is not None:
        inputs["segment_ids"] = np.pad(case["segment_ids"], counts, "edge")
    return trial.but(pad_value=pad, **inputs)


@law("windows.every-pair-once", "windows")
def scores_every_pair_once(trial: Trial) -> None:
    """The pieces hold each pair of neighbours exactly once, and no other pair.

    Pieces that do not overlap lose the pair at each cut. Overlapping by two counts a pair twice.
    """
    expected = Counter(pairwise(trial.case["tokens"].tolist()))
    received = Counter(pair for piece in trial.results for pair in pairwise(piece.tolist()))
    for pair in (expected - received) + (received - expected):
        times = f"{received[pair]} times in the pieces, and {expected[pair]} in the tokens"
        raise Violation(f"the pair ({spell(pair[0])}, {spell(pair[1])}) is {times}")


@law("windows.width", "windows")
def pieces_fit(trial: Trial) -> None:
    """No piece is longer than `width`.

    The model has no position for the extra token.
    """
    longest = max(map(len, trial.results), default=0)
    if longest > trial.case["width"]:
        raise Violation(f"a piece has {longest} tokens")
