"""What an audit runs, and what its findings add up to."""

from dataclasses import replace
from pathlib import Path

import pytest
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
