"""From one traced call to the steps that might break each law. None left means a proof."""

from dataclasses import dataclass, field, replace

import numpy as np

from maskspec.arrays import to_numpy
from maskspec.auditing.judging import gap_between
from maskspec.auditing.model import Model, Refusal, Run
from maskspec.auditing.trace.shadows import FIRST_INPUT, Abstain
from maskspec.auditing.trace.tracer import Tracer, Watch
from maskspec_spec.floats import FLOATS, Array, epsilon
from maskspec_spec.models import Batch, Experiment, Scene, See

ASSUMED = (
    "a proof covers all token values and weights, at the shapes and modes run; it assumes finite "
    "values, scores below 1e12, other state as it is now, and kernels that do what torch documents"
)


@dataclass(frozen=True)
class Proof:
    length: int
    abstained: str = ""
    steps: dict[str, frozenset[int]] = field(default_factory=dict)
    """By law, the cuts at which a forbidden dependence may cross."""

    def proves(self, law_id: str) -> bool:
        return law_id in self.steps and not self.steps[law_id]

    def suspects(self, law_id: str) -> frozenset[int] | range:
        return self.steps.get(law_id, range(self.length))


@dataclass(frozen=True)
class Numbering:
    """Labels for a batch's cells. Each row has a band, so one interval tells rows and steps."""

    batch: Batch

    @property
    def band(self) -> int:
        return 2 * self.batch.length + 2

    @property
    def base(self) -> Array:
        return np.asarray(FIRST_INPUT + self.band * self.batch.rows)

    def _starts(self) -> Array:
        """The first step of each cell's document."""
        is_start = np.diff(self.batch.segment_ids, prepend=-1) != 0
        return np.asarray(np.maximum.accumulate(self.batch.steps * is_start, axis=1))

    def of_input(self, see: See) -> tuple[Array, Array]:
        """Earliest and latest labels. The latest says from which step on a cell may be read:
        2t from step t, and 2t + 1 from just after it. A pad is earlier than every real cell.
        """
        steps = self._starts() if see == "all" else self.batch.steps
        latest = self.band - 1 if see == "never" else 2 * steps + (see == "before")
        return self.base + (1 + steps) * self.batch.valid, self.base + latest

    def suspects(self, earliest: Array, latest: Array, real: Array) -> dict[str, frozenset[int]]:
        """The arrays are (B, T), for the outputs."""
        steps, starts, length = self.batch.steps, self._starts(), self.batch.length
        earliest, latest = earliest - self.base, latest - self.base
        everything = frozenset(range(length))

        def unless(holds: Array) -> frozenset[int]:
            return frozenset() if holds[real].all() else everything

        if unless((earliest >= 0) & (latest < self.band)):  # Other rows' steps cannot be told.
            return {}
        reach = np.maximum.accumulate(np.where(real, latest // 2, -1).max(axis=0))
        never = (latest == self.band - 1) & real
        ends = np.array([np.searchsorted(row, row, "right") for row in self.batch.segment_ids])
        return {
            "model.rows": frozenset(),
            "model.future": frozenset(np.flatnonzero(reach[:-1] > np.arange(length - 1)).tolist()),
            "model.target": frozenset(steps[real & (latest > 2 * steps) | never].tolist()),
            "model.padding": unless(earliest >= 1),
            "model.documents": unless((earliest >= 1 + starts) & (latest < 2 * ends)),
        }


def traced(model: Model, batch: Batch, watch: Watch | None = None) -> tuple[Array, Array, Array]:
    """One call's output, and the earliest and latest label of each of its steps."""
    if model.arrays != "torch":
        raise Abstain(f"only torch can be traced, and it takes {model.arrays} arrays")
    numbering, inputs = Numbering(batch), model.inputs(batch)
    tracer = Tracer(int(numbering.base.max()) + numbering.band, watch)
    for name, stream in model.streams.items():
        tracer.label(inputs[name], *numbering.of_input(stream.see))
    try:
        with model.calling():
            output = tracer.run(lambda: model.invoke(inputs), model.sandbox.modules)
    except Refusal as refusal:
        raise Abstain(f"under the trace it {refusal}") from refusal
    earliest, latest = tracer.interval(output)
    # A few features of each step are enough to tell that the same path was taken.
    return to_numpy(output.detach().reshape(*output.shape[:2], -1)[..., :256]), earliest, latest


def attempt_proof(model: Model, scene: Scene, plain: Run | None) -> Proof:
    """`plain` is the same call without the trace, to show that both take one path."""
    batch = scene.batch
    try:
        values, earliest, latest = traced(model, batch)
    except Abstain as reason:
        return Proof(batch.length, str(reason))
    if (drawn := model.drawn()).python or drawn.numpy:
        return Proof(batch.length, "it draws from Python's or NumPy's generator, and may branch")
    first_step = batch.length - values.shape[1]
    real = scene.real & (batch.steps >= first_step)
    if np.isnan(values[real[:, first_step:]]).any():
        return Proof(batch.length, "its output holds NaN")
    if plain is not None and not _same_output(values, plain, scene):
        return Proof(batch.length, "its traced call takes another path than its plain one")
    earliest, latest = (np.pad(labels, ((0, 0), (first_step, 0))) for labels in (earliest, latest))
    return Proof(batch.length, "", Numbering(batch).suspects(earliest, latest, real))


def _same_output(values: Array, plain: Run, scene: Scene) -> bool:
    """torch leaves its fused inference path under a trace, and that path may differ."""
    head = plain.values[..., :256]
    if values.shape != head.shape:
        return False
    runs = replace(plain, values=head), replace(plain, values=values)
    gap = gap_between(*runs, Experiment(scene.batch, scene.batch, scene.real))
    limit = min(2000 * epsilon(plain.dtype), 0.1) if plain.dtype in FLOATS else 0
    return not gap.nans and gap.size <= limit
