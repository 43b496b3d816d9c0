"""The score that a script reports is reached, and judged as its training is."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from maskspec import watch
from training_runs import LanguageModel, failed, loop, of_tokens, random_tokens

torchmetrics = pytest.importorskip("torchmetrics")
pytestmark = pytest.mark.usefixtures("project")


def students(count, seed):
    generator = torch.Generator().manual_seed(seed)
    real = torch.arange(21) < torch.randint(6, 22, (count, 1), generator=generator)
    q, r = (torch.randint(n, (count, 21), generator=generator) * real for n in (10, 2))
    return TensorDataset(q, r, real)


def tracing(score, *evaluated, shift=1, mode=torch.no_grad, log=None):
    model = of_tokens(10)
    optimizer, log = torch.optim.SGD(model.parameters()), [] if log is None else log

    def predicted(q, r, real, shift=1):
        asked = slice(shift, shift + 20)
        chances = model((q + 10 * r)[:, :20]).sigmoid().gather(-1, q[:, asked, None])[..., 0]
        return chances, r[:, asked], real[:, asked]

    def train():
        for _ in range(30):
            model.train()
            for batch in DataLoader(students(400, 0), 16, shuffle=True):
                chances, answers, real = predicted(*batch)
                F.binary_cross_entropy(chances[real], answers[real].float()).backward()
                optimizer.step()
                log.append("step")
            model.eval()
            for data in evaluated or [students(96, 1)]:
                with mode():
                    score(
                        predicted(*batch, shift)
                        for batch in DataLoader(data, 16)
                        if not log.append("batch")
                    )

    return train


def selected(batches, masks=True):
    for chances, answers, real in batches:
        yield (chances[real], answers[real]) if masks else (chances, answers)


def a_loss(pairs):
    return sum(F.binary_cross_entropy(p, y.float()) for p, y in pairs).item()


def an_accuracy(pairs):
    return [((p > 0.5) == y).float().mean().item() for p, y in pairs]


def arrays_of_each_batch(pairs):
    return [(p.detach().numpy(), y.numpy()) for p, y in pairs]


def lists_at_the_end(pairs):
    return [torch.cat(each).tolist() for each in zip(*pairs, strict=True)]


def of_torchmetrics(kind):
    def score(pairs):
        metric = getattr(torchmetrics, kind)(task="binary")
        for p, y in pairs:
            metric.update(p, y)
        return float(metric.compute())

    return score


SCORES = {
    **{
        each.__name__: each
        for each in (a_loss, an_accuracy, arrays_of_each_batch, lists_at_the_end)
    },
    **{kind: of_torchmetrics(kind) for kind in ("Accuracy", "AUROC")},
}


@pytest.mark.parametrize(
    ("masks", "shift", "broken"),
    [(True, 1, []), (False, 1, ["eval.pairs"]), (True, 0, ["eval.target"])],
)
@pytest.mark.parametrize("score", SCORES.values(), ids=SCORES)
def test_any_score_is_judged(score, masks, shift, broken):
    report = watch(tracing(lambda each: score(selected(each, masks)), shift=shift), raises=False)
    assert [each.law for each in report.failures] == broken and not report.training_only, str(
        report
    )
    assert broken or "1 before the target" in report.evaluated.reads["x"]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(("shift", "broken"), [(1, []), (0, ["eval.target"])])
def test_in_any_mode(mode, shift, broken):
    assert failed(tracing(lambda each: a_loss(selected(each)), shift=shift, mode=mode)) == broken


@pytest.mark.parametrize(
    "marked",
    [
        lambda p, y, real: (p.numpy(), y.numpy(), real.numpy()),
        lambda p, y, real: (p.numpy(), y.numpy(), real.sum(1).tolist()),
        lambda p, y, real: (((p > 0.5) == y) & real).sum().item(),
    ],
)
def test_pads_that_are_marked_are_no_failure(marked):
    report = watch(tracing(lambda batches: [marked(*each) for each in batches]))
    assert "could not be seen further" in str(report)


def test_only_the_training_epoch_is_cut_and_no_second_one_is_run():
    log = []
    assert watch(tracing(lambda each: a_loss(selected(each)), log=log))
    assert log == ["step"] * 2 + ["batch"] * 6


def test_a_long_evaluation_is_not_waited_for():
    log = []
    report = watch(tracing(lambda each: an_accuracy(selected(each)), students(4000, 1), log=log))
    assert len(log) < 50 and report.results["eval.unseen"].status == "held"


def mixed(seen, unseen):
    pairs = zip(students(400, 0)[400 - seen :], students(400, 1)[:unseen], strict=True)
    return TensorDataset(*(torch.cat(pair[::-1]) for pair in pairs))


@pytest.mark.parametrize(
    ("sets", "broken"),
    [
        ([mixed(3, 97)], []),
        ([mixed(20, 80)], ["eval.unseen"]),
        ([mixed(80, 0)], ["eval.unseen"]),
        ([mixed(80, 0), mixed(0, 80)], []),
        ([mixed(0, 80), mixed(40, 40)], ["eval.unseen"]),
    ],
)
def test_students_in_both_sets(sets, broken):
    report = watch(tracing(lambda each: a_loss(selected(each)), *sets), raises=False)
    assert [each.law for each in report.failures] == broken, str(report)
    assert not broken or "targets" in report.failures[0].counterexample.details["shared"]


def split(model, loss_of, data, at_random):
    order = torch.randperm(len(data)) if at_random else torch.arange(len(data))
    optimizer, count = torch.optim.SGD(model.parameters()), len(data) * 2 // 3

    def train():
        for batch in DataLoader(data, 8, sampler=SubsetRandomSampler(order[:count].tolist())):
            loss_of(*batch).backward(), optimizer.step()
        with torch.no_grad():
            for batch in DataLoader(data, 8, sampler=order[count:].tolist()):
                loss_of(*batch).item()

    return train


@pytest.mark.parametrize(("at_random", "broken"), [(False, []), (True, ["eval.unseen"])])
@pytest.mark.parametrize("horizon", [1, 8])
def test_windows_of_one_series(horizon, at_random, broken):
    torch.manual_seed(0)
    model, windows = nn.Linear(24, horizon), torch.randn(600).cumsum(0).unfold(0, 24 + horizon, 1)
    data = TensorDataset(windows[:, :24], windows[:, 24:])
    assert failed(split(model, lambda x, y: F.mse_loss(model(x), y), data, at_random)) == broken


@pytest.mark.parametrize(("at_random", "broken"), [(False, []), (True, ["eval.unseen"])])
def test_windows_of_one_text(at_random, broken):
    model = of_tokens()
    data = TensorDataset(torch.randint(50, (3000,)).unfold(0, 33, 4))
    train = split(model, lambda t: F.cross_entropy(model(t[:, :-1]).mT, t[:, 1:]), data, at_random)
    assert failed(train) == broken


def test_leaving_the_last_item_out_is_right():
    model = of_tokens()
    items, optimizer = torch.randint(50, (64, 14)), torch.optim.SGD(model.parameters())

    def train():
        for x, y in DataLoader(TensorDataset(items[:, :-2], items[:, 1:-1]), 8):
            F.cross_entropy(model(x).mT, y).backward(), optimizer.step()
        with torch.no_grad():
            for x, y in DataLoader(TensorDataset(items[:, 1:-1], items[:, -1]), 8):
                (model(x)[:, -1].argmax(-1) == y).sum().item()

    assert watch(train).results["eval.unseen"].status == "held"


def loss_of(model, number):
    tokens = random_tokens(number)
    return F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])


@pytest.mark.parametrize(("causal", "status"), [(True, "pass"), (False, "fail")])
def test_a_script_that_only_evaluates(causal, status):
    model = LanguageModel(causal).eval()
    assert (
        watch(lambda: [loss_of(model, n).item() for n in range(9)], raises=False).status == status
    )


def test_a_mask_that_evaluation_drops_before_training():
    model = LanguageModel()

    def train():
        with torch.no_grad():
            model.causal = False
            loss_of(model, 99).item()
        model.causal = True
        loop(model, lambda number: loss_of(model, number))()

    assert failed(train) == ["eval.target"]
    report = watch(train, evaluation=False)
    assert "--" not in report.replay and "training only" in str(report).splitlines()[0]


def test_training_in_eval_mode_that_logs_its_loss_is_no_evaluation():
    model = LanguageModel().eval()

    def logged(number):
        loss = loss_of(model, number)
        return loss + 0 * loss.item()

    assert "not reached" in watch(loop(model, logged)).training_only


def test_a_crash_after_the_cut_leaves_the_verdict_of_training():
    model = LanguageModel()
    optimizer = torch.optim.SGD(model.parameters())

    def train():
        numbers = iter(DataLoader(range(99)))
        while True:
            loss_of(model, int(next(numbers))).backward(), optimizer.step()

    assert "cut short, it raised StopIteration" in str(watch(train)).splitlines()[0]


def test_an_evaluation_that_cannot_be_read_leaves_the_verdict_of_training():
    report = watch(tracing(lambda batches: [p.numpy() for p, *_ in batches]))
    assert "could not be read" in report.training_only


def test_the_report_shows_both_side_by_side():
    report = watch(tracing(lambda each: a_loss(selected(each))))
    assert "  scored " in str(report) and "  evaluated " in str(report)
    assert "<h2>Training</h2>" in report.to_html() and "<h2>Evaluation</h2>" in report.to_html()
    assert json.loads(report.to_json())["evaluated"]["reads"]


@pytest.mark.parametrize("gap", [1, 7])
def test_other_values_that_leave_torch_mark_no_pads(gap):
    def score(batches):
        return [(p.numpy(), y.numpy(), (gap * torch.randperm(16)).tolist()) for p, y, _ in batches]

    assert failed(tracing(score)) == ["eval.pairs"]


def texts(count, ids=50, length=17):
    tokens = torch.randint(1, ids, (count, length), generator=torch.Generator().manual_seed(0))
    return DataLoader(tokens, 4)


def modelling(score, training, evaluated):
    model = of_tokens()
    optimizer = torch.optim.SGD(model.parameters())

    def train():
        next(iter(evaluated))  # Many scripts print one batch first.
        for tokens in training:
            F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
            optimizer.step()
        with torch.no_grad():
            for tokens in evaluated:
                score(model(tokens[:, :-1]), tokens)

    return train


def next_token_loss(logits, tokens):
    return F.cross_entropy(logits.mT, tokens[:, 1:]).item()


def test_a_loader_that_was_peeked_at_is_no_training_data():
    assert failed(modelling(next_token_loss, texts(40), texts(12))) == ["eval.unseen"]


def test_rows_that_would_recur_by_chance_show_nothing():
    report = watch(modelling(next_token_loss, texts(32, 4, 7), texts(12, 4, 7)))
    assert report.results["eval.unseen"].status == "not_run"
    assert "overlap with training not judged" in str(report).splitlines()[0]


def test_a_right_loss_does_not_hide_an_unshifted_accuracy():
    def score(logits, tokens):
        return next_token_loss(logits, tokens), logits.argmax(-1).numpy(), tokens[:, :-1].numpy()

    assert failed(modelling(score, texts(40), texts(12, 49))) == ["eval.target"]


@pytest.mark.parametrize("part", ["evaluation_judge.overlap", "evaluations.of_an_evaluation"])
def test_our_own_crash_on_an_evaluation_leaves_trainings_verdict(part, monkeypatch):
    monkeypatch.setattr(f"maskspec.watching.{part}", lambda *_: 1 / 0)
    report = watch(modelling(next_token_loss, texts(40), texts(12, 49)))
    assert "ZeroDivisionError" in report.training_only


@pytest.mark.parametrize("scores_first", [False, True])
def test_a_crash_in_evaluation_is_named(scores_first):
    def score(logits, tokens):
        if scores_first:
            next_token_loss(logits, tokens)
        raise OSError("no such checkpoint")

    report = watch(modelling(score, texts(40), texts(12, 49)))
    assert "no such checkpoint" in (str(report) if scores_first else report.training_only)


def test_an_earlier_batchs_loss_steers_nothing():
    model, text = of_tokens(), torch.randint(50, (4, 200))
    optimizer = torch.optim.SGD(model.parameters())

    def losses():
        state = None
        for start in range(0, 48, 12):
            window = text[:, start : start + 13]
            hidden, state = model.rnn(model.first(window[:, :-1]), state)
            yield F.cross_entropy(model.head(hidden).mT, window[:, 1:])
            state = state.detach()

    def train():
        with torch.no_grad():
            assert sum(loss.item() for loss in losses()) > 0
        for loss in losses():
            loss.backward(), optimizer.step()

    assert watch(train).status == "pass"


@pytest.mark.parametrize(("masks", "broken"), [(True, []), (False, ["eval.pairs"])])
def test_an_accuracy_that_is_masked_by_its_own_targets(masks, broken):
    def score(logits, tokens):
        is_right = logits.argmax(-1) == tokens[:, 1:]
        return (is_right[tokens[:, 1:] != 0] if masks else is_right).float().mean().item()

    padded = texts(12, 49).dataset * (torch.arange(17) < torch.arange(6, 18)[:, None])
    assert failed(modelling(score, texts(40), DataLoader(padded, 4))) == broken


def test_each_split_of_one_loop_is_judged():
    model = of_tokens()

    def train():
        with torch.no_grad():
            for split in ("train", "val"):
                for number in range(6):
                    tokens = random_tokens(number)
                    targets = tokens[:, 1:] if split == "train" else tokens[:, :-1]
                    F.cross_entropy(model(tokens[:, :-1]).mT, targets).item()

    assert failed(train) == ["eval.target"]


@pytest.mark.parametrize(("shift", "broken"), [(1, []), (0, ["eval.target"])])
def test_batches_that_are_joined_first_and_masked_afterwards(shift, broken):
    def score(batches):
        chances, answers, real = map(torch.cat, zip(*batches, strict=True))
        return chances[real].numpy(), answers[real].numpy()

    assert failed(tracing(score, shift=shift)) == broken


@pytest.mark.parametrize(("shift", "broken"), [(1, []), (0, ["eval.target"])])
def test_a_loss_that_python_never_reads(shift, broken):
    def score(batches):
        return sum(F.binary_cross_entropy(p, y.float()) for p, y in selected(batches))

    assert failed(tracing(score, shift=shift)) == broken


@pytest.mark.parametrize(("shift", "broken"), [(1, []), (0, ["eval.target"])])
def test_targets_that_leave_torch_before_the_model_is_called(shift, broken):
    model = of_tokens()

    @torch.no_grad()
    def evaluate():
        for tokens in texts(12):
            tokens[:, shift : shift + 16].numpy(), model(tokens[:, :16]).argmax(-1).numpy()

    assert failed(evaluate) == broken


def test_counting_operations_on_the_meta_device_is_no_evaluation():
    def train():
        with torch.device("meta"), torch.no_grad():
            tokens = torch.randint(50, (4, 12))
            F.cross_entropy(LanguageModel()(tokens).mT, tokens)
        model = LanguageModel()
        loop(model, lambda number: loss_of(model, number))()

    assert "crashed" not in watch(train).training_only
