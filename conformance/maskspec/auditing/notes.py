"""What an audit's report says beside its verdict: what it rests on, and what was never tried."""

from collections.abc import Iterator, Sequence

from maskspec.auditing.plan import LARGE_MODEL
from maskspec.core.findings import Evidence
from maskspec.leakage.subject import Model


def notes_on(
    model: Model, evidence: Sequence[Evidence], lengths: list[int], more: list[int], costly: bool
) -> list[str]:
    untried: dict[str, str] = {}
    for each in evidence:
        if each.outcome == "untried":
            untried.setdefault(each.condition, each.reason)
    notes = list(untried.values())
    if sampled := sorted({name for each in evidence for name in each.sampled}):
        notes.append(f"sampled alone, and not traced: {', '.join(sampled)}")
    failed = {each.law for each in evidence if each.outcome == "failed"}
    unproved = [each for each in evidence if each.outcome == "unproved" and each.law not in failed]
    notes += [
        f"no proof ({e.law}, {e.condition}, length {e.size}): {e.reason}" for e in unproved[:1]
    ]
    return [*notes, f"not tried: {'; '.join(_never_tried(model, lengths, more, costly))}"]


def _never_tried(model: Model, lengths: list[int], more: list[int], costly: bool) -> Iterator[str]:
    interface = model.interface
    yield f"lengths past {max(lengths + more)}"
    if more:
        yield f"pads, packing and other modes at length {', '.join(map(str, more))}"
    if not interface.padded_axes:
        yield "pads"
    elif interface.pad_side != "anywhere":
        yield "pads inside a row"
    if interface.padded_axes and interface.step_takes is not None and not interface.step_takes:
        yield "a cache with pads (step takes no valid)"
    if (
        interface.padded_axes
        and (interface.pooled or model.per_row)
        and len(interface.pinned or ()) == 1
    ):
        yield "the same row with another count of pads (one length is pinned)"
    if interface.width_at and interface.step_takes is not None:
        yield "pieces for step that end inside a frame"
    if costly and lengths[1:]:
        yield f"comparing shapes past length {lengths[0]} in other modes, or in float64"
    if model.size > LARGE_MODEL and lengths[1:] and (interface.padded_axes or interface.packs):
        yield "long padded rows in eval with gradients, or in train without"
    if model.arrays == "torch":
        yield "the backward pass"
        if not model.isolation.roots:
            yield "other weights and modes (no module was found: pass model=)"
