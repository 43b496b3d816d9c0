"""The first calls on a table: how the function's rows are matched, and whether it repeats."""

from dataclasses import replace
from typing import Any

import numpy as np

from maskspec.core.request import Request
from maskspec.tables.columns import are_identical, chunks, differing
from maskspec.tables.experiments import Experiments
from maskspec.tables.outputs import SORTS_WITHOUT_KEYS, Output, Subject
from maskspec.tables.table import Perturbation, Table
from maskspec_spec.law import Unsure, Violation


def probed(request: Request, table: Table) -> tuple[Experiments, bool]:
    """The experiments, and whether fn sorts its rows into the order that the table has."""
    subject = Subject(request, table)
    subject.keeps_labels = table.is_pandas and _keeps_labels(subject)
    base = subject.call(table.copy)
    if base.places is not None and (base.places < 0).all():
        raise Violation("no row of fn's result has a label or a time of the table: keep its index")
    unchanged = [name for name in base.columns if _is_unchanged(table, base, name)]
    # To save a copy, each unchanged output is replaced by the table's own column.
    base = replace(base, columns=base.columns | {name: table.columns[name] for name in unchanged})
    labels = [name for name in unchanged if name in table.before]
    experiments = Experiments(subject, base, labels if _extends(table, base, unchanged) else [])
    if experiments.leak_in(subject.call(table.copy), np.ones(table.size, bool)):
        raise Unsure("equal calls give different results: give fn a fixed seed, and no state")
    is_by_position = not subject.keys and not subject.keeps_labels
    orders_itself = is_by_position and _ignores_the_order_given(subject, base)
    if orders_itself and _is_reordered(subject, base):
        raise Violation(SORTS_WITHOUT_KEYS)
    return experiments, orders_itself


def _extends(table: Table, base: Output, unchanged: list[Any]) -> bool:
    """Whether the result is the table with features added, and not a choice of features.

    It has every column, as after `assign`, or the time and all of `before` beside something new.
    """
    returned = base.columns.keys()
    has_new = len(unchanged) < len(returned)
    return table.columns.keys() <= returned or (has_new and {table.time, *table.before} <= returned)


def _keeps_labels(subject: Subject) -> bool:
    """`merge` and `reset_index` number rows afresh, which may look like the table's own labels."""
    given = subject.table.copy()
    if given.index.dtype.kind in "iu":
        given.index = given.index.astype(np.int64, copy=False) - (int(given.index.max()) + 1)
    try:
        result = subject.run(given.copy(deep=False))
    except Violation:  # It looks up a label.
        return True
    index: Any = getattr(result, "index", None)
    if not hasattr(index, "nlevels"):
        return False
    is_numbered = index.dtype.kind in "iu" and index.name is None and bool((index >= 0).all())
    return not is_numbered


def _is_unchanged(table: Table, base: Output, name: Any) -> bool:
    if name not in table.columns:
        return False
    given, returned = table.columns[name], base.columns[name]
    if base.places is None:
        return are_identical(given, returned)
    kept = (part.start + np.flatnonzero(base.places[part] >= 0) for part in chunks(table.size))
    return not any(differing(given[r], returned[base.places[r]]).any() for r in kept if len(r))


def _ignores_the_order_given(subject: Subject, base: Output) -> bool:
    try:
        other = subject.call(lambda: subject.table.copy()[::-1])
    except Violation:
        return False
    return not _moved(base, other).any()


def _is_reordered(subject: Subject, base: Output) -> bool:
    """After a sort, a change to the later half shows at positions all over the result."""
    table = subject.table
    is_late = table.events > (table.last - 1) // 2
    names = tuple(name for name in table.columns if name != table.time)
    floats = tuple(name for name in names if table.columns[name].dtype.is_float())
    change = Perturbation(is_late, (*floats, *table.before) or names, "mixed")
    try:
        moved = _moved(base, subject.call(lambda: table.perturbed(change)))
    except Violation:
        return False
    changed_early, same_late = int((moved & ~is_late).sum()), int((~moved & is_late).sum())
    return same_late >= changed_early > max(table.size // 20, 2)


def _moved(base: Output, other: Output) -> Any:
    shared = [(c, other.columns[name]) for name, c in base.columns.items() if name in other.columns]
    size = len(next(iter(base.columns.values())))
    moved = np.zeros(size, bool)
    for one, again in shared:
        for part in chunks(size):
            moved[part] |= differing(one[part], again[part], (1e-9, 0))
    return moved
