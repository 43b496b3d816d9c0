"""`compare`: each fault fails on the fewest examples, and its right twin passes."""

import json
import random
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batch_twins import PROMPTS, TWINS, Decoder, decode, padded, pooled
from maskspec import ConformanceError, SetupError, compare, compare_tests

judge = partial(compare, raises=False)
TEXTS = ["a", "bb cc", "ddd e ff"]


def counted(fn):
    def counting(batch):
        counting.calls += 1
        return fn(batch)

    counting.calls = 0
    return counting


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", TWINS)
def test_the_fault_fails_and_its_twin_passes(name, dtype, seed):
    build, law = TWINS[name]
    model = Decoder().to(dtype)
    fn, against = build(model, True)
    result = judge(fn, PROMPTS, against=against, seed=seed).results[law]
    assert (result.status, result.counterexample.size) == ("failed", 2)
    fn, against = build(model, False)
    fn = counted(fn)
    assert compare(fn, PROMPTS, against=against, seed=seed)
    assert fn.calls <= 40


def test_the_failure_shows_the_examples_both_results_and_the_place():
    with pytest.raises(ConformanceError) as raised:
        compare(lambda texts: [t + "!" * (len(texts) > 1) for t in texts], TEXTS)
    report = raised.value.report
    found = report.results["batch.alone"].counterexample
    assert found.message == "for batch[0], result[1:] is '' alone, but '!' in the batch"
    assert found.inputs == {"batch[0]": "'a'", "batch[1]": "'a'"}
    assert found.details == {"alone": "'a'", "in batch": "'a!'"}
    assert json.loads(report.to_json())["status"] == "fail"
    assert "batch.alone" in report.to_html()


@dataclass
class Record:
    score: float


