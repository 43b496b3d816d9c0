"""From what each law showed to one verdict. `check` and `audit` share every rule here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from maskspec.reporting.report import Counterexample, LawResult, LawStatus, Status
from maskspec_spec.errors import SetupError, unknown
from maskspec_spec.law import Law, Rank
from maskspec_spec.laws import LAWS, laws_of


@dataclass
class Tally:
    """The evidence on one law so far."""

    law: Law
    cases: int = 0
    counterexample: Counterexample | None = None
    reason: str = ""
    doubt: str = ""
    """Why its cases do not settle it."""
    proved: bool = False

    def result(self) -> LawResult:
        status: LawStatus = "proved" if self.proved else "held" if self.cases else "not_run"
        reason = self.reason
        if self.counterexample:
            status, reason = "failed", self.counterexample.message
        elif self.doubt:
            status, reason = "inconclusive", self.doubt
        return LawResult(
            self.law.id, status, self.law.summary, reason, self.cases, self.counterexample
        )


def selected_laws(
    contract: str, laws: Iterable[str] | None, accept: Mapping[str, str] | None
) -> list[Law]:
    known = {law.id: law for law in laws_of(contract)}
    if isinstance(laws, str) or not isinstance(accept, Mapping | None):
        raise SetupError("write laws=[id, ...] and accept={id: reason}")
    wanted = list(known if laws is None else laws)
    for law_id in (*wanted, *(accept or {})):
        if law_id not in known:
            raise unknown(f"{contract} law", law_id, known)
    for law_id, reason in (accept or {}).items():
        if not isinstance(reason, str) or not reason.strip():
            raise SetupError(f"give a reason for accepting {law_id}")
    return [law for law in known.values() if law.id in wanted]


def verdict(
    tallies: Iterable[Tally], accept: Mapping[str, str] | None
) -> tuple[Status, dict[str, LawResult]]:
    results = {tally.law.id: _waived(tally.result(), accept or {}) for tally in tallies}
    statuses = {result.status for result in results.values()}
    if "failed" in statuses:
        return "fail", results
    # That a subject returns at all is no evidence, unless nothing else was asked.
    asked = [r for r in results.values() if LAWS[r.law].rank != Rank.GATE] or results.values()
    judged = any(result.status != "not_run" for result in asked)
    return "pass" if judged and "inconclusive" not in statuses else "inconclusive", results


def _waived(result: LawResult, accept: Mapping[str, str]) -> LawResult:
    if result.law in accept and result.status == "failed":
        return replace(result, status="accepted", reason=accept[result.law])
    if result.law in accept and result.status in ("held", "proved"):
        stale = f"the law holds, so its waiver is stale: remove it ({accept[result.law]})"
        return replace(result, status="failed", reason=stale)
    if result.law in accept and result.status == "not_run":
        return replace(result, reason=f"{result.reason}, so its waiver does nothing")
    return result
