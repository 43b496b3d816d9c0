"""The verdict, as a pure function of the evidence. Every entrance shares these rules."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from maskspec.core.findings import DOUBTS, Evidence, Outcome
from maskspec.reporting.report import LawResult, LawStatus, Status
from maskspec_spec.law import Law, Rank


def verdict(
    laws: Sequence[Law[Any]],
    evidence: Sequence[Evidence],
    named: Collection[str] = (),
    accept: Mapping[str, str] | None = None,
) -> tuple[Status, dict[str, LawResult]]:
    """`named` laws were asked for by id, so they must not pass unjudged."""
    results = {}
    for law in laws:
        result = _result(law, [each for each in evidence if each.law == law.id])
        if result.status == "not_run" and law.id in named:
            reason = f"it is named in laws, but cannot run: {result.reason}"
            result = replace(result, status="inconclusive", reason=reason)
        results[law.id] = _waived(result, accept or {})
    statuses = {result.status for result in results.values()}
    if "failed" in statuses:
        return "fail", results
    # That a subject returns at all is no evidence, unless nothing else was asked.
    asked = [law for law in laws if law.rank != Rank.GATE] or laws
    judged = any(results[law.id].status != "not_run" for law in asked)
    return "pass" if judged and "inconclusive" not in statuses else "inconclusive", results


def with_unmoved_settled(evidence: Sequence[Evidence]) -> list[Evidence]:
    """A law that something must move fails if every case ran, and nothing ever did."""
    unsettled = {e.law for e in evidence if e.outcome in ("held", *DOUBTS)}
    unmoved = {e.law: e for e in reversed(evidence) if e.outcome == "unmoved"}
    failed = [replace(e, outcome="failed") for law, e in unmoved.items() if law not in unsettled]
    return [*evidence, *failed]


def _result(law: Law[Any], evidence: Iterable[Evidence]) -> LawResult:
    found: dict[Outcome, list[Evidence]] = defaultdict(list)
    for each in evidence:
        found[each.outcome].append(each)
    held = len(found["held"] + found["rounding"] + found["rounding in float64"])
    proved = bool(found["proved"] or found["covered"]) and not found["unproved"]
    doubts = [each for outcome in DOUBTS for each in found[outcome]]
    # Rounding that joins steps, as an FFT's does, shows in float64 too. A small leak may not.
    explained = {each.mode for each in found["rounding in float64"]}
    doubts += [each for each in found["rounding"] if not proved and each.mode not in explained]
    if not held:
        doubts += found["nothing judged"]

    status: LawStatus
    if found["failed"]:
        status, reason = "failed", found["failed"][0].reason
    elif doubts:
        status, reason = "inconclusive", doubts[0].reason
    elif not held:
        lacks = found["untried"] + found["not applicable"]
        status, reason = "not_run", lacks[0].reason if lacks else "no case could judge it"
    elif proved and found["covered"]:
        traces = found["covered"] + found["proved"]
        sampled = ", ".join(sorted({name for each in found["covered"] for name in each.sampled}))
        part = f"by experiment, and for {law.provable_part} " if law.provable_part else ""
        status = "held"
        reason = (
            f"{part}every pair of steps is covered {_places(traces)}: "
            f"{sampled} kept steps apart when sampled, and the rest is traced"
        )
    elif proved and law.provable_part:
        places = _places(found["proved"])
        status, reason = "held", f"by experiment, and proved for {law.provable_part}: {places}"
    elif proved:
        status, reason = "proved", f"proved {_places(found['proved'])}"
    elif cleared := [each for each in found["cleared"] if each.columns]:
        status = "held"
        reason = (
            "by experiment, and every pair of steps is covered: "
            f"{_places(cleared)} by a trace that holds for the sampled values and weights"
        )
        if sampled := ", ".join(sorted({name for each in cleared for name in each.sampled})):
            reason += f", round {sampled}, which kept steps apart when sampled"
    else:
        status, reason = "held", "by experiment" if found["unproved"] else ""
    return LawResult(law.id, status, law.summary, reason, held + len(found["failed"]))


def _places(proofs: Sequence[Evidence]) -> str:
    conditions: dict[str, list[str]] = {}
    for condition in dict.fromkeys(proof.condition for proof in proofs):
        sizes = sorted({proof.size for proof in proofs if proof.condition == condition})
        conditions.setdefault(", ".join(map(str, sizes)), []).append(condition)
    return "; ".join(f"at length {sizes} in {' / '.join(c)}" for sizes, c in conditions.items())


def _waived(result: LawResult, accept: Mapping[str, str]) -> LawResult:
    if result.law in accept and result.status == "failed":
        return replace(result, status="accepted", reason=accept[result.law])
    if result.law in accept and result.status in ("held", "proved"):
        stale = f"the law holds, so its waiver is stale: remove it ({accept[result.law]})"
        return replace(result, status="failed", reason=stale)
    if result.law in accept and result.status == "not_run":
        return replace(result, reason=f"{result.reason}, so its waiver does nothing")
    return result
