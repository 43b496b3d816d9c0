"""What each stream is measured to move: whether it is read at all, and how far back and ahead."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from maskspec.auditing.plan import Run
from maskspec.leakage.calls import Calls
from maskspec.leakage.comparison import gap_between, least_effect, moved_outputs
from maskspec.leakage.subject import Model
from maskspec.reporting.report import Reach
from maskspec.runtime.variants import COMPILED, JITTERED, NO_DROPOUT, Conditions
from maskspec_spec.law import NoEvidence, Violation
from maskspec_spec.models import ModelCase
from maskspec_spec.streams import TIME


def idle_streams(model: Model, runs: Sequence[Run], read: Sequence[str] = ()) -> list[str]:
    """The streams that move no output, and so could show no leak. `read` ones are not tried."""
    streams = model.interface.streams
    readable = [name for name, stream in streams.items() if stream.see != "never"]
    idle = [name for name in readable if name != model.interface.clock and name not in read]
    tried = {(conditions, case.batch.length): case for case, conditions, _ in reversed(runs)}
    for (conditions, _), case in reversed(tried.items()):
        if len(conditions) <= 3 and COMPILED not in conditions:
            idle = [name for name in idle if not _moves_an_output(model, case, conditions, name)]
    return idle if readable else list(streams)


def _moves_an_output(model: Model, case: ModelCase, conditions: Conditions, name: str) -> bool:
    edit = case.edit({name: case.cells(True, True)[name]}, case.real, "")
    with suppress(Violation, NoEvidence):
        first, second = (model.run(batch, conditions, 0) for batch in (edit.first, edit.second))
        gap = gap_between(model, first, second, edit)
        return gap.size > least_effect(first.dtypes.get(gap.path, ""))
    return False


def reaches_back(calls: Calls, run: Run) -> dict[str, Reach] | None:
    """Change only the first step of one row. None unless that moves the first and last outputs.

    Where a proof limits how far ahead an output reads, no other edit could then add anything.
    """
    case, conditions, _ = run
    interface, found = case.interface, {}
    if any(stream.see not in ("upto", "before") for stream in interface.streams.values()):
        return None
    batch = case.batch if len(case.batch.valid) == 1 else case.batch.with_rows(slice(1))
    try:
        first = calls.first(batch, conditions)
        for name, stream in interface.streams.items():
            second = calls.run(case.redraw(batch, {name: batch.steps == 0}), conditions)
            moved = case.output_steps[moved_outputs(first, second).any(axis=0)].tolist()
            may_move = case.output_steps[case.output_steps >= (stream.see == "before")].tolist()
            if first.torch_draws or not moved or moved != may_move:
                return None
            found[name] = Reach(batch.length, True, back=moved[-1], ahead=-moved[0])
    except Violation:
        return None
    return found


def reaches(model: Model, run: Run, one_row: bool) -> dict[str, Reach]:
    """Change a row's first, middle and last steps in turn, and see which outputs move."""
    case, conditions, _ = run
    if one_row:
        alone = replace(case, batch=case.batch.with_rows(slice(1)))
        found = reaches(model, (alone, conditions, run[2]), one_row=False)
        if any(reach.is_read for reach in found.values()):  # Some models refuse one row.
            return found
    conditions, batch, found = (*conditions, JITTERED), case.batch, {}
    stride = case.stride
    middle = batch.length // 2 // stride * stride
    usual = {0, middle, min(middle + stride, batch.length) - 1, batch.length - 1}
    for name, stream in model.interface.streams.items():
        found[name] = Reach(batch.length, False)
        if stream.axis != TIME or model.interface.pooled or name in model.interface.ungiven:
            if stream.see == "never":
                found[name] = Reach(batch.length, _moves_an_output(model, case, conditions, name))
            continue
        # Under a rule, also the step that lies furthest ahead of an output that may read it.
        first_readers = case.output_steps[
            case.sight().first[name][0].clip(0, len(case.columns) - 1)
        ]
        furthest = int((np.arange(batch.length) - first_readers).argmax())
        sources = sorted({*usual, furthest} if stream.has_rule else usual)
        with suppress(Violation):
            first = model.run(batch, conditions, case.seed)
            if first.torch_draws:
                conditions = (*conditions, NO_DROPOUT)
                first = model.run(batch, conditions, case.seed)
            distances: list[int] = []
            for source in sources:
                second = model.run(
                    case.redraw(batch, {name: batch.steps == source}), conditions, case.seed
                )
                distances += (
                    source - case.output_steps[moved_outputs(first, second).any(axis=0)]
                ).tolist()
            if distances:
                found[name] = replace(
                    found[name], is_read=True, back=-min(distances), ahead=max(distances)
                )
    return found
