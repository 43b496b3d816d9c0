"""The calls that one case's experiments make."""

from dataclasses import dataclass, field, replace

from maskspec.leakage.comparison import gap_between
from maskspec.leakage.outputs import Output
from maskspec.leakage.subject import Subject
from maskspec.runtime.variants import Variant
from maskspec_spec.batch import Batch
from maskspec_spec.models import Experiment

_KEPT = 2
"""How many first calls are remembered. An output can be as large as the weights."""


@dataclass(frozen=True)
class Calls:
    """Every call starts from one random state, and from the modules as they were made ready."""

    subject: Subject
    seed: int
    _first: dict[tuple[Batch, Variant], Output] = field(default_factory=dict)

    def run(self, batch: Batch, variant: Variant) -> Output:
        return self.subject.call(batch, variant, self.seed)

    def first(self, batch: Batch, variant: Variant) -> Output:
        """An experiment's first call, which many experiments share."""
        if (batch, variant) not in self._first:
            if len(self._first) == _KEPT:
                del self._first[next(iter(self._first))]
            self._first[batch, variant] = self.run(batch, variant)
        return self._first[batch, variant]

    def second(self, experiment: Experiment, variant: Variant) -> Output:
        for number, batch in enumerate(experiment.after):
            self.subject.call(batch, variant, self.seed, fresh=not number)
        pieces, fresh = experiment if experiment.splits else None, not experiment.after
        return self.subject.call(experiment.second, variant, self.seed, pieces=pieces, fresh=fresh)

    def difference(self, one: Output, other: Output, experiment: Experiment) -> float:
        """The gap between two calls on batches of one shape, at an experiment's judged outputs."""
        in_place = replace(experiment, moved=None, reversed_rows=False, change="")
        return gap_between(self.subject, one, other, in_place).size
