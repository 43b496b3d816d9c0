"""Judging the evaluations that were recorded."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from maskspec.core.findings import Finding
from maskspec.core.request import Request
from maskspec.reading.drafts import Drafted
from maskspec.reading.loss_terms import Declared, ReadTerm
from maskspec.reading.passes import Pass
from maskspec.tape.graph import ancestors
from maskspec.tape.replay import replaying
from maskspec.watching import judgement
from maskspec.watching.evaluations import Evaluation
from maskspec.watching.judgement import Judgement
from maskspec.watching.loaders import Loaders
from maskspec.watching.overlap import overlap
from maskspec_spec.law import Law, NoEvidence, require
from maskspec_spec.laws.evaluation import rows_are_unseen
from maskspec_spec.training import MicroBatch, Overlap


class EvaluationJudge:
    """Each evaluation is judged once, as soon as it is needed to decide whether to go on."""

    def __init__(
        self, request: Request, laws: Sequence[Law[Any]], declared: Declared, loaders: Loaders
    ) -> None:
        self._request, self._declared, self._loaders = request, declared, loaders
        self._laws = laws
        self._judged: dict[Evaluation, tuple[Judgement, list[ReadTerm]]] = {}
        self._overlaps: dict[Evaluation, Overlap | str] = {}
        self.doubt = ""
        """Why a term of an evaluation could not be read."""

    def take(self, evaluations: Sequence[Evaluation], read: Callable[[Pass], Drafted]) -> None:
        for evaluation in (each for each in evaluations if each not in self._judged):
            names = {
                read(p): f"{evaluation.name}, batch {n}" for n, p in enumerate(evaluation.passes, 1)
            }
            with replaying():
                terms, doubts = judgement.read_terms(names, self._declared)
                terms = {step: _without_raw_operands(own) for step, own in terms.items()}
                every = [each for own in terms.values() for each in own]
                found = judgement.held_to_limits(self._request, self._laws, every, self._declared)
            found.updates = [
                [MicroBatch(names[s], [each.term for each in terms[s]])] for s in terms
            ]
            found = judgement.of_updates(found, self._laws, self._declared.tokenizer)
            if any(each.term.pads_are_marked and _counts_pads(each) for each in every):
                found.notes.append(
                    f"{evaluation.name}: pads go into its score beside something that marks them, "
                    "and whether they are counted could not be seen further"
                )
            self.doubt = next(iter(doubts), self.doubt)
            self._judged[evaluation] = found, every

    @property
    def has_an_unseen_one(self) -> bool:
        """Or one of which that cannot be told. Until then, only the training loss was measured."""
        own = [each for each in self._judged if not self._is_of_training(each)]
        return any(not getattr(self._overlap(each), "is_whole", False) for each in own)

    def _is_of_training(self, evaluation: Evaluation) -> bool:
        return evaluation.epoch is not None and evaluation.epoch.loader in self._loaders.training

    def _overlap(self, evaluation: Evaluation) -> Overlap | str:
        """Or why it is not known."""
        terms, epoch = self._judged[evaluation][1], evaluation.epoch
        if evaluation not in self._overlaps:
            try:
                require(any(law.id == "eval.unseen" for law in self._laws), "it is not asked for")
                require(
                    terms and epoch and self._loaders.training,
                    "it needs a DataLoader for training, and one for evaluation",
                )
                assert epoch is not None
                self._request.tick("reading the training data")
                with replaying():
                    self._overlaps[evaluation] = overlap(
                        terms[0],
                        evaluation.samples,
                        epoch.loader,
                        [*self._loaders.training],
                        self._declared.tokenizer,
                    )
            except (NoEvidence, TimeoutError) as lack:
                self._overlaps[evaluation] = str(lack)
        return self._overlaps[evaluation]

    def judgement(self) -> Judgement:
        parts = [found for found, terms in self._judged.values() if terms]
        found = sum(parts, Judgement())
        own = [e for e, (_, terms) in self._judged.items() if terms and not self._is_of_training(e)]
        results = [self._overlap(each) for each in own]
        for law in (law for law in self._laws if law.id == "eval.unseen" and parts):
            with judgement.judging(found, law.id, "", None):
                overlaps = [each for each in results if isinstance(each, Overlap)]
                unknown = [each for each in results if isinstance(each, str)]
                # One that cannot be read may be the unseen one.
                overlaps = [each for each in overlaps if not (unknown and each.is_whole)]
                require(overlaps, next(iter(unknown), "only the training loader is evaluated"))
                rows_are_unseen(overlaps)
                found.findings.append(Finding(law.id, "held"))
        shown = next((self._judged[each][0] for each in own), found)
        return replace(found, updates=[], reads={}, scored=None, evaluated=shown.scored)


def _counts_pads(read: ReadTerm) -> bool:
    return bool((read.term.scored & read.term.at_targets(read.term.steps.pads)).any())


def _without_raw_operands(terms: Sequence[ReadTerm]) -> list[ReadTerm]:
    """All but the pairs of logits and labels that a loss shifts, and that also leave torch raw."""
    losses = [each for each in terms if each.draft.parts[0].meeting.form != "paired"]

    def is_raw(pair: ReadTerm) -> bool:
        meeting = pair.draft.parts[0].meeting
        size = meeting.target.size
        copies = ancestors([meeting.target], lambda v: all(i.size == size for i in v.inputs))
        return meeting.has_left and any(
            loss.term.steps.offset != pair.term.steps.offset
            and {*copies}.intersection(ancestors([loss.draft.parts[0].meeting.target]))
            for loss in losses
        )

    return [each for each in terms if not is_raw(each)]