Size = Enum("Size", "a b c d e f g h")
KINDS = {
    "text": lambda sizes: [f"{n} tokens" for n in sizes],
    "decoded pads": lambda sizes: ["<pad>" * (max(sizes) - n) + "x" * n for n in sizes],
    "ragged": lambda sizes: [list(range(n, 2 * n)) for n in sizes],
    "left pads": lambda sizes: padded([[n] * n for n in sizes], "left")[0],
    "padded tokens": lambda sizes: [[str(n)] * n + ["?"] * (max(sizes) - n) for n in sizes],
    "records": lambda sizes: [{"label": "x", "score": n / 7} for n in sizes],
    "dict": lambda sizes: {"n": np.array(sizes), "none": None, "text": ["x"] * len(sizes)},
    "tuple": lambda sizes: (torch.tensor(sizes), torch.zeros(len(sizes), 3)),
    "objects": lambda sizes: [Record(n / 3) for n in sizes],
    "generator": lambda sizes: (n for n in sizes),
    "some NaN": lambda sizes: np.array([[np.nan, -np.inf, n] for n in sizes]),
    "mixed scales": lambda sizes: np.array([[1.7e9, 1e7, n / 7] for n in sizes]),
    "large ids": lambda sizes: [2**60 + n for n in sizes],
    "complex": lambda sizes: np.array(sizes) * 1j,
    "enums": lambda sizes: [{"size": Size(n), "text": "x"} for n in sizes],
    "sets": lambda sizes: [{n} for n in sizes],
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_result(kind):
    def right(texts):
        return KINDS[kind]([len(text) for text in texts])

    def wrong(texts):
        return KINDS[kind]([max(map(len, texts))] * len(texts))

    assert compare(right, TEXTS)
    assert compare(right, TEXTS, against=right)
    assert judge(right, TEXTS, against=wrong).status == "fail"
    if kind != "decoded pads":
        assert judge(wrong, TEXTS).status == "fail"


def test_nan_beside_pads_fails_and_nan_alone_shows_nothing():
    assert judge(lambda b: [1.0 if len(b) == 1 else np.nan for _ in b], TEXTS).status == "fail"
    for nothing in (np.nan, None, []):
        assert judge(lambda b, x=nothing: [x for _ in b], TEXTS).status == "inconclusive"


def to_the_longest(batch, fill):
    return [row + fill(max(map(len, batch)) - len(row)) for row in batch]


def prompt_and_answer(batch):
    """Prompts are padded on the left. The longest ends first, and is padded on the right."""
    prompts = padded(batch, "left")[0].tolist()
    answers = [[30] * (2 if len(row) > 2 else 4) for row in batch]
    return [p + a for p, a in zip(prompts, to_the_longest(answers, lambda n: [0] * n), strict=True)]


def with_unequal_lengths_refused(batch):
    return np.array(batch).sum()


def off_in_a_batch(row, error):
    return lambda batch: np.stack([row + error * (len(batch) > 1)] * len(batch))


def softmax_with_rounding(batch):
    return np.float32([[0.9, 1e-6 * (1 + 3e-5 * (len(batch) > 1))] + [1e-7] * 9] * len(batch))


VERDICTS = {
    "pads at the end": ("pass", lambda b: to_the_longest(b, lambda n: [0] * n)),
    "a tag for each pad": ("pass", lambda b: to_the_longest(b, lambda n: [*range(n)])),
    "longer than any alone": ("pass", prompt_and_answer),
    "an echoed prompt": ("fail", lambda b: [[*row, 41][min(map(len, b)) :] for row in b]),
    "a list never reset": ("fail", lambda b: [np.concatenate(b[: n + 1]) for n in range(len(b))]),
    "a second answer": ("fail", lambda b: [["Paris", "Rome"][: len(b)] for _ in b]),
    "empty only alone": ("fail", lambda b: [[5] * (len(b) > 1) for _ in b]),
    "two special tokens": ("fail", lambda b: ["ok" + " <unk> [YES]" * (len(b) > 1) for _ in b]),
    "the wrong chunk": ("fail", lambda b: [sum(b[n % 32]) for n in range(len(b))]),
    "beside large cells": (
        "fail",
        off_in_a_batch(np.float32([1e7] * 3 + [0.5]), np.eye(4, dtype="f4")[3]),
    ),
    "slightly in float64": ("inconclusive", off_in_a_batch(np.float64(1000.1), 0.005)),
    "a small probability": ("pass", softmax_with_rounding),
    "NaN beside an id": ("inconclusive", lambda b: [{"id": r[0], "score": np.nan} for r in b]),
    "NaN if short": ("inconclusive", lambda b: [1.0 if len(r) > 2 else np.nan for r in b]),
    "namespaces": ("pass", lambda b: [SimpleNamespace(v=np.ones(3)) for _ in b]),
    "squeezed": ("pass", lambda b: np.array([[len(row)] for row in b]).squeeze()),
    "a constant field": ("pass", lambda b: {"n": [len(row) for row in b], "model": "m"}),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(name):
    status, fn = VERDICTS[name]
    assert judge(fn, PROMPTS[:2]).status == status


def test_routes_that_both_refuse_padding_are_inconclusive():
    fn = with_unequal_lengths_refused
    assert "unequal examples" in judge(fn, PROMPTS, against=fn).results["batch.agree"].reason


def test_examples_may_be_a_series():
    assert compare(list, pytest.importorskip("pandas").Series(TEXTS, index=[5, 6, 7]))


def test_a_choice_that_half_precision_loses_is_no_near_tie():
    def fn(rows):
        offset = torch.tensor(4096.0 * (len(rows) > 1)).bfloat16()
        scores = torch.stack([torch.tensor(3.0).bfloat16() + offset - offset, offset * 0 + 1])
        return scores.expand(len(rows), 2).argmax(1)

    assert judge(fn, PROMPTS[:2]).status == "inconclusive"


def test_a_row_must_stand_at_an_end():
    def fn(batch):
        return [[0, len(t), 0] if len(batch) > 1 else [len(t)] for t in batch]

    assert judge(fn, TEXTS).status == "fail"


@pytest.mark.parametrize(("dtype", "leak"), [(torch.float32, 1e-4), (torch.bfloat16, 0.01)])
def test_rounding_passes_and_a_small_fault_fails(dtype, leak):
    weights = torch.randn(9, generator=torch.manual_seed(0)).to(dtype)

    def fn(rows, leak):
        tokens, valid = padded(rows)
        values = weights[tokens % 9].abs() * (valid + leak * ~valid).to(dtype)
        return (values.sum(1) / (len(rows) + 2) * (len(rows) + 2)).float().tolist()

    assert compare(rounding := counted(partial(fn, leak=0)), PROMPTS * 9)
    assert rounding.calls <= 40
    assert judge(partial(fn, leak=leak), PROMPTS).status == "fail"


def test_a_near_tie_is_no_fault():
    def fn(rows):
        score = torch.tensor([sum(row) / 7 for row in rows])
        return torch.stack([score, score / (len(rows) + 5) * (len(rows) + 5)], 1).argmax(1)

    assert "near ties" in compare(fn, [[n] * n for n in range(1, 30)]).notes[0]


def test_an_overflow_in_half_precision_is_a_fault():
    def fn(rows):
        valid = padded(rows)[1]
        return (((~valid).half() * 300.3 * 300.3 + 0.3) * valid).sum(1)

    assert judge(fn, PROMPTS).status == "fail"


def test_without_float64_the_size_of_a_difference_decides():
    def fn(batch, error):
        return np.float32([len(text) / 7 * (1 + error * (len(batch) > 1)) for text in batch])

    statuses = [judge(partial(fn, error=error), TEXTS).status for error in (3e-7, 5e-5, 1e-3)]
    assert statuses == ["pass", "inconclusive", "fail"]


def test_a_module_keeps_nothing_from_float64():
    class Caching(torch.nn.Module):
        def forward(self, rows):
            self.table = torch.rand(1, generator=torch.manual_seed(0)) * len(rows)
            return self.table.expand(len(rows))

    assert judge(module := Caching(), PROMPTS).status == "fail"
    assert module.table.dtype == torch.float32


def seeded_sampler(rows):
    torch.manual_seed(0)
    return torch.multinomial(torch.ones(len(rows), 99), 1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda rows: [random.random() for _ in rows],
        lambda rows: np.random.default_rng().integers(10**6, size=len(rows)),
        lambda rows: [random.random() < 0.1 for _ in rows],
        seeded_sampler,
    ],
)
def test_sampling_is_inconclusive(fn):
    result = judge(fn, PROMPTS).results["batch.alone"]
    assert (result.status, "greedy" in result.reason) == ("inconclusive", True)


def test_a_draw_that_changes_nothing_hides_no_fault():
    def fn(rows):
        return [pooled(Decoder(), rows, True) for _ in torch.utils.data.DataLoader([0])].pop()

    assert judge(fn, PROMPTS).status == "fail"


def test_examples_may_be_changed_and_a_result_reused():
    examples, buffer = [{"ids": [1]}, {"ids": [2, 3]}], np.zeros(99)

    def fn(batch, fault):
        buffer[: len(batch)] = [len(each.pop("ids")) + fault * len(batch) for each in batch]
        return buffer[: len(batch)]

    assert compare(partial(fn, fault=0), examples)
    assert judge(partial(fn, fault=1), examples).status == "fail"
    assert examples == [{"ids": [1]}, {"ids": [2, 3]}]


@settings(max_examples=1)
@given(st.just(st.lists(st.integers(1, 19), min_size=1, max_size=6)))
def test_examples_may_be_a_strategy(rows):
    assert compare(partial(pooled, Decoder(), is_faulty=False), rows)
    assert judge(partial(pooled, Decoder(), is_faulty=True), rows).status == "fail"


def test_a_fault_of_large_batches_shrinks_to_the_fewest():
    report = judge(lambda b: [n + (at >= 8) for at, n in enumerate(b)], range(1000))
    assert report.failures[0].counterexample.size == 9


def test_the_last_place_of_the_largest_batch_is_judged():
    assert not judge(lambda b: [n + (at >= 64) for at, n in enumerate(b)], range(1000))


def test_raising_only_in_a_batch_is_a_fault():
    report = judge(lambda rows: torch.tensor(rows), PROMPTS)
    assert "ValueError" in report.results["batch.alone"].reason


@pytest.mark.parametrize(
    ("message", "fn", "examples", "options"),
    [
        ("at least two", list, ["a"], {}),
        ("two examples that differ", list, ["a", "a"], {}),
        ("not a str", list, "ab", {}),
        ("one result for each", lambda b: b[:1], TEXTS, {}),
        ("one result for each", lambda b: [*b, "x"], TEXTS, {}),
        ("against=", lambda b: 1.5, TEXTS, {}),
        ("ZeroDivisionError", lambda b: 1 / 0, TEXTS, {}),
        ("against raised ZeroDivisionError", list, TEXTS, {"against": lambda b: 1 / 0}),
        ("cannot accept", list, TEXTS, {"accept": {"batch.agree": "why"}}),
    ],
)
def test_bad_input(message, fn, examples, options):
    with pytest.raises(SetupError, match=message):
        compare(fn, examples, **options)


def test_waivers():
    accept = {"batch.alone": "known"}
    assert compare(lambda b: [len(b)] * len(b), TEXTS, accept=accept)
    assert "stale" in judge(list, TEXTS, accept=accept).failures[0].reason


def test_neither_entrance_imports_torch(python):
    pytest.importorskip("narwhals"), pytest.importorskip("polars")
    source = (
        "import sys, maskspec, polars as pl\n"
        "assert not maskspec.compare(lambda b: [len(b) / 3] * len(b), [1, 2], raises=False)\n"
        "maskspec.audit(lambda t: t['x'].cum_sum(), maskspec.frame(pl.DataFrame({'x': [1, 2]})))\n"
        "assert 'torch' not in sys.modules"
    )
    assert python("-c", source).stderr == ""


test_as_a_gate = compare_tests(partial(decode, Decoder()), PROMPTS[:2])
