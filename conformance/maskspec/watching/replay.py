"""Handing a recorded call to the audit's engine, under the rule that its targets imply."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskspec.core import engine
from maskspec.core.findings import Finding, Proof
from maskspec.leakage.counterexamples import counterexample_in_place
from maskspec.leakage.examples import like
from maskspec.leakage.follow_ups import AS_IT_IS, SWEEP, SWEEP_IN_FLOAT64
from maskspec.leakage.judge import Judge, Task
from maskspec.leakage.observation import observed
from maskspec.leakage.reach import idle_streams
from maskspec.leakage.subject import Subject
from maskspec.reporting.report import Counterexample
from maskspec.runtime.isolation import Isolation
from maskspec.runtime.variants import Variant
from maskspec.watching.module_calls import base_of, tensors_in
from maskspec.watching.passes import Reading, arranged
from maskspec_spec.batch import Batch
from maskspec_spec.floats import Bools
from maskspec_spec.interface import Interface, valid_name
from maskspec_spec.law import Law
from maskspec_spec.models import ModelCase
from maskspec_spec.streams import Stream
from maskspec_strategies.model_cases import redrawn

_AS_CALLED = Variant("as_found", "on")


@dataclass(frozen=True)
class Replay:
    """A recorded call, with what has been learnt of its inputs."""

    reading: Reading
    batch: Batch
    shifts: Mapping[str, int]
    """For each input that holds the targets, how far after a prediction its target stands."""
    first_step: int
    """The step at which prediction 0 stands."""
    scored: Bools
    """At each step, whether the prediction that stands there is scored."""
    time_first: bool
    masked_axes: Sequence[str]
    """The axes whose pads are known."""
    padded_by_id: Sequence[str]
    """The inputs whose pads are known only by their id, from which a model may build its mask."""


class _Captured(BaseException):
    """Ends a call once its predictions are made, which spares the head and the loss."""


def _predictor(replay: Replay) -> Callable[..., Tensor]:
    """The recorded call as a function of some of its inputs, with one column for each step."""
    call, place, class_axis = replay.reading.call, replay.reading.place, replay.reading.class_axis
    given, (rows, length), seen = call.inputs(), replay.batch.valid.shape, list[Tensor]()
    # A linear head mixes no steps, so its input serves as well as its far larger output.
    before_head = type(place.module) is nn.Linear and class_axis == -1
    tables = [part for part in call.module.modules() if isinstance(part, nn.Embedding)]
    real = {}
    for name in replay.padded_by_id:
        valid = torch.tensor(
            replay.batch.valid_on(replay.batch.axes[name]), device=given[name].device
        )
        real[name] = valid.T if replay.time_first else valid

    def capture(module: nn.Module, inputs: Any, output: Any = None) -> None:
        seen.append(inputs[0] if before_head else dict(tensors_in(output))[place.path])
        if len(seen) > place.number and not torch.compiler.is_compiling():
            raise _Captured

    def predict(**streams: Tensor) -> Tensor:
        changed = {name: values.to(given[name].device) for name, values in streams.items()}
        if replay.time_first:
            changed = {
                name: values.transpose(0, 1).contiguous() for name, values in changed.items()
            }
        seen.clear()
        # Such a model keeps its pad ids, and only its embedding is given the edited ones.
        edited: dict[int, Tensor] = {}
        for name in replay.padded_by_id:
            kept = torch.where(real[name], changed[name], given[name])
            edited[id(kept)], changed[name] = changed[name], kept

        def embed_the_edit(_: nn.Module, args: Any) -> Any:
            return (edited.get(id(base_of(args[0])), args[0]), *args[1:]) if args else None

        hook = (
            place.module.register_forward_pre_hook
            if before_head
            else place.module.register_forward_hook
        )
        with hook(capture), suppress(_Captured), ExitStack() as stack:
            for table in tables if edited else ():
                stack.enter_context(table.register_forward_pre_hook(embed_the_edit))
            call.again(changed)
        found = arranged(seen[place.number], class_axis)
        if found.shape[1] == 1 and len(found) > rows:
            found = found.reshape(
                (-1, rows, found.shape[2]) if replay.time_first else (rows, -1, found.shape[2])
            )
        found = found.transpose(0, 1) if replay.time_first else found
        if replay.scored.shape[1] == 1:
            return found
        return nn.functional.pad(
            found, (0, 0, replay.first_step, length - found.shape[1] - replay.first_step)
        )

    return predict


def _interface(replay: Replay, ahead: int = 1) -> Interface:
    given, streams = replay.reading.call.inputs(), dict[str, Stream]()
    for name, values in replay.batch.values.items():
        see: Any = "all"
        if name in replay.shifts:
            see = partial(lambda reach, t, s: s <= t + reach, replay.shifts[name] - ahead)
        stream = like(values, see=see, axis=replay.batch.axes[name])
        streams[name] = replace(
            stream, dtype=str(given[name].dtype).removeprefix("torch."), rising=False
        )
    takes = dict.fromkeys(map(valid_name, replay.masked_axes))
    takes |= {"segment_ids": None} if replay.batch.segment_ids.any() else {}
    return Interface(
        streams, takes, pinned=[replay.batch.length], pooled=replay.scored.shape[1] == 1
    )


def _case(replay: Replay, interface: Interface, seed: int) -> ModelCase:
    batch = replace(replay.batch, omitted=frozenset(interface.takes))
    redraw = partial(redrawn, interface, seed)
    return ModelCase(interface, batch, redraw, seed, training=True, scored=replay.scored)


@contextmanager
def _subject_of(replay: Replay) -> Iterator[Subject]:
    """Its modules are found in the modes in which the script called them."""
    chain = replay.reading.call.chain()
    with ExitStack() as stack:
        for part, training in (each for call in chain for each in call.training.items()):
            stack.callback(setattr, part, "training", part.training)
            part.training = training
        isolation = stack.enter_context(closing(Isolation()))
        for call in chain:
            isolation.adopt(call.module)
        yield Subject(_predictor(replay), _interface(replay), isolation)


def unread_inputs(replay: Replay, seed: int) -> list[str]:
    """The inputs that move no prediction, as `labels` mostly do not."""
    with _subject_of(replay) as subject:
        return idle_streams(subject, [(_case(replay, subject.interface, seed), _AS_CALLED)])


def audited(
    replay: Replay,
    laws: Sequence[Law[Any]],
    seed: int,
    ahead: int,
    tick: Callable[[str, int], None],
) -> tuple[list[Finding], list[Proof], dict[str, tuple[Counterexample, tuple[int, list[int]]]]]:
    """With each failure's counterexample, and its row and steps at fault."""
    with _subject_of(replay) as subject:
        case, judge = (
            _case(replay, subject.interface, seed),
            Judge(replace(subject, before_call=tick)),
        )
        task = Task(case, _AS_CALLED, proves=True, perturbs=True, follow_ups=[AS_IT_IS, SWEEP])
        tasks = [task]
        if observed(subject, case.batch, _AS_CALLED, seed).compiled:
            compiled = replace(_AS_CALLED, compiled=True)
            tasks.append(Task(case, compiled, proves=True, follow_ups=[AS_IT_IS]))
        every_case = [law for law in laws if not law.needs_one_case]
        findings = [*engine.search([({}, each) for each in tasks], every_case, judge)]
        # Experts round differently as their tokens change, which float64 tells from a small leak.
        failed = {each.law for each in findings if each.status == "failed"}
        in_doubt = {each.law for each in judge.last_findings()} - failed
        in_float64 = replace(task, follow_ups=[SWEEP_IN_FLOAT64])
        findings += engine.search([({}, in_float64)], [x for x in laws if x.id in in_doubt], judge)
        # `ahead` moves the newest input that a prediction should use, and not what it may read.
        skipping = replace(task, case=_case(replay, _interface(replay, ahead), seed), proves=False)
        findings += engine.search([({}, skipping)], [x for x in laws if x.needs_one_case], judge)
        findings += judge.last_findings()
        failures = [each for each in findings if each.status == "failed"]
        shown = {each.law: counterexample_in_place(subject, case, each.detail) for each in failures}
        return findings, judge.proofs, shown
