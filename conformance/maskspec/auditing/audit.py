"""`maskspec.audit`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from time import monotonic
from typing import Any

import numpy as np

from maskspec import targets
from maskspec.auditing.plan import AS_GIVEN, Plan
from maskspec.randomness import random_state_kept
from maskspec.reporting.report import Report
from maskspec.reporting.request import Request
from maskspec.reporting.verdict import Tally
from maskspec_spec.conventions import PAD_SIDES, PadSide
from maskspec_spec.errors import SetupError, check_choice, check_count
from maskspec_spec.laws.models import SCOPES
from maskspec_spec.models import Stream, Wiring

LONGEST_AUDITED = 2**15
OPTIONAL_INPUTS = ("valid", "segment_ids", "position_ids")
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
    if unknown:
        raise SetupError(f"audit has no option {min(unknown)!r}: see help(maskspec.audit)")
    request = Request(fn, "model", raises, seed, seconds, laws, accept)
    check_choice("pad_side", pad_side, (None, *PAD_SIDES))
    named, pinned = _named(fn, streams), _lengths(length)
    sides = tuple(side for side in ("left", "right") if pad_side in (None, "any", side))
    offered = tuple(name for name in OPTIONAL_INPUTS if name not in named)
    if by_name := not isinstance(streams, Stream):
        takes = targets.optional_inputs(fn, (), offered, tuple(named))
    else:
        takes = targets.optional_inputs(fn, tuple(named), offered)
    sees = [stream.see for stream in named.values()]
    wiring = Wiring(sees, takes, step is not None, bool(sides), len(pinned or ()) == 1)
    tallies = [Tally(law, reason=SCOPES[law.id].unmet(wiring)) for law in request.laws]

    import torch

    from maskspec.auditing import concluding, explaining, private, probing
    from maskspec.auditing.model import Model
    from maskspec.auditing.running import Audit
    from maskspec.auditing.sandbox import Sandbox, modules_in

    extra = tuple(model) if isinstance(model, list | tuple) else () if model is None else (model,)
    if not all(isinstance(module, torch.nn.Module) for module in extra):
        raise SetupError("model must be a torch module, or a list of them")
    with (
        random_state_kept(),
        torch.inference_mode(False),
        private.uncompiled(),
        np.errstate(all="ignore"),
        closing(Sandbox(request.seed)) as sandbox,
    ):
        for module in modules_in((fn, step, *extra)):
            sandbox.adopt(module)
        sandbox.enter(AS_GIVEN)  # So that probing too starts each call from the state found.
        subject = Model(fn, named, by_name, takes, _stepper(step, tuple(named)), sandbox)
        subject.on_call = _progress(lambda: f"{subject.calls} calls, now in {sandbox.setting}")
        shape = probing.probe(subject, pinned)
        size = sum(weight.numel() for root in sandbox.roots for weight in root.parameters())
        plan = Plan(shape.lengths, subject.arrays == "torch", bool(sandbox.roots), size)
        due = {tally.law.id: tally for tally in tallies if not tally.reason}
        run = Audit(subject, shape, plan, pinned, sides, due, seconds or (60 if pinned else 10))
        run.run()
        failed = sorted((law_id for law_id in due if law_id in run.findings), key=request.accepts)
        for law_id in failed:
            tally, leads = due[law_id], law_id == failed[0]
            tally.counterexample = explaining.explain(run, tally.law, request.name, leads)
        notes = concluding.conclude(run)
    wired = [f"{key}=..." for key, value in {"model": model, "step": step}.items() if value]
    return request.answer(
        tallies,
        declared={"length": pinned, "pad_side": pad_side},
        command=target and ["audit", *target],
        call=", ".join(["audit(fn", repr(streams), *wired]),
        cases=sum(tally.cases for tally in tallies),
        sizes=shape.lengths,
        notes=notes,
    )


def _stepper(
    step: Callable[..., Any] | None, streams: tuple[str, ...]
) -> Callable[..., Any] | None:
    """`step`, with its state last and by position, however it takes it."""
    if step is None:
        return None
    signature = targets.signature_of(step)
    state = signature.parameters.get("state") if signature else None
    if state is not None and state.kind == state.KEYWORD_ONLY:
        targets.optional_inputs(step, streams, (), ("state",))
        return lambda *inputs: step(*inputs[:-1], state=inputs[-1])
    targets.optional_inputs(step, (*streams, "state"), ())
    return step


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
    lengths: Any = np.array(length, object).ravel().tolist() or [None]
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
