"""What a model does in each mode: its gradients, its fewest rows and its special values."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from torch import nn

from maskspec.auditing.probe import first_arrays, probe_batch
from maskspec.core.keywords import Mode
from maskspec.leakage.observation import Observation
from maskspec.leakage.subject import Subject
from maskspec.runtime.references import referred_to
from maskspec.runtime.snapshot import Snapshot
from maskspec.runtime.state import compared_constants, constants
from maskspec.runtime.variants import Gradients, Variant
from maskspec_spec.law import Violation

_MOST_SPECIAL = 64
_ORDINARY_REAL = 2
_LARGEST_THRESHOLD = 1e6
"""A larger one guards against overflow, or tells a fill from a score."""


def surveyed(
    subject: Subject, modes: Sequence[Mode], lengths: Sequence[int], seen: Observation
) -> tuple[Subject, dict[Mode, tuple[Gradients, ...]]]:
    """The subject with what was learnt, and each distinct mode with its usual and other gradients.

    The probe has made calls in the first mode, and `seen` holds what they showed.
    """
    several = probe_batch(subject.interface, lengths[0])
    flags: dict[Mode, dict[nn.Module, bool]] = {}
    ways: list[Gradients] = ["on", "frozen"] if subject.arrays == "torch" else ["off"]
    fewest_rows = 1
    for mode in modes:
        if any(_is_the_same(subject, mode, flags[other]) for other in flags):
            continue
        # These calls adopt any module that only this mode uses. Weights are frozen only if the
        # model refuses to run with gradients.
        batches = [several.with_rows(slice(1)), several]
        attempts = [(batch, Variant(mode, way)) for way in ways for batch in batches]
        for batch, variant in attempts:
            with suppress(Violation):
                first_arrays(subject, variant, batch, seen)
                fewest_rows = max(fewest_rows, min(len(batch.valid), 2))
                ways = ways[ways.index(variant.gradients) :]
                if flags and len(lengths) > 1:  # The probe has run this length in the first mode.
                    longest = probe_batch(subject.interface, lengths[-1])
                    with suppress(Violation):
                        first_arrays(subject, variant, longest.with_rows(slice(fewest_rows)), seen)
                break
        flags[mode] = _flags(subject, mode)
    gradients: dict[Mode, tuple[Gradients, ...]] = {}
    for mode in flags:
        trains = mode == "train" or (mode == "as_found" and any(flags[mode].values()))
        pair: tuple[Gradients, ...] = (ways[0], "off") if trains else ("off", ways[0])
        gradients[mode] = tuple(dict.fromkeys(pair))
    return _with_special_values(replace(subject, fewest_rows=fewest_rows), seen), gradients


def _flags(subject: Subject, mode: Mode) -> dict[nn.Module, bool]:
    if mode == "as_found":
        return subject.isolation.found_training
    if not (isinstance(subject.isolation.state, tuple) and subject.isolation.state[0] == mode):
        subject.make_ready(Variant(mode))
    return {part: part.training for part in subject.isolation.modules}


def _is_the_same(subject: Subject, mode: Mode, other: dict[nn.Module, bool]) -> bool:
    """Whether a mode sets the modules as an earlier one did."""
    flags = _flags(subject, mode)
    differing = [part for part, training in other.items() if flags[part] != training]
    if mode != "as_found":
        return not differing
    return all(part in subject.isolation.roots and not _has_modes(part) for part in differing)


def _has_modes(root: nn.Module) -> bool:
    """False for a bare function that is wrapped as a module, and that `eval()` never reaches."""
    own = (vars(kind).values() for kind in type(root).__mro__ if kind not in nn.Module.__mro__)
    functions = [inspect.unwrap(value) for values in own for value in values if callable(value)]
    names = {
        name for each in functions if inspect.isfunction(each) for name in each.__code__.co_names
    }
    overrides_train = type(root).train is not nn.Module.train
    return bool(root.state_dict() or [*root.children()] or overrides_train or "training" in names)


def _with_special_values(subject: Subject, seen: Observation) -> Subject:
    """Ids that the code compares with or holds are drawn often. Reals are tried past its limits."""
    modules = subject.isolation.modules
    own = [each for each in modules if not type(each).__module__.startswith("torch.")]
    methods = [value for kind in dict.fromkeys(map(type, own)) for value in vars(kind).values()]
    code = [each for each in methods if inspect.isfunction(each) and each.__name__ != "__init__"]
    numbers = [
        value for fn in (subject.fn, *code) for value in referred_to(fn) if type(value) is int
    ]
    numbers += Snapshot([*subject.isolation.roots, *own]).whole_numbers()
    places = subject.state()
    further = [number for number in constants(places) if isinstance(number, int)]
    limits = {abs(number) for number in (*seen.thresholds, *compared_constants(places))}
    thresholds = sorted(each for each in limits if _ORDINARY_REAL < each <= _LARGEST_THRESHOLD)
    streams = {}
    for name, stream in subject.interface.streams.items():
        inner = range(stream.low + 3, stream.high - 1)  # The ends are drawn often anyway.
        found = [*seen.compared, *sorted(numbers, reverse=True), *further]
        special = [*dict.fromkeys(each for each in found if each in inner)][:_MOST_SPECIAL]
        streams[name] = replace(stream, special=(*stream.special, *special))
        if stream.kind == "reals":
            streams[name] = replace(stream, thresholds=tuple(thresholds))
    return replace(subject, interface=replace(subject.interface, streams=streams))
