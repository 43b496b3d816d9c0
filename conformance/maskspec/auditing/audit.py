"""`maskspec.audit`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from time import monotonic
from typing import Any

import numpy as np

from maskspec import targets
from maskspec.randomness import random_state_kept
from maskspec.reporting.report import ConformanceError, Report
from maskspec.reporting.verdict import Tally, command_line, python_line, selected_laws, verdict
from maskspec_spec.conventions import PAD_SIDES, PadSide
from maskspec_spec.errors import SetupError, check_choice, check_count, check_seconds
from maskspec_spec.models import Stream

LONGEST_AUDITED = 2**15
_QUIET_SECONDS = 5


def audit(
    fn: Callable[..., Any],
    streams: Stream | Mapping[str, Stream],
    *,
    raises: bool = True,
    seed: int = 0,
    laws: Iterable[str] | None = None,
    accept: Mapping[str, str] | None = None,
    model: Any = None,
    length: int | Sequence[int] | None = None,
    pad_side: PadSide | None = None,
    step: Callable[..., Any] | None = None,
    seconds: float | None = None,
    target: Sequence[str] | None = None,
    **unknown: Any,
) -> Report:
    """Find out whether a whole model sees what it must not.

    `fn` takes raw, unshifted, batch-first streams, and returns (B, T', ...) with its last column
    about the last step. It also gets `valid`, `segment_ids` and `position_ids` if it names them.

    Args:
        streams: One stream, passed by position, or a dict of them, passed by name.
        model: A module, or several, that `fn` uses without calling or naming them.
        length: The only length, or lengths, to run. Left out: 12, 70 and 300, or what it takes.
        pad_side: "right" or "left", if the model is only ever padded there.
        step: `step(*streams, state) -> (output, state)`, the model's cached form.
        seconds: How long to sweep, at each length, the cuts that no proof covers.
        raises, seed, laws, accept, target: As for `check`.
    """
    __tracebackhide__ = True
    started = monotonic()
    if unknown:
        raise SetupError(f"audit has no option {min(unknown)!r}: see help(maskspec.audit)")
    laws = laws if laws is None or isinstance(laws, str) else list(laws)
    tallies = [Tally(law) for law in selected_laws("model", laws, accept)]
    check_count("seed", seed)
    check_seconds(seconds)
    check_choice("pad_side", pad_side, (None, *PAD_SIDES))
    named, pinned = _named(fn, streams), _lengths(length)
    sides = tuple(side for side in ("left", "right") if pad_side in (None, "any", side))

    import torch

    from maskspec.auditing import concluding, explaining, probing
    from maskspec.auditing.model import OPTIONAL_INPUTS, Model
    from maskspec.auditing.running import Audit
    from maskspec.auditing.sandbox import Sandbox, modules_in

    by_name, name = not isinstance(streams, Stream), targets.name_of(fn)
    offered = tuple(each for each in OPTIONAL_INPUTS if each not in named)
    given = ((), tuple(named)) if by_name else (tuple(named), ())
    takes = targets.optional_inputs(fn, given[0], offered, given[1])
    extra = tuple(model) if isinstance(model, list | tuple) else () if model is None else (model,)
    if not all(isinstance(module, torch.nn.Module) for module in extra):
        raise SetupError("model must be a torch module, or a list of them")
    if step is not None and not callable(step):
        raise SetupError("step must be a function: step(*streams, state) -> (output, state)")

    with (
        random_state_kept(),
        torch.inference_mode(False),
        np.errstate(all="ignore"),
        closing(Sandbox(int(seed))) as sandbox,
    ):
        for module in modules_in((fn, step, *extra)):
            sandbox.adopt(module)
        subject = Model(fn, named, by_name, takes, step, sandbox)
        subject.on_call = _progress(lambda: f"{subject.calls} calls, now in {sandbox.setting}")
        shape = probing.probe(subject, pinned)
        one_length = pinned is not None and len(pinned) == 1
        for tally in tallies:
            tally.reason = concluding.why_not_run(tally.law.id, subject, one_length, bool(sides))
        due = {tally.law.id: tally for tally in tallies if not tally.reason}
        run = Audit(subject, shape, pinned, sides, due, seconds or (60 if pinned else 8))
        run.run()
        failed = sorted(
            (t for i, t in due.items() if i in run.findings),
            key=lambda t: t.law.id in (accept or {}),
        )
        for tally in failed:
            tally.counterexample = explaining.explain(run, tally.law, name, tally is failed[0])
        notes = concluding.conclude(run)
    status, results = verdict(tallies, accept)

    stated = {
        key: v for key, v in {"length": length, "pad_side": pad_side}.items() if v is not None
    }
    effort = {"seconds": seconds, "laws": laws, "accept": accept}
    again = stated | {key: value for key, value in effort.items() if value} | {"seed": seed}
    wired = [f"{key}=..." for key, value in {"model": model, "step": step}.items() if value]
    report = Report(
        status=status,
        subject=name,
        location=targets.location_of(fn),
        contract="model",
        results=results,
        seed=int(seed),
        options={"streams": repr(streams)} | {key: repr(value) for key, value in stated.items()},
        cases=sum(tally.cases for tally in tallies),
        sizes=shape.lengths,
        seconds=monotonic() - started,
        replay=command_line(["audit", *target], again)
        if target
        else python_line("audit", ["fn", repr(streams), *wired], again),
        notes=notes,
    )
    if raises and status != "pass":
        raise ConformanceError(report)
    return report


def _named(fn: Callable[..., Any], streams: object) -> dict[str, Stream]:
    """A lone stream goes by the name of the parameter that takes it."""
    if isinstance(streams, Stream):
        signature = targets.signature_of(fn)
        name = next(iter(signature.parameters), "x") if signature else "x"
        return {"x" if name in ("args", "valid") else name: streams}
    if not (isinstance(streams, Mapping) and streams) or not all(
        isinstance(name, str) and isinstance(stream, Stream) for name, stream in streams.items()
    ):
        raise SetupError("streams must be ids(n), reals(...) or times(), or a dict of them by name")
    return dict(streams)


def _lengths(length: int | Sequence[int] | None) -> list[int] | None:
    if length is None:
        return None
    lengths: Any = list(length) if isinstance(length, Sequence) and length else [length]
    for each in lengths:
        check_count("length", each, 1)
        if each > LONGEST_AUDITED:
            raise SetupError(f"length {each} is past the limit of {LONGEST_AUDITED}")
    return sorted(set(map(int, lengths)))


def _progress(state: Callable[[], str]) -> Callable[[], None]:
    """A line on standard error every few seconds, and none for a short run."""
    started = last = monotonic()

    def show() -> None:
        nonlocal last
        if monotonic() - last > _QUIET_SECONDS:
            last = monotonic()
            print(f"auditing for {last - started:.0f} s: {state()}", file=sys.stderr, flush=True)

    return show
