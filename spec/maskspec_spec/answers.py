"""The oracle's results for a trial, with the cells that count and the error allowed."""

from dataclasses import dataclass

import numpy as np

from maskspec_spec.floats import Array, Bools
from maskspec_spec.oracle.masks import visible_in
from maskspec_spec.sight import expected_sight, mask_values
from maskspec_spec.trial import Trial, once


@dataclass(frozen=True)
class Answer:
    name: str
    values: Array
    judged: Bools | bool = True
    within: float | None = None


@once
def answers(trial: Trial) -> list[Answer]:
    case, options, contract = trial.case, trial.options, trial.contract
    if contract.shapes is None:
        return [Answer("piece", piece) for piece in trial.expected]
    first = trial.expected[0]
    match contract.name:
        case "causal_mask" | "attention_mask":
            # The fill belongs to the dtype that came back, which the subject may choose.
            shown, hidden = mask_values(trial, trial.outcome.dtypes[0])
            kind = np.float64 if trial.result.dtype.itemsize > 4 else np.float32
            values = np.where(visible_in(first, options.form), kind(shown), kind(hidden))
            judged = True if contract.name == "causal_mask" else expected_sight(trial).judged
            return [Answer("mask", values, judged)]
        case "attention":
            sight = expected_sight(trial)
            judged = sight.real_queries & ~(sight.empty_rows & (options.empty_rows == "any"))
            return [Answer("output", first, judged, trial.tolerance * np.abs(case["v"]).max())]
        case "loss":
            return [Answer("loss", first, True, trial.tolerance * (float(first) + 0.1))]
        case "position_ids":
            return [Answer("positions", first, case["valid"])]
        case "labels":
            return [Answer("labels", first, (np.arange(first.shape[1]) > 0) | options.shifted)]
    return list(map(Answer, contract.shapes(case), trial.expected))
