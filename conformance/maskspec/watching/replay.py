"""Handing a recorded call to the audit's engine, under the rule that its targets imply."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskspec.auditing.plan import Run
from maskspec.core import engine
from maskspec.core.findings import Evidence
from maskspec.core.verdict import with_unmoved_settled
from maskspec.leakage.counterexamples import counterexample_in_place
from maskspec.leakage.examples import like
from maskspec.leakage.judge import judge
from maskspec.leakage.observation import observed
from maskspec.leakage.reach import idle_streams
from maskspec.leakage.subject import Model
from maskspec.reporting.report import Counterexample
from maskspec.runtime.isolation import Isolation
from maskspec.runtime.variants import (
    COMPILED,
    FLOAT64,
    GRADIENTS,
    JITTERED,
    NO_DROPOUT,
    Condition,
    Conditions,
)
from maskspec.watching.module_calls import base_of, tensors_in
from maskspec.watching.passes import Reading, arranged
from maskspec_spec.batch import Batch
from maskspec_spec.floats import Bools
from maskspec_spec.interface import Interface, valid_name
from maskspec_spec.law import Law
from maskspec_spec.models import ModelCase
from maskspec_spec.streams import Stream
from maskspec_strategies.model_cases import redrawn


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


def _run(
    replay: Replay, interface: Interface, conditions: Conditions, seed: int, *tasks: Any
) -> Run:
    batch = replace(replay.batch, omitted=frozenset(interface.takes))
    redraw = partial(redrawn, interface, seed)
    return (
        ModelCase(interface, batch, redraw, seed, training=True, scored=replay.scored),
        conditions,
        frozenset(tasks),
    )


@contextmanager
def _model_of(replay: Replay) -> Iterator[tuple[Model, Conditions]]:
    chain = replay.reading.call.chain()

    def set_modes(_: Isolation) -> None:
        for part, training in (each for call in chain for each in call.training.items()):
            part.training = training

    with closing(Isolation()) as isolation:
        for call in chain:
            isolation.adopt(call.module)
        model = Model(_predictor(replay), True, None, _interface(replay), isolation)
        yield model, (Condition("as the script called it", prepare=set_modes), GRADIENTS)


def unread_inputs(replay: Replay, seed: int) -> list[str]:
    """The inputs that move no prediction, as `labels` mostly do not."""
    with _model_of(replay) as (model, path):
        ways = [(*path, JITTERED)]
        return idle_streams(model, [_run(replay, model.interface, way, seed) for way in ways])


def audited(
    replay: Replay,
    laws: Sequence[Law[Any]],
    seed: int,
    ahead: int,
    tick: Callable[[str, int], None],
) -> tuple[list[Evidence], dict[str, tuple[Counterexample, tuple[int, list[int]]]]]:
    """The evidence, and for each failure its counterexample, with the row and steps at fault."""
    with _model_of(replay) as (model, path):
        runs = [_run(replay, model.interface, path, seed, "trace", "confirm")]
        runs += [_run(replay, model.interface, (*path, JITTERED), seed, "sweep")]
        if observed(model, runs[0][0].batch, path, seed).compiled:
            runs += [_run(replay, model.interface, (*path, COMPILED), seed, "trace")]
        timed = replace(model, before_call=tick)
        every_case = [law for law in laws if not law.needs_one_case]
        evidence = [*engine.search([({}, run) for run in runs], every_case, partial(judge, timed))]
        # Experts round differently as their tokens change, which float64 tells from a small leak.
        failed = {each.law for each in evidence if each.outcome == "failed"}
        rounded = {each.law for each in evidence if each.outcome == "rounding"} - failed
        if in_doubt := [law for law in laws if law.id in rounded]:
            run = _run(
                replay, model.interface, (*path, FLOAT64, NO_DROPOUT, JITTERED), seed, "sweep"
            )
            evidence += engine.search([({}, run)], in_doubt, partial(judge, timed))
        # `ahead` moves the newest input that a prediction should use, and not what it may read.
        skipping = replace(timed, interface=_interface(replay, ahead))
        run = _run(replay, skipping.interface, (*path, JITTERED), seed, "sweep")
        one_case = [law for law in laws if law.needs_one_case]
        evidence = with_unmoved_settled(
            [*evidence, *engine.search([({}, run)], one_case, partial(judge, skipping))]
        )
        failures = [each for each in evidence if each.outcome == "failed"]
        return evidence, {
            each.law: counterexample_in_place(model, runs[0][0], each.detail) for each in failures
        }
