"""Models that invite a wrong verdict: it must be about the user's model, and claim no more."""

import threading
from collections import deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from maskspec import SetupError, audit, causal_lm, ids, reals
from models import VOCABULARY, WIDTH, Mixer, conv, mixer, one_pair, padded, triangle

judge = partial(audit, raises=False)
TOKENS, FUTURE = ids(VOCABULARY), ["model.future"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def future(mix, length=12, **parts):
    return judge(**mixer(mix, **parts), length=length, laws=FUTURE).results["model.future"]


def summed(m, h):
    return h.cumsum(1)


def test_dropout_between_mask_and_softmax():
    def mix(m, h, before):
        scores = (h @ h.mT).masked_fill(~triangle(h.shape[1]), torch.finfo(h.dtype).min)
        return (m.drop(scores).softmax(-1) if before else m.drop(scores.softmax(-1))) @ h

    assert future(partial(mix, before=True), drop=nn.Dropout(0.1)).status == "failed"
    assert future(partial(mix, before=False), drop=nn.Dropout(0.1)).status == "proved"


@pytest.mark.parametrize(
    ("modes", "status"),
    [(None, "fail"), (["train"], "fail"), (["eval"], "pass"), (["eval", "as_found"], "pass")],
)
def test_an_eval_backbone_in_a_new_wrapper(modes, status):
    backbone = Mixer(lambda m, h: m.norm(h.mT).mT, norm=nn.BatchNorm1d(WIDTH)).eval()
    assert judge(nn.Sequential(backbone), TOKENS, length=12, modes=modes).status == status


def test_a_leak_in_the_mode_as_found_alone():
    model = Mixer(lambda m, h: m.attend(h, None if m.training > m.qkv.training else True))
    model.qkv.eval()
    assert judge(model, TOKENS, length=12).status == "fail"
    assert judge(model, TOKENS, length=12, modes=["train", "eval"]).status == "pass"


@pytest.mark.parametrize("holder", [tuple, list])
def test_views_of_a_buffer_stay_views(holder):
    def mix(m, h):
        rows, length = h.shape[:2]
        m.cache[:rows, :length] = m.qkv(h).detach()
        _, k, v = (part[:rows, :length] for part in m.views)
        return (h @ k.mT).softmax(-1) @ v

    cache = torch.zeros(8, 12, 3 * WIDTH)
    assert future(mix, cache=cache, views=holder(cache.chunk(3, -1))).status == "failed"
    assert not cache.any()


@pytest.mark.parametrize(("leaks", "status"), [(True, "failed"), (False, "held")])
def test_compiled_code_runs_compiled(leaks, status):
    def mix(m, h):
        return h.flip(1) if leaks and torch.compiler.is_compiling() else h

    model = torch.compile(Mixer(mix), backend="eager")
    assert judge(model, TOKENS, length=6, laws=FUTURE).results["model.future"].status == status


@pytest.mark.parametrize(
    ("reach", "align", "status"),
    [
        (0, None, "pass"),
        (1, None, "inconclusive"),
        (1, "start", "fail"),
        (1, "end", "pass"),
        (2, None, "fail"),
    ],
)
def test_a_shorter_output_must_be_right_both_ways_or_declared(reach, align, status):
    model = Mixer(lambda m, h: m.conv(F.pad(h.mT, (2 - reach, reach))).mT, conv=conv())
    report = judge(lambda x: model(x)[:, :-1], TOKENS, length=6, align=align)
    assert report.status == status
    assert ('declare align="start"' in str(report)) == (status == "inconclusive")


@pytest.mark.parametrize("length", [None, 12, 13])
def test_a_stride_is_not_taken_for_a_lag(length):
    with pytest.raises(SetupError, match="stride"):
        audit(lambda x: x[:, 1::2], reals(2), length=length)


@pytest.mark.parametrize(
    "tree",
    [
        lambda a, b: (a, b),
        lambda a, b: {"loss": a.mean(), "first": a, "more": [None, {"second": b}]},
        lambda a, b: SimpleNamespace(logits=a, values=b[..., 0]),
        namedtuple("Heads", "first second"),
        lambda a, b: {"pooled": a.mean(1), "steps": a, "more": torch.distributions.Normal(b, 1)},
    ],
)
def test_every_array_of_an_output_is_judged(tree):
    assert judge(lambda x: tree(x, x.cumsum(1)), reals(2), length=12).status == "pass"
    assert judge(lambda x: tree(x, x.flip(1)), reals(2), length=12).status == "fail"


def test_arrays_without_a_time_axis_are_named_and_left_out():
    attention = nn.MultiheadAttention(12, 1, batch_first=True)

    def fn(x):
        return *attention(x, x, x, attn_mask=~triangle(x.shape[1])), x[:, -1]

    report = audit(fn, reals(12), length=[8, 12])
    assert "not judged, having other rows or steps: output[2]" in report.notes


@pytest.mark.parametrize(
    ("mend", "fn", "options"),
    [
        ("unknown mode 'evel': did you mean 'eval'", lambda x: x, {"modes": ["evel"]}),
        (r'modes=\["eval"\]', lambda x: x, {"modes": "eval"}),
        ("align must be", lambda x: x, {"align": "left"}),
        ("no array in it: return an array", lambda x: {"text": "none"}, {}),
    ],
)
def test_a_mistake_gives_the_declaration(mend, fn, options):
    with pytest.raises(SetupError, match=mend):
        audit(fn, reals(), **options)


def test_a_path_for_multiples_of_64():
    assert future(lambda m, h: h if h.shape[1] % 64 else h.flip(1), None).status == "failed"


def test_a_fixed_width_behind_a_shift_is_found():
    table = torch.randn(100, 2)
    assert audit(lambda x: x[:, :-1] + table, reals(2, see="before")).sizes == [101]


def test_packed_and_padded_together():
    def fn(x, valid, segment_ids):
        same = (segment_ids[:, None] == segment_ids[:, :, None]) | ~valid.all()
        return (triangle(x.shape[1]) & same & valid[:, None]).to(x) @ x

    assert judge(fn, reals(2), length=12).failures[0].law == "model.documents"


def running_sum(x, valid=None):
    return (x if valid is None else x * valid[..., None]).cumsum(1)


def forgets_pads(x, state, valid=None):
    return right_step(x, state)


def right_step(x, state, valid=None):
    total = running_sum(x, valid) + (0 if state is None else state)
    return total, total[:, -1:]


def forgets_under_small_chunks(x, state):
    if x.shape[1] > 4:
        raise ValueError("at most 4 steps")
    return right_step(x, state if x.shape[1] == 1 else None)


def forgets_after_70_single_steps(x, state):
    total, count = state or (None, 0)
    output, total = right_step(x, None if count == 70 else total)
    return output, (total, count + 1 if x.shape[1] == 1 else 0)


@pytest.mark.parametrize(
    "step", [right_step, forgets_pads, forgets_under_small_chunks, forgets_after_70_single_steps]
)
def test_a_cache(step):
    report = judge(running_sum, reals(2), step=step, laws=["model.cache"], length=[12, 128])
    assert report.status == ("pass" if step is right_step else "fail")


@pytest.mark.parametrize(
    ("side", "mix"),
    [
        ("left", lambda m, h, valid: torch.arange(h.shape[1])[:, None].sin()),
        ("right", lambda m, h, valid: valid.sum(1)[:, None, None]),
    ],
)
def test_the_count_of_pads_at_one_length(side, mix):
    assert judge(**padded(mix), length=12, pad_side=side).failures[0].law == "model.padding"


@pytest.mark.parametrize("separator", [102, 30000, torch.tensor([7000, 9000])])
def test_ids_that_the_code_compares_with(separator, seed):
    def fn(x):
        return x + torch.isin(x.roll(-1, 1), torch.as_tensor(separator))

    assert judge(fn, ids(30522), laws=FUTURE, seed=seed).status == "fail"


def test_ids_that_numpy_code_compares_with():
    def fn(x):
        return np.asarray(x) + (np.roll(x, -1, 1) == 20000)

    assert judge(fn, ids(30522), laws=FUTURE).status == "fail"


def test_positions_that_merge_under_autocast():
    def mix(m, h):
        position = torch.arange(h.shape[1]).to(m.qkv(h))
        return m.attend(h, position <= position[:, None])

    assert "autocast" in future(mix, None).counterexample.details["under"]


def test_a_mode_that_crashes():
    arguments = mixer(lambda m, h: 1 / 0 if m.training else h)
    report = judge(**arguments, length=12)
    assert (report.status, 'declare modes=["eval"]' in str(report)) == ("inconclusive", True)
    assert audit(**arguments, length=12, modes=["eval"])


def test_a_slow_model_gets_the_same_verdict_or_none(clock):
    def mix(m, h, cost):
        clock.advance(cost)
        return one_pair(h, 255) * (h.sum().item() != 0)

    assert future(partial(mix, cost=1), None).status == "failed"
    assert future(partial(mix, cost=100), None).status == "inconclusive"


def test_a_named_law_that_cannot_run():
    report = judge(**mixer(summed), length=12, laws=[*FUTURE, "model.documents"])
    assert report.results["model.documents"].status == report.status == "inconclusive"


def test_float32_logits_from_autocast():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes))
    llama.model.forward = torch.autocast("cpu", torch.bfloat16)(llama.model.forward)
    assert audit(**causal_lm(llama), length=[6, 12], modes=["eval"])


