"""Laws of per-token log-probabilities, as DPO, GRPO and PPO use them."""

import numpy as np

from maskspec_spec.floats import Bools, epsilon
from maskspec_spec.law import Rank, expect_equal, law, require
from maskspec_spec.laws.loss import softmax_minus_target
from maskspec_spec.oracle.shifts import scored_pairs
from maskspec_spec.trial import Trial, once


@once
def _scored(trial: Trial) -> Bools:
    case = trial.case
    valid = np.ones(case["tokens"].shape, bool) if case["valid"] is None else case["valid"]
    return scored_pairs(valid, case["segment_ids"], case["loss_mask"])


@law("logprobs.next-token", "token_logprobs")
def scores_the_next_token(trial: Trial) -> None:
    """A scored column t is the log-probability of token t + 1 under the logits of step t.

    Under its own step's logits, a token is scored by a model that has already read it.
    """
    require(_scored(trial).any(), "no case has a pair to score")
    [answer] = trial.contract.answers(trial)
    message = "column {step} is {got}, but the next token has log-probability {want}"
    expect_equal(trial.result, answer.values, message, where=_scored(trial), within=answer.within)


@law("logprobs.zero-elsewhere", "token_logprobs")
def unscored_is_zero(trial: Trial) -> None:
    """A column is exactly 0 if its pair has a pad or a document edge, or its token is masked out.

    The columns are summed, so a pad's or a prompt's would count towards the reward of an answer.
    """
    require(not _scored(trial).all(), "every pair was scored")
    expect_equal(trial.result, 0, "unscored column {step} is {got}", where=~_scored(trial))


@law("logprobs.gradient", "token_logprobs", rank=Rank.DETAIL)
def gradient_is_target_minus_softmax(trial: Trial) -> None:
    """A scored step's gradient is its target minus softmax. Any other step's is exactly 0.

    A version that saves memory has a backward pass of its own, with its own copy of the shift.
    """
    case, scored = trial.case, np.pad(_scored(trial), ((0, 0), (0, 1)))
    require(scored.any(), "no case has a pair to score")
    # Weights differ, in sign too, as advantages do. A backward pass must follow them.
    weights = np.resize([-0.5, 1, 0.25], scored.shape)
    gradient = trial.outcome.gradients(weights[:, :-1])["logits"]
    logits = case["logits"].astype(np.float64)
    targets = np.roll(case["tokens"], -1, axis=1)
    expected = -softmax_minus_target(logits, targets) * (scored * weights)[..., None]
    error = trial.tolerance + epsilon(case.dtypes["logits"]) * np.abs(logits).max()
    message = "step {step} gets gradient {got}, not {want}"
    expect_equal(gradient, expected, message, within=scored[..., None] * error, axes=("step", "id"))
