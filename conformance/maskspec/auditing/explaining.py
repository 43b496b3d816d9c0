"""From a finding to the smallest one, and to the words and pictures that show it."""

from contextlib import suppress
from dataclasses import replace
from operator import itemgetter

import numpy as np

from maskspec.auditing.judging import Doubt, Finding, Judge, gap_between, rounding_floor
from maskspec.auditing.locating import crossing
from maskspec.auditing.model import Refusal
from maskspec.auditing.plan import SHORT, Setting
from maskspec.auditing.running import Audit
from maskspec.reporting.pictures import cropped, listed
from maskspec.reporting.report import Counterexample, Picture
from maskspec_spec.floats import Array
from maskspec_spec.law import Law, NoEvidence
from maskspec_spec.laws.models import SCOPES
from maskspec_spec.models import Batch, Experiment, Kind

Cell = tuple[str, int, int]
"""A stream, a row and a step."""

_MAP_STEPS = 8


def explain(audit: Audit, law: Law, name: str, in_full: bool) -> Counterexample:
    """`in_full` adds the map and the crossing, which take further calls."""
    setting, audit.model.seed, original = audit.findings[law.id]
    audit.model.sandbox.enter(setting)
    judge = Judge(audit.model)
    finding = _smallest(audit, judge, law, original)
    experiment, gap = finding.experiment, finding.gap
    first, cells = experiment.first, _changed(experiment)
    inputs = {}
    for stream, values in first.values.items():
        inputs[stream] = listed(values)
        if any(cell[0] == stream for cell in cells):
            inputs[f"{stream}'"] = listed(experiment.second.values[stream])
    if not first.valid.all():
        inputs["valid"] = listed(first.valid)
    if first.segment_ids.any():
        inputs["documents"] = listed(first.segment_ids)
    moved = np.nan_to_num(np.abs(finding.first.astype(float) - finding.second), nan=np.inf).argmax()
    pair = f"{finding.first[moved]:.12g} then {finding.second[moved]:.12g}"
    details = {"outputs": f"{pair}, at row {gap.row}, step {gap.step}, feature {moved}"}
    details["under"] = _conditions(audit, setting, first)
    pictures = []
    if in_full and cells and not finding.message:
        single = _one_cell(judge, original)
        details |= crossing(audit.model, single, _changed(single.experiment)[0])
        with suppress(Refusal, NoEvidence):
            pictures = _map(audit, judge, single) if cells[0][1] == gap.row else []
    rows = len(first.valid)
    call = (
        f"{name} on {rows} row{'s' * (rows > 1)} of {first.length} step{'s' * (first.length > 1)}"
    )
    message = finding.message or _message(audit, law, finding, cells)
    return Counterexample(message, call, inputs, pictures, details, first.length)


def _conditions(audit: Audit, setting: Setting, batch: Batch) -> str:
    words = str(setting) if audit.model.arrays == "torch" else f"{audit.model.arrays} arrays"
    return words + f", without {' and '.join(sorted(batch.omitted))}" * bool(batch.omitted)


def _message(audit: Audit, law: Law, finding: Finding, cells: list[Cell]) -> str:
    gap, first = finding.gap, finding.experiment.first
    victim = f"the prediction for step {gap.step}" + f" of row {gap.row}" * (len(first.valid) > 1)
    if not cells:
        return f"{victim} changes when {finding.experiment.change}"
    stream, row, step = min(cells, key=lambda cell: cell[2])
    never = audit.model.streams[stream].see == "never"
    what = "which it may never read" if never else SCOPES[law.id].culprit
    what += f" (row {row})" * (row != gap.row)
    others = f", or one of {len(cells) - 1} other changed cells" * (len(cells) > 1)
    return f"{victim} depends on {stream}[{step}], {what}{others}"


def _changed(experiment: Experiment) -> list[Cell]:
    """The cells that an edit changes, the latest first."""
    if experiment.change:
        return []
    cells = []
    for name, old in experiment.first.values.items():
        differs = (old != experiment.second.values[name]).reshape(*old.shape[:2], -1).any(axis=2)
        cells += [(name, int(row), int(step)) for row, step in np.argwhere(differs)]
    return sorted(cells, key=lambda cell: -cell[2])


def _failing(judge: Judge, experiment: Experiment) -> Finding | None:
    with suppress(Refusal, Doubt, NoEvidence):
        return judge.judge(experiment)
    return None


