"""What an audit costs in forward passes of the same model, and where that goes."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest.mock import patch

import causal_certificate
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import maskspec
from maskspec.auditing import probe
from maskspec.leakage import outcomes, proof
from maskspec.leakage.subject import Model
from timing import HEADINGS, against_goal, alternating, elapsed, row, spelt


def distilgpt2():
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def random_model(kind, layers, width, **more):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 2 * width}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = AutoConfig.for_model(kind, vocab_size=8000, **sizes, **heads | more)
    return AutoModelForCausalLM.from_config(config).eval()


def sparse_attention():
    ranks = {"q_lora_rank": 128, "kv_lora_rank": 64, "index_n_heads": 4, "index_topk": 64}
    ranks |= {
        "index_head_dim": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
    }
    return random_model("deepseek_v32", 3, 256, num_key_value_heads=8, **ranks)


def one_forward(model, rows, length):
    tokens = torch.randint(1000, (rows, length))
    return alternating(torch.no_grad()(partial(model, tokens, use_cache=False)), rounds=5)[0]


def future_of(model, length):
    streams = maskspec.ids(model.config.vocab_size)
    return maskspec.audit(
        lambda x: model(x, use_cache=False), streams, length=length, laws=["model.future"]
    )


llama, mixtral = partial(random_model, "llama"), partial(random_model, "mixtral")
AUDITS = [  # A name, how to build it, a length for `model.future` alone, and a goal.
    ("distilgpt2", distilgpt2, 640, 10),
    ("Llama, 8 x 512", partial(llama, 8, 512), 640, 10),
    ("Mixtral, 4 x 256", partial(mixtral, 4, 256), 640, 40),
    ("distilgpt2", distilgpt2, None, 25),
    ("Llama, 8 x 512", partial(llama, 8, 512), None, 25),
    ("Mixtral, 12 x 512", partial(mixtral, 12, 512), 640, None),
    ("Mixtral, 12 x 512", partial(mixtral, 12, 512), None, None),
    ("DeepSeek-V3.2, 3 x 256", sparse_attention, 640, None),
    ("Llama, 2 x 128", partial(llama, 2, 128), 640, None),
    ("the same, ten times as long", partial(llama, 2, 128), 6400, None),
    ("the same, ten times as deep", partial(llama, 20, 128), 640, None),
]
FIRST_CALLS = "first calls, for shapes, modes and draws"


def part_of_a_call(_model, batch, _conditions, _seed, pieces, _fresh, dry, _within):
    if dry:
        return FIRST_CALLS
    if pieces:
        return "real calls through the cache"
    return "other real calls, long" if batch.length >= 64 else "other real calls, short"


@contextmanager
def profiling():
    """Gives the seconds spent in each part of an audit, less those in the parts inside it."""
    seconds, inner = Counter(), [0.0]

    def timed(function, part):
        def run(*args, **kwargs):
            started = time.perf_counter()
            inner.append(0.0)
            try:
                return function(*args, **kwargs)
            finally:
                taken = time.perf_counter() - started
                seconds[part(*args) if callable(part) else part] += taken - inner.pop()
                inner[-1] += taken

        return run

    parts = [
        (Model, "_run", part_of_a_call),
        (Model, "make_ready", "copying and restoring the model"),
        (probe, "first_arrays", FIRST_CALLS),
        (proof, "traced_call", "traces"),
        (proof, "traced_at_these_values", "traces"),
        (proof, "check_stepwise", "expert blocks alone"),
        (outcomes, "gap_between", "comparing outputs"),
    ]
    with ExitStack() as stack:
        for owner, name, part in parts:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name), part)))
        yield seconds


@cache
def measured(build, length):
    """The report, the seconds of a forward pass, and the seconds of each part."""
    maskspec.audit(torch.nn.Linear(2, 2), maskspec.reals(2), length=3)  # Imports all it needs.
    model, shape = build(), (1, length) if length else (2, 300)
    before = one_forward(model, *shape)
    with profiling() as seconds:
        report = future_of(model, length) if length else maskspec.audit(**maskspec.causal_lm(model))
    # A slow moment must not flatter the audit.
    return report, min(before, one_forward(model, *shape)), seconds


def audit_costs():
    """What an audit costs, in forward passes of the same model"""
    yield "audit", "model", "`model.future` is", "takes", "in forwards", "of", "goal"
    for name, build, length, goal in AUDITS:
        report, one, _ = measured(build, length)
        result, cost = report.results["model.future"], report.seconds / one
        yield (
            "`model.future`" if length else "every law",
            name,
            "covered" if "every pair" in result.reason else result.status,
            spelt(report.seconds),
            f"{cost:.1f}",
            f"1 x {length}" if length else "2 x 300",
            against_goal(goal, cost <= goal) if goal else "",
        )


def audit_profiles():
    """Where the audits that have a goal spend their forward passes"""
    with_goals = [each for each in AUDITS if each[-1]]
    names = (
        f"{name.partition(',')[0]}, {'future' if n else 'every law'}"
        for name, _, n, _ in with_goals
    )
    yield "part", *names
    runs = [measured(build, length) for _, build, length, _ in with_goals]
    totals = sum((seconds for _, _, seconds in runs), Counter())
    for part, _ in totals.most_common():
        yield part, *(f"{seconds[part] / one:.1f}" for _, one, seconds in runs)
    yield (
        "the rest",
        *(f"{(report.seconds - seconds.total()) / one:.1f}" for report, one, seconds in runs),
    )


def every_pair():
    """Covering every pair of distilgpt2's steps at length 640"""
    yield HEADINGS
    model = distilgpt2()
    embeds = model.get_input_embeddings()(torch.randint(50257, (1, 640)))
    certify = partial(
        causal_certificate.certify,
        lambda e: model(inputs_embeds=e).logits,
        embeds,
        cuts="rand",
        batch_check=False,
    )
    few, more = elapsed(partial(certify, K=2)), elapsed(partial(certify, K=10))
    exhaustive, ours = few + (more - few) / 8 * 637, measured(distilgpt2, 640)[0].seconds
    against = "causal-certificate (10 cuts, scaled to 639)"
    yield row("audit", "causal-certificate, 10 cuts only", "`model.future`", ours, more, None)
    yield row("audit", against, "`model.future`", ours, exhaustive, 2)


GROUPS = {"audits": audit_costs, "profiles": audit_profiles, "pairs": every_pair}
