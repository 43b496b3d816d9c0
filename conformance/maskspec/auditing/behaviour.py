"""What a model does in each mode: its code paths, its draws, its state and its special ids."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

from torch import nn

from maskspec.auditing.plan import LARGE_MODEL
from maskspec.auditing.probe import first_arrays, probe_batch
from maskspec.leakage.observation import Observation
from maskspec.leakage.subject import Model, Output
from maskspec.runtime.private import OperationMode
from maskspec.runtime.references import referred_to
from maskspec.runtime.snapshot import Snapshot
from maskspec.runtime.variants import (
    AS_FOUND,
    FROZEN,
    GRADIENTS,
    NO_GRADIENTS,
    TRAIN,
    Condition,
    Conditions,
)
from maskspec_spec.batch import Batch
from maskspec_spec.law import Violation

_MOST_SPECIAL = 12


def paths_through(model: Model, modes: Sequence[Condition], length: int) -> Iterator[Conditions]:
    """Each distinct mode with gradients as it is mostly run, and then with them the other way.

    The model has been probed in the first mode.
    """
    others = [mode for mode in modes if mode != AS_FOUND]
    for mode in modes[1:]:
        if mode != AS_FOUND or not any(_is_as_found(model, other) for other in others):
            with suppress(Violation):  # A module that only this mode calls is adopted.
                first_arrays(model, (mode, NO_GRADIENTS), probe_batch(model.interface, length))
    flags = {mode: _flags(model, mode) for mode in modes}
    for mode in modes:
        if any(flags[mode] == flags[other] for other in modes[: modes.index(mode)]):
            continue
        if mode == AS_FOUND and any(_is_as_found(model, other) for other in others):
            continue
        ways = [NO_GRADIENTS]
        if model.arrays == "torch":
            runs = (way for way in (GRADIENTS, FROZEN) if _runs(model, (mode, way), length))
            trains = mode == TRAIN or (mode == AS_FOUND and any(flags[mode].values()))
            ways.insert(0 if trains else 1, next(runs, GRADIENTS))
        yield from ((mode, way) for way in ways)


def _flags(model: Model, mode: Condition) -> dict[nn.Module, bool]:
    if mode == AS_FOUND:
        return model.isolation.found_training
    model.make_ready((mode,))
    return {part: part.training for part in model.isolation.modules}


def _is_as_found(model: Model, mode: Condition) -> bool:
    found, roots = _flags(model, AS_FOUND), model.isolation.roots
    differing = [part for part, training in _flags(model, mode).items() if training != found[part]]
    return all(part in roots and not _has_modes(part) for part in differing)


def _has_modes(root: nn.Module) -> bool:
    """False for a bare function that is wrapped as a module, and that `eval()` never reaches."""
    own = (vars(kind).values() for kind in type(root).__mro__ if kind not in nn.Module.__mro__)
    functions = [inspect.unwrap(value) for values in own for value in values if callable(value)]
    names = {
        name for each in functions if inspect.isfunction(each) for name in each.__code__.co_names
    }
    overrides_train = type(root).train is not nn.Module.train
    return bool(root.state_dict() or [*root.children()] or overrides_train or "training" in names)


def _runs(model: Model, conditions: Conditions, length: int) -> bool:
    with suppress(Violation):
        return bool(model.rehearse(probe_batch(model.interface, length), conditions, 0))
    return False


def surveyed(
    model: Model, paths: Sequence[Conditions], lengths: Sequence[int]
) -> tuple[Model, list[Conditions], bool]:
    """The model with its special ids and its moving state, the paths that draw random numbers,
    and whether any code is compiled.

    Every path is watched at the first length, and the main ones at the others, where other code
    may run.
    """
    seen, drawing, moving = Observation(), [], list[object]()
    batch = probe_batch(model.interface, lengths[0])
    for path in paths:
        with suppress(Violation):
            model.make_ready(path)
            ready = Snapshot(model.isolation.modules).summary()
            output = _watched(model, batch, path, seen)
            if output.torch_draws or output.other_draws:
                drawing.append(path)
            if Snapshot(model.isolation.modules).summary() != ready:
                model.run(batch, path, 0)
                once = Snapshot(model.isolation.modules).summary()
                model.run(batch, path, 0, fresh=False)
                twice = Snapshot(model.isolation.modules).summary()
                moving += [name for (name, a), (_, b) in zip(once, twice, strict=False) if a != b]
    main = {path[0]: path for path in reversed(paths)}.values()
    for path, length in product(paths[:1] if model.size > LARGE_MODEL else main, lengths[1:]):
        with suppress(Violation):
            _watched(model, probe_batch(model.interface, length), path, seen)
    model = replace(model, moving_state=str(moving[0]) if moving else "")
    return _with_special_ids(model, seen.compared), drawing, seen.compiled


def _watched(model: Model, batch: Batch, path: Conditions, seen: Observation) -> Output:
    """Some kernels, such as FlexAttention's, refuse to be watched, and are then only run."""
    with suppress(Violation):
        return model.rehearse(batch, path, 0, within=OperationMode(seen.record))
    return model.run(batch, path, 0)


def _with_special_ids(model: Model, compared: Sequence[int]) -> Model:
    """Ids that the code compares with are drawn often, and so are constants that it holds."""
    kinds = dict.fromkeys(map(type, model.isolation.modules))
    own = [vars(kind).get("forward") for kind in kinds if not kind.__module__.startswith("torch.")]
    held = [v for fn in (model.fn, *own) for v in referred_to(fn) if type(v) is int]
    held += [v for root in model.isolation.roots for v in vars(root).values() if type(v) is int]
    streams = {}
    for name, stream in model.interface.streams.items():
        inner = range(stream.low + 3, stream.high - 1)  # The ends are drawn often anyway.
        seen = [n for n in compared if n in inner]
        others = sorted((n for n in held if n in inner), reverse=True)
        special = [*dict.fromkeys([*seen, *others[:4]])][:_MOST_SPECIAL]
        streams[name] = replace(stream, special=(*stream.special, *special))
    return replace(model, interface=replace(model.interface, streams=streams))
