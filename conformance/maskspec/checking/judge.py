"""Judging one call of a function by every law."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from maskspec.core.engine import Judge
from maskspec.core.findings import Finding
from maskspec.core.request import Request
from maskspec.runtime.randomness import reseed
from maskspec_spec.cases import Case, Subject
from maskspec_spec.contract import Contract
from maskspec_spec.contracts import contract_named
from maskspec_spec.law import Law, NoEvidence, Raised, Rank, Refused, Violation
from maskspec_spec.laws import laws_of
from maskspec_spec.probes import loosened_to, real_precision
from maskspec_spec.trial import Trial
from maskspec_strategies.recipe import Setup


def with_gate(request: Request) -> list[Law[Any]]:
    """That a subject returns is judged even when not selected, so that a crash never passes."""
    laws = laws_of(request.contract)
    return [law for law in laws if law.rank == Rank.GATE or law in request.laws]


def until_all_fail(request: Request, judge: Judge[Case]) -> Judge[Case]:
    """Once every selected law has failed, and none is waived, no crash could change the verdict."""
    selected = {law.id for law in request.laws}

    def judge_if_open(case: Case, unbroken: Sequence[Law[Any]]) -> Iterable[Finding]:
        is_open = request.accept or not selected or any(law.id in selected for law in unbroken)
        return judge(case, unbroken) if is_open else ()

    return judge_if_open


def _applies(law: Law[Any], contract: Contract, setup: Setup) -> bool:
    built_in = getattr(setup.options, law.needs or "", None) is not None
    return law.needs not in contract.optional or law.needs in setup.takes or built_in


def _judge_within_its_precision(law: Law[Any], trial: Trial) -> str:
    """Judge one law. If the subject passes only as it rounds below its dtype, say to what."""
    try:
        law.judge(trial)
    except Violation as violation:
        is_of_values = violation.comparison is not None and not violation.comparison.sight
        is_kernel = trial.case["q"] is not None
        if not (is_of_values and is_kernel and (coarser := real_precision(trial))):
            raise
        law.judge(loosened_to(coarser, trial))
        return coarser
    return ""


def judge_for(request: Request, subject: Subject, setup: Setup) -> Judge[Case]:
    contract = contract_named(request.contract)

    def judge(case: Case, laws: Sequence[Law[Any]]) -> Iterator[Finding]:
        trial = Trial(contract, setup.options, subject, case)
        finding = partial(Finding, size=trial.size)
        request.tick(f"a case of size {trial.size}", trial.size)
        reseed(request.seed)
        try:
            _ = trial.results
        except Violation as crash:
            may_refuse = case.has_grouped_heads and setup.options.key_heads is None
            if may_refuse and isinstance(crash, Raised):
                yield Finding("", "skipped", f"with fewer key heads it {crash}")
                return
            for gate in (law for law in laws if law.rank == Rank.GATE):
                yield finding(gate.id, "failed", str(crash), detail=(trial, crash))
            return
        except Refused:
            return
        except NoEvidence as breakdown:
            yield from (Finding(law.id, "unsure", str(breakdown)) for law in laws)
            return
        for law in laws:
            try:
                if not _applies(law, contract, setup):
                    raise NoEvidence(f"{request.name} takes no {law.needs}")
                precision = _judge_within_its_precision(law, trial)
            except NoEvidence as lack:
                yield finding(law.id, "skipped", str(lack))
            except Violation as violation:
                yield finding(law.id, "failed", str(violation), detail=(trial, violation))
            else:
                yield finding(law.id, "held", note=precision)

    return judge


def gaps_left_by_crashes(
    request: Request, setup: Setup, findings: Sequence[Finding]
) -> Iterator[Finding]:
    """A waived crash must not let the laws that it kept from running pass unjudged."""
    crashes = [law for law, _ in request.failures(findings) if law.rank == Rank.GATE]
    waived = all(law.id in (request.accept or {}) for law in crashes)
    reached = {each.law for each in findings}
    contract = contract_named(request.contract)
    for law in request.laws if crashes else ():
        if _applies(law, contract, setup) and (law.rank == Rank.CAUSE or law.id not in reached):
            reason = "no case that could judge it gave a result"
            yield Finding(law.id, "skipped", reason, applies=waived)
