"""Where information crosses: found by recording calls that differ, and walking back.

Three edits mark each operation's output: the culprit's, the victim's own step's, and that of the
steps after it. Up to a leak, some element knows the victim's step and neither of the others.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace as Record
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from maskspec.auditing import private
from maskspec.auditing.comparison import Gap
from maskspec.auditing.conditions import COMPILED
from maskspec.auditing.model import Model
from maskspec.targets import calling_line
from maskspec_spec.dependency import Cells
from maskspec_spec.models import Batch, ModelCase

_MOST_KEPT = 2**27
_MIXING = (
    "conv",
    "attention",
    "rnn",
    "_batch_norm",
    "group_norm",
    "pool",
    "pad",
    "encoder",
    "index",
)


@contextmanager
def recording(
    records: list[Record], fused: bool, keep: Callable[[Tensor], Any]
) -> Iterator[Callable[[Tensor], int]]:
    """Record each operation's outputs. Gives a function that finds the record of a tensor."""
    modules: list[nn.Module] = []
    makers: dict[int, int] = {}
    writers: dict[int, int] = {}

    def maker(tensor: Tensor) -> int:
        return max(makers.get(id(tensor), -1), writers.get(tensor.untyped_storage().data_ptr(), -1))

    def record(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = private.bound_arguments(func, args, kwargs)
        parts = [p for v in named.values() for p in (v if isinstance(v, list | tuple) else [v])]
        tensors = [part for part in parts if isinstance(part, Tensor) and not part.is_nested]
        inputs, result = [*map(maker, tensors)], func(*args, **kwargs)
        if func.is_view and tensors and isinstance(tensors[0], nn.Parameter):
            return result
        found = Record(name=func.overloadpacket.__name__, line=calling_line(), module=modules[-1:])
        found.inputs, found.pointwise = (
            [n for n in inputs if n >= 0],
            torch.Tag.pointwise in func.tags,
        )
        found.axes, found.writes = (
            named.get("dim", named.get("dims")),
            bool(private.written_names(func)),
        )
        for output in result if isinstance(result, list | tuple) else [result]:
            if isinstance(output, Tensor) and not output.is_nested:
                makers[id(output)] = len(records)
                if found.writes:
                    writers[output.untyped_storage().data_ptr()] = len(records)
                records.append(Record(**vars(found), value=keep(output.detach())))
        return result

    with ExitStack() as stack:
        # Global hooks, since a hook on a module turns off torch's fused path through it.
        stack.enter_context(register_module_forward_pre_hook(lambda m, _: modules.append(m)))
        stack.enter_context(register_module_forward_hook(lambda *_: modules.__delitem__(-1)))
        if not fused:
            stack.enter_context(private.FunctionMode(lambda f, args, kwargs: f(*args, **kwargs)))
        stack.enter_context(private.OperationMode(record))
        yield maker


def recorded(
    model: Model,
    batch: Batch,
    gap: Gap,
    seed: int,
    fused: bool,
    splits: tuple[int, ...] | None = None,
) -> tuple[list[Record], int]:
    """A call's records, and the number of the one that made the output in question."""
    records, room = list[Record](), [_MOST_KEPT]

    def keep(tensor: Tensor) -> Tensor:
        room[0] -= tensor.numel()
        return tensor.clone() if room[0] > 0 else torch.empty(0)

    conditions = tuple(condition for condition in gap.conditions if condition != COMPILED)
    model.make_ready(conditions)
    inputs = model.inputs(batch, conditions)
    with model.calling(conditions, seed), recording(records, fused, keep) as maker:
        arrays = model.stepped(inputs, splits) if splits else model.invoke(batch, inputs)
        output = arrays.get(gap.path, next(iter(arrays.values())))
        return records, maker(output) if isinstance(output, Tensor) else -1


def moved(base: list[Record], other: list[Record]) -> list[Tensor]:
    """For each record of `base`, the elements that differ in the other call."""
    masks = [torch.ones_like(record.value, dtype=torch.bool) for record in base]
    for number, (a, b) in enumerate(zip(base, other, strict=False)):
        if a.name == b.name and a.value.shape == b.value.shape and "empty" not in a.name:
            masks[number] = (a.value != b.value) & ~(a.value.isnan() & b.value.isnan())
    return [mask & ("empty" not in record.name) for mask, record in zip(masks, base, strict=True)]


def crossing(model: Model, case: ModelCase, gap: Gap) -> dict[str, str]:
    """The module and the line, as far as they can be found."""
    experiment, (row, column, _) = gap.experiment, gap.cell
    if experiment.change or model.arrays != "torch":
        return {}
    sight = case.sight()
    later, before = sight.hidden_from(column), sight.hidden_from(column - 1)
    newest: Cells = {name: ~later[name] & before[name] & case.in_row(row) for name in later}
    if not any(cells.any() for cells in newest.values()):
        newest = case.cells(case.in_row(row) & (case.batch.steps == case.output_steps[column]))
    edits = [experiment.second, *(case.redraw(experiment.first, c) for c in (newest, later))]
    for fused in (False, True):  # Fused kernels hide their modules, but may be the ones that leak.
        base, last = recorded(model, experiment.first, gap, case.seed, fused)
        culprit, own, future = (
            moved(base, recorded(model, b, gap, case.seed, fused)[0]) for b in edits
        )
        if last >= 0 and culprit[last].ndim > 1 and culprit[last][row, column].any():
            clean = [o & ~c & ~f for o, c, f in zip(own, culprit, future, strict=True)]
            return described(model, base[_walk_back(base, last, culprit, own, clean, case)])
    return {}


def _walk_back(
    records: list[Record],
    number: int,
    culprit: list[Tensor],
    own: list[Tensor],
    clean: list[Tensor],
    case: ModelCase,
) -> int:
    """Back to where the two steps meet, and on to whatever brought the culprit there."""

    def is_mixed(n: int) -> bool:
        return bool((culprit[n] & own[n]).any() and not clean[n].any())

    while mixed := list(filter(is_mixed, records[number].inputs)):
        number = mixed[0]
    meeting = number
    while carriers := [n for n in records[number].inputs if culprit[n].any()]:
        record = records[number]
        if any(_acts_across_steps(record, culprit[n], 2 * case.batch.valid.size) for n in carriers):
            return number
        # Of a sum's two sides, the one that holds the culprit at the victim's step.
        alike = [n for n in record.inputs if clean[n].shape == culprit[number].shape]
        victim = [
            n for n in carriers if n in alike and any((culprit[n] & clean[m]).any() for m in alike)
        ]
        number = (victim or carriers)[0]
    return meeting


def _acts_across_steps(record: Record, culprit: Tensor, most_steps: int) -> bool:
    if any(word in record.name for word in _MIXING) or record.name in ("copy_", "bmm"):
        return True
    axes = [record.axes] if isinstance(record.axes, int) else record.axes or ()
    if record.name in ("permute", "unsqueeze", "squeeze") or not culprit.ndim:
        return False
    along = [axis for axis in axes if axis < culprit.ndim and culprit.shape[axis] <= most_steps]
    return any((culprit.any(axis) != culprit.all(axis)).any() for axis in along)


def described(model: Model, record: Record) -> dict[str, str]:
    names = {
        module: f"{name} ({type(module).__name__})" if name else type(module).__name__
        for root in model.isolation.roots
        for name, module in root.named_modules(
            prefix="model" if type(root) is nn.Sequential else ""
        )
    }
    found = {"line": record.line} if ":" in record.line else {}
    if names:
        inside = [f"in {names.get(module, 'a new module')}" for module in record.module]
        found = {"crosses": inside[0] if inside else "outside any module", **found}
    return found
