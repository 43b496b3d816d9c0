"""Judging the updates that were recorded, on this rank and with all the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from maskspec.core import engine
from maskspec.core.findings import Finding, Proof
from maskspec.core.request import Request
from maskspec.reporting.report import Counterexample, Picture, Scored
from maskspec.runtime.randomness import random_state_kept
from maskspec.watching.interpretation import interpreted
from maskspec.watching.passes import BackwardPass
from maskspec.watching.preview import preview
from maskspec.watching.replay import Replay, audited
from maskspec_spec.law import Law, NoEvidence, Unsure
from maskspec_spec.laws.training import NOT_IN_AN_INPUT
from maskspec_spec.training import MicroBatch, StepViolation, Update

_UNLEARNT = {
    "pads": "not learnt: the call has no mask, so declare pad_value if it has pads",
    "documents": "not learnt: the call has no position ids, segment ids or offsets",
    "end of sequence": "not learnt: pass tokenizer",
}


@dataclass
class Judgement:
    updates: list[list[MicroBatch]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    proofs: list[Proof] = field(default_factory=list)
    counterexamples: dict[str, Counterexample] = field(default_factory=dict)
    rows: dict[str, list[Picture]] = field(default_factory=dict)
    """By law, the rows that show its failure."""
    notes: list[str] = field(default_factory=list)
    scored: dict[str, Scored | None] = field(default_factory=dict)
    """What to show, by the law that leads the report, and under "" for none."""


def on_this_rank(
    request: Request,
    updates: Sequence[Sequence[BackwardPass]],
    prefix: str,
    tokenizer: Any,
    pad_value: int | None,
    ahead: int,
) -> Judgement:
    """What needs the model: reading the micro-batches, and auditing their calls."""
    with random_state_kept(), np.errstate(all="ignore"):
        found = interpreted(updates, prefix, tokenizer, pad_value, ahead, request.seed)
        judgement = Judgement(found.updates)
        by_experiment = [law for law in request.laws if not law.judges_updates]
        for batch, replay in () if found.replay_doubt else found.replays.values():
            laws = [law for law in by_experiment if law.id not in judgement.counterexamples]
            skip = batch.tokens.ahead if batch.tokens else ahead
            findings, proofs, failures = audited(replay, laws, request.seed, skip, request.tick)
            judgement.proofs += proofs
            for law in (law for law in laws if law.needs == "valid"):
                if doubt := _doubt_about_pads(batch, replay, law.id in failures):
                    findings = [each for each in findings if each.law != law.id]
                    findings.append(Finding(law.id, "unsure", doubt))
                    failures.pop(law.id, None)
            judgement.findings += [replace(each, detail=None) for each in findings]
            for law in (law for law in laws if law.id in failures):
                shown, (row, steps) = failures[law.id]
                # If a step reads itself, no module is at fault, but the targets are.
                in_a_module = shown.details.get("crosses", "").startswith("in ")
                details = dict(shown.details) if in_a_module and len(set(steps)) > 1 else {}
                details |= {"mend": law.mend} if law.mend else {}
                judgement.counterexamples[law.id] = replace(shown, call=batch.name, details=details)
                judgement.rows[law.id] = preview(batch, tokenizer, row, steps)
    for law in request.laws:
        doubt = found.targets_doubt if law.needs == "targets" else ""
        doubt = doubt or ("" if law.judges_updates and found.updates else found.replay_doubt)
        lack = NOT_IN_AN_INPUT if law.needs == "targets" else "the call has no input with steps"
        if doubt:
            judgement.findings.append(Finding(law.id, "unsure", doubt))
        elif not law.judges_updates:
            judgement.findings.append(Finding(law.id, "skipped", lack))
    learnt = found.sources | {
        topic: why for topic, why in _UNLEARNT.items() if topic not in found.sources
    }
    judgement.notes = [f"{topic}: {source}" for topic, source in learnt.items()]
    return judgement


def _doubt_about_pads(batch: MicroBatch, replay: Replay, has_failed: bool) -> str:
    """Where pads are known only by their id, experiments on them can miss a leak, or make one."""
    tables = [m for m in replay.reading.call.module.modules() if isinstance(m, torch.nn.Embedding)]
    has_zero_row = any(
        t.padding_idx is not None and not t.weight[t.padding_idx].any() for t in tables
    )
    if has_failed and replay.padded_by_id and has_zero_row:
        return (
            "the call has no padding mask, and scored predictions read the pads' embedding: that "
            "is right only if its zeros cancel out, as in a sum, so pass a mask, or use audit"
        )
    valid = batch.tokens.valid if batch.tokens else None
    if valid is not None and replay.batch.valid.all() and (valid[:, 1:] > valid[:, :-1]).any():
        return "it has pads on the left and no mask for them: pass one, or pad on the right"
    return ""


def with_other_ranks(own: Judgement) -> Judgement:
    """Every rank calls this at the same optimizer step, and gets the same result."""
    ranks: list[Any] = [None] * torch.distributed.get_world_size()
    # NCCL would gather through the current device, which a script need not have set.
    on_the_cpu = torch.distributed.new_group(backend="gloo")
    torch.distributed.all_gather_object(ranks, own, on_the_cpu)
    merged = Judgement([[] for _ in own.updates], notes=ranks[0].notes)
    for each in ranks:
        for update, more in zip(merged.updates, each.updates, strict=False):
            update.extend(more)
        merged.findings += each.findings
        merged.proofs += each.proofs
        merged.counterexamples = each.counterexamples | merged.counterexamples
        merged.rows = each.rows | merged.rows
    return merged


def one_after_another(parts: Sequence[Judgement]) -> Judgement:
    """Of processes that trained each by itself. The first one's failure of a law is shown."""
    merged = Judgement(notes=[*dict.fromkeys(note for each in parts for note in each.notes)])
    for each in parts:
        merged.updates += each.updates
        merged.findings += each.findings
        merged.proofs += each.proofs
        merged.counterexamples = each.counterexamples | merged.counterexamples
        merged.scored = each.scored | merged.scored
    return merged