def _smallest(audit: Audit, judge: Judge, law: Law, found: Finding) -> Finding:
    """The shortest length that shows it, then one changed cell, then the fewest rows."""
    found = _one_cell(judge, _at_a_shorter_length(audit, judge, law, found) or found)
    experiment = found.experiment
    cells = _changed(experiment)
    if not cells:
        return found
    rows = sorted({found.gap.row, *(cell[1] for cell in cells)})
    length = max(found.gap.step, *(cell[2] for cell in cells)) + 1
    for kept in ((slice(None), slice(length)), (rows, slice(None))) if not audit.pinned else ():
        first, second = (b.mapped(itemgetter(kept)) for b in (experiment.first, experiment.second))
        found = _failing(judge, Experiment(first, second, experiment.judged[kept])) or found
        experiment = found.experiment
    return found


def _at_a_shorter_length(audit: Audit, judge: Judge, law: Law, found: Finding) -> Finding | None:
    first = found.experiment.first
    if audit.pinned or first.length > SHORT:
        return None  # A longer one has shown that the short lengths hold.
    for length in range(audit.shape.lag + 1, first.length):
        for scene in audit.scenes(length, rows=len(first.valid)).values():
            if _layout(scene.batch) == _layout(first):
                experiments = law.judge(replace(scene, cuts=range(length)))
                if shorter := next(filter(None, (_failing(judge, e) for e in experiments)), None):
                    return shorter
    return None


def _layout(batch: Batch) -> tuple[object, ...]:
    return batch.omitted, batch.valid.all(), batch.segment_ids.any()


def _one_cell(judge: Judge, found: Finding) -> Finding:
    """Halve an edit. If neither half does it alone, the first is applied to both inputs."""
    while len(cells := _changed(found.experiment)) > 1 and not found.message:
        experiment = found.experiment
        values = {name: stream.copy() for name, stream in experiment.first.values.items()}
        for name, row, step in cells[: len(cells) // 2]:
            values[name][row, step] = experiment.second.values[name][row, step]
        halfway = replace(experiment.first, values=values)
        for half in (replace(experiment, first=halfway), replace(experiment, second=halfway)):
            if smaller := _failing(judge, half):
                break
        if not smaller:
            break
        found = smaller
    return found


def _map(audit: Audit, judge: Judge, finding: Finding) -> list[Picture]:
    """Which outputs move with which steps of the guilty stream, near the leak."""
    batch, row = finding.experiment.first, finding.gap.row
    stream, _, step = _changed(finding.experiment)[0]
    scene = replace(audit.scenes(batch.length)[Kind.PLAIN], batch=batch)
    first = judge.baseline(batch)
    outputs, inputs = (_around(at, batch.length) for at in (finding.gap.step, step))
    outputs = outputs[outputs >= first.first_step]
    moves = np.zeros((len(outputs), len(inputs)), bool)
    for column, source in enumerate(inputs):
        edit = scene.edit((batch.steps == source) & (batch.rows == row), [stream], batch.valid)
        second = audit.model.run(edit.second)
        for place, output in enumerate(outputs):
            one = replace(edit, judged=(batch.steps == output) & (batch.rows == row))
            moves[place, column] = gap_between(first, second, one).size > rounding_floor(
                first.dtype, one
            )
    moves |= (outputs == finding.gap.step)[:, None] & (inputs == step)

    see, segment = audit.model.streams[stream].see, batch.segment_ids[row]
    reach = {"upto": 0, "before": -1, "all": batch.length, "never": -batch.length}[see]
    allowed = (inputs <= outputs[:, None] + reach) & batch.valid[row, inputs]
    allowed &= segment[inputs] == segment[outputs, None]
    allowed |= ~scene.real[row, outputs, None]
    caption = f"outputs {outputs[0]}-{outputs[-1]} down, {stream}[{inputs[0]}-{inputs[-1]}] across"
    caption += f", in a run of {batch.length} steps"
    return [
        replace(cropped(title, cells, moves & ~allowed, _MAP_STEPS, ".#"), caption=caption)
        for title, cells in (("may depend", allowed), ("depends", moves))
    ]


def _around(step: int, length: int) -> Array:
    start = max(0, min(step - _MAP_STEPS // 2, length - _MAP_STEPS))
    return np.arange(start, min(start + _MAP_STEPS, length))
