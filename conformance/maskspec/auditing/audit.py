"""`maskspec.audit`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from maskspec import targets
from maskspec.reporting.report import Report
from maskspec.request import Request
from maskspec_spec.conventions import PAD_SIDES, PadSide
from maskspec_spec.errors import SetupError, check_choice, check_count, unknown
from maskspec_spec.models import Interface, OutputAlign
from maskspec_spec.streams import Stream

LONGEST_AUDITED = 2**15
OPTIONAL_INPUTS = ("valid", "segment_ids", "position_ids")
MODES = ("eval", "train", "as_found")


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
    modes: Sequence[str] | None = None,
    align: OutputAlign | None = None,
    seconds: float | None = None,
    target: Sequence[str] | None = None,
    **others: Any,
) -> Report:
    """Find out whether a whole model sees what it must not.

    `fn` takes raw, unshifted, batch-first streams, and returns (B, T', ...) or a tree of such
    arrays. It also gets `valid`, `segment_ids` and `position_ids` if it names them.

    Args:
        streams: One stream, passed by position, or a dict of them, passed by name.
        model: A module, or several, that `fn` uses without calling or naming them.
        length: The only length, or lengths, to run. Left out: 12, 128 and 300, or what it takes.
        pad_side: "right" or "left", if the model is only ever padded there.
        step: `step(*streams, state) -> (output, state)`, the model's cached form.
        modes: Some of "eval", "train" and "as_found". Left out, all.
        align: "start" or "end": where an output that is shorter than the input lines up.
        raises, seed, seconds, laws, accept, target: As for `check`.
    """
    __tracebackhide__ = True
    if others:
        raise SetupError(f"audit has no option {min(others)!r}: see help(maskspec.audit)")
    request = Request(fn, "model", raises, seed, seconds, laws, accept)
    check_choice("pad_side", pad_side, (None, *PAD_SIDES))
    check_choice("align", align, (None, "start", "end"))
    named, pinned, chosen = _named(fn, streams), _lengths(length), _modes(modes)
    offered = tuple(name for name in OPTIONAL_INPUTS if name not in named)
    by_name = not isinstance(streams, Stream)
    positional, keywords = ((), tuple(named)) if by_name else (tuple(named), ())
    takes = targets.optional_inputs(fn, positional, offered, keywords)
    stepper, step_takes = _stepper(step, tuple(named), offered) if step else (None, None)
    interface = Interface(named, takes, step_takes, pad_side or "any", pinned, align=align)

    from maskspec.auditing.examination import examine  # It loads torch, which `--help` must not.

    evidence, shown, lengths, notes = examine(request, interface, by_name, stepper, model, chosen)
    if unused := targets.unused_parameters(fn, len(positional), (*takes, *keywords)):
        notes.append(f"never given, so left at their defaults: {', '.join(unused)}")
    wired = [f"{key}=..." for key, value in {"model": model, "step": step}.items() if value]
    return request.answer(
        evidence,
        shown,
        declared={"length": pinned, "pad_side": pad_side, "modes": modes, "align": align},
        command=target and ["audit", *target],
        call=", ".join(["audit(fn", repr(streams), *wired]),
        cases=sum(each.outcome in ("held", "failed") for each in evidence),
        sizes=lengths,
        notes=notes,
    )


def _stepper(
    step: Callable[..., Any], streams: tuple[str, ...], offered: tuple[str, ...]
) -> tuple[Callable[..., Any], list[str]]:
    """`step`, with its state by position after the streams, and the optional inputs it names."""
    signature = targets.signature_of(step)
    formals = list(signature.parameters.values())[len(streams) :] if signature else []
    keywords = [f.name for f in formals if f.kind in (f.POSITIONAL_OR_KEYWORD, f.KEYWORD_ONLY)]
    state = next((name for name in keywords if name not in offered), None)
    if state is None or formals[0].name not in keywords:
        return step, list(targets.optional_inputs(step, (*streams, "state"), offered))
    takes = list(targets.optional_inputs(step, streams, offered, (state,)))
    return lambda *given, **more: step(*given[:-1], **{state: given[-1]}, **more), takes


def _modes(modes: Sequence[str] | None) -> list[str]:
    if modes is not None and (not isinstance(modes, list | tuple | set) or not modes):
        raise SetupError(
            f'modes must be a list of at least one, as in modes=["eval"], not {modes!r}'
        )
    for mode in modes or ():
        if mode not in MODES:
            raise unknown("mode", mode, MODES)
    return [mode for mode in MODES if modes is None or mode in modes]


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
