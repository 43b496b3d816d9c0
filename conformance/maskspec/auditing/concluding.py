"""What an audit's experiments and proofs add up to, law by law."""

from collections.abc import Collection, Mapping

from maskspec.auditing.plan import Place
from maskspec.auditing.proof import ASSUMED
from maskspec.auditing.running import Audit
from maskspec.reporting.verdict import Tally
from maskspec_spec.laws.models import SCOPES
from maskspec_spec.models import Stream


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
        notes.append(f"no proof ({mode}, {kind.value}, length {length}): {why}")
    return [*notes, _evidence(audit)] if audit.dtypes else notes


def _idle(streams: Mapping[str, Stream], moving: set[str]) -> str:
    names = [name for name, s in streams.items() if s.see != "never" and name not in moving]
    if names or not moving:
        return f"changing {', '.join(names or streams)} moves no output, so no leak could show"
    return ""


def _settle(audit: Audit, tally: Tally, idle: str) -> None:
    law_id = tally.law.id
    tally.doubt = tally.doubt or idle
    if not tally.cases:
        tally.reason = tally.reason or "no output is about a step that it could judge"
        # A model may refuse every prefix. One that predicts its last step only has a target.
        has_target = "model.target" in audit.tallies
        if law_id != "model.length" and not (law_id == "model.future" and has_target):
            tally.doubt = tally.doubt or tally.reason
        return
    proofs = {at: proof for at, proof in audit.proofs.items() if at.kind in SCOPES[law_id].kinds}
    covered = {at.length for at in proofs} == set(audit.shape.lengths)
    clear = covered and all(proof.proves(law_id) for proof in proofs.values())
    blurred = audit.blurred[law_id]
    # Rounding that joins steps, as an FFT's does, shows in float64 too. A small leak may not.
    if blurred and "float64" not in blurred and not clear:
        dtype, gap = next(iter(blurred.items()))
        tally.doubt = tally.doubt or (
            f"outputs move by {gap:.1e} of their size, which {dtype} cannot tell from rounding"
        )
    tally.proved = clear and not tally.doubt
    traced = SCOPES[law_id].provable and proofs and not any(p.abstained for p in proofs.values())
    tally.reason = "by experiment" + ", as the trace could not rule a leak out" * bool(traced)
    if tally.proved:
        tally.reason = f"proved for {SCOPES[law_id].provable}: {_places(proofs)}"


def _places(places: Collection[Place]) -> str:
    modes: dict[str, list[str]] = {}
    for mode in dict.fromkeys(place.mode for place in places):
        lengths = sorted({place.length for place in places if place.mode == mode})
        modes.setdefault(", ".join(map(str, lengths)), []).append(mode)
    return "; ".join(f"at length {lengths} in {', '.join(each)}" for lengths, each in modes.items())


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
