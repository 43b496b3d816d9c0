"""Laws of a whole model. Each yields experiments: pairs of calls that must agree."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from maskspec_spec.law import Judge, Rank, law
from maskspec_spec.laws.masks import real_spans
from maskspec_spec.models import Batch, Experiment, Kind, Scene, Scope, Wiring

SCOPES: dict[str, Scope] = {}


def model_law(law_id: str, scope: Scope, **details: Any) -> Callable[[Judge], Judge]:
    SCOPES[law_id] = scope
    return law(law_id, "model", **details)


def _unless(holds: Callable[[Wiring], object], reason: str) -> Callable[[Wiring], str]:
    return lambda wiring: "" if holds(wiring) else reason


@model_law(
    "model.future",
    Scope(
        _unless(lambda w: {"upto", "before"} & set(w.sees), "no stream is bound by time"),
        uncut_steps=1,
        provable="later steps",
        culprit="a later step",
    ),
)
def ignores_later_steps(scene: Scene) -> Iterator[Experiment]:
    """Step t ignores later steps.

    A right mask is no use if one path skips it, or a convolution, a norm or a router goes round it.
    """
    steps = scene.batch.steps
    for cut in scene.cuts:
        yield scene.edit(steps > cut, scene.seen("upto", "before"), judged=steps <= cut)


@model_law(
    "model.target",
    Scope(
        _unless(lambda w: {"before", "never"} & set(w.sees), 'no stream is "before" or "never"'),
        uncut_steps=0,
        provable="targets",
        culprit="the target it is scored against",
    ),
)
def ignores_its_target(scene: Scene) -> Iterator[Experiment]:
    """Step t ignores its own step of a "before" stream, and all of a "never" stream.

    A model that reads the response it is scored against reaches AUC 1 on coin flips.
    """
    steps = scene.batch.steps
    if scene.seen("never"):
        yield scene.edit(steps >= 0, scene.seen("never"), judged=steps >= 0)
    for step in scene.cuts if scene.seen("before") else ():
        yield scene.edit(steps == step, scene.seen("before"), judged=steps == step)


@model_law("model.rows", Scope(provable="the content of other rows", culprit="in another row"))
def ignores_other_rows(scene: Scene) -> Iterator[Experiment]:
    """A row ignores the other rows.

    Batch statistics, or a batch axis taken for time, make an answer depend on its neighbours.
    """
    batch = scene.batch
    for row in range(len(batch.valid)):
        yield scene.edit(batch.rows != row, scene.streams, judged=batch.rows == row)
    backwards = batch.mapped(lambda array: array[::-1])
    yield Experiment(batch, backwards, scene.real, "the rows are reversed", reversed_rows=True)
    single, judged = batch.mapped(lambda array: array[:1]), scene.real & (batch.rows == 0)
    yield Experiment(batch, single, judged, "row 0 runs alone", optional=True)


@model_law(
    "model.padding",
    Scope(
        _unless(lambda w: "valid" in w.takes and w.pads, "it takes no valid, or no pads"),
        kinds=[Kind.PADDED],
        provable="the content of pads",
        culprit="a pad",
    ),
    needs="valid",
)
def ignores_pads(scene: Scene) -> Iterator[Experiment]:
    """Real steps ignore the content, count and side of the pads, and stay finite.

    A mask on attention does not stop pads in a convolution, a scan, a norm or a position.
    """
    batch = scene.batch
    if batch.valid.all():  # Too short to hold a pad.
        return
    yield replace(scene.edit(~batch.valid, scene.streams, batch.valid), must_be_finite=True)
    for row, steps in real_spans(batch.valid, None):
        judged = scene.real & (batch.rows == row.start)
        if scene.allows(steps.stop - steps.start):
            change = f"row {row.start} runs without its pads"
            yield Experiment(batch, batch.alone(steps), judged, change, steps.start, optional=True)
        if steps.start and "right" in scene.pad_sides:
            change = f"the pads of row {row.start} move to the right"
            yield Experiment(batch, _rolled(batch, steps), judged, change, steps.start)
    last = batch.rows == len(batch.valid) - 1
    emptied = replace(batch, valid=batch.valid & ~last)
    change = "the last row is all pads"
    yield Experiment(batch, emptied, scene.real & ~last, change, optional=True, must_be_finite=True)


def _rolled(batch: Batch, steps: slice) -> Batch:
    """Every row with `steps` at the front, and pads after them."""
    order = (np.arange(batch.length) + steps.start).clip(max=batch.length - 1)
    valid = batch.steps < steps.stop - steps.start
    return replace(batch.mapped(lambda array: array[:, order]), valid=valid)


@model_law(
    "model.documents",
    Scope(
        _unless(lambda w: set(w.takes) - {"valid"}, "it takes no segment_ids or position_ids"),
        kinds=[Kind.PACKED, Kind.PACKED_BARE],
        provable="the content of other documents",
        culprit="in another document",
    ),
    needs="segment_ids or position_ids",
)
def documents_stay_apart(scene: Scene) -> Iterator[Experiment]:
    """A packed document equals that document alone.

    Many models keep documents apart only while no attention mask is given and the cache is off.
    """
    batch = scene.batch
    if not batch.segment_ids.any():
        return
    for number in range(batch.segment_ids.max() + 1):
        inside = batch.segment_ids == number
        yield scene.edit(~inside, scene.streams, judged=inside)
    for row, steps in real_spans(batch.valid[:1], batch.segment_ids[:1]):
        judged = scene.real & (batch.rows == row.start) & (batch.steps >= steps.start)
        judged &= batch.steps < steps.stop
        what = f"the document at steps {steps.start} to {steps.stop - 1}"
        if scene.allows(steps.stop - steps.start):
            alone = batch.alone(steps)
            yield Experiment(batch, alone, judged, f"{what} runs alone", steps.start, optional=True)
        elif steps.start:
            front = _rolled(batch, steps)
            front = replace(front, valid=batch.valid, segment_ids=1 - front.valid)
            yield Experiment(batch, front, judged, f"{what} comes first", steps.start)


@model_law(
    "model.cache",
    Scope(
        _unless(lambda w: w.has_step, "no step was given"), kinds=[Kind.PLAIN], in_training=False
    ),
    needs="step",
)
def cached_equals_full(scene: Scene) -> Iterator[Experiment]:
    """Any split into `step` calls equals the full run.

    One token at a time hides a mask in the wrong corner: it shows with two on a warm cache.
    """
    batch, length = scene.batch, scene.batch.length
    half = length // 2
    singly = (1,) * length if length <= 16 else (length - 3, 1, 1, 1)
    for pieces in dict.fromkeys([singly, (1, length - 1), (half, 2, length - half - 2)]):
        if sum(splits := tuple(piece for piece in pieces if piece > 0)) == length:
            change = f"it runs through step in pieces of {', '.join(map(str, splits))}"
            yield Experiment(batch, batch, scene.real, change, splits=splits)


# In training, running statistics and codebooks are meant to move.
@model_law("model.repeatable", Scope(in_training=False), rank=Rank.DETAIL)
def forgets_earlier_calls(scene: Scene) -> Iterator[Experiment]:
    """Calls A, B, A give the same A, and leave their inputs intact.

    State that outlives a call carries one batch's answers into the next.
    """
    batch = scene.batch
    other = scene.redraw(batch, batch.steps >= 0, scene.streams)
    change = "the call is repeated after another"
    yield Experiment(batch, batch, scene.real, change, after=(batch, other))
    is_plain = batch.valid.all() and not batch.segment_ids.any()
    for length in _shorter(scene)[-2:][:1] if is_plain else ():
        short = other.alone(slice(length))
        change = f"it follows a call of length {length}"
        yield Experiment(batch, batch, scene.real, change, after=(short,), optional=True)
        change = f"it follows a call of length {batch.length}"
        yield Experiment(short, short, short.valid, change, after=(batch,), optional=True)


def _shorter(scene: Scene) -> list[int]:
    length = scene.batch.length
    wanted = scene.lengths or (scene.lag + 1, 4, 8, length // 2)
    return sorted({n for n in wanted if n < length and scene.allows(n)})


def _no_prefix(wiring: Wiring) -> str:
    if wiring.one_length:
        return "one length is pinned"
    return 'a prefix lacks part of an "all" stream' * ("all" in wiring.sees)


@model_law("model.length", Scope(_no_prefix, kinds=[Kind.PLAIN, Kind.BARE]), rank=Rank.DETAIL)
def prefix_equals_its_part(scene: Scene) -> Iterator[Experiment]:
    """A prefix alone gives what it gives inside the longer run.

    A table or a scale that depends on the length tells each step how many follow. Edits miss that.
    """
    batch = scene.batch
    for length in _shorter(scene):
        change = f"the first {length} of its {batch.length} steps run alone"
        judged = scene.real & (batch.steps < length)
        yield Experiment(batch, batch.alone(slice(length)), judged, change, optional=True)