def test_a_float32_transform_inside_a_float64_model():
    def mix(m, h):
        spectrum = torch.fft.rfft(h.float(), 2 * h.shape[1], 1)
        return torch.fft.irfft(spectrum, 2 * h.shape[1], 1)[:, : h.shape[1]].to(h)

    assert audit(Mixer(mix).double(), TOKENS, length=6)


@pytest.mark.parametrize(
    "sample",
    [
        lambda h: F.rrelu(h, training=True),
        lambda h: torch.poisson(F.softplus(h)),
        lambda h: torch.distributions.Gamma(F.softplus(h) + 0.1, 1).rsample(),
    ],
)
def test_samplers_whose_draws_depend_on_the_input(sample):
    assert audit(**mixer(lambda m, h: sample(h)), length=5)
    assert future(lambda m, h: sample(h.flip(1))).status == "failed"


def test_a_batch_trimmed_to_its_longest_row():
    def fn(x, valid, reverse=False):
        rows = [
            row[real].flip(0) if reverse else row[real] for row, real in zip(x, valid, strict=True)
        ]
        return nn.utils.rnn.pad_sequence(rows, True).cumsum(1)

    assert audit(fn, reals(2), pad_side="right", length=[8, 12])
    assert judge(partial(fn, reverse=True), reals(2), pad_side="right", length=12).status == "fail"


