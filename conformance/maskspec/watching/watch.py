"""`maskspec.watch`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.util import get_temp_dir
from numbers import Integral
from os import getpid
from typing import TYPE_CHECKING, Any

from maskspec.core import targets
from maskspec.core.request import Request, one_at_a_time
from maskspec.reporting.report import ConformanceError, Report
from maskspec_spec.errors import SetupError, check_count

if TYPE_CHECKING:
    from maskspec.undo.lifetime import UndoSession


@one_at_a_time
def watch(
    train: Callable[[], object],
    *,
    steps: int = 2,
    raises: bool = True,
    laws: Iterable[str] | None = None,
    accept: Mapping[str, str] | None = None,
    seed: int = 0,
    tokenizer: Any = None,
    pad_value: int | None = None,
    ahead: int = 1,
    seconds: float | None = None,
    target: Sequence[str] | None = None,
) -> Report:
    """Find out whether a training step is right, on its own batches.

    `train` is a function of nothing, such as `trainer.train`. It runs until its `steps`-th
    optimizer step. No update is applied, and every file that it changes is put back.

    Args:
        tokenizer: Decodes the rows that the report shows, and gives the pad and EOS ids.
        pad_value: The pad id, for a call that has no mask.
        ahead: 2 declares that each prediction skips one token, and so on.
        raises, seed, seconds, laws, accept, target: As for `check`.
    """
    __tracebackhide__ = True
    from maskspec.undo.lifetime import files_put_back

    get_temp_dir()  # multiprocessing makes it once for good, so it must not be taken for train's.
    with files_put_back() as files, ExitStack() as guards:
        guards.callback(setattr, sys, "dont_write_bytecode", sys.dont_write_bytecode)
        sys.dont_write_bytecode = True
        report, _ = watched(
            train,
            files,
            guards,
            steps=steps,
            laws=laws,
            accept=accept,
            seed=seed,
            tokenizer=tokenizer,
            pad_value=pad_value,
            ahead=ahead,
            seconds=seconds,
            target=target,
        )
    report = replace(report, notes=[*report.notes, *files.notes])
    if raises and not report:
        raise ConformanceError(report)
    return report


def watched(
    train: Callable[[], object],
    files: "UndoSession",
    guards: ExitStack,
    *,
    steps: int = 2,
    laws: Iterable[str] | None = None,
    accept: Mapping[str, str] | None = None,
    seed: int = 0,
    tokenizer: Any = None,
    pad_value: int | None = None,
    ahead: int = 1,
    seconds: float | None = None,
    target: Sequence[str] | None = None,
) -> tuple[Report, bool]:
    """The report, and whether another rank gives the same one. The guard lasts as `guards` does."""
    request = Request(train, "train", False, seed, seconds, laws, accept)
    check_count("steps", steps, 1)
    check_count("ahead", ahead, 1)
    if not isinstance(pad_value, Integral | None):
        raise SetupError(f"pad_value must be a whole number, not {pad_value!r}")
    if tokenizer is not None and not hasattr(tokenizer, "decode"):
        raise SetupError(
            f"tokenizer must have a decode method, which {type(tokenizer).__name__} lacks"
        )
    targets.optional_inputs(train, (), ())

    from maskspec.watching.children import Family  # These load torch, which `--help` must not.
    from maskspec.watching.guard import Guard
    from maskspec.watching.options import WatchOptions
    from maskspec.watching.session import WatchedRun

    law_ids = [law.id for law in request.laws]
    options = WatchOptions(steps, pad_value, ahead, tokenizer, request.seed, seconds, law_ids)
    guard = Guard(files)
    run = WatchedRun(guard, Family(files.scratch, getpid()))
    found = run.of(train, request, options, files, guards)
    lead = next((law.id for law, _ in request.failures(found.findings)), "")
    batches = [batch for update in found.updates for batch in update]
    declared = {"steps": None if steps == 2 else steps, "pad_value": pad_value}
    untried = (
        ["not tried: other batches, and calls of other shapes than the script's"] if batches else []
    )
    report = request.answer(
        found.findings,
        found.counterexamples,
        declared=declared | {"ahead": None if ahead == 1 else ahead},
        command=target and ["watch"],
        proofs=found.proofs,
        after_options=target or (),
        call="watch(train",
        cases=len(batches),
        sizes=sorted(
            {b.tokens.values.shape[1] if b.tokens else b.scoring.scored.shape[1] for b in batches}
        ),
        notes=[*found.notes, *untried],
        scored=found.scored.get(lead, found.scored.get("")),
    )
    return report, run.was_gathered and run.rank != 0
