"""What a model does in each mode: its code paths, its draws, its state and its special ids."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from maskspec.auditing.conditions import (
    AS_FOUND,
    FROZEN,
    GRADIENTS,
    NO_GRADIENTS,
    TRAIN,
    Condition,
    Conditions,
)
from maskspec.auditing.model import Model
from maskspec.auditing.observation import Observation, observed
from maskspec.auditing.probe import first_arrays, probe_batch
from maskspec.auditing.schedule import LARGE_MODEL
from maskspec.auditing.snapshot import Snapshot
from maskspec.references import referred_to
from maskspec_spec.law import Violation

_MOST_SPECIAL = 12


def paths_through(model: Model, modes: Sequence[Condition], length: int) -> Iterator[Conditions]:
    """Each distinct mode with gradients as it is mostly run, and then with them the other way."""
    flags = {}
    for mode in modes:
        with suppress(Violation):  # A module that only this mode calls is adopted.
            first_arrays(model, (mode, NO_GRADIENTS), probe_batch(model.interface, length))
    for mode in modes:
        model.make_ready((mode,))
        flags[mode] = [module.training for module in model.isolation.modules]
    for mode in modes:
        if any(flags[mode] == flags[other] for other in modes[: modes.index(mode)]):
            continue
        ways = [NO_GRADIENTS]
        if model.arrays == "torch":
            runs = (way for way in (GRADIENTS, FROZEN) if _runs(model, (mode, way), length))
            trains = mode == TRAIN or (mode == AS_FOUND and any(flags[mode]))
            ways.insert(0 if trains else 1, next(runs, GRADIENTS))
        yield from ((mode, way) for way in ways)


def _runs(model: Model, conditions: Conditions, length: int) -> bool:
    with suppress(Violation):
        return bool(model.run(probe_batch(model.interface, length), conditions, 0))
    return False


def observations(
    model: Model, paths: Sequence[Conditions], lengths: Sequence[int]
) -> list[Observation]:
    """Every path at the first length, and the main ones at the others, where other code may run."""
    main = {path[0]: path for path in reversed(paths)}.values()
    is_large = sum(weight.numel() for weight in model.isolation.weights) > LARGE_MODEL
    places = [(path, lengths[0]) for path in paths]
    places += [(path, n) for path in (paths[:1] if is_large else main) for n in lengths[1:]]
    return [observed(model, probe_batch(model.interface, n), path, 0) for path, n in places]


def drawing_and_moving(
    model: Model, paths: Sequence[Conditions], length: int
) -> tuple[list[Conditions], str]:
    """The paths that draw random numbers, and the name of any state that each call moves on."""
    batch, drawing, moving = probe_batch(model.interface, length), [], list[object]()
    for conditions in paths:
        with suppress(Violation):
            output = model.run(batch, conditions, 0)
            if output.torch_draws or output.other_draws:
                drawing.append(conditions)
            once = Snapshot(model.isolation.modules).summary()
            model.run(batch, conditions, 0, fresh=False)
            twice = Snapshot(model.isolation.modules).summary()
            moving += [name for (name, a), (_, b) in zip(once, twice, strict=False) if a != b]
    return drawing, str(moving[0]) if moving else ""


def with_special_ids(model: Model, compared: Sequence[int]) -> Model:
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
