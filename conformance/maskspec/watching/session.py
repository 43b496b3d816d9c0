"""One watched run of a training function, from its first line to the judgement."""

import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from maskspec import progress
from maskspec.evidence import Evidence
from maskspec.request import Request
from maskspec.targets import describe_error
from maskspec.watching import judgement
from maskspec.watching.checkpoints import CheckpointGuard
from maskspec.watching.interception import Interception, Stop, rank_count
from maskspec.watching.judgement import Judgement
from maskspec.watching.layout import tokenizer_among


@dataclass
class WatchedRun:
    request: Request
    steps: int
    tokenizer: Any
    pad_value: int | None
    ahead: int
    doubt: str = ""
    """Why the run settles nothing, though it may still show a fault."""
    notes: dict[str, None] = field(default_factory=dict)
    _judgement: Judgement | None = None
    _own_error: Exception | None = None
    _ranks: int = 1
    _rank: int = 0

    def __post_init__(self) -> None:
        self._interception = Interception(self._after_update, self._before_pass)

    def of(self, train: Callable[[], object]) -> Judgement:
        self._guard = CheckpointGuard(lambda: self._interception.paused)
        with self._guard, self._interception.installed():
            try:
                progress.announce("the script, before its first backward pass")
                with progress.running_the_subject():
                    train()
            except Stop as stop:
                self.doubt = str(stop)
            except (Exception, SystemExit) as error:
                self._after_crash(error)
            if self._judgement is None:
                self._judge_what_ran()
        if self._guard.has_acted:
            self.notes["checkpoints were neither written nor removed"] = None
        if self._own_error:
            raise self._own_error
        assert self._judgement is not None
        self._judgement.evidence += [
            Evidence(law.id, "unsure", self.doubt) for law in self.request.laws if self.doubt
        ]
        return self._judgement

    def _after_crash(self, error: BaseException) -> None:
        if self._judgement is not None:  # Its own clean-up has failed, after it was stopped.
            return
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        misses_its_checkpoint = self._guard.has_acted and isinstance(error, FileNotFoundError)
        if not (self._interception.updates and (is_clean_exit or misses_its_checkpoint)):
            traceback.print_exception(error)
            self.doubt = f"it {describe_error(error)}"

    def _before_pass(self) -> None:
        self._guard.tighten()
        if self._judgement is not None:  # The script has caught the first Stop.
            raise Stop(self.doubt)
        try:
            self.request.tick("the script, at or after a backward pass")
        except TimeoutError as limit:
            raise Stop(str(limit)) from None

    def _after_update(self) -> None:
        self._ranks = rank_count()
        self._rank = torch.distributed.get_rank() if self._ranks > 1 else 0
        if len(self._interception.updates) >= self.steps and self._judgement is None:
            self._judge(together=self._ranks > 1)
            raise Stop

    def _judge_what_ran(self) -> None:
        count = len(self._interception.updates)
        if not count:
            self.doubt = (
                self.doubt
                or "it ended before any optimizer step of torch.optim with a backward pass"
            )
            self._judgement = Judgement()
            return
        self.notes[f"it ended after {count} of {self.steps} optimizer steps"] = None
        if self._ranks > 1:  # The others may be gone, so waiting for them could hang.
            self.doubt = self.doubt or f"it ended before the ranks were compared: set steps={count}"
        self._judge(together=False)

    def _judge(self, together: bool) -> None:
        self.tokenizer = self.tokenizer or tokenizer_among(self._interception.nearby.values())
        prefix = f"rank {self._rank}, " if self._ranks > 1 else ""
        with (
            progress.running_the_subject(False),
            self._interception.pausing(),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", ".*global hooks")
            try:
                updates = self._interception.updates
                own = judgement.on_this_rank(
                    self.request, updates, prefix, self.tokenizer, self.pad_value, self.ahead
                )
            except Exception as error:
                # The other ranks are waiting, and the script is not to blame.
                why = f"maskspec itself crashed on rank {self._rank}"
                doubts = [Evidence(law.id, "unsure", why) for law in self.request.laws]
                self._own_error, own = error, Judgement(evidence=doubts)
            self._judgement = judgement.with_other_ranks(own) if together else own
