"""Watching a training step: each fault by its law, and nothing left changed."""

import builtins
import json
import os
import shutil
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import training_runs as runs
from maskspec import SetupError, watch, watch_tests
from training_runs import FAULTS, LanguageModel, language_model

test_a_right_loop_from_pytest = watch_tests(language_model())


def failed(train, **options):
    return [each.law for each in watch(train, raises=False, **options).failures]


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_fails_by_its_law_alone(fault, seed):
    report = watch(language_model(fault), raises=False, seed=seed)
    assert [each.law for each in report.failures] == [FAULTS[fault]]
    assert report.failures[0].counterexample.details["mend"]


@pytest.mark.parametrize("build", [language_model, lambda: language_model("packed")])
def test_a_right_loop_is_proved(build, seed):
    report = watch(build(), seed=seed)
    assert report.results["train.target"].status == "proved"
    assert {report.results[f"train.{n}"].status for n in ("pairs", "weights", "end")} == {"held"}


def test_ahead_declares_a_skipped_token():
    assert watch(language_model("two shifts"), ahead=2)


WAYS = {
    "checkpointing": lambda causal: {"model": LanguageModel(causal, checkpointed=True)},
    "a scaler that starts too high": lambda causal: {
        "model": LanguageModel(causal),
        "autocast": torch.float16,
        "scaler": torch.amp.GradScaler("cpu", init_scale=2.0**22),
    },
    "compiled": lambda causal: {"model": torch.compile(LanguageModel(causal), backend="aot_eager")},
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_verdicts_hold_under(way):
    assert watch(language_model(**way(True)))
    assert failed(language_model(**way(False))) == ["train.target"]
    assert failed(language_model("mean of means", **way(True))) == ["train.weights"]


def test_knowledge_tracing_passes_and_fails_unshifted():
    assert watch(runs.knowledge_tracing()).results["train.target"].status == "proved"
    assert failed(runs.knowledge_tracing(shifted=False)) == ["train.target"]


def test_a_masked_language_model_and_a_regression_do_not_fail():
    assert watch(runs.masked_language_model()).results["model.padding"].status == "held"
    for features in (1, 3):
        assert watch(runs.regression(features), raises=False).status == "inconclusive"


class Ending(nn.Module):
    """A language model whose last module gives something other than logits."""

    def __init__(self, ending):
        super().__init__()
        self.ending, self.body = ending, LanguageModel()
        self.table, self.body.head = self.body.head, nn.Identity()

    def forward(self, tokens, targets):
        logits = F.linear(self.body(tokens), self.table.weight, self.table.bias)
        if self.ending == "the targets' log-probabilities":
            return logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        return logits.log_softmax(-1) if self.ending == "log-softmax" else logits.softmax(-1)


@pytest.mark.parametrize("ending", ["log-softmax", "softmax", "the targets' log-probabilities"])
@pytest.mark.parametrize("shift", [0, 1])
def test_targets_are_read_through(ending, shift):
    model = Ending(ending)

    def loss_of(number):
        tokens = torch.randint(3, 50, (4, 13), generator=torch.Generator().manual_seed(number))
        targets = tokens[:, shift : shift + 12]
        found = model(tokens[:, :12], targets)
        found = found.gather(-1, targets[..., None]) if found.ndim == 3 else found
        return -(found.log() if ending == "softmax" else found).mean()

    report = watch(runs.loop(model, loss_of), raises=False)
    assert report.results["train.target"].status == ("proved" if shift else "failed")


@pytest.mark.parametrize(
    ("encoded", "status"),
    [(lambda ids: ids + 1, "fail"), (lambda ids: F.one_hot(ids, 50).float(), "inconclusive")],
)
def test_unshifted_targets_in_another_form_are_no_pass(encoded, status):
    first = nn.Embedding(51, 8) if status == "fail" else nn.Linear(50, 8)
    model = nn.Sequential(first, nn.Linear(8, 50))

    def loss_of(number):
        tokens = torch.randint(50, (4, 12), generator=torch.Generator().manual_seed(number))
        return runs.summed_loss(model(encoded(tokens)), tokens)

    assert watch(runs.loop(model, loss_of), raises=False).status == status


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_nothing_is_left_changed(error, tmp_path, capsys):
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(6), nn.Linear(4, 9))
    before, optimizer = deepcopy(model.state_dict()), torch.optim.AdamW(model.parameters())
    originals = nn.Module.__call__, torch.autograd.backward, torch.save, builtins.open

    def step():
        model(torch.randint(9, (2, 6))).square().mean().backward()
        optimizer.step()

    def train():
        for _ in range(9):
            step()
            if error:
                raise error("the script's own words")
            torch.save(model.state_dict(), tmp_path / "last.pt")

    if error is KeyboardInterrupt:
        with pytest.raises(error):
            watch(train)
    else:
        assert watch(train, raises=False).status != "pass"
    assert ("the script's own words" in capsys.readouterr().err) == (error is ValueError)
    assert originals == (nn.Module.__call__, torch.autograd.backward, torch.save, builtins.open)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state and not list(tmp_path.iterdir())
    step()
    assert not torch.equal(model[2].weight, before["2.weight"])


