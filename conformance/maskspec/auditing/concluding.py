"""What an audit's experiments and proofs add up to, law by law."""

from collections.abc import Mapping

from maskspec.auditing.model import Model
from maskspec.auditing.proof import ASSUMED, PROVABLE
from maskspec.auditing.running import Audit
from maskspec.reporting.verdict import Tally
from maskspec_spec.models import Stream

_PROVED_PART = {
    "model.rows": "the content of other rows; their order by experiment",
    "model.padding": "pad content; count and side by experiment",
    "model.documents": "the content of other documents; positions by experiment",
}
_SCENES = {"model.padding": "padded", "model.documents": "packed"}


def why_not_run(law_id: str, model: Model, one_length: bool, pads: bool) -> str:
    """Empty for a law that applies."""
    sees = {stream.see for stream in model.streams.values()}
    reasons = {
        "model.future": (not sees & {"upto", "before"}, "no stream is bound by time"),
        "model.target": (not sees & {"before", "never"}, 'no stream is "before" or "never"'),
        "model.length": (
            one_length or "all" in sees,
            "one length is pinned" if one_length else 'a prefix lacks part of an "all" stream',
        ),
        "model.padding": (
            "valid" not in model.takes or not pads,
            "it takes no valid" if pads else "pad_side is none",
        ),
        "model.documents": (
            not model.takes.keys() - {"valid"},
            "it takes no segment_ids or position_ids",
        ),
        "model.cache": (model.step is None, "no step was given"),
    }
    applies, reason = reasons.get(law_id, (False, ""))
    return reason if applies else ""


def conclude(audit: Audit) -> list[str]:
    """Settle each tally that has no counterexample. Returns the report's notes."""
    notes = [*audit.shape.notes, *audit.notes.values()]
    for why in dict.fromkeys(audit.unavailable.values()):
        topics = ", ".join(topic for topic, text in audit.unavailable.items() if text == why)
        notes.append(f"no evidence from {topics}: {why}")
    idle = _idle(audit.model.streams, audit.moving)
    for tally in audit.tallies.values():
        if tally.law.id not in audit.findings:
            _settle(audit, tally, idle)
    if any(tally.proved for tally in audit.tallies.values()):
        notes.append(ASSUMED)
    abstained = [(key, proof.abstained) for key, proof in audit.proofs.items() if proof.abstained]
    if abstained and audit.model.arrays == "torch":
        (length, kind, mode), why = abstained[0]
        notes.append(f"no proof ({mode}, {kind}, length {length}): {why}")
    notes.append(_evidence(audit))
    return notes


def _idle(streams: Mapping[str, Stream], moving: set[str]) -> str:
    names = [name for name, s in streams.items() if s.see != "never" and name not in moving]
    if names or not moving:
        return f"changing {', '.join(names or streams)} moves no output, so no leak could show"
    return ""


def _settle(audit: Audit, tally: Tally, idle: str) -> None:
    law_id = tally.law.id
    tally.doubt = tally.doubt or idle
    if not tally.cases:
        has_target = any(s.see == "before" for s in audit.model.streams.values())
        tally.reason = tally.reason or "no output is about a step that it could judge"
        if law_id not in ("model.length", "model.future") or (
            law_id == "model.future" and not has_target
        ):
            tally.doubt = tally.doubt or tally.reason
        return
    proofs = {
        key: p for key, p in audit.proofs.items() if key[1].startswith(_SCENES.get(law_id, ""))
    }
    covered = {key[0] for key in proofs} == set(audit.shape.lengths)
    clear = law_id in PROVABLE and covered and not any(p.suspects(law_id) for p in proofs.values())
    blurred = audit.blurred[law_id]
    # Rounding that joins steps, as an FFT's does, shows in float64 too. A small leak may not.
    if blurred and "float64" not in blurred and not clear:
        dtype, gap = next(iter(blurred.items()))
        tally.doubt = tally.doubt or (
            f"outputs move by {gap:.1e} of their size, which {dtype} cannot tell from rounding"
        )
    tally.proved = clear and not tally.doubt
    tally.reason = "by experiment"
    if tally.proved:
        modes = "; ".join(dict.fromkeys(key[2] for key in proofs))
        part = _PROVED_PART.get(law_id, "all values and weights")
        tally.reason = f"proved for {part}, at lengths {audit.shape.lengths}, in {modes}"


def _evidence(audit: Audit) -> str:
    model, dtypes = audit.model, " and ".join(sorted(audit.dtypes))
    if model.sandbox.modules:
        return f"experiments ran in {dtypes}, on its own weights and on moved ones"
    if model.arrays == "torch":
        return f"experiments ran in {dtypes}; no module was found, so pass model= to move weights"
    return (
        f"a function of {model.arrays} arrays allows only experiments in its own dtype ({dtypes}): "
        "no proof, no other modes, no moved weights"
    )
