"""The calls that one case's experiments make."""

from dataclasses import dataclass, field, replace

from maskspec.leakage.comparison import gap_between
from maskspec.leakage.subject import Model, Output
from maskspec.runtime.variants import Conditions
from maskspec_spec.batch import Batch
from maskspec_spec.models import Experiment

_KEPT = 2
"""How many first calls are remembered. An output can be as large as the weights."""


@dataclass(frozen=True)
class Calls:
    """Every call starts from one random state, and from the modules as they were made ready."""

    model: Model
    seed: int
    _first: dict[tuple[Batch, Conditions], Output] = field(default_factory=dict)

    def run(self, batch: Batch, conditions: Conditions) -> Output:
        return self.model.run(batch, conditions, self.seed)

    def first(self, batch: Batch, conditions: Conditions) -> Output:
        """An experiment's first call, which many experiments share."""
        if (batch, conditions) not in self._first:
            if len(self._first) == _KEPT:
                del self._first[next(iter(self._first))]
            self._first[batch, conditions] = self.run(batch, conditions)
        return self._first[batch, conditions]

    def has_run(self, batch: Batch, conditions: Conditions) -> bool:
        return (batch, conditions) in self._first

    def second(self, experiment: Experiment, conditions: Conditions) -> Output:
        for number, batch in enumerate(experiment.after):
            self.model.run(batch, conditions, self.seed, fresh=not number)
        pieces, fresh = experiment if experiment.splits else None, not experiment.after
        return self.model.run(experiment.second, conditions, self.seed, pieces=pieces, fresh=fresh)

    def difference(self, one: Output, other: Output, experiment: Experiment) -> float:
        """The gap between two calls on batches of one shape, at an experiment's judged outputs."""
        in_place = replace(experiment, moved=None, reversed_rows=False, change="")
        return gap_between(self.model, one, other, in_place).size