@pytest.mark.parametrize("window", [3, 20])
@pytest.mark.parametrize(("delay", "status"), [(1, "pass"), (0, "fail")])
def test_leading_nans_that_both_calls_share(window, delay, status):
    def rolling_mean(r):
        long = np.pad(np.asarray(r), ((0, 0), (window - 1 + delay, 0)), constant_values=np.nan)
        return np.lib.stride_tricks.sliding_window_view(long, window, 1).mean(-1)[:, : r.shape[1]]

    assert judge(rolling_mean, reals(see="before"), length=[12, 40]).status == status


def counting(m, h):
    mixed = (m.steps / 100) * h.mean(1, True)
    m.steps += m.training
    return mixed


def exponentials_times_a_mask(m, h):
    weights = (h @ h.mT / 64).exp() * triangle(h.shape[1])
    return weights / weights.sum(-1, keepdim=True) @ h


def gated(m, h):
    return (1 - m.gate) * h.mean(1, True)


@pytest.mark.parametrize(
    ("mix", "parts", "status"),
    [
        (counting, {"steps": torch.tensor(0)}, "failed"),
        (counting, {"steps": 0}, "failed"),
        (exponentials_times_a_mask, {}, "held"),
        (gated, {"gate": nn.Parameter(torch.ones(1), requires_grad=False)}, "held"),
        (gated, {"gate": torch.ones(1, requires_grad=True)}, "failed"),
        (
            lambda m, h: h.flip(1) * (m.rng.random() < 0.3),
            {"rng": np.random.default_rng(0)},
            "failed",
        ),
    ],
)
def test_what_may_leak_later_is_never_proved(mix, parts, status):
    assert future(mix, **parts).status == status


@torch.jit.script
def scripted_list(flags: torch.Tensor) -> list[bool]:
    found: list[bool] = flags.tolist()
    return found


def written_by(run):
    def write(flags):
        copy = torch.zeros(len(flags))
        run(lambda: copy.copy_(flags))
        return copy

    return write


def in_a_new_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "passed_on",
    [
        lambda flags: torch.ones_like(flags) | (2 * flags),
        lambda flags: torch.tensor(scripted_list(flags)),
        lambda flags: torch.tensor(deque(flags.float())),
        written_by(in_a_new_thread),
        written_by(lambda work, pool=ThreadPoolExecutor(1): pool.submit(work).result()),  # noqa: B008
    ],
)
def test_the_trace_has_no_hole(passed_on):
    def mix(m, h):  # No experiment meets the rare value, so only the trace could be wrong.
        return passed_on(h[:, -1, 0] > 1e9)[:, None, None]

    assert future(mix, length=4).status == "held"


def test_the_report_says_what_was_not_tried():
    table = torch.ones(16, 16).tril()
    text = str(audit(lambda x, scale=1: table[: x.shape[1], : x.shape[1]] @ x, reals(2)))
    for words in ("length 128 was not run", "the backward pass", "their defaults: scale"):
        assert words in text


