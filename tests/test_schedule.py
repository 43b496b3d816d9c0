"""What an audit runs and what its evidence adds up to, with no model in sight."""

import pytest

from maskspec import SetupError, ids, like
from maskspec.auditing.plan import schedule
from maskspec.core import engine
from maskspec.core.findings import Evidence
from maskspec.core.verdict import verdict
from maskspec.runtime.variants import (
    COMPILED,
    EVAL,
    FLOAT64,
    GRADIENTS,
    NO_GRADIENTS,
    TRAIN,
)
from maskspec_spec.interface import Interface
from maskspec_spec.laws import LAWS
from maskspec_strategies.model_cases import layouts, model_case
from maskspec_strategies.picking import check_spelling

LENGTHS = [12, 128, 300]
INTERFACE = Interface({"x": ids(9)}, {"valid": None, "position_ids": None})
PATHS = [(EVAL, NO_GRADIENTS), (EVAL, GRADIENTS), (TRAIN, GRADIENTS), (TRAIN, NO_GRADIENTS)]
MAIN = [PATHS[0], PATHS[2]]
SIZES = pytest.mark.parametrize("parameters", [1000, 10**8, 10**11])


def places(parameters, task, **facts):
    edges = schedule(INTERFACE, LENGTHS, PATHS, parameters=parameters, **facts)
    return [
        (e["conditions"][0], e)
        for e in edges
        if any(t.startswith(task) for t in e["tasks"][0]) and "length" in e
    ]


@SIZES
def test_the_unaltered_model_is_traced_on_every_path_at_every_length(parameters):
    traced = places(parameters, "trace")
    assert not any(condition.alters for conditions, _ in traced for condition in conditions)
    for length in LENGTHS:
        for path in PATHS:
            found = [
                edge
                for conditions, edge in traced
                if (conditions, edge["length"]) == (path, length) and edge["rows"] in (2, 3)
            ]
            assert len(found) == 6 or (len(found) == 1 and path not in MAIN and parameters > 1000)


@SIZES
def test_every_path_and_length_has_a_sweep_in_the_models_own_dtype(parameters):
    swept = {(c[:2], e["length"]) for c, e in places(parameters, "sweep") if FLOAT64 not in c}
    assert swept == {(path, length) for path in PATHS for length in LENGTHS}


@SIZES
def test_comparisons_reach_every_length_and_float64(parameters):
    compared = places(parameters, "compare")
    assert {edge["length"] for _, edge in compared} == set(LENGTHS)
    assert any(FLOAT64 in conditions for conditions, _ in compared)
    assert any(e["padded"] and e["length"] > 70 and e["single steps"] > 70 for _, e in compared)


@SIZES
def test_compiled_code_is_run_compiled(parameters):
    swept = places(parameters, "sweep", compiled=True)
    assert {(c[:2], e["length"]) for c, e in swept if COMPILED in c} >= {
        (path, length) for path in MAIN for length in LENGTHS
    }


@pytest.mark.parametrize("length", LENGTHS)
def test_a_layout_is_both_packed_and_padded(length):
    drawn = engine.cases(
        lambda pick: model_case(pick, INTERFACE, 300), layouts(INTERFACE, length), 0
    )
    kinds = {(not case.batch.valid.all(), case.batch.segment_ids.any()) for _, case in drawn}
    assert len(kinds) == 4


@pytest.mark.parametrize("edge", [{"lenght": 3}, {"colour": "rde"}])
def test_a_misspelt_edge_is_an_error(edge):
    def build(pick):
        return pick.integer("length", 0, 9), pick.choice("colour", ("red", "blue"))

    check_spelling(build, [{"length": 3, "colour": "red"}])
    with pytest.raises(SetupError, match="spelling"):
        check_spelling(build, [edge])


@pytest.mark.parametrize(
    ("law", "outcomes", "status"),
    [
        ("model.future", ["held"], "held"),
        ("model.future", ["held", "proved"], "proved"),
        ("model.future", ["held", "proved", "unproved"], "held"),
        ("model.future", ["held", "proved", "unsure"], "inconclusive"),
        ("model.future", ["held", "unsure", "failed"], "failed"),
        ("model.future", ["held", "rounding"], "inconclusive"),
        ("model.future", ["rounding", "rounding in float64"], "held"),
        ("model.future", ["nothing judged"], "inconclusive"),
        ("model.future", ["not applicable"], "not_run"),
        ("model.rows", ["held", "proved"], "held"),
    ],
)
def test_the_verdict_follows_from_the_evidence_in_any_order(law, outcomes, status):
    for order in (outcomes, outcomes[::-1]):
        _, results = verdict([LAWS[law]], [Evidence(law, outcome) for outcome in order])
        assert results[law].status == status


def test_the_audits_edges_are_spelt_rightly():
    streams = {"x": like([[1, 0]]), "y": ids(9, axis="source")}
    takes = dict.fromkeys(("valid", "source_valid", "segment_ids"))
    interface = Interface(streams, takes, pad_side="anywhere")
    check_spelling(lambda pick: model_case(pick, interface, 300), layouts(interface, 12))