def test_a_run_that_never_steps_is_stopped():
    model, passes = nn.Linear(2, 2), []
    optimizer = torch.optim.SGD(model.parameters())

    def train():
        while True:
            optimizer.zero_grad()
            passes.append(model(torch.ones(2, 3, 2)).sum().backward())

    assert "1000 backward passes" in watch(train, raises=False).results["train.scored"].reason
    assert len(passes) == 1000


def test_an_update_by_hand_moves_no_weight():
    model = nn.Linear(2, 2)
    before = model.weight.clone()

    def train():
        while True:
            model(torch.ones(2, 3, 2)).sum().backward()
            model.weight.data -= model.weight.grad

    assert "torch.optim" in watch(train, raises=False).results["train.scored"].reason
    assert torch.equal(model.weight, before)


def random_tokens(number, length=14):
    return torch.randint(3, 50, (4, length), generator=torch.Generator().manual_seed(number))


def through_an_open_file(path, weights):
    with path.open("wb") as file:
        torch.save(weights, file)


def in_rotation(path, weights):
    path.unlink()
    torch.save(weights, path.with_name("newer.pt"))


def by_renaming(path, weights):
    torch.save(weights, path.with_name("partial.pt"))
    path.with_name("partial.pt").replace(path)


@pytest.mark.parametrize("save", [through_an_open_file, in_rotation, by_renaming])
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_real_checkpoint_survives(save, is_interrupted, tmp_path):
    path, model = tmp_path / "best.pt", LanguageModel()
    path.write_text("trained")

    def interrupt_the_audit(module, inputs):
        if is_interrupted and len(steps) == 2 and not inputs[0].equal(steps[-1]):
            raise KeyboardInterrupt

    def loss_of(number):
        if number:
            save(path, model.state_dict())
        steps.append(random_tokens(number))
        return runs.summed_loss(model(steps[-1]), runs.next_tokens(steps[-1]))

    def train():
        try:
            runs.loop(model, loss_of)()
        finally:
            save(path, model.state_dict())

    steps = []
    model.register_forward_pre_hook(interrupt_the_audit)
    with pytest.raises(KeyboardInterrupt) if is_interrupted else nullcontext():
        assert watch(train).cases == 2
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "trained")]


def test_a_saver_that_was_imported_meanwhile_works_afterwards(tmp_path):
    imported = []
    watch(lambda: imported.append(torch.save), raises=False)
    imported[0](nn.Linear(1, 1), tmp_path / "model.pt")
    assert (tmp_path / "model.pt").exists()


@pytest.mark.parametrize("shift", [2, 3])
def test_too_long_a_shift_fails_when_the_last_column_is_scored(shift):
    model = LanguageModel()

    def loss_of(number):
        tokens = random_tokens(number)
        return runs.summed_loss(model(tokens[:, :-shift]), tokens[:, shift:])

    assert failed(runs.loop(model, loss_of)) == ["train.next"]


class TwoHeads(Ending):
    def __init__(self):
        super().__init__(None)
        self.second = nn.Linear(16, 50)

    def forward(self, tokens):
        hidden = self.body(tokens)
        return self.table(hidden), self.second(hidden)


@pytest.mark.parametrize(
    ("shifts", "broken"), [((1, 2), []), ((0, 1), ["train.target"]), ((1, 0), ["train.target"])]
)
def test_every_head_is_judged(shifts, broken):
    model = TwoHeads()

    def loss_of(number):
        tokens = random_tokens(number)
        heads = zip(model(tokens[:, :12]), shifts, strict=True)
        return sum(runs.summed_loss(logits, tokens[:, n : n + 12]) for logits, n in heads)

    report = watch(runs.loop(model, loss_of), raises=False)
    assert [each.law for each in report.failures] == broken and bool(report) != bool(broken)


