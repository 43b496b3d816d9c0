"""Laws that every function obeys, whatever it computes."""

from dataclasses import replace
from typing import Any

import numpy as np

from maskspec_spec.floats import Array
from maskspec_spec.law import NoEvidence, Rank, Violation, expect_equal, law, require
from maskspec_spec.trial import Trial

_MAKERS = ("causal_mask", "attention_mask")
_APART = "it runs in another process"


@law("call.returns", lambda contract: True, rank=Rank.GATE)
def returns(trial: Trial) -> None:
    """A legal input gives arrays of the contract's shapes.

    Size 0, size 1 and rows of nothing but pads are rare, so they crash a run that is days old.
    """
    _ = trial.results


@law("call.dtype", *_MAKERS, rank=Rank.DETAIL, needs="dtype")
def honours_dtype(trial: Trial) -> None:
    """A mask has the dtype that was asked for.

    Kernels promote, reject or misread a mask of another dtype than their scores.
    """
    require(trial.case.passes("dtype"), "no case asked for a dtype")
    require(trial.outcome.dtypes[0] != "list", "a list has no dtype")
    if trial.outcome.dtypes[0] != trial.case["dtype"]:
        raise Violation(f"asked for {trial.case['dtype']}, received {trial.outcome.dtypes[0]}")


@law("call.device", *_MAKERS, rank=Rank.DETAIL, needs="device")
def honours_device(trial: Trial) -> None:
    """A mask is on the device that was asked for.

    Ignoring `device` goes unseen on a CPU. Asking for torch's meta device shows it there too.
    """
    require(trial.case.passes("device"), "no case asked for a device")
    asked, received = trial.case.device, trial.outcome.devices[0]
    if asked == "cpu" == received:
        require(trial.subject.has_meta_device and trial.size <= 4, "no device but the CPU")
        asked = "meta"
        try:
            on_meta = replace(trial.case.but(device=asked), device=asked)
            received = trial.subject.call(on_meta, None).devices[0]
        except Violation as error:  # Correct code may read values, which meta does not have.
            raise NoEvidence(f"on the meta device it {error}") from error
    if asked not in (received, received.partition(":")[0]):
        raise Violation(f"asked for device {asked}, received {received}")


@law("call.intact", lambda contract: contract.takes_arrays, rank=Rank.DETAIL)
def leaves_arguments_intact(trial: Trial) -> None:
    """A call leaves its arguments as they were.

    Labels written over the tokens change what the model is given.
    """
    _arrays_passed(trial)
    if changed := trial.outcome.changed_arguments():
        raise Violation(f"the call changed its argument {changed[0]}")


@law("call.fresh", lambda contract: True, rank=Rank.DETAIL)
def results_are_fresh(trial: Trial) -> None:
    """Editing a result changes no argument and no later call.

    A cached mask that one caller pads in place is wrong for every caller after it. Pieces from
    `windows` may be views of the tokens.
    """
    require(trial.subject.shares_memory, _APART)
    earlier, later = trial.but(), trial.but()
    before, already_changed = earlier.results, earlier.outcome.changed_arguments()
    with earlier.outcome.edited():
        shared = set(earlier.outcome.changed_arguments()) - set(already_changed)
        edited = earlier.outcome.results()
        _expect_same(trial, later.results, before, "after its result was edited, the same call")
        _expect_same(trial, earlier.outcome.results(), edited, "after a later call, a kept result")
    if shared and not trial.contract.may_return_views:
        raise Violation(f"the result shares memory with the argument {min(shared)}")


@law("call.stateless", lambda contract: contract.takes_arrays, rank=Rank.RELATION)
def ignores_earlier_calls(trial: Trial) -> None:
    """Arrays that are refilled and passed again give the result for their new values.

    Loaders reuse buffers, so a cache keyed by identity or address serves a stale batch.
    """
    names = _arrays_passed(trial)
    earlier = trial.but()
    inputs, is_packed = trial.case.inputs, trial.case.axes == "NHD"
    other = trial.but(**{name: _reversed(value, is_packed) for name, value in inputs.items()})
    expected = other.results
    refilled = other.read(trial.subject.call(other.case, earlier.outcome))
    _expect_same(trial, refilled, expected, f"with {names[0]} refilled in place, the call")


@law("call.oracle", lambda contract: contract.shapes is not None, rank=Rank.CATCH_ALL)
def agrees_with_oracle(trial: Trial) -> None:
    """Every judged value equals the oracle's.

    The other laws say why a result is wrong. This one leaves no gap between them.
    """
    trial.require_exact()
    names = trial.contract.shapes(trial.case) if trial.contract.shapes else {}
    answers = trial.contract.answers(trial)
    for name, received, answer in zip(names, trial.results, answers, strict=True):
        message = name + " holds {got} where the oracle has {want}"
        expect_equal(received, answer.values, message, where=answer.judged, within=answer.within)


def _arrays_passed(trial: Trial) -> list[str]:
    require(trial.subject.shares_memory, _APART)
    names = [name for name, v in trial.case.arguments.items() if isinstance(v, np.ndarray | list)]
    require(names, "it is given no array")
    return names


def _reversed(value: Any, is_packed: bool) -> Any:
    """Another legal input of the same shape."""
    if isinstance(value, list):
        return [tuple(stream[::-1] for stream in row) for row in value]
    if not isinstance(value, np.ndarray):
        return value
    step_axis = 2 if value.ndim == 4 else 1
    return np.flip(value, step_axis if is_packed else 0)


def _expect_same(
    trial: Trial, received: tuple[Array, ...], expected: tuple[Array, ...], what: str
) -> None:
    if [part.shape for part in received] != [part.shape for part in expected]:
        raise Violation(f"{what} has other shapes")
    inexact = trial.contract.differentiable  # Atomic sums vary from call to call.
    for got, want in zip(received, expected, strict=True):
        within = trial.tolerance * np.maximum(np.abs(want), 0.1) if inexact else None
        expect_equal(got, want, what + " has {got} for {want}", within=within)
