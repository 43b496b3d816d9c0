"""Laws of a whole model. Each yields experiments: pairs of calls that must agree."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from maskspec_spec.dependency import Dependency
from maskspec_spec.law import Rank, model_law, require
from maskspec_spec.laws.masks import real_spans
from maskspec_spec.models import Batch, Experiment, ModelCase


def _sees(case: ModelCase) -> set[object]:
    return {stream.see for stream in case.interface.streams.values()}


def _up_to_now(case: ModelCase) -> Dependency:
    require(_sees(case) - {"all", "never"}, "no stream is bound by time")
    return case.sight(strict=False, from_start=case.interface.align is None)


@model_law("model.future", dependency=_up_to_now, by_cuts=True)
def ignores_later_steps(case: ModelCase) -> Iterator[Experiment]:
    """Step t ignores later steps.

    A right mask is no use if one path skips it, or a convolution, a norm or a router goes round it.
    """
    readings = [(case.sight(strict=False), False)]
    if case.interface.align is None:
        readings.append((_up_to_now(case), True))
    for cut in case.cuts:
        for allowed, needs_align in readings:
            later = allowed.hidden_from(cut)
            yield case.edit(later, ~allowed.readers(later), "a later step", needs_align=needs_align)


def _without_targets(case: ModelCase) -> Dependency:
    require(_sees(case) & {"before", "never"}, 'no stream is "before" or "never"')
    return case.sight()


@model_law("model.target", dependency=_without_targets, by_cuts=True)
def ignores_its_target(case: ModelCase) -> Iterator[Experiment]:
    """Step t ignores its own step of a "before" stream, and all of a "never" stream.

    A model that reads the response it is scored against reaches AUC 1 on coin flips.
    """
    strict, lenient = case.sight(), case.sight(strict=False)
    for cut in case.cuts:
        hidden, later = strict.hidden_from(cut), lenient.hidden_from(cut)
        targets = {name: cells & ~later[name] for name, cells in hidden.items()}
        judged = lenient.readers(targets) & ~strict.readers(targets)
        yield case.edit(targets, judged, "the target it is scored against")


@model_law("model.rows", dependency=ModelCase.readable, provable_part="the content of other rows")
def ignores_other_rows(case: ModelCase) -> Iterator[Experiment]:
    """A row ignores the other rows.

    Batch statistics, or a batch axis taken for time, make an answer depend on its neighbours.
    """
    batch = case.batch
    require(len(batch.valid) > 1, "no case has two rows")
    for row in range(len(batch.valid)):
        yield case.edit(case.cells(~case.in_row(row)), case.in_row(row), "in another row")
    backwards = batch.with_rows(slice(None, None, -1))
    yield Experiment(batch, backwards, case.real, "the rows are reversed", reversed_rows=True)
    single, judged = batch.with_rows(slice(1)), case.real & case.in_row(0)
    yield Experiment(batch, single, judged, "row 0 runs alone", optional=True)


def _without_pads(case: ModelCase) -> Dependency:
    require("valid" in case.interface.takes, "it takes no valid")
    require(not case.batch.valid.all(), "no case is padded")
    return case.readable(last=np.where(case.batch.valid, len(case.columns), -1))


@model_law(
    "model.padding", needs="valid", dependency=_without_pads, provable_part="the content of pads"
)
def ignores_pads(case: ModelCase) -> Iterator[Experiment]:
    """Real steps ignore the content, count and side of the pads, and stay finite.

    A mask on attention does not stop pads in a convolution, a scan, a norm or a position.
    """
    batch, side = case.batch, case.interface.pad_side
    yield case.edit(case.cells(~batch.valid), case.real, "a pad", must_be_finite=True)
    if batch.segment_ids.any():  # model.documents runs each of them alone.
        return
    for rows, steps in real_spans(batch.valid, None):
        row, count = rows.start, steps.stop - steps.start
        if case.interface.allows(count) and count < batch.length:
            change = f"row {row} runs without its pads"
            yield case.compare(batch.with_steps(steps), row, steps, change, optional=True)
        if steps.start and side != "left":
            change = f"the pads of row {row} move to the right"
            yield case.compare(_placed(batch, steps, 0), row, steps, change)
        # At one width, only a shorter row has more pads.
        kept = slice(steps.start, steps.stop - max(count // 4, 1))
        start = batch.length - (kept.stop - kept.start) if side == "left" else steps.start
        change = f"row {row} ends after step {kept.stop - 1}, and has more pads"
        yield case.compare(_placed(batch, kept, start), row, kept, change, start, optional=True)
    others = ~case.in_row(len(batch.valid) - 1)
    emptied, change = replace(batch, valid=batch.valid & others), "the last row is all pads"
    yield Experiment(batch, emptied, case.real & others, change, optional=True, must_be_finite=True)


def _placed(batch: Batch, steps: slice, start: int) -> Batch:
    """Every row with `steps` from `start` on, and pads around them."""
    source = np.arange(batch.length) + steps.start - start
    valid = np.broadcast_to((steps.start <= source) & (source < steps.stop), batch.valid.shape)
    return replace(batch.with_steps(source.clip(0, batch.length - 1)), valid=valid)


def _own_document(case: ModelCase) -> Dependency:
    packs = case.interface.takes.keys() & {"segment_ids", "position_ids"}
    require(packs, "it takes no segment_ids or position_ids")
    require(case.batch.segment_ids.any(), "no case is packed")
    return case.within_documents()


@model_law(
    "model.documents",
    needs="segment_ids or position_ids",
    dependency=_own_document,
    provable_part="the content of other documents",
)
def documents_stay_apart(case: ModelCase) -> Iterator[Experiment]:
    """A packed document equals that document alone.

    Many models keep documents apart only while no attention mask is given and the cache is off.
    """
    batch = case.batch
    for number in range(min(batch.segment_ids.max() + 1, 4)):
        inside = batch.segment_ids == number
        others = case.cells(batch.valid & ~inside)
        yield case.edit(others, inside[:, case.output_steps], "in another document")
    for _, steps in list(real_spans(batch.valid[:1], batch.segment_ids[:1]))[:4]:
        what = f"the document at steps {steps.start} to {steps.stop - 1}"
        if case.interface.allows(steps.stop - steps.start):
            alone = batch.with_steps(steps)
            yield case.compare(alone, 0, steps, f"{what} runs alone", optional=True)
        elif steps.start:
            front = _placed(batch, steps, 0)
            front = replace(front, valid=np.ones_like(front.valid), segment_ids=1 - front.valid)
            yield case.compare(front, 0, steps, f"{what} comes first")


@model_law("model.cache", needs="step")
def cached_equals_full(case: ModelCase) -> Iterator[Experiment]:
    """Any split into `step` calls equals the full run.

    One token at a time hides a mask in the wrong corner: it shows with two on a warm cache.
    """
    batch, length, takes = case.batch, case.batch.length, case.interface.step_takes
    require(takes is not None, "no step was given")
    require(not case.training, "a cache is judged only outside training")
    require(not batch.segment_ids.any() and not batch.omitted, "no case is plain")
    require(batch.valid.all() or "valid" in (takes or ()), "step takes no valid")
    half, singles = length // 2, min(case.single_steps, length - 1)
    small = (2, 3, 2, 4, 1) if length >= 12 else (2,) * (length // 2)
    for last_pieces in ((1,) * singles, small, (length - 1,), (2, length - half - 2)):
        splits = tuple(piece for piece in (length - sum(last_pieces), *last_pieces) if piece > 0)
        if sum(splits) == length:
            pieces = ", ".join(map(str, splits[:6])) + ("..." if splits[6:] else "")
            change = f"it runs through step in pieces of {pieces}"
            yield Experiment(batch, batch, case.real, change, splits=splits)


@model_law("model.repeatable", rank=Rank.DETAIL)
def forgets_earlier_calls(case: ModelCase) -> Iterator[Experiment]:
    """Calls A, B, A give the same A, and leave their inputs intact.

    State that outlives a call carries one batch's answers into the next.
    """
    require(not case.training, "in training, running statistics and codebooks are meant to move")
    batch, other = case.batch, case.redraw(case.batch, case.cells(True))
    change = "the call is repeated after another"
    yield Experiment(batch, batch, case.real, change, after=(batch, other))
    for length in _shorter(case)[-2:][:1] if _is_plain(batch) else ():
        short = replace(case, batch=other.with_steps(slice(length)))
        change = f"it follows a call of length {length}"
        yield Experiment(batch, batch, case.real, change, after=(short.batch,), optional=True)
        change = f"it follows a call of length {batch.length}"
        yield Experiment(
            short.batch, short.batch, short.real, change, after=(batch,), optional=True
        )


def _is_plain(batch: Batch) -> bool:
    return bool(batch.valid.all()) and not batch.segment_ids.any()


def _shorter(case: ModelCase) -> list[int]:
    length, interface = case.batch.length, case.interface
    wanted = interface.pinned or (interface.lag + 1, 4, 8, length // 2)
    return sorted({n for n in wanted if n < length and interface.allows(n)})


@model_law("model.length", rank=Rank.DETAIL)
def prefix_equals_its_part(case: ModelCase) -> Iterator[Experiment]:
    """A prefix alone gives what it gives inside the longer run.

    A table or a scale that depends on the length tells each step how many follow. Edits miss that.
    """
    batch = case.batch
    require(len(case.interface.pinned or ()) != 1, "one length is pinned")
    require("all" not in _sees(case), 'a prefix lacks part of an "all" stream')
    require(_is_plain(batch), "no case is plain")
    for length in _shorter(case):
        steps, change = (
            slice(0, length),
            f"the first {length} of its {batch.length} steps run alone",
        )
        yield case.compare(batch.with_steps(steps), None, steps, change, optional=True)