class Given(LanguageModel):
    def forward(self, batch):
        tokens = batch if isinstance(batch, list | torch.Tensor) else batch.tokens
        return super().forward(torch.as_tensor(tokens).view(4, -1))


@pytest.mark.parametrize(
    "packaged", [torch.flatten, torch.Tensor.tolist, lambda tokens: SimpleNamespace(tokens=tokens)]
)
def test_unshifted_targets_are_no_pass_however_the_ids_are_given(packaged):
    model = Given()

    def loss_of(number):
        return runs.summed_loss(model(packaged(random_tokens(number))), random_tokens(number))

    assert not watch(runs.loop(model, loss_of), raises=False)


def test_equal_rewards_are_no_fault():
    model = LanguageModel()

    def loss_of(number):
        tokens, advantages = random_tokens(number), torch.tensor([1.0, -1, 2, -2]) * number
        chosen = model(tokens[:, :-1]).log_softmax(-1).gather(-1, tokens[:, 1:, None])
        return -(advantages * chosen.sum((1, 2))).sum()

    assert watch(runs.loop(model, loss_of))


def test_one_answer_in_each_row_is_proved():
    model = LanguageModel()

    def loss_of(number):
        tokens = random_tokens(number)
        return F.cross_entropy(model(tokens)[:, -2], tokens[:, -1])

    assert watch(runs.loop(model, loss_of), steps=4).results["train.target"].status == "proved"


