"""Laws of a training step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import log

import numpy as np

from maskspec_spec import tolerance
from maskspec_spec.dependency import Dependency
from maskspec_spec.floats import Bools
from maskspec_spec.law import Rank, Unsure, model_law, require, training_law
from maskspec_spec.laws.models import ignores_later_steps, uses_the_newest_step
from maskspec_spec.models import Experiment, ModelCase
from maskspec_spec.training import MicroBatch, Scoring, StepViolation, Tokens, Update

NOT_IN_AN_INPUT = "no input that the model reads holds the targets"


def _before_the_target(case: ModelCase) -> Dependency:
    require(any(stream.is_bound for stream in case.interface.streams.values()), NOT_IN_AN_INPUT)
    return case.sight()


@model_law(
    "train.target",
    scope=("train",),
    needs="targets",
    dependency=_before_the_target,
    by_cuts=True,
    rank=Rank.FIRST,
    mend="shift the targets one step ahead of the inputs, once, and check the causal mask",
)
def ignores_its_target(case: ModelCase) -> Iterator[Experiment]:
    """No scored prediction depends on the input that holds its target, or on a later one.

    Without the shift, or without the causal mask, the loss falls and the model is useless.
    """
    for experiment in ignores_later_steps(case):
        yield replace(experiment, culprit="its target or a later step")


@model_law(
    "train.next",
    scope=("train",),
    needs="targets",
    by_cuts=True,
    needs_one_case=True,
    rank=Rank.FIRST,
    mend=(
        "the targets are shifted twice: many models shift `labels` themselves, "
        "so pass them unshifted (or declare ahead=2)"
    ),
)
def uses_the_input_before(case: ModelCase) -> Iterator[Experiment]:
    """A prediction uses the input just before its target.

    When the collator and the model both shift, it learns to skip a token, and its loss still falls.
    """
    _before_the_target(case)
    allowed = case.sight()
    for cut in case.cuts:
        newest, of_the_column_before = allowed.newest(cut), allowed.newest(cut - 1)
        # If they are the same, the input before this target lies past the row's end.
        if not all(np.array_equal(newest[name], of_the_column_before[name]) for name in newest):
            yield from uses_the_newest_step(replace(case, cuts=[cut]))


def _with_tokens(updates: Sequence[Update]) -> list[tuple[MicroBatch, Tokens]]:
    found = [(batch, batch.tokens) for update in updates for batch in update if batch.tokens]
    require(found, NOT_IN_AN_INPUT)
    return found


def _expect_none(wrong: Bools, batch: MicroBatch, back: int, what: str, mend: str) -> None:
    for row, step in np.argwhere(wrong)[:1].tolist():
        message = f"in row {row}, step {step} {what} ({wrong.sum()} like it in this micro-batch)"
        raise StepViolation(message, mend, batch, row, [max(step - back, 0), step])


@training_law("train.pairs", needs="targets", rank=Rank.FIRST)
def both_ends_are_real(updates: Sequence[Update]) -> None:
    """Both ends of each scored pair are real, neighbours, and in one document.

    Otherwise it learns to predict pads, a row's start from its end, or one document from another.
    """
    batches = _with_tokens(updates)
    for batch, tokens in batches:
        scored, back = batch.scored_steps(), tokens.ahead
        scored_pairs = scored & (np.arange(scored.shape[1]) >= back)
        if tokens.valid is not None:
            mend = "set the label to the ignored value wherever the attention mask is 0"
            _expect_none(scored & ~tokens.valid, batch, back, "is a pad, and is scored", mend)
            after_pad = scored_pairs & ~np.roll(tokens.valid, back, axis=1)
            mend = "ignore the label of each row's first real token, or pad on the right"
            _expect_none(after_pad, batch, back, "is predicted from a pad", mend)
        if tokens.segment_ids is not None:
            crossing = scored_pairs & (
                tokens.segment_ids != np.roll(tokens.segment_ids, back, axis=1)
            )
            mend = "ignore the label of each document's first token"
            _expect_none(crossing, batch, back, "is predicted from the document before", mend)
    _expect_no_wrap(batches)
    _expect_rows_apart(batches)
    for batch, tokens in batches:
        if tokens.valid is None and not batch.scoring.is_binary:
            _expect_no_unknown_pads(batch, tokens)


def _expect_no_wrap(batches: Sequence[tuple[MicroBatch, Tokens]]) -> None:
    """A last target is often in no input. It must not keep equalling step 0, as after `roll`."""
    surprise, example = 0.0, None
    for batch, tokens in batches:
        values, targets, column = (
            tokens.values,
            batch.scoring.targets,
            tokens.values.shape[1] - tokens.offset,
        )
        if targets is None or not 0 <= column < targets.shape[1]:
            continue
        for row in np.flatnonzero(batch.scoring.scored[:, column]).tolist():
            target = targets[row, column]
            if target != values[row, 0]:
                return
            # Text that repeats, or that starts and ends with EOS, does so without a roll.
            follows = ((values[:, :-1] == values[row, -1]) & (values[:, 1:] == target)).any()
            if batch.scoring.is_binary or not (follows or target in tokens.eos):
                surprise -= log(np.mean(values == target))
                example = example or (batch, row, values.shape[1] - 1)
    if example and surprise > -log(tolerance.CHANCE_OF_A_WRAP):
        batch, row, last = example
        message = f"in row {row} and all others, the last step is scored against step 0"
        mend = "the labels were rolled: slice them instead, or ignore the last one"
        raise StepViolation(message, mend, batch, row, [0, last])


def _expect_rows_apart(batches: Sequence[tuple[MicroBatch, Tokens]]) -> None:
    """A shift after flattening scores every row's end but the last against the next's start."""
    for batch, tokens in batches:
        scored, targets, values = batch.scoring.scored, batch.scoring.targets, tokens.values
        column = values.shape[1] - tokens.offset
        if targets is None or not 0 <= column < targets.shape[1] or scored[-1, column]:
            return
        rows = np.flatnonzero(scored[:-1, column])
        if not len(rows) or (targets[rows, column] != values[rows + 1, 0]).any():
            return
    batch, tokens = batches[0]
    for row in np.flatnonzero(batch.scoring.scored[:, tokens.values.shape[1] - tokens.offset]):
        if tokens.valid is not None and not tokens.valid[row, -1]:
            message = f"in row {row}, a pad is scored against the next row's first token"
            last = tokens.values.shape[1] - 1
            raise StepViolation(message, "shift before flattening", batch, int(row), [last])
    if not batch.scoring.is_binary:
        raise Unsure(
            "each row's end is scored against the next row's start, which is right only if the "
            "rows continue one another: shift before flattening"
        )


def _expect_no_unknown_pads(batch: MicroBatch, tokens: Tokens) -> None:
    values, scored = tokens.values, batch.scored_steps()
    last = values[:, -1:]
    runs = np.logical_and.accumulate(values[:, ::-1] == last, axis=1)[:, ::-1]
    for row in np.flatnonzero((runs & scored).sum(axis=1) >= tolerance.PADLIKE_RUN):
        if not (values[~runs] == last[row]).any():
            raise Unsure(
                f"row {row} of {batch.name} ends in a scored run of {last[row, 0]}, "
                "and nothing says whether that is the pad: declare pad_value"
            )


def _has_a_negative_row(batch: MicroBatch) -> bool:
    weights, certainty = batch.scoring.weights, batch.scoring.certainty
    return weights is not None and bool(((weights * certainty).sum(axis=1) < 0).any())


@training_law("train.scored", rank=Rank.FIRST)
def something_is_scored(updates: Sequence[Update]) -> None:
    """Every micro-batch scores something, and the gradient is finite.

    A prompt mask or a cut that leaves no target wastes the step, and its mean loss is NaN.
    """
    batches = [batch for update in updates for batch in update]
    # Where rewards weigh the targets, equal ones rightly leave a micro-batch no gradient.
    has_rewards = any(map(_has_a_negative_row, batches))
    for batch in batches:
        may_be_zero = batch.scoring.is_finite and (has_rewards or batch.is_given_labels)
        if not (batch.scoring.scored.any() or may_be_zero):
            mend = "every label is ignored: check the prompt mask, and that a cut keeps the answer"
            raise StepViolation("no prediction is scored", mend, batch)
        if not batch.scoring.is_finite:
            mend = "look for a row without a visible key, a mean of nothing, or an overflow"
            raise StepViolation("the loss or the gradient is not finite", mend, batch)
    if not any(batch.scoring.scored.any() for batch in batches):
        raise Unsure("it has labels but no gradient, as when all rewards are equal: raise steps")


def _common_weight(scoring: Scoring, error: float) -> float | None:
    """A target's mean weight. None if rows have their own, as in DPO or a mean for each row."""
    if scoring.weights is None or scoring.certainty is None or not scoring.scored.any():
        return None
    certainty = scoring.certainty * scoring.scored
    sums, totals = (scoring.weights * certainty).sum(axis=1), certainty.sum(axis=1)
    weight, of_rows = sums.sum() / totals.sum(), sums[totals > 0] / totals[totals > 0]
    if np.allclose(of_rows, weight, rtol=error, atol=0):
        return float(weight)
    # Weights that differ within rows too are those of classes or tokens, and have a mean.
    rows, _ = np.nonzero(scoring.scored)
    each, of_its_row = scoring.weights[scoring.scored], (sums / totals.clip(1e-300))[rows]
    varies_in_rows = np.median(np.abs(each / of_its_row - 1)) > 10 * error
    return float(each.mean()) if varies_in_rows and of_rows.min() > 0 else None


