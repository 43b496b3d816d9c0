"""`maskspec.watch`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from maskspec import targets
from maskspec.reporting.report import Report
from maskspec.request import Request, one_at_a_time
from maskspec_spec.errors import SetupError, check_count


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
    optimizer step. No update is applied, and no checkpoint is written.

    Args:
        tokenizer: Decodes the rows that the report shows, and gives the pad and EOS ids.
        pad_value: The pad id, for a call that has no mask.
        ahead: 2 declares that each prediction skips one token, and so on.
        raises, seed, seconds, laws, accept, target: As for `check`.
    """
    __tracebackhide__ = True
    request = Request(train, "train", raises, seed, seconds, laws, accept)
    check_count("steps", steps, 1)
    check_count("ahead", ahead, 1)
    if not isinstance(pad_value, Integral | None):
        raise SetupError(f"pad_value must be a whole number, not {pad_value!r}")
    if tokenizer is not None and not hasattr(tokenizer, "decode"):
        raise SetupError(
            f"tokenizer must have a decode method, which {type(tokenizer).__name__} lacks"
        )
    targets.optional_inputs(train, (), ())

    from maskspec.watching import judgement  # These load torch, which `--help` must not.
    from maskspec.watching.session import WatchedRun

    run = WatchedRun(request, steps, tokenizer, pad_value, ahead)
    found = judgement.of_updates(run.of(train), request.laws, run.tokenizer)
    lead = next((law.id for law, _ in request.failures(found.evidence)), "")
    batches = [batch for update in found.updates for batch in update]
    declared = {"steps": None if steps == 2 else steps, "pad_value": pad_value}
    untried = (
        ["not tried: other batches, and calls of other shapes than the script's"] if batches else []
    )
    return request.answer(
        found.evidence,
        found.counterexamples,
        declared=declared | {"ahead": None if ahead == 1 else ahead},
        command=target and ["watch"],
        after_options=target or (),
        call="watch(train",
        cases=len(batches),
        sizes=sorted(
            {b.tokens.values.shape[1] if b.tokens else b.scoring.scored.shape[1] for b in batches}
        ),
        notes=[*found.notes, *run.notes, *untried],
        scored=judgement.scored_in(found, found.rows.get(lead), run.tokenizer),
    )
