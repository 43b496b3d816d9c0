"""What each stream is measured to move: whether it is read at all, and how far back and ahead."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from maskspec.leakage.comparison import gap_between, least_effect, moved_outputs
from maskspec.leakage.subject import Subject
from maskspec.reporting.report import Reach
from maskspec.runtime.variants import Variant
from maskspec.runtime.weights import JITTERED
from maskspec_spec.law import NoEvidence, Violation
from maskspec_spec.models import ModelCase
from maskspec_spec.streams import TIME


def idle_streams(
    subject: Subject, cases: Sequence[tuple[ModelCase, Variant]], read: Sequence[str] = ()
) -> list[str]:
    """The streams that move no output, and so could show no leak. `read` ones are not tried."""
    streams = subject.interface.streams
    readable = [name for name, stream in streams.items() if stream.see != "never"]
    idle = [name for name in readable if name != subject.interface.clock and name not in read]
    tried = {(variant, case.batch.length): case for case, variant in reversed(cases)}
    for (variant, _), case in reversed(tried.items()):
        for each in (variant.with_weights(JITTERED), variant):
            idle = [name for name in idle if not _moves_an_output(subject, case, each, name)]
    return idle if readable else list(streams)


def _moves_an_output(subject: Subject, case: ModelCase, variant: Variant, name: str) -> bool:
    change = case.perturbation({name: case.cells(True, True)[name]}, case.real, "")
    with suppress(Violation, NoEvidence):
        first, second = (subject.call(batch, variant, 0) for batch in (change.first, change.second))
        gap = gap_between(subject, first, second, change)
        return gap.size > least_effect(first.dtypes.get(gap.path, ""))
    return False


def reaches(subject: Subject, case: ModelCase, variant: Variant) -> dict[str, Reach]:
    """Change a row's first and last steps in turn, or its middle, and see which outputs move."""
    case = replace(case, batch=case.batch.with_rows(slice(subject.fewest_rows)))
    variant, batch, found = variant.with_weights(JITTERED), case.batch, {}
    stride = case.stride
    middle = batch.length // 2 // stride * stride
    middles = {middle, min(middle + stride, batch.length) - 1}
    for name, stream in subject.interface.streams.items():
        found[name] = Reach(batch.length, False)
        if stream.axis != TIME or subject.interface.pooled or name in subject.interface.ungiven:
            if stream.see == "never":
                found[name] = Reach(batch.length, _moves_an_output(subject, case, variant, name))
            continue
        # Under a rule, also the step that lies furthest ahead of an output that may read it.
        first_readers = case.output_steps[
            case.sight().first[name][0].clip(0, len(case.columns) - 1)
        ]
        furthest = int((np.arange(batch.length) - first_readers).argmax())
        sources = [0, batch.length - 1, *({*middles, furthest} if stream.has_rule else ())]
        with suppress(Violation):
            first = subject.call(batch, variant, case.seed)
            if first.torch_draws:
                variant = replace(variant, dropout="off")
                first = subject.call(batch, variant, case.seed)
            distances: list[int] = []
            for source in sources:
                changed = case.redraw(batch, {name: batch.steps == source})
                moved = moved_outputs(first, subject.call(changed, variant, case.seed)).any(axis=0)
                distances += (source - case.output_steps[moved]).tolist()
                if not moved.any() and middle not in sources:
                    sources.append(middle)
            if distances:
                found[name] = replace(
                    found[name], is_read=True, back=-min(distances), ahead=max(distances)
                )
    return found
