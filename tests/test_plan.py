"""What an audit runs, and what its findings add up to."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from maskspec import SetupError, audit, ids, like
from maskspec.auditing import plan
from maskspec.core.findings import Finding, Proof
from maskspec.core.verdict import verdict
from maskspec_spec.interface import Interface
from maskspec_spec.laws import LAWS
from maskspec_strategies.model_cases import edges_of, model_case
from maskspec_strategies.picking import check_spelling
from models import with_ballast


def test_a_large_model_gets_the_very_calls_that_a_small_one_does(capsys):
    embed = nn.Embedding(9, 4)

    def fn(x, valid):
        print(x.shape, valid.tolist(), embed.training, embed.weight.dtype)
        return embed(x)

    audit(fn, ids(9))
    of_the_small_one = capsys.readouterr().out
    audit(**with_ballast({"fn": fn, "streams": ids(9)}))
    assert capsys.readouterr().out == of_the_small_one != ""


def status_at_256(leaks_if, takes_other_lengths=True):
    embed = nn.Embedding(9, 4)

    def fn(x):
        assert takes_other_lengths or x.shape[1] == 256
        return embed(x.roll(-1, 1) if leaks_if(embed, *x.shape) else x)

    report = audit(fn, ids(9), length=256, laws=["model.future"], raises=False)
    return report.results["model.future"].status


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_long_length_is_traced_in_every_variant(training, gradients, autocast):
    def leaks_if(module, rows, length):
        variant = module.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        return length == 256 and variant == (training, gradients, autocast)

    assert status_at_256(leaks_if) == "failed"


@pytest.mark.parametrize("takes_other_lengths", [False, True])
def test_the_deferred_calls_are_made_unless_a_short_length_clears_them(takes_other_lengths):
    def leaks_if(module, rows, length):
        return rows > 1 and module.training and not torch.is_grad_enabled()

    assert status_at_256(leaks_if, takes_other_lengths) == "failed"


@pytest.mark.parametrize("takes_other_lengths", [False, True])
def test_a_model_need_not_be_right_at_a_length_that_was_not_declared(takes_other_lengths):
    assert status_at_256(lambda _, __, length: length < 256, takes_other_lengths) == "proved"


def test_a_short_length_spares_calls_at_a_long_one(capsys):
    def rows_run(takes_other_lengths):
        status_at_256(lambda _, rows, length: print(rows * (length == 256)), takes_other_lengths)
        return sum(map(int, capsys.readouterr().out.split()))

    assert rows_run(takes_other_lengths=True) < 0.6 * rows_run(takes_other_lengths=False)


@pytest.mark.parametrize("edge", [{"lenght": 3}, {"colour": "rde"}])
def test_a_misspelt_edge_is_an_error(edge):
    def build(pick):
        return pick.integer("length", 0, 9), pick.choice("colour", ("red", "blue"))

    check_spelling(build, [{"length": 3, "colour": "red"}])
    with pytest.raises(SetupError, match="spelling"):
        check_spelling(build, [edge])


PROVED, OPEN = Proof("", "eval", 12), Proof("", "train", 12, open_columns=(3,))


@pytest.mark.parametrize(
    ("law", "statuses", "proofs", "status"),
    [
        ("model.future", ["held"], [], "held"),
        ("model.future", ["held"], [PROVED], "proved"),
        ("model.future", ["held"], [PROVED, OPEN], "held"),
        ("model.future", ["held"], [PROVED, replace(PROVED, sampled=("Experts",))], "held"),
        ("model.future", ["held"], [replace(PROVED, is_for_all_values=False)], "held"),
        ("model.future", ["held", "unsure"], [PROVED], "inconclusive"),
        ("model.future", ["held", "unsure", "failed"], [], "failed"),
        ("model.future", ["skipped"], [PROVED], "not_run"),
        ("model.rows", ["held"], [PROVED], "held"),
    ],
)
def test_the_verdict_follows_from_the_findings_in_any_order(law, statuses, proofs, status):
    findings, proofs = [Finding(law, s) for s in statuses], [replace(p, law=law) for p in proofs]
    for order in (1, -1):
        assert verdict([LAWS[law]], findings[::order], proofs[::order])[1][law].status == status


def test_the_audits_edges_are_spelt_rightly():
    streams = {"x": like([[1, 0]]), "y": ids(9, axis="source")}
    takes = dict.fromkeys(("valid", "source_valid", "segment_ids"))
    interface = Interface(streams, takes, pad_side="anywhere")
    check_spelling(
        lambda pick: model_case(pick, interface, 300),
        [e for each in ("plain", "packed and padded") for e in edges_of(each, interface, 3, 12)],
    )


def test_the_manual_prints_the_plan_as_it_is():
    table = Path(plan.__file__).read_text().split("# fmt: off")[1].split("# fmt: on")[0]
    assert table in (Path(__file__).parents[1] / "docs/plan.md").read_text()
