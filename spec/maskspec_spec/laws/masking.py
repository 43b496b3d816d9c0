"""Laws of applying a mask, and of combining two."""

from maskspec_spec.floats import rounded
from maskspec_spec.law import Rank, expect_equal, law, require
from maskspec_spec.oracle.masks import visible_in
from maskspec_spec.trial import Trial


@law("apply.hidden-is-zero", "apply_mask")
def hidden_becomes_zero(trial: Trial) -> None:
    """A value that is not kept becomes 0, even NaN or an infinity.

    Multiplying by the mask leaves NaN, and one NaN spoils the whole loss.
    """
    hidden = ~trial.case["keep"]
    require(hidden.any(), "no case hides a value")
    expect_equal(trial.result, 0, "a hidden value became {got}", where=hidden)


@law("apply.kept-is-unchanged", "apply_mask")
def kept_stays(trial: Trial) -> None:
    """A kept value stays exactly as it was.

    A detour through another dtype rounds it, and cleaning up NaN hides a real fault.
    """
    keep = trial.case["keep"]
    require(keep.any(), "no case keeps a value")
    expect_equal(trial.result, trial.case["values"], "a kept {want} became {got}", where=keep)


@law("apply.twice", "apply_mask", rank=Rank.RELATION)
def twice_equals_once(trial: Trial) -> None:
    """Masking twice equals masking once.

    The loader, the model and the loss often each apply the same mask.
    """
    once = rounded(trial.result, trial.case.dtypes.get("values", "int64"))
    expect_equal(trial.but(values=once).result, once, "masking again turns {want} into {got}")


@law("combine.both", "combine_masks")
def visible_where_both_are(trial: Trial) -> None:
    """A key is visible exactly where both masks show it.

    The operator that is right for one form is wrong for the next: `and` for keep, `or` for block.
    """
    form = trial.options.form
    both = visible_in(trial.case["a"], form) & visible_in(trial.case["b"], form)
    message = "a key's visibility is {got}, and should be {want}"
    expect_equal(visible_in(trial.result, form), both, message)


@law("combine.idempotent", "combine_masks", rank=Rank.RELATION)
def idempotent(trial: Trial) -> None:
    """A mask combined with itself is unchanged.

    A pad in the future is hidden twice, and adding two finite fills overflows.
    """
    a = trial.case["a"]
    expect_equal(trial.but(b=a).result, a, "combining a with itself turns {want} into {got}")


@law("combine.commutative", "combine_masks", rank=Rank.RELATION)
def commutative(trial: Trial) -> None:
    """The order of the two masks does not matter.

    If it does, one of them overrules the other.
    """
    swapped = trial.but(a=trial.case["b"], b=trial.case["a"])
    expect_equal(swapped.result, trial.result, "swapping a and b turns {want} into {got}")