def test_our_own_crash_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr("maskspec.leakage.significance.gap_between", lambda *_: {}["ours"])
    with pytest.raises(KeyError, match="ours"):
        judge(**mixer(summed), length=12)


def test_dropout_that_decides_a_whole_row():
    def mix(m, h):
        kept = F.dropout(torch.ones(len(h), 1, 1), 0.3, m.training) > 0
        return m.attend(h, triangle(h.shape[1]) | ~kept)

    assert future(mix).status == "failed"


def test_autocast_in_training():
    def mix(m, h):
        return h.flip(1) if m.training and m.qkv(h).dtype == torch.bfloat16 else h

    assert future(mix).status == "failed"


def test_compiled_code_that_only_long_inputs_reach():
    compiled = torch.compile(
        lambda h: h.flip(1) if torch.compiler.is_compiling() else 2 * h, backend="eager"
    )
    assert future(lambda m, h: compiled(h) if h.shape[1] > 64 else h, None).status == "failed"


def test_a_multiple_of_64_after_the_shift():
    model = Mixer(lambda m, h: h if h.shape[1] % 64 else h.flip(1))
    assert judge(lambda x: model(x[:, :-1]), ids(9, see="before"), laws=FUTURE).status == "fail"


def test_a_single_row_at_a_pinned_length():
    assert future(lambda m, h: h if len(h) > 1 else h.flip(1)).status == "failed"


@pytest.mark.parametrize(("length", "refused"), [([12, 40], 40), (None, 128)])
def test_a_length_that_matters_and_crashes(length, refused):
    report = judge(lambda x: 1 / 0 if x.shape[1] == refused else x, reals(2), length=length)
    assert (report.status, f"at length {refused}" in str(report)) == ("inconclusive", True)


def test_running_statistics_in_the_mode_as_found():
    def mix(m, h):
        output = h - m.mean
        m.mean = h.detach().mean() if m.training else m.mean
        return output

    assert audit(**mixer(mix, mean=torch.tensor(0.5)), length=12, modes=["as_found"])


def test_a_crash_in_our_rewriting_says_so(monkeypatch):
    monkeypatch.setattr("maskspec.runtime.rewrites.in_float64", lambda *_: {}["ours"])
    assert "maskspec's own handling raised KeyError" in str(judge(**mixer(summed), length=12))


@pytest.mark.parametrize(
    "table",
    [
        lambda n: torch.arange(n) / n,
        lambda n: (torch.arange(n) * (1 / n)).sin(),
        lambda n: torch.tensor([s / n for s in range(n)]),
    ],
)
def test_a_faint_fault_shows_in_whatever_has_the_default_dtype(table):
    model = mixer(lambda m, h: 1e-6 * table(h.shape[1])[:, None])
    assert audit(**model, length=[6, 12], laws=["model.length"], raises=False).status == "fail"


def test_a_mode_that_only_an_overridden_train_sets_is_run():
    class Switching(nn.Module):
        def train(self, mode=True):
            self.causal = not mode
            return super().train(mode)

        def forward(self, x):
            return x.cumsum(1) if self.causal else x.flip(1)

    assert audit(Switching().eval(), reals(2), length=6, raises=False).status == "fail"


def test_a_late_row_is_tried():
    embed = nn.Embedding(50, 16)

    def in_micro_batches(x, valid):
        pads = torch.cat([valid[: len(part)] for part in valid.split(8)])
        return (embed(x) * pads[..., None]).cumsum(1)

    report = audit(in_micro_batches, ids(50), length=12, raises=False)
    assert report.results["model.padding"].status == "failed"


@pytest.mark.parametrize(("leaks", "status"), [(False, "proved"), (True, "failed")])
def test_the_callers_inference_mode_is_honoured(leaks, status):
    layer = nn.Linear(2, 2)

    def fn(x):
        return layer(x.flip(1) if leaks and torch.is_inference_mode_enabled() else x.cumsum(1))

    with torch.inference_mode():
        report = audit(fn, reals(2), length=12, raises=False)
    assert report.results["model.future"].status == status


def test_a_length_that_is_counted_from_pad_ids(seed):
    embed = nn.Embedding(97, 4)

    def fn(x):
        is_real = torch.arange(x.shape[1]) < (x != 2).sum(1, keepdim=True)
        return embed(x) * is_real[..., None]

    report = audit(fn, ids(97), length=[12, 40], laws=["model.future"], seed=seed, raises=False)
    assert report.status == "fail"
