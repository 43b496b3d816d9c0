"""`maskspec.check`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from math import inf
from time import monotonic
from typing import Any

import numpy as np

from maskspec import targets
from maskspec.arrays import ARRAYS, Arrays, dtype_name
from maskspec.checking.causes import cause_of
from maskspec.checking.search import Failure, Search
from maskspec.checking.subject import Function
from maskspec.foreign.child import Child
from maskspec.randomness import random_state_kept, reseed
from maskspec.reporting.pictures import listed, side_by_side
from maskspec.reporting.report import ConformanceError, Counterexample, Report
from maskspec.reporting.verdict import command_line, python_line, selected_laws, verdict
from maskspec_spec.cases import Case, Layout
from maskspec_spec.contracts import Contract, contract_named
from maskspec_spec.conventions import Options, declared, default_dtypes, fill_value
from maskspec_spec.errors import SetupError, check_choice, check_count, check_seconds
from maskspec_spec.floats import FLOATS
from maskspec_strategies.drawing import RECIPES, edge_cases, random_cases
from maskspec_strategies.hardware import present_devices
from maskspec_strategies.picking import Pick
from maskspec_strategies.recipe import LAYOUTS, NO_DEFAULT, Setup

EXAMPLES = 100
SECONDS = 3.0
_NATIVE_FLOATS = {
    "torch": FLOATS,
    "numpy": ("float32", "float64", "float16"),
    "jax": ("float32", "bfloat16", "float16"),
    "list": ("float64",),
}


def check(
    fn: Callable[..., object],
    contract: str,
    *,
    raises: bool = True,
    seed: int = 0,
    examples: int | None = None,
    seconds: float | None = None,
    laws: Iterable[str] | None = None,
    accept: Mapping[str, str] | None = None,
    arrays: Arrays | None = None,
    dtypes: Sequence[Any] | None = None,
    devices: Sequence[Any] | None = None,
    layouts: Sequence[Layout] | None = None,
    target: Sequence[str] | None = None,
    **convention: Any,
) -> Report:
    """Find the smallest input on which `fn` breaks a law of `contract`.

    >>> check(lambda n: np.tri(n, dtype=bool), "causal_mask", form="keep").status
    'pass'

    Args:
        raises: Raise `ConformanceError` unless the status is "pass". False returns the report.
        examples: How many random cases follow the fixed edges. Left out, 100 if time allows.
        seconds: How long a slow subject may take over long inputs. The report says what it missed.
        laws: Judge only these law ids.
        accept: Waivers, as {law id: reason}. A waiver for a law that holds fails.
        arrays: What the subject is given: "torch", "numpy", "jax" or "list".
        dtypes, devices, layouts: Try only these. Left out, all that are present.
        target: How the command line names `fn`, for the replay line.
        convention: The subject's conventions and limits, such as form="keep" or max_length=512.
    """
    __tracebackhide__ = True
    started = monotonic()
    found = contract_named(contract)
    options = declared(found.options, convention)
    laws = laws if laws is None or isinstance(laws, str) else list(laws)
    chosen = selected_laws(contract, laws, accept)
    check_count("seed", seed)
    check_count("examples", EXAMPLES if examples is None else examples)
    check_seconds(seconds)
    dtypes, devices = _names("dtypes", dtypes, dtype_name), _names("devices", devices, str)
    layouts = _names("layouts", layouts, str)
    subject, setup = _prepared(fn, found, options, arrays, dtypes, devices, layouts)

    search, name = Search(subject, setup, chosen), targets.name_of(fn)
    with random_state_kept(), np.errstate(all="ignore"):
        reseed(seed)
        notes = _search(search, seed, examples, seconds or SECONDS) if chosen else []
        _explain(search, name, accept or {}, seconds or SECONDS)
    status, results = verdict(search.closed_tallies(name), accept)

    limits = {"arrays": arrays, "dtypes": dtypes, "devices": devices, "layouts": layouts}
    stated = {key: value for key, value in (convention | limits).items() if value is not None}
    effort = {"examples": examples, "seconds": seconds, "laws": laws, "accept": accept}
    again = stated | {key: value for key, value in effort.items() if value} | {"seed": seed}
    words = target or [targets.target_of(fn) or ""]
    replay = (
        command_line(["check", *words, "--as", contract], again)
        if words[0]
        else python_line("check", [name if name.isidentifier() else "fn", repr(contract)], again)
    )
    report = Report(
        status=status,
        subject=name,
        location=targets.location_of(fn),
        contract=contract,
        results=results,
        seed=int(seed),
        options={key: repr(value) for key, value in stated.items()},
        cases=len(search.sizes),
        sizes=sorted(set(search.sizes)),
        seconds=monotonic() - started,
        replay=replay,
        notes=notes,
    )
    if raises and status != "pass":
        raise ConformanceError(report)
    return report


def _names(option: str, values: Any, name: Callable[[Any], str]) -> Any:
    if values is not None and (not isinstance(values, list | tuple) or not values):
        raise SetupError(f"{option} must be a list of at least one, not {values!r}")
    return values and [name(value) for value in values]


def _prepared(
    fn: Callable[..., object],
    contract: Contract,
    options: Options,
    arrays: Arrays | None,
    dtypes: Sequence[str] | None,
    devices: Sequence[str] | None,
    layouts: Sequence[Layout] | None,
) -> tuple[Function, Setup]:
    kind: Any = arrays or contract.arrays
    check_choice("arrays", kind, ARRAYS)
    if kind == "jax" and not find_spec("jax"):
        raise SetupError("arrays='jax' needs JAX: pip install jax")
    takes = targets.optional_inputs(fn, contract.required, contract.optional)
    if kind != "torch" and takes.get("device", NO_DEFAULT) is not NO_DEFAULT:
        del takes["device"]

    usual = default_dtypes(contract.name, options)
    native = _NATIVE_FLOATS[kind]
    for dtype in dtypes or ():
        wider = ("bool", "uint8", "int32", "int64") * (usual == ["bool"])
        check_choice(f"with arrays={kind!r}, each of dtypes", dtype, (*native, *wider))
        if options.form == "additive":
            fill_value(options.fill, dtype)
    for layout in layouts or ():
        check_choice("each of layouts", layout, LAYOUTS)
    usable = dtypes or [dtype for dtype in usual if dtype in (*native, "bool")]
    if not usable:
        raise SetupError(f"no dtype of arrays={kind!r} can hold fill={options.fill}")

    setup = Setup(
        options,
        takes,
        usable,
        _real_devices(devices, kind),
        layouts or (LAYOUTS if kind in ("torch", "numpy") else LAYOUTS[:1]),
        gradients=options.gradients and kind == "torch",
    )
    has_meta_device = kind == "torch" and "meta" in (devices or ["meta"])
    return Function(fn, contract, kind, has_meta_device, not isinstance(fn, Child)), setup


def _real_devices(asked: Sequence[str] | None, arrays: Arrays) -> list[str]:
    """Asking for a device that is not there is an error, so that a gate cannot skip it unseen."""
    present = present_devices() if arrays == "torch" else ["cpu"]
    real = [{"cuda": "cuda:0"}.get(name, name) for name in asked or present if name != "meta"]
    for name in real:
        if name not in present:
            raise SetupError(
                f"devices asks for {name.removesuffix(':0')}, but arrays={arrays!r} has only "
                f"{', '.join(present)} here: run on a machine that has it, or leave it out"
            )
    return real or ["cpu"]


def _search(search: Search, seed: int, examples: int | None, seconds: float) -> list[str]:
    """Run the cases. Returns notes on what they could not cover."""
    contract, setup, notes = search.subject.contract.name, search.setup, []
    if skipped := search.run_edges(edge_cases(contract, setup, seed), seconds):
        sizes = ", ".join(map(str, sorted(set(skipped))))
        notes.append(f"too slow for cases of size {sizes}: raise seconds to reach them")
    cases = random_cases(contract, setup, seed, EXAMPLES if examples is None else examples)
    if not search.run_random(cases, seconds if examples is None else inf):
        notes.append(f"too slow for all {EXAMPLES} random cases: set examples to run them")
    if search.subject.halted:
        notes.append("the subject broke down, so the search ended early")
    if setup.takes.get("mask", NO_DEFAULT) is not NO_DEFAULT and setup.options.causal is None:
        notes.append("without its mask it may be causal or two-way: declare causal to pin that")
    return notes


def _explain(search: Search, name: str, accept: Mapping[str, str], seconds: float) -> None:
    """Shrink each failure, and find a cause for the one that the report leads with."""
    broken = sorted(
        (law for law in search.laws if law.id in search.failures), key=lambda law: law.id in accept
    )
    if not broken:
        return
    from maskspec_strategies.shrinking import shrink

    def build(pick: Pick) -> Case:
        return RECIPES[search.subject.contract.name].build(pick, search.setup)

    for law in broken:
        drawn, failure = search.failures[law.id]
        leads = law is broken[0]
        share = seconds / 2 if leads else seconds / 4 / len(broken)
        failure = shrink(build, drawn.numbers, failure, partial(search.failure, law), share)
        cause = (
            cause_of(search, failure, seconds / 2) if leads and not search.subject.halted else None
        )
        search.tallies[law.id].counterexample = _counterexample(search, name, failure, cause)


def _counterexample(
    search: Search, name: str, failure: Failure, cause: str | None
) -> Counterexample:
    violation = failure.violation
    case = violation.case or failure.case
    arrays = {n: v for n, v in case.arguments.items() if isinstance(v, np.ndarray | list)}
    call = ", ".join(n if n in arrays else f"{n}={v}" for n, v in case.arguments.items())
    conditions = [
        ", ".join(f"{n} {dtype}" for n, dtype in case.dtypes.items())
        if len(set(case.dtypes.values())) > 1
        else next(iter(case.dtypes.values()), ""),
        case.device * (case.device != "cpu"),
        f"{case.layout} in memory" * (case.layout != "contiguous"),
        "gradients on" * case.gradients,
        *(f"its own {n} of {case[n]}" for n in sorted(case.withheld) if type(case[n]) is int),
    ]
    details = {"with": ", ".join(filter(None, conditions)), "cause": cause}
    comparison = violation.comparison
    return Counterexample(
        str(violation),
        f"{name}({call})",
        {n: listed(values) for n, values in arrays.items()},
        side_by_side(comparison, ("expected", "received")) if comparison else [],
        {label: text for label, text in details.items() if text},
        max(search.subject.contract.lengths(case)),
    )
