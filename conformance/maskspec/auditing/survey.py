"""What a model does in each mode: its gradients, its fewest rows, its state and its special ids."""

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
from maskspec.runtime.variants import Gradients, Variant
from maskspec_spec.batch import Batch
from maskspec_spec.law import Violation

_MOST_SPECIAL = 64


def surveyed(
    subject: Subject, modes: Sequence[Mode], lengths: Sequence[int], seen: Observation
) -> tuple[Subject, dict[Mode, tuple[Gradients, ...]]]:
    """The subject with what was learnt, and each distinct mode with its usual and other gradients.

    The probe has made calls in the first mode, and `seen` holds what they showed.
    """
    several = probe_batch(subject.interface, lengths[0])
    flags: dict[Mode, dict[nn.Module, bool]] = {}
    ways: list[Gradients] = ["on", "frozen"] if subject.arrays == "torch" else ["off"]
    fewest_rows, moving = 1, list[str]()
    for mode in modes:
        if any(_is_the_same(subject, mode, flags[other]) for other in flags):
            continue
        # A module that only this mode calls is adopted here. Most models have a backward pass.
        batches = [several.with_rows(slice(1)), several]
        attempts = [(batch, Variant(mode, way)) for way in ways for batch in batches]
        for batch, variant in attempts:
            with suppress(Violation):
                moving += _moving_state(subject, batch, variant, seen)
                fewest_rows = max(fewest_rows, min(len(batch.valid), 2))
                ways = ways[ways.index(variant.gradients) :]
                for length in lengths[1:][-1:] if flags else ():
                    longest = probe_batch(subject.interface, length).with_rows(slice(fewest_rows))
                    with suppress(Violation):
                        first_arrays(subject, variant, longest, seen)
                break
        flags[mode] = _flags(subject, mode)
    gradients: dict[Mode, tuple[Gradients, ...]] = {}
    for mode in flags:
        trains = mode == "train" or (mode == "as_found" and any(flags[mode].values()))
        pair: tuple[Gradients, ...] = (ways[0], "off") if trains else ("off", ways[0])
        gradients[mode] = tuple(dict.fromkeys(pair))
    subject = replace(subject, fewest_rows=fewest_rows, moving_state=next(iter(moving), ""))
    return _with_special_ids(subject, seen.compared), gradients


def _moving_state(subject: Subject, batch: Batch, variant: Variant, seen: Observation) -> list[str]:
    """The names of what equal calls keep changing. Raises Violation if the call is refused."""

    def state() -> list[tuple[object, object]]:
        return Snapshot(subject.isolation.modules).summary()

    subject.make_ready(variant)
    ready = state()
    first_arrays(subject, variant, batch, seen)
    if state() == ready:
        return []
    subject.call(batch, variant, 0)
    once = state()
    subject.call(batch, variant, 0, fresh=False)
    return [str(name) for (name, a), (_, b) in zip(once, state(), strict=False) if a != b]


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


def _with_special_ids(subject: Subject, compared: Sequence[int]) -> Subject:
    """Ids that the code compares with are drawn often, and so are numbers that it holds."""
    modules = subject.isolation.modules
    own = [each for each in modules if not type(each).__module__.startswith("torch.")]
    methods = [value for kind in dict.fromkeys(map(type, own)) for value in vars(kind).values()]
    code = [each for each in methods if inspect.isfunction(each) and each.__name__ != "__init__"]
    held = [value for fn in (subject.fn, *code) for value in referred_to(fn) if type(value) is int]
    held += Snapshot([*subject.isolation.roots, *own]).whole_numbers()
    streams = {}
    for name, stream in subject.interface.streams.items():
        inner = range(stream.low + 3, stream.high - 1)  # The ends are drawn often anyway.
        found = [*compared, *sorted(held, reverse=True)]
        special = [*dict.fromkeys(each for each in found if each in inner)][:_MOST_SPECIAL]
        streams[name] = replace(stream, special=(*stream.special, *special))
    return replace(subject, interface=replace(subject.interface, streams=streams))