def of_updates(judgement: Judgement, laws: Sequence[Law[Any]], tokenizer: Any) -> Judgement:
    """With the laws that need only what was recorded."""
    due = [law for law in laws if law.judges_updates and any(judgement.updates)]
    findings = engine.search([({}, judgement.updates)], due, _judge)
    counterexamples, rows = dict(judgement.counterexamples), dict(judgement.rows)
    for each in (each for each in findings if each.status == "failed"):
        fault: StepViolation = each.detail
        counterexamples[each.law] = Counterexample(
            str(fault), fault.batch.name, details={"mend": fault.mend}
        )
        rows[each.law] = preview(fault.batch, tokenizer, fault.row, fault.steps)
    return replace(
        judgement,
        findings=[*(replace(each, detail=None) for each in findings), *judgement.findings],
        counterexamples=counterexamples,
        scored={law: _scored(judgement, rows.get(law), tokenizer) for law in ("", *rows)},
    )


def _judge(updates: Sequence[Update], laws: Sequence[Law[Any]]) -> Iterator[Finding]:
    for law in laws:
        try:
            law.judge(updates)
        except StepViolation as fault:
            yield Finding(law.id, "failed", str(fault), detail=fault)
        except Unsure as doubt:
            yield Finding(law.id, "unsure", str(doubt))
        except NoEvidence as lack:
            yield Finding(law.id, "skipped", str(lack))
        else:
            yield from (Finding(law.id, "held") for update in updates for _ in update)


def _scored(judgement: Judgement, rows: list[Picture] | None, tokenizer: Any) -> Scored | None:
    batches = [batch for update in judgement.updates for batch in update]
    if not batches:
        return None
    targets = sum(int(batch.scoring.scored.sum()) for batch in batches)
    real = [
        (b.tokens.valid | b.scored_steps()).sum()
        if b.tokens and b.tokens.valid is not None
        else b.scoring.scored.size
        for b in batches
    ]
    per_row = np.concatenate([batch.scoring.scored.any(axis=1) for batch in batches])
    rows = preview(batches[0], tokenizer) if rows is None else rows
    return Scored(targets, int(sum(real)), int((~per_row).sum()), len(per_row), rows)