@training_law("train.weights")
def weights_ignore_the_split(updates: Sequence[Update]) -> None:
    """A target's weight does not depend on how many others its micro-batch, or its rank, holds.

    A mean of micro-batch means is not the mean of the batch: short micro-batches count for more.
    """
    judged = False
    for update in (update for update in updates if len(update) > 1):
        error = tolerance.weight_error(max(batch.scoring.error for batch in update))
        counts = np.array([batch.scoring.scored.sum() for batch in update])
        if any(batch.scoring.weights is None for batch in update) or not counts.all():
            continue
        weights = np.array([_common_weight(batch.scoring, error) for batch in update], float)
        few, many = int(counts.argmin()), int(counts.argmax())
        if np.isnan(weights).any() or counts[many] <= counts[few] * (1 + 2 * error):
            continue
        judged, totals = True, weights * counts
        if np.allclose(totals, totals[0], error, 0):
            raise StepViolation(
                f"each of its {counts[few]} targets weighs {weights[few] / weights[many]:.3g} "
                f"times as much as each of the {counts[many]} in {update[many].name}",
                "sum each micro-batch's loss, and divide by the whole update's count of targets",
                update[few],
            )
    require(
        judged, "no update had backward passes with equal weights and unequal counts of targets"
    )


@training_law("train.end", needs="targets")
def the_end_is_scored(updates: Sequence[Update]) -> None:
    """An end-of-sequence token that follows a scored token is scored too.

    When pads are told by their id and that id is EOS, the model never learns to stop.
    """
    judged = False
    for batch, tokens in _with_tokens(updates):
        require(tokens.eos, "the end-of-sequence id is not known: pass tokenizer")
        scored, is_end = batch.scored_steps(), np.isin(tokens.values, list(tokens.eos))
        due = is_end & np.pad((scored & ~is_end)[:, :-1], ((0, 0), (1, 0)))
        due &= np.arange(due.shape[1]) < batch.scoring.scored.shape[1] + tokens.offset
        if tokens.valid is not None:
            due &= tokens.valid
        if tokens.segment_ids is not None:
            due &= tokens.segment_ids == np.roll(tokens.segment_ids, 1, axis=1)
        mend = "ignore pads by the attention mask and not by their id, or give them their own id"
        _expect_none(due & ~scored, batch, 1, "ends the sequence, and is not scored", mend)
        judged = judged or bool(due.any())
    require(judged, "no end-of-sequence token follows a scored token")