@pytest.mark.parametrize(
    "option", [{"steps": 0}, {"ahead": 0}, {"pad_value": "0"}, {"tokenizer": 3}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(SetupError, match=next(iter(option))):
        watch(language_model(), **option)


def test_the_picture_marks_the_pair_and_keeps_text_as_text():
    class Tokenizer:
        def decode(self, ids):
            return "<b>\x1b[2J\n" if ids == [runs.EOS] else f"w{ids[0]}"

    report = watch(language_model("pads scored"), raises=False, tokenizer=Tokenizer())
    words, marks = report.scored.pictures[0].cells
    at_fault = [
        word for word, is_it in zip(words, report.scored.pictures[0].wrong[0], strict=True) if is_it
    ]
    assert at_fault == ["<b>\x1b[2J\n", "w0"] and marks[0] == "." and marks[-1] == "+"
    assert "\x1b" not in str(report) and "240 of 256 tokens" in str(report)
    assert "<b>" not in report.to_html() and "&lt;b&gt;" in report.to_html()
    assert json.loads(report.to_json())["scored"]["targets"] == 240


SCRIPT = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from training_runs import language_model
if __name__ == "__main__":
    assert sys.argv[1] == "--steps"
    language_model(sys.argv[2])()
"""


@pytest.mark.parametrize("words", [["own_script.py"], ["-m", "own_script"]])
def test_a_script_gets_its_own_arguments(cli, words):
    Path("own_script.py").write_text("\ufeff" + SCRIPT, newline="\r\n")
    assert cli("watch", *words, "--steps", "right")[0] == 0
    code, out, _ = cli("watch", "--steps", 1, *words, "--steps", "no shift")
    assert code == 1 and f" {' '.join(words)} --steps 'no shift'" in out


@pytest.mark.parametrize(
    ("source", "code", "shown"),
    [
        (None, 2, "no file"),
        ("1 / 0", 3, "ZeroDivisionError"),
        ("def", 3, "SyntaxError"),
        ("raise SystemExit('no data')", 3, "no data"),
        ("pass", 3, "before any optimizer step"),
    ],
)
def test_a_script_that_does_not_train_is_no_pass(cli, source, code, shown):
    if source:
        Path("train.py").write_text(source)
    found, out, err = cli("watch", "train.py")
    assert found == code and shown in out + err


RANKS = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
import torch
from training_runs import LanguageModel, language_model
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(LanguageModel())
language_model("mean of means", model, first_batch=torch.distributed.get_rank(), micro=1)()
"""


@pytest.mark.slow
def test_two_ranks_are_weighed_together_in_one_report(python, tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    launch = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    done = python(*launch, "-m", "maskspec", "watch", "train.py")
    assert done.returncode == 1 and done.stdout.count("FAIL") == 1, done.stderr
    assert "train.weights" in done.stdout and "rank 1, step 1" in done.stdout


class MasksItself(LanguageModel):
    def forward(self, input_ids):
        return super().forward(input_ids, input_ids != runs.PAD)


@pytest.mark.parametrize(("kind", "status"), [(LanguageModel, "failed"), (MasksItself, "held")])
def test_left_pads_without_a_mask(kind, status):
    model = kind()

    def loss_of(number):
        tokens, mask = (each.flip(1) for each in runs.padded_batch(number))
        return runs.summed_loss(model(tokens), runs.next_tokens(tokens).masked_fill(~mask, -100))

    assert watch(runs.loop(model, loss_of), raises=False).results["model.padding"].status == status


@pytest.mark.parametrize("is_one_text", [False, True])
def test_a_shift_after_flattening_is_no_pass(is_one_text):
    model = LanguageModel()

    def loss_of(number):
        text = random_tokens(number, 15).flatten()[:57]
        logits = model(text[:56].view(4, 14)).flatten(0, 1)
        scored = slice(None if is_one_text else -1)
        return F.cross_entropy(logits[scored], text[1:][scored])

    assert bool(watch(runs.loop(model, loss_of), raises=False)) == is_one_text


@pytest.mark.parametrize("scores_pads", [False, True])
def test_a_response_of_zero_is_no_pad(scores_pads):
    torch.manual_seed(0)
    model = runs.KnowledgeTracer()

    def loss_of(number):
        real = torch.arange(21) < torch.randint(8, 22, (8, 1))
        q, r = torch.randint(1, 10, (8, 21)) * real, torch.randint(2, (8, 21)) * real
        y = model(q[:, :-1], r[:, :-1]).gather(-1, q[:, 1:, None])[..., 0]
        scored = real[:, 1:] | scores_pads
        return F.binary_cross_entropy(y[scored], r[:, 1:][scored].float())

    assert failed(runs.loop(model, loss_of), pad_value=0) == (
        ["train.pairs"] if scores_pads else []
    )


class Translator(nn.Module):
    def __init__(self, masks, padding_idx):
        super().__init__()
        self.masks, self.decoder = masks, LanguageModel()
        self.embed = nn.Embedding(runs.VOCABULARY, runs.VOCABULARY, padding_idx)

    def forward(self, src, tgt):
        hidden = self.embed(src) * (src != runs.PAD)[..., None] if self.masks else self.embed(src)
        return self.decoder(tgt) + hidden.sum(1, True)


@pytest.mark.parametrize(
    ("masks", "padding_idx", "status"),
    [(True, None, "held"), (False, None, "failed"), (False, runs.PAD, "inconclusive")],
)
def test_the_pads_of_a_source(masks, padding_idx, status):
    model = Translator(masks, padding_idx)

    def loss_of(number):
        source, tokens = runs.padded_batch(number + 9)[0], random_tokens(number)
        return runs.summed_loss(model(source, tokens[:, :-1]), tokens[:, 1:])

    assert watch(runs.loop(model, loss_of), raises=False).results["model.padding"].status == status


def test_left_pads_that_cannot_be_changed_are_no_pass():
    torch.manual_seed(0)
    model = runs.KnowledgeTracer()

    def loss_of(number):
        real = torch.arange(21) >= torch.randint(9, (8, 1))
        q, r = torch.randint(1, 10, (8, 21)) * real, torch.randint(2, (8, 21)) * real
        y = model(q[:, :-1], r[:, :-1]).gather(-1, q[:, 1:, None])[..., 0]
        return F.binary_cross_entropy(y[real[:, :-1]], r[:, 1:][real[:, :-1]].float())

    report = watch(runs.loop(model, loss_of), raises=False, pad_value=0)
    assert report.results["model.padding"].status == "inconclusive"


def test_a_script_that_clears_its_folder_first_loses_no_checkpoint(tmp_path):
    folder, model = tmp_path / "run", LanguageModel()
    folder.mkdir()
    for name in ("last.pt", "optimizer.pt"):
        (folder / name).write_text("trained")
        os.utime(folder / name, (0, 0))

    def loss_of(number):
        return runs.summed_loss(model(x := random_tokens(number)), runs.next_tokens(x))

    def train():
        shutil.rmtree(folder)
        os.makedirs(folder)
        torch.save({"step": 0}, folder / "optimizer.pt")
        torch.save(model.state_dict(), folder / "partial")
        os.replace(folder / "partial", folder / "last.pt")
        torch.save(torch.arange(3), folder / "data.pt")
        assert torch.load(folder / "data.pt").tolist() == [0, 1, 2]
        runs.loop(model, loss_of)()

    assert watch(train).status == "pass"
    assert {(folder / name).read_text() for name in ("last.pt", "optimizer.pt")} == {"trained"}
