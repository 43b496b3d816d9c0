"""Laws of a whole model. Each yields experiments: pairs of calls that must agree."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from maskspec_spec.dependency import Dependency
from maskspec_spec.floats import Array
from maskspec_spec.law import Rank, Unsure, model_law, require
from maskspec_spec.models import Experiment, ModelCase
from maskspec_spec.streams import TIME


def _sees(case: ModelCase) -> list[object]:
    return [stream.see for stream in case.interface.streams.values()]


def _bound(case: ModelCase) -> list[str]:
    return [name for name, stream in case.interface.streams.items() if stream.is_bound]


def _without_targets(case: ModelCase) -> Dependency:
    require("before" in _sees(case) or "never" in _sees(case), 'no stream is "before" or "never"')
    return case.sight()


@model_law("model.target", scope=("model", "table"), dependency=_without_targets, by_cuts=True)
def ignores_its_target(case: ModelCase) -> Iterator[Experiment]:
    """Step t ignores its own step of a "before" stream, and all of a "never" stream.

    A model that reads the response it is scored against reaches AUC 1 on coin flips. In a table
    a step is one time, and a `before` column is exempt where `fn` returns the table with features
    added and that column unchanged.
    """
    strict, lenient = case.sight(), case.sight(strict=False)
    for cut in case.cuts:
        hidden, later = strict.hidden_from(cut), lenient.hidden_from(cut)
        targets = {name: cells & ~later[name] for name, cells in hidden.items()}
        judged = lenient.readers(targets) & ~strict.readers(targets)
        yield case.perturbation(targets, judged, "the target it is scored against")


def _up_to_now(case: ModelCase) -> Dependency:
    require(_bound(case), "no stream is bound by time")
    return case.sight(strict=False, from_start=case.interface.align is None)


@model_law("model.future", scope=("model", "table"), dependency=_up_to_now, by_cuts=True)
def ignores_later_steps(case: ModelCase) -> Iterator[Experiment]:
    """Step t ignores later steps, and any others that a rule hides from it.

    A right mask is no use if one path skips it, or a convolution, a norm or a router goes round it.
    """
    has_rule = any(map(callable, _sees(case)))
    culprit = "which it may not see" if has_rule else "a later step"
    readings = [(case.sight(strict=False), False)]
    if case.interface.align is None:
        readings.append((_up_to_now(case), True))
    for cut in case.cuts:
        for allowed, needs_align in readings:
            later = allowed.hidden_from(cut)
            yield case.perturbation(
                later, ~allowed.readers(later), culprit, needs_align=needs_align
            )


@model_law("model.newest", rank=Rank.DETAIL, by_cuts=True, needs_one_case=True)
def uses_the_newest_step(case: ModelCase) -> Iterator[Experiment]:
    """In each mode, the newest cell that some stream allows moves some later output.

    A model that is shifted twice leaks nothing and still trains, but never sees its latest input.
    Only the second half of a row counts, since padding may repeat the first step.
    """
    require(_bound(case), "no stream is bound by time")
    # A last frame that the row's end cuts short reads its newest cell even if others lag.
    counted = ~case.cut_off
    counted &= case.columns >= counted.sum() // 2
    readings = [case.sight(), case.sight(from_start=True)][: 1 if case.interface.align else 2]
    for cut in case.cuts:
        for allowed in readings:
            newest = {name: allowed.newest(cut)[name] for name in _bound(case)}
            judged = (case.columns == cut) & counted
            yield case.perturbation(newest, judged, "the newest cell", must_move=True)


@model_law(
    "model.rows",
    scope=("model", "train"),
    dependency=ModelCase.readable,
    provable_part="the content of other rows",
    mend="check that no norm uses the batch's statistics, and that no layer takes rows for steps",
)
def ignores_other_rows(case: ModelCase) -> Iterator[Experiment]:
    """A row ignores the other rows.

    Batch statistics, or a batch axis taken for time, make an answer depend on its neighbours.
    """
    batch = case.batch
    require(len(batch.valid) > 1, "no case has two rows")
    for row in map(case.in_row, range(min(len(batch.valid), 3))):
        yield case.perturbation(case.cells(~row, ~row), row, "in another row")
    backwards = batch.with_rows(slice(None, None, -1))
    yield Experiment(batch, backwards, case.real, "the rows are reversed", reversed_rows=True)
    single, judged = batch.with_rows(slice(1)), case.real & case.in_row(0)
    yield Experiment(batch, single, judged, "row 0 runs alone", optional=True)


def _without_pads(case: ModelCase) -> Dependency:
    require(case.interface.padded_axes, "it takes no valid, or no pads")
    require(case.batch.has_pads, "no case is padded")
    everything = case.readable()
    last = {name: np.where(pads, -1, everything.width) for name, pads in case.pads().items()}
    return replace(everything, last=last)


@model_law(
    "model.padding",
    scope=("model", "train"),
    needs="valid",
    dependency=_without_pads,
    provable_part="the content of pads",
    mend="pass a padding mask to the model, and on to every layer that mixes steps",
)
def ignores_pads(case: ModelCase) -> Iterator[Experiment]:
    """Real steps ignore the content, count and side of the pads, and stay finite.

    A mask on attention does not stop pads in a convolution, a scan, a norm or a position.
    """
    batch = case.batch
    yield case.perturbation(case.pads(), case.real, "a pad", must_be_finite=True)
    for axis, valid in batch.other_valid.items():
        for row in np.flatnonzero(~valid.all(axis=1) & (not case.interface.equal_axes)).tolist():
            alone, change = batch.with_steps(valid[row], axis), f"row {row} has no {axis} pads"
            judged = case.real & case.in_row(row) & ~case.displaced
            yield Experiment(batch, alone, judged, change, optional=True)
    if batch.valid.all() or batch.segment_ids.any():  # model.documents runs each document alone.
        return
    rows = np.flatnonzero(batch.valid.any(axis=1)).tolist()
    for row in rows:
        changes = _with_other_pads(case, row, np.flatnonzero(batch.valid[row]))
        is_enough = not case.repeats_changes and (row != rows[-1] or not case.interface.pinned)
        yield from islice(changes, 1) if is_enough else changes
    others = ~case.in_row(len(batch.valid) - 1)
    emptied, change = replace(batch, valid=batch.valid & others), "the last row is all pads"
    yield Experiment(batch, emptied, case.real & others, change, optional=True, must_be_finite=True)


def _with_other_pads(case: ModelCase, row: int, steps: Array) -> Iterator[Experiment]:
    batch, side = case.batch, case.interface.pad_side
    if len(steps) < batch.length and case.interface.has_an_output(len(steps)):
        change = f"row {row} runs without its pads"
        unpadded = case.compare(batch.with_steps(steps), row, steps, change, optional=True)
        yield replace(unpadded, if_refused=partial(_padded_to_twice_the_length, case, row, steps))
    if steps[-1] >= len(steps) and side != "left":
        change = f"the pads of row {row} move to the right"
        yield case.compare(batch.placed(steps, 0), row, steps, change)
    for length in case.interface.pinned or ():
        if length <= len(steps) and length < batch.length:
            yield _cut_short(case, row, steps[:length])
    # A model that takes one length can be given more pads only in place of real steps.
    if len(kept := steps[: -max(len(steps) // 4, 1)]):
        start = batch.length - len(kept) if side == "left" else int(steps[0])
        change = f"row {row} ends after step {kept[-1]}, and has more pads"
        yield case.compare(batch.placed(kept, start), row, kept, change, start, optional=True)


def _padded_to_twice_the_length(case: ModelCase, row: int, steps: Array) -> Experiment:
    """A model that takes only multiples of some length takes this one, or else half of its own."""
    batch, lag = case.batch, case.interface.lag
    twice, half = 2 * batch.length - lag, (batch.length + lag) // 2
    start = twice - len(steps) if case.interface.pad_side == "left" else 0
    change = f"row {row} is padded to {twice} steps"
    longer = batch.placed(steps, start, twice)
    instead = partial(_cut_short, case, row, steps[:half]) if len(steps) >= half > lag else None
    return case.compare(longer, row, steps, change, start, optional=True, if_refused=instead)


def _cut_short(case: ModelCase, row: int, steps: Array) -> Experiment:
    """Only `steps` are real, and they run with and without the pads."""
    start = case.batch.length - len(steps) if case.interface.pad_side == "left" else 0
    padded = replace(case, batch=case.batch.placed(steps, start))
    real = np.flatnonzero(padded.batch.valid[row])
    change = f"row {row} has {len(steps)} real steps, and runs without its pads"
    return padded.compare(padded.batch.with_steps(real), row, real, change, optional=True)


def _own_document(case: ModelCase) -> Dependency:
    require(case.interface.packs, "it takes no segment_ids or position_ids")
    require(case.batch.segment_ids.any(), "no case is packed")
    return case.within_documents()


@model_law(
    "model.documents",
    scope=("model", "train"),
    needs="segment_ids or position_ids",
    dependency=_own_document,
    provable_part="the content of other documents",
    mend=(
        "mask attention by document; a model of transformers does that from position_ids only "
        "with no attention_mask and with use_cache=False"
    ),
)
def documents_stay_apart(case: ModelCase) -> Iterator[Experiment]:
    """A packed document equals that document alone.

    Many models keep documents apart only while no attention mask is given and the cache is off.
    """
    batch = case.batch
    for number in range(min(batch.segment_ids.max() + 1, 4)):
        inside = batch.segment_ids == number
        others = case.cells(batch.valid & ~inside)
        yield case.perturbation(others, inside[:, case.output_steps], "in another document")
    numbers = np.unique(batch.segment_ids[0, batch.valid[0]])[:4]
    for number in numbers if case.repeats_changes else numbers[-2:]:
        steps = np.flatnonzero(batch.valid[0] & (batch.segment_ids[0] == number))
        what = f"the document at steps {steps[0]} to {steps[-1]}"
        if case.interface.allows(len(steps)):
            alone = batch.with_steps(steps)
            yield case.compare(alone, 0, steps, f"{what} runs alone", optional=True)
        elif steps[0]:
            front = batch.placed(steps, 0)
            front = replace(front, valid=np.ones_like(front.valid), segment_ids=1 - front.valid)
            yield case.compare(front, 0, steps, f"{what} comes first")


@model_law("model.cache", needs="step")
def cached_equals_full(case: ModelCase) -> Iterator[Experiment]:
    """Any split into `step` calls equals the full run.

    One token at a time hides a mask in the wrong corner: it shows with two on a warm cache.
    """
    batch, interface = case.batch, case.interface
    require(interface.step_takes is not None, "no step was given")
    require(not case.training, "a cache is judged only outside training")
    require(not batch.segment_ids.any() and not batch.omitted, "no case is plain")
    require(interface.step_takes_pads or not batch.has_pads, "step takes no valid")
    require(not interface.pooled, "its output has no steps")
    bounds = _places_to_split(case)
    count = len(bounds) - 1
    if count < 2:
        raise Unsure("every output may read later steps, so step's pieces cannot be compared")
    whole = frozenset(n for n, s in interface.streams.items() if (s.see, s.axis) == ("all", TIME))
    for last_pieces in dict.fromkeys(_last_pieces(case, count)):
        ends = np.cumsum([0, count - sum(last_pieces), *last_pieces])
        if min(last_pieces) >= 0 and ends[1] >= 0:
            splits = tuple(np.diff(np.unique(bounds[ends])).tolist())
            pieces = ", ".join(map(str, splits[:6])) + ("..." if splits[6:] else "")
            change = f"it runs through step in pieces of {pieces}"
            experiment = Experiment(batch, batch, case.real, change, splits=splits)
            # A stream that may be read whole may be wanted whole, as a translator's source is.
            yield replace(
                experiment, alternative=replace(experiment, uncut=whole) if whole else None
            )


def _last_pieces(case: ModelCase, count: int) -> list[tuple[int, ...]]:
    """Ways to end a run of `count` steps. One first piece takes all the steps before."""
    singles, half = (1,) * min(case.single_steps, count - 1), count // 2
    small = (2, 3, 2, 4, 1) if count >= 12 else (2,) * half
    if not case.repeats_changes and count >= 6:
        mixed = (2, 3, 2, 4, *singles[: count - 12]) if count > 24 else (2, 1, 1)
        return [mixed, (count - 1,)]
    return [singles, small, (count - 1,), (2, count - half - 2)]


def _places_to_split(case: ModelCase) -> Array:
    """The steps before which no output may read that step or a later one, and the last step."""
    length, sight, steps = case.batch.length, case.sight(), case.output_steps
    first_reader = np.full(length, length)
    for name in (name for name in _bound(case) if case.batch.axes[name] == TIME):
        reader_steps = np.append(steps, length)[sight.first[name].clip(0, len(steps))]
        first_reader = np.minimum(first_reader, reader_steps.min(axis=0))
    places = np.arange(length)
    is_free = np.minimum.accumulate(first_reader[::-1])[::-1] >= places
    return np.unique([0, *places[is_free & (places % case.stride == 0)], length])


@model_law("model.repeatable", rank=Rank.DETAIL)
def forgets_earlier_calls(case: ModelCase) -> Iterator[Experiment]:
    """Calls A, B, A give the same A, and leave their inputs intact.

    State that outlives a call carries one batch's answers into the next.
    """
    require(not case.training, "in training, running statistics and codebooks are meant to move")
    batch, other = case.batch, case.redraw(case.batch, case.cells(True, True))
    change = "the call is repeated after another"
    earlier = (batch, other) if case.repeats_changes else (other,)
    yield Experiment(batch, batch, case.real, change, after=earlier)
    # A table that a long call has grown may be kept only while later calls are long too.
    nearly = (
        [batch.length - 4] if batch.length > 300 and case.interface.allows(batch.length - 4) else []
    )
    if not batch.is_plain:
        return
    shorter = _shorter(case)
    second_longest = [min(shorter[-2:])] if shorter else []
    for length in [*second_longest, *nearly]:
        # Not part of `other`, which may be one token throughout, and so hide a wrong position.
        short = replace(case, batch=batch.with_steps(slice(-length, None)))
        change = f"it follows a call of length {length}"
        yield Experiment(batch, batch, case.real, change, after=(short.batch,), optional=True)
        change = f"it follows a call of length {batch.length}"
        yield Experiment(
            short.batch, short.batch, short.real, change, after=(batch,), optional=True
        )


def _shorter(case: ModelCase) -> list[int]:
    length, interface = case.batch.length, case.interface
    wanted = interface.pinned or (
        interface.lag + 1,
        4,
        8,
        length // 2,
        length - 1 if interface.width_at else 0,
    )
    return sorted({n for n in wanted if n < length and interface.allows(n)})


@model_law("model.length", scope=("model", "table"), rank=Rank.DETAIL)
def prefix_equals_its_part(case: ModelCase) -> Iterator[Experiment]:
    """A prefix alone gives what it gives inside the longer run.

    A table or a scale that depends on the length tells each step how many follow.
    """
    batch = case.batch
    require(len(case.interface.pinned or ()) != 1, "one length is pinned")
    sees = [stream.see for stream in case.interface.streams.values() if stream.axis == TIME]
    require("all" not in sees and _bound(case), 'a prefix lacks part of an "all" stream')
    require(batch.is_plain, "no case is plain")
    for length in _shorter(case):
        steps = np.arange(length)
        change = f"the first {length} of its {batch.length} steps run alone"
        yield case.compare(batch.with_steps(steps), None, steps, change, optional=True)
