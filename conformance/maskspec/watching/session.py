"""One process's part in a watched run, from the script's first line to the judgement."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import NoReturn
from unittest.mock import patch

import torch

from maskspec.core.findings import Finding
from maskspec.core.request import Request
from maskspec.core.targets import describe_error
from maskspec.reading.batches import Declared
from maskspec.reading.drafts import Drafted, drafted
from maskspec.reading.passes import Pass
from maskspec.reading.special_ids import special_ids, tokenizer_among
from maskspec.reporting import progress
from maskspec.taint.labelling import Labelled
from maskspec.taint.memo import Memo
from maskspec.undo.lifetime import UndoSession
from maskspec.watching import judgement
from maskspec.watching.children import Family
from maskspec.watching.evaluation_judgement import EvaluationJudge
from maskspec.watching.evaluations import Evaluation
from maskspec.watching.guard import Guard, Refused, Stop
from maskspec.watching.interception import Interception, rank_count
from maskspec.watching.judgement import Judgement
from maskspec.watching.leftovers import busy_threads, stop_past_its_except
from maskspec.watching.options import WatchOptions

_exit_at_once = os._exit
_LABEL_BYTES = 2**27
FURTHER_STEPS = 8
"""After those that are judged, so many are run in the hope of an evaluation."""
_LONGEST_WAIT = 32
"""Calls of an evaluation, after those that are judged."""


class WatchedRun:
    """The first process calls `of`. In any other, the first backward pass sets this going."""

    def __init__(self, guard: Guard, family: Family) -> None:
        self._guard, self._family = guard, family
        self.interception = Interception(self._after_update, self._before_pass, self._read)
        self._labels = Memo[Labelled](_LABEL_BYTES)
        self.interception.on_evaluation = self._during_evaluation
        self._is_over = False
        """Whether the script has been told to stop."""
        self._training_only = ""
        self._doubt = ""
        """Why the run settles nothing, though it may still show a fault."""
        self._judgement: Judgement | None = None
        self._own_error: Exception | None = None
        self._training_process: int | None = None
        self._is_ending, self._stops_caught = False, 0
        self._notes: list[str] = []
        self._ranks, self.rank = 1, 0
        self.was_gathered = False
        """Whether every rank of a group has this same judgement."""

    @cached_property
    def options(self) -> WatchOptions:
        return self._family.options()

    @cached_property
    def _request(self) -> Request:
        options = self.options
        return Request(sys.argv[0], "train", False, options.seed, options.seconds, options.laws, {})

    def of(
        self,
        train: Callable[[], object],
        request: Request,
        options: WatchOptions,
        files: UndoSession,
        guards: ExitStack,
    ) -> Judgement:
        self._request, self.options = request, options
        older_threads = threading.enumerate()
        with self.interception.installed(), self._family.started(files, options, self._on_idle):
            guards.enter_context(self._guard.installed())
            try:
                self._run(train)
            except Refused:
                pass
            except Stop as stop:
                self._training_only = self._training_only or str(stop)
                self._doubt = self._doubt or ("" if self._judgement else str(stop))
            except (Exception, SystemExit) as error:
                self._after_crash(error)
            if not self._family.is_first_process:  # A fork has run on to the script's end.
                self._end_child()
            found = self._with_children()
            # The command line waits for the process to die.
            if progress.supervisor is None and (names := busy_threads(older_threads)):
                found.notes.append(f"still running, and no longer watched: {', '.join(names)}")
        if self._own_error:
            raise self._own_error
        return found

    def _run(self, train: Callable[[], object]) -> None:
        def exit_by_exception(code: int) -> NoReturn:
            if self._family.is_first_process and threading.current_thread() is own_thread:
                raise SystemExit(code)
            _exit_at_once(code)

        own_thread, tracing = threading.current_thread(), sys.gettrace()
        progress.announce("the script, before its first backward pass")
        try:
            with progress.running_the_subject(), patch.object(os, "_exit", exit_by_exception):
                train()
        finally:
            self._is_ending = True
            if self._stops_caught:
                sys.settrace(tracing)

    def _with_children(self) -> Judgement:
        parts: list[Judgement] = self._family.judgements()
        if parts and not self.was_gathered:
            self._notes.append(
                f"{len(parts)} of the processes that it started trained, and gave a verdict"
            )
        if self._training_process is not None or not parts:
            parts.insert(0, self._conclusion())
        found = sum(parts, Judgement())
        has_trained = self._training_process is not None
        # The crash of a rank ends the others with errors of their own, which say less.
        doubts = (
            []
            if self.was_gathered or (has_trained and self._ranks == 1)
            else self._family.crashes()
        )
        if not self.was_gathered and self._family.still_training():
            doubts.append("another of its processes trained, and was not judged")
        found.findings[:0] = self._unsure(next(iter(doubts), ""))
        found.findings += self._unsure(self._doubt)
        found.notes += filter(None, [*self._notes, self._guard.refused_action])
        return found

    def _conclusion(self) -> Judgement:
        evaluated = self._evaluated()
        if self._judgement is None:
            self._judge_what_ran(has_evaluated=bool(evaluated.evaluated))
        assert self._judgement is not None
        found = self._judgement + evaluated + Judgement(findings=self._unsure(self._doubt))
        if not evaluated.evaluated:
            skipped = (law.id for law in self._request.laws if law.id.startswith("eval."))
            found.training_only = self._why_training_only()
            found.findings += [Finding(each, "skipped", found.training_only) for each in skipped]
        return found

    @property
    def _wants_evaluation(self) -> bool:
        is_asked = any(law.id.startswith("eval.") for law in self._request.laws)
        return self.options.evaluation and is_asked

    @cached_property
    def _declared(self) -> Declared:
        options, modules = self.options, [*self.interception.modules]
        tokenizer = options.tokenizer or tokenizer_among(self.interception.nearby.values())
        special = special_ids(modules, tokenizer, options.pad_value, options.eos)
        return Declared(special, tokenizer, options.see, options.ahead, bool(options.score))

    @cached_property
    def _evaluation_judge(self) -> EvaluationJudge:
        return EvaluationJudge(self._request, self._declared, self.interception.loaders)

    def _evaluated(self) -> Judgement:
        """Of the evaluations so far."""
        if not self._wants_evaluation:
            return Judgement()
        with self._judging():
            self.interception.evaluations.end_the_batch()
            self._evaluation_judge.take(self.interception.evaluations.read, self._read)
            return self._evaluation_judge.judgement()
        return Judgement(findings=self._unsure(f"maskspec itself crashed on rank {self.rank}"))

    def _why_training_only(self) -> str:
        if not self._wants_evaluation:
            return "evaluation was not asked for"
        if self.interception.evaluations.found:
            unread = "no prediction meets a target in torch, or leaves torch beside one"
            return f"its evaluation could not be read: {self._evaluation_judge.doubt or unread}"
        ending = self._training_only or self._guard.refused_action or "the script ended first"
        return f"evaluation was not reached: {ending}"

    @contextmanager
    def _judging(self) -> Iterator[None]:
        """The other ranks may be waiting, and the script is not to blame for a crash of ours."""
        with progress.running_the_subject(False), self.interception.pausing():
            try:
                yield
            except Exception as error:
                self._own_error = error

    def _unsure(self, why: str) -> list[Finding]:
        return [Finding(law.id, "unsure", why) for law in self._request.laws if why]

    def _after_crash(self, error: BaseException) -> None:
        # After a judgement, it is the script's own clean-up that fails, or a launcher's.
        is_launcher = self._training_process is None and self._family.judgements()
        is_judged = self._judgement is not None or is_launcher
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        has_trained = self.interception.updates or self.interception.pending
        has_run = has_trained or self.interception.evaluations.found
        if self._judgement is not None and not (self._is_over or is_clean_exit):
            cut = "after its epoch was cut short, " if self.interception.loaders.was_cut else ""
            self._training_only = f"{cut}it {describe_error(error)}"
        if not (is_judged or (has_run and is_clean_exit)):
            traceback.print_exception(error)
            self._doubt = f"it {describe_error(error)}"

    def _on_idle(self) -> None:
        if self._training_process is None and not self._is_ending:
            self._notes.append("it was stopped while it waited for a process that had been judged")
            raise Stop

    def _before_pass(self) -> None:
        if not self._family.is_watched:
            self.interception.paused = True
            return
        if self._training_process != os.getpid():
            self._start_training()
        if self._is_over:  # The script has caught the first Stop.
            self._stops_caught += 1
            stop_past_its_except(self._stops_caught, WatchedRun._run.__code__)
        self._guard.before_pass()
        try:
            self._request.tick("the script, at or after a backward pass")
        except TimeoutError as limit:
            self._training_only = str(limit)
            self._stop("" if self._judgement else str(limit))

    def _read(self, step: Pass) -> Drafted:
        try:
            with progress.running_the_subject(False):
                return drafted(step, self._labels, self._request.tick)
        except Exception as error:  # The script is not to blame, and must not see it.
            self._own_error = error
            return Drafted([], step.is_finite, f"maskspec itself crashed on rank {self.rank}")

    def _start_training(self) -> None:
        self._training_process = os.getpid()
        if (ranks := rank_count()) > 1:
            self._ranks, self.rank = ranks, torch.distributed.get_rank()
        if not self._family.is_first_process:
            self.interception.forget_passes()  # A fork starts with its parent's.
            self._family.note_training()
            self._family.at_the_end = self._hand_in  # In case it ends by itself.
            atexit.register(self._hand_in)

    def _after_update(self) -> None:
        further = len(self.interception.updates) - self.options.steps
        if further < 0 or self._is_over:
            return
        if self._judgement is None:
            self._judge(together=rank_count() > 1)
            self.interception.is_reading = False
        if not self._wants_evaluation or judgement.on_any_rank(self._has_seen_enough()):
            self._stop()
        if further == FURTHER_STEPS:
            self._training_only = (
                f"none came within {self.options.steps + further} steps: raise steps"
            )
            self._stop()
        self.interception.loaders.cut_the_epoch()

    def _has_seen_enough(self) -> bool:
        """A script that has scored only its training data may yet score other data."""
        evaluations = self.interception.evaluations
        with self._judging():
            self._evaluation_judge.take(evaluations.read, self._read)
            has_loaders = bool(self.interception.loaders.training)
            is_after_training = len(self.interception.updates) > self.options.steps
            is_unreadable = is_after_training and bool(evaluations.found) and not evaluations.read
            is_seen = self._evaluation_judge.has_an_unseen_one or (
                evaluations.read and not has_loaders
            )
            return bool(is_seen or is_unreadable)
        return True

    def _during_evaluation(self, current: Evaluation) -> None:
        """A long one is not waited for, though a short one is, since another may follow it."""
        is_long = current.unrecorded_calls == _LONGEST_WAIT and bool(current.passes)
        if is_long and self._judgement is not None and self._ranks == 1 and self._has_seen_enough():
            self._notes.append(f"it was stopped during {current.name}, so no later one was judged")
            self._stop()

    def _stop(self, doubt: str = "") -> NoReturn:
        self._doubt, self._is_over = self._doubt or doubt, True
        if not self._family.is_first_process:
            self._end_child()
        raise Stop

    def _end_child(self) -> NoReturn:
        """An exception would look like a crash to the launcher, which would end the others."""
        self._hand_in()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        self._family.end_the_shells_above()
        _exit_at_once(0)

    def _hand_in(self) -> None:
        if self._family.is_watched and self._training_process == os.getpid():
            error = sys.exc_info()[1] or getattr(sys, "last_value", None)
            if self._judgement is None:
                self._family.note_crash(error)
            if isinstance(error, Stop) and not isinstance(error, Refused):
                self._doubt = self._doubt or str(error)
            found = self._conclusion()
            self._family.hand_in(None if self.was_gathered and self.rank else found)

    def _judge_what_ran(self, has_evaluated: bool) -> None:
        refusal, steps = self._guard.refused_action, self.options.steps
        with suppress(Stop), self.interception.tape.paused():
            self.interception.notice_an_update_by_hand()
        if self._judgement is not None:
            return
        updates, pending = self.interception.updates, self.interception.pending
        is_unfinished = not updates and bool(pending)
        if is_unfinished and (refusal or not self.interception.has_optimizer):
            updates.append(pending)
        if has_evaluated and not (updates or pending or self._training_process):
            skipped = (law.id for law in self._request.laws if not law.id.startswith("eval."))
            self._judgement = Judgement(
                findings=[Finding(n, "skipped", "it does not train") for n in skipped]
            )
            self._doubt = self._doubt or self._guard.refused_write
            return
        if not updates:
            self._doubt = (
                self._guard.refused_write
                or self._doubt
                or refusal
                or "it ended before any optimizer step of torch.optim with a backward pass"
            )
            self._judgement = Judgement()
            return
        if self._ranks > 1:  # The others may be gone, so waiting for them could hang.
            advice = refusal or f"if it has no more steps, set steps={len(updates)}"
            self._doubt = self._doubt or f"it ended before the ranks were compared: {advice}"
        found = self._judge(together=False)
        found.notes.append(
            f"it ended after {len(updates) - is_unfinished} of {steps} optimizer steps"
        )
        if is_unfinished:
            why = "no update was completed, so which micro-batches belong together is not known"
            found.findings += [each for each in self._unsure(why) if each.law == "train.weights"]

    def _judge(self, together: bool) -> Judgement:
        self._is_ending = not self._wants_evaluation
        prefix = f"rank {self.rank}, " if self._ranks > 1 else ""
        own = Judgement(findings=self._unsure(f"maskspec itself crashed on rank {self.rank}"))
        with self._judging():
            try:
                own = judgement.on_this_rank(
                    self._request, self.interception.updates, prefix, self._declared
                )
            except Refused as refusal:
                own = Judgement(findings=self._unsure(f"in the model's own call, {refusal}"))
        # A script that goes on without one of its writes may be reading older data.
        own.findings += self._unsure(self._guard.refused_write)
        with self._judging():
            if together:
                own, self.was_gathered = judgement.with_other_ranks(own), True
            laws = [law for law in self._request.laws if not law.id.startswith("eval.")]
            own = judgement.of_updates(own, laws, self._declared.tokenizer)
        self._judgement = own
        return own
