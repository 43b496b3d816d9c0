"""How long verdicts take."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import causal_certificate
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import maskspec
import speed_of_watch
from maskspec import reference
from maskspec_spec.contracts import CONTRACTS
from timing import HEADINGS, against_goal, alternating, row, spelt

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "examples")]


def elapsed(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def each_check():
    """One default check, after imports"""
    from causal_masks import double_loop, off_by_one

    yield "subject", "cases", "longest", "takes", "goal"
    subjects = [
        (
            f"`reference.{name}`",
            getattr(reference, name),
            name,
            5 if "attention" in name and "mask" not in name else 2,
        )
        for name in CONTRACTS
    ]
    subjects += [("an off-by-one mask, shrunk", off_by_one, "causal_mask", 2)]
    subjects += [("the double loop", double_loop, "causal_mask", 30)]
    for name, fn, contract, goal in subjects:
        reports = [maskspec.check(fn, contract, raises=False) for _ in range(3)]
        seconds = median(report.seconds for report in reports)
        yield (
            name,
            reports[0].cases,
            reports[0].sizes[-1],
            spelt(seconds),
            against_goal(f"{goal} s", seconds <= goal),
        )


def cold_starts():
    """From a cold start, on torch's square mask"""
    yield "interface", "takes"
    call = 'torch.nn.Transformer.generate_square_subsequent_mask, "causal_mask"'
    target = "torch.nn:Transformer.generate_square_subsequent_mask"
    commands = {
        "`import torch` alone": ["-c", "import torch"],
        "Python API": ["-c", f"import torch, maskspec; maskspec.check({call})"],
        "`maskspec check`": ["-m", "maskspec", "check", target, "--as", "causal_mask"],
        "pytest": ["-m", "pytest"],
        "`maskspec --help`": ["-m", "maskspec", "--help"],
    }
    with TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(
            f"import torch, maskspec\ntest = maskspec.check_tests({call})"
        )
        for name, words in commands.items():
            run = partial(
                subprocess.run,
                [sys.executable, *words],
                cwd=folder,
                check=True,
                capture_output=True,
            )
            yield name, spelt(median(elapsed(run) for _ in range(3)))


def peak_bytes(setup, work):
    """How far `work` raises the peak resident memory of a fresh process, on Linux."""
    source = f"""
import sys; sys.path[:0] = {sys.path[:3]!r}
{setup}
def size(name): return 1024 * int(open('/proc/self/status').read().split(name + ':')[1].split()[0])
open('/proc/self/clear_refs', 'w').write('5')
before = size('VmRSS')
{work}
print(size('VmHWM') - before)"""
    done = subprocess.run([sys.executable, "-c", source], check=True, capture_output=True)
    return int(done.stdout.split()[-1])


def megabytes(count):
    return f"{count / 1e6:.0f} MB"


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
    return random_model("deepseek_v32", 3, 256, num_key_value_heads=8, **ranks)


def one_forward(model, rows, length):
    tokens = torch.randint(1000, (rows, length))
    return alternating(torch.no_grad()(partial(model, tokens, use_cache=False)), rounds=5)[0]


def future_of(model, length):
    streams = maskspec.ids(model.config.vocab_size)
    return maskspec.audit(
        lambda x: model(x, use_cache=False), streams, length=length, laws=["model.future"]
    )


def audit_costs():
    """What an audit costs, in forward passes of the same model"""
    yield "audit", "model", "`model.future` is", "takes", "in forwards", "of", "goal"
    llama = partial(random_model, "llama")
    cases = [
        ("distilgpt2", distilgpt2, 640, 10),
        ("Llama, 8 x 512", partial(llama, 8, 512), 640, 10),
        ("Mixtral, 4 x 256", partial(random_model, "mixtral", 4, 256), 640, 40),
        ("distilgpt2", distilgpt2, None, 25),
        ("Llama, 8 x 512", partial(llama, 8, 512), None, 25),
        ("Mixtral, 12 x 512", partial(random_model, "mixtral", 12, 512), 640, None),
        ("DeepSeek-V3.2, sparse attention", sparse_attention, 640, None),
        ("Llama, 2 x 128", partial(llama, 2, 128), 640, None),
        ("the same, ten times as long", partial(llama, 2, 128), 6400, None),
        ("the same, ten times as deep", partial(llama, 20, 128), 640, None),
    ]
    maskspec.audit(torch.nn.Linear(2, 2), maskspec.reals(2), length=3)  # Imports all it needs.
    for name, build, length, goal in cases:
        model, shape = build(), (1, length) if length else (2, 300)
        one = one_forward(model, *shape)
        report = future_of(model, length) if length else maskspec.audit(**maskspec.causal_lm(model))
        one = min(one, one_forward(model, *shape))  # A slow moment must not flatter the audit.
        result, cost = report.results["model.future"], report.seconds / one
        yield (
            "`model.future`" if length else "every law",
            name,
            "covered" if "every pair" in result.reason else result.status,
            spelt(report.seconds),
            f"{cost:.3g}",
            "{} x {}".format(*shape),
            against_goal(goal, cost <= goal) if goal else "",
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
    exhaustive, ours = few + (more - few) / 8 * 637, future_of(model, 640).seconds
    against = "causal-certificate (10 cuts, scaled to 639)"
    yield row("audit", against, "`model.future`", ours, exhaustive, 2)


def watch_costs():
    """What `watch` adds to distilgpt2's training"""
    yield "batch", "one forward and backward", "added for each step", "goal", "peak memory", "goal"
    for rows, length in speed_of_watch.SHAPES:
        one, added, growth = speed_of_watch.cost(rows, length)
        yield (
            f"{rows} x {length}",
            spelt(one),
            f"{added:.1f} passes",
            against_goal(10, added <= 10),
            f"{growth:.2f} times",
            against_goal(1.5, growth <= 1.5),
        )


def memory():
    """Peak memory above what is held before"""
    yield "what", "ours", "bound", "bound is"
    setup = "import torch; from maskspec import reference; reference.block_mask(4, 4)"
    yield (
        "`block_mask` at 131,072",
        megabytes(peak_bytes(setup, "reference.block_mask(131072, 131072, 4096)")),
        "200 MB",
        "the goal",
    )
    setup = """import torch, maskspec, speed_of_checks as s
m = s.distilgpt2(); weights = sum(p.sum() for p in m.parameters())
def forward(*shape):
    with torch.no_grad(): m(torch.zeros(shape).long(), use_cache=False)
forward(1, 4)"""
    model = distilgpt2()
    weights = sum(p.numel() * 4 for p in model.parameters())
    bound = 4 * weights + peak_bytes(setup, "forward(2, 300)")
    audit = weights + peak_bytes(setup, "maskspec.audit(**maskspec.causal_lm(m))")
    yield (
        "distilgpt2's audit, with the weights",
        megabytes(audit),
        megabytes(bound),
        "4 x weights, and one batch",
    )


GROUPS = {
    "checks": each_check,
    "cold": cold_starts,
    "audits": audit_costs,
    "pairs": every_pair,
    "watch": watch_costs,
    "memory": memory,
}
