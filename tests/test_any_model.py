"""Auditing models that are no plain decoder."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from maskspec import SetupError, audit, check, reals, reference
from model_twins import TWINS, by_blocks_of_four, by_pairs, masked_by

pytestmark = pytest.mark.usefixtures("few_examples")

judge = partial(audit, raises=False)


@pytest.mark.parametrize("name", TWINS)
def test_the_faulty_twin_fails_and_the_fixed_one_passes(name, seed, unshrunk):
    law, status, build = TWINS[name]
    torch.manual_seed(seed)
    assert judge(**build(True) | {"laws": [law]}, seed=seed).results[law].status == "failed"
    assert audit(**build(False), seed=seed).results[law].status == status


def test_reach_is_measured():
    def fn(x, y, z):
        return x + F.pad(x, (3, -3)) + F.pad(x, (-2, 2)) + F.pad(y, (1, -1)).cumsum(1) + z[:, None]

    streams = {
        "x": reals(see=lambda t, s: s <= t + 2),
        "y": reals(see="before"),
        "z": reals(axis=None),
    }
    report = audit(fn, streams, length=20)
    assert [(r.back, r.ahead) for r in report.reach.values()] == [(3, 2), (19, -1), (None, None)]
    assert "x: 3 back and 2 ahead" in str(report) and "x: 3 back and 2 ahead" in report.to_html()


def test_the_example_is_run_whole_and_never_changed():
    example, seen = torch.arange(7 * 33, dtype=torch.int32).view(7, 33) % 50, []

    def fn(x):
        seen.append(torch.equal(x, example) and x.dtype == torch.int32)
        return x.cumsum(1) + x.zero_()

    judge(fn, example)
    assert any(seen) and example.any()


EXAMPLE = np.arange(12.0).reshape(2, 6) % 5


@pytest.mark.parametrize(
    ("mend", "x", "options"),
    [
        ("rule of x raised ValueError", reals(see=lambda t, s: s <= t and s > 0), {}),
        (r"rule of x gave bool of shape \(3,\)", reals(see=lambda t, s: np.ones(3, bool)), {}),
        ("rule of x gave int64", reals(see=lambda t, s: t - s), {}),
        ("rule of x allows nothing", reals(see=lambda t, s: s < 0), {}),
        ("clock 'z' is no stream", reals(), {"clock": "z"}),
        ("clock x must hold one number", reals(2), {"clock": "x"}),
        ("clock x falls", EXAMPLE, {"clock": "x"}),
        ("example of x holds a single distinct value", np.ones((2, 6)), {}),
        ("examples of x and y disagree in rows", EXAMPLE[:1], {}),
        ("example of x has shape", EXAMPLE[0], {}),
        ("stream x cannot be used", np.array([["a"]]), {}),
    ],
)
def test_a_mistake_names_its_stream(mend, x, options):
    with pytest.raises(SetupError, match=mend):
        audit(lambda x, y: x + y, {"x": x, "y": EXAMPLE}, **options)


@pytest.mark.parametrize(
    ("fn", "mend"),
    [
        (lambda x: x.mean(1), "no time axis.*give a rule"),
        (lambda x: x.transpose(0, 1), "as if time came first"),
        (lambda x: F.pad(x, (0, 0, 1, 0)), "longer than the input"),
    ],
)
def test_an_output_that_does_not_line_up(fn, mend):
    with pytest.raises(SetupError, match=mend):
        audit(fn, reals(5))


def test_a_time_first_model_gets_a_hint():
    assert "batch_first" in str(judge(nn.GRU(2, 2), reals(2), length=12))


def test_reading_its_own_target_is_said_first():
    report = judge(lambda r: r.flip(1).cumsum(1).flip(1), reals(see="before"), length=12)
    assert [each.law for each in report.failures[:2]] == ["model.target", "model.future"]


def test_rules_clocks_and_examples_from_the_command_line(cli, tmp_path):
    (tmp_path / "m.py").write_text("def fn(x): return x + x.roll(-1, 1)[:, :1] * 0")
    np.save(tmp_path / "batch.npy", EXAMPLE)
    words = "audit", "m.py:fn", "--length", 6, "--stream"
    assert cli(*words, "x=like('batch.npy', see=lambda t, s: s == t)")[0] == 0
    assert cli(*words, "x=reals(see=lambda t, s: s < t)")[0] == 1
    assert cli(*words, "x=reals(see='before')", "--stream", "t=times()", "--clock", "t")[0] == 1
    assert cli(*words, "like('absent.npy')")[0] == 2


@pytest.mark.parametrize(
    "contract", ["shift", "labels", "position_ids", "attention_mask", "attention"]
)
def test_the_reference_takes_pads_anywhere(contract):
    assert check(getattr(reference, contract), contract, pad_side="anywhere", max_length=20)


def test_check_draws_pads_inside_a_row_if_asked():
    def positions(valid):
        return (torch.arange(valid.shape[1]) - valid.int().argmax(1, keepdim=True)).clamp(min=0)

    assert check(positions, "position_ids")
    assert check(positions, "position_ids", pad_side="anywhere", raises=False).status == "fail"


def test_a_rule_that_hides_nothing_at_any_length_tried_is_no_pass():
    report = judge(lambda x: x.mean(1, True).expand(-1, 24, -1), reals(3, see=lambda t, s: s < 336))
    assert report.status == "inconclusive"
    assert "hides nothing up to length 300" in report.results["model.future"].reason


def test_a_step_that_cannot_be_compared_is_no_pass():
    streams = reals(2, see=lambda t, s: s <= t + 1)
    report = judge(lambda x: x, streams, step=lambda x, state: (0 * x, None), length=12)
    assert report.results["model.cache"].status == "inconclusive"


@pytest.mark.parametrize("length", [10, 13, 15])
def test_a_strided_cache_is_given_whole_frames(length):
    def pool(x):
        return F.avg_pool1d(x.mT, 4).mT if x.shape[1] >= 4 else x[:, :0]

    streams = reals(2, see=lambda t, s: s <= 4 * t + 3)
    options = {"length": [length, 24], "laws": ["model.cache"]}
    assert audit(pool, streams, step=lambda x, state: (pool(x), None), **options)


def test_step_is_given_its_streams_by_name():
    streams = {"b": reals(2), "a": reals(2)}
    assert audit(lambda a, b: a - b, streams, step=lambda a, b, state: (a - b, None), length=6)


def test_a_rule_need_not_be_hashable():
    class Ahead:
        __hash__ = None

        def __call__(self, t, s):
            return s <= t

    assert audit(lambda x: x.cumsum(1), reals(2, see=Ahead()), length=6)


def test_the_reach_of_a_chunk_is_its_whole_width():
    report = audit(**masked_by(by_blocks_of_four, None, False) | {"length": 42})
    assert report.reach["x"].ahead == 3


class Settings:
    eos = 50256


@pytest.mark.parametrize(
    "is_end", [lambda tokens: tokens == Settings.eos, lambda tokens: tokens.numpy() == 128001]
)
def test_check_draws_the_ids_that_a_subject_compares_with(is_end):
    def labels(tokens, valid, is_end=is_end):
        return tokens.masked_fill(torch.as_tensor(is_end(tokens)) | ~valid, -100)

    options = {"raises": False, "pad_side": "right"}
    assert check(labels, "labels", **options).status == "fail"
    assert check(lambda tokens, valid: tokens.masked_fill(~valid, -100), "labels", **options)


def test_a_frame_that_straddles_two_documents_is_no_leak():
    assert audit(
        lambda x, position_ids: (x + position_ids)[:, 1::2], reals(see=by_pairs), length=24
    )
