"""`compare` and the audit of a table on other people's code: right uses, and faulty ones."""

import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import ta
import torch
import transformers as hf
from torchmetrics.text import Perplexity

from maskspec import audit, compare, frame

TEXTS = [
    "Hello",
    "The capital of France is",
    "Once upon a time, in a small village by the sea, there lived",
    "def add(a, b):",
    "I think that the best way to learn a language is",
]
GREEDY = {"do_sample": False, "max_new_tokens": 6}
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}


def row(name, expected, verb, fn, *arguments, **options):
    calls, start = [], time.perf_counter()

    def counted(given):
        calls.append(1)
        return fn(given)

    report = verb(counted, *arguments, raises=False, **options)
    seconds = time.perf_counter() - start
    print(f"| {name} | {expected} | {report.status} | {len(calls)} | {seconds:.0f} |", flush=True)
    if report.status != expected or "-v" in sys.argv:
        print(report, file=sys.stderr)


def decoder(dtype):
    name = "distilbert/distilgpt2"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    tokenizer = hf.AutoTokenizer.from_pretrained(
        name, padding_side="left", pad_token="<|endoftext|>"
    )
    encode = partial(tokenizer, padding=True, return_tensors="pt")

    def generate(texts, side="left", **options):
        inputs = encode(texts, padding_side=side)
        return model.generate(**inputs, **GREEDY | options)[:, inputs.input_ids.shape[1] :]

    def of_generation(texts):
        output = model.generate(**encode(texts), **GREEDY, **WITH_LOGITS)
        return torch.stack(output.logits, 1).log_softmax(-1).amax(-1)

    @torch.no_grad()
    def of_training(texts, counts_pads=False):
        tokens = model.generate(**(inputs := encode(texts)), **GREEDY)
        valid = torch.nn.functional.pad(inputs.attention_mask, (0, 6), value=1)
        positions = None if counts_pads else (valid.cumsum(1) - 1).clamp(min=0)
        logits = model(tokens, attention_mask=valid, position_ids=positions).logits[:, -7:-1]
        return logits.float().log_softmax(-1).gather(-1, tokens[:, -6:, None])[..., 0]

    @torch.no_grad()
    def perplexity(texts, size, ignored=-100):
        metric = Perplexity(ignore_index=ignored)
        for at in range(0, len(texts), size):
            inputs = encode([f"{text} ." for text in texts[at : at + size]], padding_side="right")
            labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, ignored or 0)
            metric.update(model(**inputs).logits[:, :-1].float(), labels[:, 1:])
        return metric.compute()

    def judge(name, expected, fn, against=None):
        row(f"distilgpt2, {dtype}: {name}", expected, compare, fn, TEXTS, against=against)

    judge("`generate`", "pass", generate)
    judge("`generate`, padded on the right", "fail", partial(generate, side="right"))
    judge("log-probabilities of both passes", "pass", of_generation, of_training)
    judge(
        "the same, with pads as positions",
        "fail",
        of_generation,
        partial(of_training, counts_pads=True),
    )
    if dtype == "float32":
        judge("cache on and off", "pass", generate, partial(generate, use_cache=False))
        judge("beam search", "pass", partial(generate, num_beams=2))
        judge("sampling", "inconclusive", partial(generate, do_sample=True))
        pipeline = hf.pipeline("text-generation", model, tokenizer=tokenizer)
        judge("pipeline", "pass", lambda texts: pipeline(texts, batch_size=len(texts), **GREEDY))
        for expected, ignored in (("pass", -100), ("fail", None)):
            routes = (partial(perplexity, size=size, ignored=ignored) for size in (1, 99))
            judge(f"torchmetrics' `Perplexity(ignore_index={ignored})`", expected, *routes)


def translator():
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    tokenizer = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")

    def translate(texts, is_masked=True):
        texts = [f"translate English to German: {text}" for text in texts]
        tokens, valid = tokenizer(texts, padding=True, return_tensors="pt").values()
        mask = valid if is_masked else valid | 1
        output = model.generate(tokens, attention_mask=mask, **GREEDY, **WITH_LOGITS)
        return output.sequences, output.logits[0].log_softmax(-1).amax(-1)

    row("t5-small: `generate`", "pass", compare, translate, TEXTS)
    row("t5-small: with no mask", "fail", compare, partial(translate, is_masked=False), TEXTS)


def embedder(dtype):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = hf.AutoModel.from_pretrained(name, dtype=getattr(torch, dtype))
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def embed(texts, pools_pads=False):
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        weights = inputs.attention_mask[..., None] | pools_pads
        return ((model(**inputs)[0] * weights).sum(1) / weights.sum(1)).float().numpy()

    row(f"MiniLM, {dtype}: masked mean", "pass", compare, embed, TEXTS)
    row(f"MiniLM, {dtype}: mean over pads", "fail", compare, partial(embed, pools_pads=True), TEXTS)


def indicators():
    random = np.random.default_rng(0)
    close = 100 * np.exp(random.normal(0, 0.01, 400).cumsum())
    columns = {"close": close, "high": close * 1.01, "low": close * 0.99}
    prices = frame(pd.DataFrame(columns, pd.date_range("2024", periods=400)))
    for name, expected, fn in (
        ("rsi", "pass", lambda d: ta.momentum.rsi(d.close)),
        ("macd", "pass", lambda d: ta.trend.macd(d.close)),
        ("bollinger_hband", "pass", lambda d: ta.volatility.bollinger_hband(d.close)),
        (
            "average_true_range",
            "pass",
            lambda d: ta.volatility.average_true_range(d.high, d.low, d.close),
        ),
        # Both fill their first rows with the mean of the whole column.
        ("kst", "fail", lambda d: ta.trend.kst(d.close)),
        (
            "ichimoku_a(visual=True)",
            "fail",
            lambda d: ta.trend.ichimoku_a(d.high, d.low, visual=True),
        ),
    ):
        row(f"ta: `{name}`", expected, audit, fn, prices)


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    print("| subject | expected | verdict | calls | seconds |\n|---|---|---|---|---|")
    indicators()
    translator()
    for dtype in ("float32", "bfloat16"):
        embedder(dtype)
        decoder(dtype)
