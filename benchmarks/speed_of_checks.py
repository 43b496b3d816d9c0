"""How long verdicts take."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import causal_certificate
import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from transformers import AutoModelForCausalLM

import maskspec
from maskspec import reference
from maskspec.auditing import conditions, proof
from maskspec.auditing.isolation import Isolation
from maskspec.auditing.model import Model
from maskspec.checking.subject import call
from maskspec_spec.cases import Case, Subject
from maskspec_spec.contracts import CONTRACTS
from maskspec_spec.conventions import Options
from maskspec_spec.interface import Interface
from maskspec_spec.law import NoEvidence
from maskspec_spec.laws import laws_of
from maskspec_spec.models import ModelCase
from maskspec_spec.trial import Trial
from maskspec_strategies.model_cases import plain_batch
from timing import HEADINGS, alternating, row, spelt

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
        (f"`reference.{name}`", getattr(reference, name), name, 5 if name == "attention" else 2)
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
            f"{goal} s" + ", **missed**" * (seconds > goal),
        )


def separate_tests(contract, cases, count):
    """The same laws, each as its own Hypothesis test on arrays drawn element by element."""
    subject = Subject(partial(call, getattr(reference, contract), CONTRACTS[contract], "torch"))
    for law in laws_of(contract):

        @settings(
            max_examples=count,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(st.just(law), cases)
        def test(law, case):
            try:  # noqa: SIM105
                law.judge(Trial(CONTRACTS[contract], Options(), subject, case))
            except NoEvidence:
                pass

        test()


def against_hypothesis():
    """`check` against separate Hypothesis tests, at equal cases for each law"""
    yield HEADINGS

    @st.composite
    def tokens_and_flags(draw):
        shape = draw(st.tuples(st.integers(1, 4), st.integers(1, 12)))
        tokens = draw(
            arrays.arrays(np.int64, shape, elements=st.integers(0, 2**20), fill=st.nothing())
        )
        return tokens, np.sort(draw(arrays.arrays(bool, shape)))

    drawn = {
        "shift": lambda t, v: Case({"tokens": t * v, "valid": v, "pad_value": 0}),
        "labels": lambda t, v: Case({"tokens": t, "valid": v}),
        "apply_mask": lambda t, v: Case({"values": t, "keep": v}),
    }
    for contract, case in drawn.items():
        ours = partial(maskspec.check, getattr(reference, contract), contract, max_length=12)
        count = ours().cases
        theirs = partial(
            separate_tests,
            contract,
            tokens_and_flags().map(lambda pair, case=case: case(*pair)),
            count,
        )
        yield row(
            "check",
            f"separate tests of `{contract}`",
            f"{count} cases",
            *alternating(ours, theirs, rounds=3),
            5,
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


def audit_growth():
    """Auditing a tiny transformer, and ten times as much of it"""
    from models import Transformer

    yield "model", "audit", "one forward", "audit in forwards", "audit's peak memory", "forward's"
    sizes = [
        ("default audit", 2, None),
        ("length 300", 2, 300),
        ("length 3000", 2, 3000),
        ("20 layers, length 300", 20, 300),
    ]
    for name, layers, length in sizes:
        model, x = Transformer(layers), torch.zeros(2, length or 300, dtype=torch.long)
        seconds = maskspec.audit(model, maskspec.ids(23), length=length).seconds
        (forward,) = alternating(partial(model, x), rounds=3)
        setup = f"import torch, maskspec, models; m = models.Transformer({layers})"
        setup += "; maskspec.audit(m, maskspec.ids(23), length=4)"
        works = (
            f"maskspec.audit(m, maskspec.ids(23), length={length})",
            f"m(torch.zeros({tuple(x.shape)}).long())",
        )
        yield (
            name,
            spelt(seconds),
            spelt(forward),
            round(seconds / forward),
            *(megabytes(peak_bytes(setup, work)) for work in works),
        )


def distilgpt2():
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def tracing(model, rows):
    """A function that traces one call at length 512, as the audit does."""
    interface, isolation = Interface({"x": maskspec.ids(50257)}, {}), Isolation()
    isolation.adopt(model)
    subject = Model(lambda x: model(x, use_cache=False), False, None, interface, isolation)
    case = ModelCase(interface, plain_batch(interface, rows, 512, 0), None)
    under = conditions.EVAL, conditions.NO_GRADIENTS
    subject.make_ready(under)
    return partial(proof.suspects, subject, case, under, case.sight(), None), isolation


def proofs():
    """Proving distilgpt2 causal at length 512"""
    yield HEADINGS
    model, x = distilgpt2(), torch.randint(50257, (1, 512))
    forward = torch.no_grad()(lambda x: model(x, use_cache=False).logits)
    trace, isolation = tracing(model, 1)
    ours, one = alternating(trace, partial(forward, x), rounds=5)
    isolation.close()
    yield row("trace", "one forward for each cut (511 x one)", "1 row", ours, 511 * one, 100)
    embeds = model.get_input_embeddings()(x)
    certify = partial(
        causal_certificate.certify,
        lambda e: model(inputs_embeds=e).logits,
        embeds,
        cuts="rand",
        batch_check=False,
    )
    few, more = elapsed(partial(certify, K=2)), elapsed(partial(certify, K=18))
    exhaustive = few + (more - few) / 16 * 509
    yield row(
        "trace", "causal-certificate (18 cuts, scaled to 511)", "1 row", ours, exhaustive, 100
    )
    report = maskspec.audit(
        lambda x: model(x, use_cache=False), maskspec.ids(50257), length=512, laws=["model.future"]
    )
    assert report.results["model.future"].status == "proved"
    (two,) = alternating(partial(forward, x.repeat(2, 1)), rounds=3)
    yield row(
        "audit",
        "one forward for each cut, on the audit's 2 rows",
        "`model.future`",
        report.seconds,
        511 * two,
        20,
    )
    yield row("audit", "the same on 1 row", "`model.future`", report.seconds, 511 * one, None)
    yield row(
        "audit", "causal-certificate, on 1 row", "`model.future`", report.seconds, exhaustive, 20
    )


def memory():
    """Peak memory above what is held before, and distilgpt2's default audit"""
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
    plain = peak_bytes(setup, "forward(1, 512)")
    trace = peak_bytes(setup + "\ntrace, _ = s.tracing(m, 1)", "trace()")
    yield "the trace at length 512", megabytes(trace), megabytes(2 * plain), "twice a plain forward"
    model = distilgpt2()
    weights = sum(p.numel() * 4 for p in model.parameters())
    bound = 4 * weights + peak_bytes(setup, "forward(2, 300)")
    audit = weights + peak_bytes(setup, "maskspec.audit(**maskspec.causal_lm(m))")
    yield (
        "the audit, with the weights",
        megabytes(audit),
        megabytes(bound),
        "4 x weights, and one batch",
    )
    yield (
        "the audit's time",
        spelt(maskspec.audit(**maskspec.causal_lm(model)).seconds),
        "60 s",
        "the goal",
    )


GROUPS = {
    "checks": each_check,
    "hypothesis": against_hypothesis,
    "cold": cold_starts,
    "growth": audit_growth,
    "proofs": proofs,
    "memory": memory,
}
