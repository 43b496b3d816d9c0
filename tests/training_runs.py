"""Small training loops, right by default, with a switch for each fault."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from maskspec import watch

PAD, EOS, VOCABULARY = 0, 2, 50
FAULTS = {
    "no shift": "train.target",
    "no causal mask": "train.target",
    "two shifts": "train.next",
    "rolled": "train.pairs",
    "pads scored": "train.pairs",
    "labels across documents": "train.pairs",
    "nothing scored": "train.scored",
    "end ignored": "train.end",
    "mean of means": "train.weights",
    "documents meet": "model.documents",
}
"""Each switch of `language_model`, with the law that it breaks."""


class Config:
    pad_token_id, eos_token_id = PAD, EOS


class LanguageModel(nn.Module):
    def __init__(self, causal=True, checkpointed=False, isolates=True):
        super().__init__()
        self.causal, self.checkpointed, self.isolates = causal, checkpointed, isolates
        self.config = Config()
        self.embed, self.qkv = nn.Embedding(VOCABULARY, 16), nn.Linear(16, 48)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(16, VOCABULARY)

    def attend(self, h, keep):
        return h + self.drop(F.scaled_dot_product_attention(*self.qkv(h).chunk(3, -1), keep))

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        length = input_ids.shape[1]
        keep = torch.ones(len(input_ids), length, length, dtype=torch.bool)
        keep = keep.tril() if self.causal else keep
        if attention_mask is not None:
            keep = keep & attention_mask.bool()[:, None] | torch.eye(length, dtype=torch.bool)
        if position_ids is not None and self.isolates:
            document = (position_ids == 0).cumsum(1)
            keep = keep & (document[:, :, None] == document[:, None])
        h = self.embed(input_ids)
        if self.checkpointed:
            return self.head(checkpoint(self.attend, h, keep, use_reentrant=False))
        return self.head(self.attend(h, keep))


def padded_batch(number):
    """Rows that end in EOS. Even batches hold about twice as many tokens as odd ones."""
    generator = torch.Generator().manual_seed(number)
    tokens = torch.randint(3, VOCABULARY, (4, 16), generator=generator)
    lengths = torch.tensor([16, 12, 14, 15] if number % 2 == 0 else [5, 9, 6, 8])[:, None]
    mask = torch.arange(16) < lengths
    return tokens.scatter(1, lengths - 1, EOS).masked_fill(~mask, PAD), mask


def random_tokens(number, length=14):
    return torch.randint(3, 50, (4, length), generator=torch.Generator().manual_seed(number))


def summed_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


def next_tokens(labels):
    return F.pad(labels[:, 1:], (0, 1), value=-100)


def language_model(fault="", model=None, autocast=None, scaler=None, first_batch=0, micro=2):
    torch.manual_seed(0)
    if model is None:
        model = LanguageModel(fault != "no causal mask", isolates=fault != "documents meet")
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def prepared(number):
        tokens, mask = padded_batch(number)
        inputs, labels = {"attention_mask": mask.long()}, tokens.masked_fill(~mask, -100)
        if fault in ("packed", "labels across documents", "documents meet"):
            tokens = labels = tokens[mask][None]
            positions = torch.arange(16).expand(4, 16)[mask][None]
            inputs = {"position_ids": positions}
            if fault != "labels across documents":
                labels = labels.masked_fill(positions == 0, -100)
        if fault == "rolled":
            tokens, inputs = padded_batch(2 * number)[0][:, :11], {}
        targets = {
            "no shift": labels,
            "two shifts": next_tokens(next_tokens(labels)),
            "rolled": tokens.roll(-1, 1),
            "pads scored": next_tokens(tokens),
            "nothing scored": torch.full_like(labels, -100),
            "end ignored": next_tokens(labels.masked_fill(labels == EOS, -100)),
        }.get(fault, next_tokens(labels))
        return tokens, inputs, targets

    def train():
        for step in range(50):
            batches = [prepared(first_batch + 2 * step + n) for n in range(micro)]
            total = sum((targets != -100).sum() for *_, targets in batches)
            for tokens, inputs, targets in batches:
                count = (targets != -100).sum() * micro if fault == "mean of means" else total
                with torch.autocast("cpu", autocast, enabled=bool(autocast)):
                    loss = summed_loss(model(tokens, **inputs), targets) / count.clamp(min=1)
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    train.model = model
    return train


class KnowledgeTracer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(20, 8), nn.LSTM(8, 8, batch_first=True)
        self.out = nn.Linear(8, 10)

    def forward(self, q, r):
        return self.out(self.lstm(self.embed(q + 10 * r))[0]).sigmoid()


def knowledge_tracing(shifted=True):
    torch.manual_seed(0)
    model = KnowledgeTracer()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train():
        for _ in range(50):
            q, r = torch.randint(10, (8, 21)), torch.randint(2, (8, 21))
            scored = torch.arange(20) < torch.randint(8, 21, (8, 1))
            asked = slice(1, None) if shifted else slice(-1)
            y = (model(q[:, :-1], r[:, :-1]) * F.one_hot(q[:, asked], 10)).sum(-1)
            y, truth = y.masked_select(scored), r[:, asked].masked_select(scored)
            optimizer.zero_grad()
            F.binary_cross_entropy(y, truth.float()).backward()
            optimizer.step()

    return train


def loop(model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train():
        for number in range(50):
            optimizer.zero_grad()
            loss_of(number).backward()
            optimizer.step()

    return train


def masked_language_model():
    torch.manual_seed(0)
    model = LanguageModel(causal=False)

    def loss_of(number):
        tokens, mask = padded_batch(number)
        chosen = (torch.rand(tokens.shape) < 0.3) & mask
        hidden = tokens.masked_fill(chosen & (torch.rand(tokens.shape) < 0.8), 1)
        return summed_loss(model(hidden, mask), tokens.masked_fill(~chosen, -100)) / chosen.sum()

    return loop(model, loss_of)


def failed(train, **options):
    """The laws that a run breaks. An inconclusive one is no answer."""
    report = watch(train, raises=False, **options)
    assert report.status != "inconclusive", str(report)
    return [each.law for each in report.failures]


class Recurrent(nn.Module):
    """Causal, unless it is two-way."""

    def __init__(self, first, outputs, two_way=False):
        super().__init__()
        self.first, self.rnn = (
            first,
            nn.GRU(16, 8 if two_way else 16, batch_first=True, bidirectional=two_way),
        )
        self.head = nn.Linear(16, outputs)

    def hidden(self, x):
        return self.rnn(self.first(x))[0]

    def forward(self, x):
        return self.head(self.hidden(x))


def of_tokens(outputs=VOCABULARY, **options):
    torch.manual_seed(0)
    return Recurrent(nn.Embedding(VOCABULARY, 16), outputs, **options)


def of_reals(features, outputs, **options):
    torch.manual_seed(0)
    return Recurrent(nn.Linear(features, 16), outputs, **options)


class ChatTokenizer:
    words = ("<pad>", "<user>", "<bot>", "<end>", *(f" w{n}" for n in range(46)))

    def decode(self, ids):
        return "".join(self.words[each] for each in ids)

    def apply_chat_template(self, chat, tokenize):
        headers = {"user": "<user>", "assistant": "<bot>"}
        return "".join(f"{headers[m['role']]} {m['content']}<end>\n" for m in chat)


SCRIPT_FAULTS = {
    "a category of the next token": "train.given",
    "labels in the input": "train.tokens",
    "the user's turns": "train.turns",
    "evaluation unshifted": "eval.target",
    "evaluation counts pads": "eval.pairs",
    "evaluation is seen": "eval.unseen",
}
"""Each switch of `chat_script`, with the law that it breaks."""


def chat_script(fault=""):
    """One epoch on chats of two turns, and an evaluation on rows that end in pads."""
    torch.manual_seed(0)
    model = nn.ModuleList([of_tokens(), nn.Embedding(10, VOCABULARY)])
    optimizer, turns = torch.optim.SGD(model.parameters()), torch.randint(4, 50, (48, 2, 12))
    turns[..., 0], turns[..., -1] = torch.tensor([1, 2]), 3
    chats = turns.flatten(1)
    held_out = chats[:8] if fault == "evaluation is seen" else chats[40:]
    if fault == "evaluation counts pads":
        held_out = held_out * (torch.arange(24) < torch.arange(10, 26, 2)[:, None])

    def loss_of(x, y, categories_of):
        logits = model[0](x.relu()) + model[1](categories_of.relu() % 10)
        return F.cross_entropy(logits.mT, y)

    def train():
        for tokens in DataLoader(chats[:40], 8):
            x, y = tokens[:, :-1].clone(), tokens[:, 1:].clone()
            if fault == "the user's turns":
                y[:, 11:] = -100
            if fault == "labels in the input":
                x[:, 1:4] = y[:, :3] = -100
            loss_of(x, y, y if fault == "a category of the next token" else x).backward()
            optimizer.step()
        with torch.no_grad():
            for tokens in DataLoader(held_out, 8):
                x = tokens[:, :-1]
                loss_of(x, x if fault == "evaluation unshifted" else tokens[:, 1:], x).item()

    return train
