"""The vectors for other languages are right, and keep the fields of format 1."""

import json
from pathlib import Path

import numpy as np
import pytest

from maskspec import oracle
from maskspec.foreign.vectors import vectors
from maskspec.foreign.wire import numbers
from maskspec_spec.contracts import CONTRACTS

STORED = Path(__file__).parent / "release_0_1" / "vectors.jsonl"


@pytest.fixture(scope="module")
def lines():
    return list(vectors())


def test_vectors_are_strict_and_stand_alone(lines):
    cases = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert len(cases) >= 500
    assert {(case["version"], case["contract"]) for case in cases} == {(1, c) for c in CONTRACTS}
    for case in cases:
        inputs = {name: numbers(value) for name, value in case["inputs"].items()}
        if np.size(inputs.get("keep", inputs.get("a", 1))):  # An empty list has no dtype.
            convention = case["convention"] | {n: numbers(v) for n, v in case["convention"].items()}
            if "see" in convention:
                convention["see"] = lambda *_, table=convention["see"]: np.array(table)
            received = getattr(oracle, case["contract"])(**inputs, **convention)
            expected = numbers(case["expected"])
            many = CONTRACTS[case["contract"]].many
            for got, want in (
                zip(received, expected, strict=True) if many else [(received, expected)]
            ):
                np.testing.assert_array_equal(np.ravel(got), np.ravel(want))


def test_vectors_keep_their_fields(lines):
    def fields(line):
        vector = json.loads(line)
        return vector["version"], vector["contract"], *vector, *vector["convention"]

    old = set(map(fields, STORED.read_text().splitlines()))
    assert old <= set(map(fields, lines))
