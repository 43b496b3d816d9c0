"""First calls: which arrays, modules, lengths and modes a model takes, and how its output lies."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from maskspec.arrays import Arrays
from maskspec.auditing import private
from maskspec.auditing.conditions import (
    AS_FOUND,
    EVAL,
    FROZEN,
    GRADIENTS,
    NO_GRADIENTS,
    TRAIN,
    Condition,
    Conditions,
)
from maskspec.auditing.isolation import referred_to
from maskspec.auditing.model import Model
from maskspec.auditing.observation import Observation, observed
from maskspec.auditing.snapshot import Snapshot
from maskspec_spec.errors import SetupError
from maskspec_spec.law import Violation
from maskspec_spec.models import Batch, Interface
from maskspec_strategies.model_cases import plain_batch, rows_at

# Short, a multiple of the usual chunk sizes, and past 256. Of each, the first that runs is used.
_LADDERS = ((12, 16, 8, 6, 4), (128, 64, 32), (300, 512, 256, 200, 100, 70, 50, 20))
# A model of one fixed width takes one step more if it shifts its input.
_FIXED = tuple(n + more for n in (10, 24, 48, 96, 1024, *sum(_LADDERS, ())) for more in (0, 1))
_MEND = "it must return (B, T', ...), with one column for each step"
_MOST_SPECIAL = 12

Shapes = Mapping[str, tuple[int, ...]]


def probed(model: Model, mode: Condition) -> tuple[Model, list[int], list[str]]:
    """The model with what its first calls showed, the lengths to run, and notes for the report."""
    pinned, conditions = model.interface.pinned, (mode, NO_GRADIENTS)
    shapes: dict[int, Shapes] = {}
    refusals: dict[int, Violation] = {}
    ladders = [(length,) for length in pinned] if pinned else _LADDERS
    for ladder in (*ladders, () if pinned else _FIXED):
        for length in () if ladder is _FIXED and shapes else ladder:
            try:
                model = model if shapes else _with_its_arrays(model, conditions, length)
                shapes[length] = _shapes(model, conditions, length)
                break
            except Violation as refusal:
                refusals.setdefault(length, refusal)
    if not shapes:
        raise _never_ran(model, conditions, refusals)
    lengths = sorted(shapes)
    for length in (lengths[0] - 1, lengths[0] - 2, lengths[0] + 1):  # Two show any stride.
        if length > 0 and len(shapes) < len(lengths) + 2:
            with suppress(Violation):
                shapes[length] = _shapes(model, conditions, length)
    model = _lined_up(model, shapes)
    if len(shapes) == 1:  # It takes no other length.
        model = replace(model, interface=replace(model.interface, pinned=lengths))
    refused = [ladder[0] for ladder in ladders if ladder[0] in refusals]
    notes = [f"length {length} was not run: the model {refusals[length]}" for length in refused]
    if model.unjudged:
        paths = sorted(model.unjudged)
        more = f" and {len(paths) - 4} more" if paths[4:] else ""
        notes.append(f"not judged, having other rows or steps: {', '.join(paths[:4])}{more}")
    return replace(model, warm_up=_warm_up(model, conditions, lengths[-1])), lengths, notes


def _batch(interface: Interface, length: int, extremes: bool = True) -> Batch:
    """With `extremes`, the ids hold both ends of their range. Else they are all the second."""
    batch = plain_batch(interface, rows_at(length), length, 0)
    for name, stream in interface.streams.items():
        if stream.kind == "ids" and extremes:
            batch.values[name][0, 0], batch.values[name][1, -1] = stream.high - 1, stream.low
        elif stream.kind == "ids":
            batch.values[name][:] = stream.low + 1
    return batch


def _arrays(model: Model, conditions: Conditions, batch: Batch) -> dict[str, Any]:
    """One call, which adopts the modules that it meets and refuses ids past an embedding."""
    training = {EVAL: False, TRAIN: True}.get(conditions[0])
    for watched in (True, False):
        model.make_ready(conditions)
        inputs = model.inputs(batch, conditions)
        guard = private.OperationMode(Observation().record) if watched else nullcontext()
        try:
            with model.isolation.adopting(training), model.calling(conditions, 0), guard:
                arrays = model.invoke(batch, inputs)
            break
        except Violation as refusal:
            if isinstance(refusal.__cause__, SetupError):
                raise refusal.__cause__ from None
            if not watched or isinstance(refusal.__cause__, IndexError):
                raise
    model.judged(arrays, batch)
    return arrays


def _shapes(model: Model, conditions: Conditions, length: int) -> Shapes:
    arrays = _arrays(model, conditions, _batch(model.interface, length))
    return {path: tuple(array.shape) for path, array in arrays.items()}


def _with_its_arrays(model: Model, conditions: Conditions, length: int, ends: bool = True) -> Model:
    """Torch tensors are tried first. A function that answers in NumPy or JAX is given those."""
    kinds: list[Arrays] = ["torch", "numpy", "jax"] if "jax" in sys.modules else ["torch", "numpy"]
    working, refusals = list[Model](), list[Violation]()
    # The first call may find modules, and with them the device and dtype for the second.
    for kind in ("torch", *kinds):
        candidate = replace(model, arrays=kind)
        try:
            arrays = _arrays(candidate, conditions, _batch(model.interface, length, ends))
        except Violation as refusal:
            refusals.append(refusal)
            continue
        library = type(next(iter(arrays.values()))).__module__
        if kind in library or (kind == "torch" and model.isolation.roots):
            return candidate
        working.append(candidate)
    if working:
        return working[-1]
    # A refusal of ours, about the output, tells more than the model's own error about the input.
    raise min(refusals[1:], key=lambda refusal: refusal.__cause__ is not None)


def _never_ran(
    model: Model, conditions: Conditions, refusals: Mapping[int, Violation]
) -> SetupError:
    declared = ", ".join(str(s) for s in model.interface.streams.values() if s.kind == "ids")
    length, refusal = next(iter(refusals.items()))
    for each in list(refusals)[:5] if declared else ():
        with suppress(Violation):
            _with_its_arrays(model, conditions, each, ends=False)
            return SetupError(
                f"on {declared} the model {refusals[each]}: declare only the ids that its "
                "embedding holds, with ids(n, low=...)"
            )
    mend = "check its streams, or set length" if refusal.__cause__ else _MEND
    return SetupError(f"the model never ran: at length {length} it {refusal}; {mend}")


def _lined_up(model: Model, shapes: Mapping[int, Shapes]) -> Model:
    """Refuses an output whose second axis is not time, or not one column for each step."""
    main = {length: next(iter(found.values())) for length, found in shapes.items()}
    lags = {length - shape[1] for length, shape in main.items()}
    widest, interface = max(shape[1] for shape in main.values()), model.interface
    is_flat = len(main[min(main)]) == 2
    if len(lags) == 1 and min(lags) >= 0 and (len(main) > 1 or max(lags) <= 1 or not is_flat):
        interface = replace(interface, lag=lags.pop())
    elif (
        not is_flat
        and len({shape[2:] for shape in main.values()}) == 1
        and all(shape[1] == min(widest, length) for length, shape in main.items())
    ):
        interface = replace(interface, most_columns=widest)
    else:
        seen = " and ".join(f"{shape} for length {n}" for n, shape in list(main.items())[:3])
        has_stride = len({shape[1] for shape in main.values()}) > 1
        what = "has a stride" if has_stride else "has no time axis"
        raise SetupError(f"the output {what}, being {seen}: {_MEND}")
    sees = {stream.see for stream in interface.streams.values()}
    is_open = (interface.lag or interface.most_columns) and "upto" in sees and "before" not in sees
    if interface.align is None and not is_open:
        interface = replace(interface, align="end")
    paths = {path for found in shapes.values() for path in found}
    others = {p for n, found in shapes.items() for p in found if found[p][:2] != main[n][:2]}
    per_key = {p for p in paths if len({s[p][2:] for s in shapes.values() if p in s}) > 1}
    return replace(
        model, interface=interface, unjudged=frozenset(others), per_key=frozenset(per_key)
    )


def _warm_up(model: Model, conditions: Conditions, length: int) -> int:
    if model.isolation.weights:
        return 0
    output = model.run(_batch(model.interface, length), conditions, 0)
    finite = next(iter(output.values.values())).isfinite().any(2).any(0)
    return int(finite.int().argmax())


def paths_through(model: Model, modes: Sequence[Condition], length: int) -> Iterator[Conditions]:
    """Each distinct mode with gradients as it is mostly run, and then with them the other way."""
    flags = {}
    for mode in modes:
        with suppress(Violation):  # A module that only this mode calls is adopted.
            _arrays(model, (mode, NO_GRADIENTS), _batch(model.interface, length))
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
        return bool(model.run(_batch(model.interface, length), conditions, 0))
    return False


def behaviour(model: Model, paths: Sequence[Conditions], length: int) -> tuple[Observation, str]:
    """What its calls do on all these paths, and the name of any state that each call moves on."""
    total, batch, moving = Observation(), _batch(model.interface, length), ""
    for conditions in paths:
        seen = observed(model, batch, conditions, 0)
        total.compared += seen.compared
        total.compiled = total.compiled or seen.compiled
        with suppress(Violation):
            output = model.run(batch, conditions, 0)
            total.draws += [conditions] if output.torch_draws or output.other_draws else []
            once = Snapshot(model.isolation.modules).summary()
            model.run(batch, conditions, 0, fresh=False)
            twice = Snapshot(model.isolation.modules).summary()
            changed = [name for (name, a), (_, b) in zip(once, twice, strict=False) if a != b]
            moving = moving or str(next(iter(changed), ""))
    return total, moving


def with_special_ids(model: Model, compared: Sequence[int]) -> Model:
    """Ids that the code compares with are drawn often, and so are constants that it holds."""
    kinds = dict.fromkeys(map(type, model.isolation.modules))
    own = [vars(kind).get("forward") for kind in kinds if not kind.__module__.startswith("torch.")]
    held = [v for fn in (model.fn, *own) for v in referred_to(fn) if type(v) is int]
    held += [v for root in model.isolation.roots for v in vars(root).values() if type(v) is int]
    streams = {}
    for name, stream in model.interface.streams.items():
        seen = [n for n in compared if stream.low + 2 < n < stream.high - 1]
        others = sorted((n for n in held if stream.low + 2 < n < stream.high - 1), reverse=True)
        special = [*dict.fromkeys([*seen, *others[:4]])][:_MOST_SPECIAL]
        streams[name] = replace(stream, special=(*stream.special, *special))
    return replace(model, interface=replace(model.interface, streams=streams))
