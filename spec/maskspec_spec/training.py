"""What the laws of a training step speak of: micro-batches, and the updates that they add up to."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from maskspec_spec.floats import Array, Bools
from maskspec_spec.law import Violation


@dataclass(frozen=True, eq=False)
class Scoring:
    """What one backward pass trained on. Each array has a cell for each prediction: (B, width)."""

    scored: Bools
    is_finite: bool = True
    targets: Array | None = None
    """None if the loss is not one of class or binary targets."""
    weights: Array | None = None
    certainty: Array | None = None
    """How well each weight could be read. A model that is sure of a target has little gradient."""
    error: float = 0.0
    """The typical relative misfit of the reading."""
    is_binary: bool = False


@dataclass(frozen=True, eq=False)
class Tokens:
    """The input that holds a micro-batch's targets, with what is known of its layout: (B, T)."""

    name: str
    values: Array
    offset: int
    """Prediction t is scored against step t + offset."""
    valid: Bools | None = None
    segment_ids: Array | None = None
    eos: Collection[int] = ()
    ahead: int = 1
    """How many steps a pair's target lies after its input."""


@dataclass(frozen=True, eq=False)
class MicroBatch:
    name: str
    scoring: Scoring
    tokens: Tokens | None = None
    is_given_labels: bool = False
    """Whether the model's own `labels` argument holds any that are not ignored."""

    def scored_steps(self) -> Bools:
        """The (B, T) steps of `tokens` that are a scored target."""
        assert self.tokens is not None
        found: Bools = np.zeros(self.tokens.values.shape, bool)
        rows, columns = np.nonzero(self.scoring.scored)
        steps = columns + self.tokens.offset
        inside = (steps >= 0) & (steps < found.shape[1])
        found[rows[inside], steps[inside]] = True
        return found


Update = Sequence[MicroBatch]
"""The micro-batches of one optimizer step, on every rank."""


class StepViolation(Violation):
    """A training law is broken in a micro-batch, at some steps of one row if that can be said."""

    def __init__(
        self, message: str, mend: str, batch: MicroBatch, row: int = 0, steps: Sequence[int] = ()
    ) -> None:
        super().__init__(message)
        self.mend, self.batch, self.row, self.steps = mend, batch, row, steps
