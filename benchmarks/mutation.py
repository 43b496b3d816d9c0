"""Mutate the reference with Cosmic Ray's operators, and see what the laws alone kill.

A mutant that survives the laws is given the project's other tests: literal loops, others' test
cases and the classic values. If those kill it, it changed behaviour and the laws missed it.

python benchmarks/mutation.py [N] tries a seeded sample of one mutant in N.
"""

import ast
import contextlib
import difflib
import importlib
import io
import os
import random
import resource
import signal
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.attention.flex_attention
from cosmic_ray import plugins
from cosmic_ray.mutating import mutate_code

import maskspec
import maskspec_reference
import maskspec_strategies.backend  # noqa: F401
from maskspec_spec.contracts import CONTRACTS

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "examples")]
MODULES = ("ranges", "dense", "masks", "blocks", "attention", "shifts", "losses")
MASKS = ["attention_mask", "causal_mask", "conversion", "attention"]
AFFECTED = {
    "ranges": ["attention_mask", "position_ids", "block_mask"],
    "dense": MASKS[:3],
    "masks": [*MASKS[:3], "combine_masks", "apply_mask", "shift"],
    "blocks": ["block_mask"],
    "attention": ["attention", "varlen_attention"],
    "shifts": ["shift", "collate", "labels", "shift_right", "windows"],
    "losses": ["loss", "token_logprobs"],
}
OUTCOMES = ("killed by the laws", "missed by the laws", "no change seen", "hung or crashed")
LIMITS = {"examples": 10, "devices": ["cpu"]}


def essence(source):
    """The code without its annotations, in which `|` is no operator."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for name in ("annotation", "returns"):
            if getattr(node, name, None):
                setattr(node, name, ast.Constant(None))
    return ast.dump(tree)


def mutants(source):
    seen = {essence(source)}
    for name in plugins.operator_names():
        kind = plugins.get_operator(name)
        for occurrence in range(0 if kind.arguments() else 10**6):
            if (mutant := mutate_code(source, kind(), occurrence)) is None:
                break
            with contextlib.suppress(SyntaxError):  # As when the `*` of a signature is replaced.
                if essence(mutant) not in seen:
                    seen.add(essence(mutant))
                    yield mutant


def install(module_name, source):
    for name in MODULES[MODULES.index(module_name) :]:
        module = sys.modules[f"maskspec_reference.{name}"]
        exec(source if name == module_name else Path(module.__file__).read_text(), vars(module))
    importlib.reload(maskspec_reference)
    importlib.reload(maskspec.reference)


def changed_functions(source, mutant):
    before, after = (ast.parse(text).body for text in (source, mutant))
    pairs = zip(before, after, strict=True)
    return [getattr(old, "name", "") for old, new in pairs if ast.dump(old) != ast.dump(new)]


def judge_by_laws(names):
    import test_conventions as declared

    def quick(fn, contract, **options):
        longest = min(options.get("max_length", 16), 16)
        return maskspec.check(fn, contract, **options | LIMITS | {"max_length": longest})

    declared.check = quick
    for name in names:
        if name == "block_mask":
            for convention in [{}, *declared.SIGHT]:
                quick(
                    partial(declared.blocks_of_two, **convention),
                    "attention_mask",
                    form="keep",
                    max_length=7,
                    laws=["call.oracle"],
                    **convention,
                )
        elif name == "conversion":
            for source in ("additive", "keep", "block"):
                for target in ("additive", "keep", "block"):
                    declared.test_conversion(source, target)
        else:
            fn = getattr(maskspec.reference, name)
            quick(fn, name, min_length=0)
            for size in (1, 8, 40) if name == "token_logprobs" else ():
                declared.test_log_probabilities_in_pieces(size)
            for contract, adapter, options in declared.OTHER_INPUTS:
                if contract == name:
                    quick(adapter, name, **options)
            for convention in declared.DECLARED.get(name, []):
                quick(partial(fn, **convention), name, **convention)


def other_tests_pass():
    legal = "not (bad_input or refused or names_the_torch or compiles or transform or traced"
    legal += " or onnx or [oracle)"
    files = [ROOT / "tests/test_oracle.py", ROOT / "tests/test_reference.py"]
    with contextlib.redirect_stdout(io.StringIO()):
        return not pytest.main(["-xq", "-k", legal, "-p", "no:cacheprovider", *map(str, files)])


def outcome(module_name, source, mutant):
    """In a forked process, so that a mutant can neither linger nor hang the run."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return OUTCOMES[code if code in (1, 2) else 3 * (code < 0)]
    signal.alarm(60)
    resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
    code = 0
    with contextlib.suppress(BaseException):
        install(module_name, mutant)
        own = [name for name in changed_functions(source, mutant) if name in CONTRACTS]
        judge_by_laws(own or AFFECTED[module_name])
        code = 2 if other_tests_pass() else 1
    os._exit(code)


if __name__ == "__main__":
    torch.set_num_threads(1)
    assert other_tests_pass()
    counts, one_in = Counter(), int(sys.argv[1]) if sys.argv[1:] else 1
    warnings.simplefilter("ignore", SyntaxWarning)
    for module_name in MODULES:
        source = Path(sys.modules[f"maskspec_reference.{module_name}"].__file__).read_text()
        assert outcome(module_name, source, source) == OUTCOMES[2]
        every = list(mutants(source))
        for mutant in random.Random(0).sample(every, len(every) // one_in):
            counts[found := outcome(module_name, source, mutant)] += 1
            if found != OUTCOMES[0]:
                lines = difflib.ndiff(source.splitlines(), mutant.splitlines())
                changed = [line[2:].strip() for line in lines if line[0] == "+"]
                print(f"{found}: {module_name}: {' '.join(changed)}", flush=True)
        print(f"after {module_name}: {dict(counts)}", flush=True)
    killed, missed = (counts[name] for name in OUTCOMES[:2])
    print(dict(counts), f"{killed / (killed + missed):.1%} of those that change behaviour")
    sys.exit(killed < 0.95 * (killed + missed))
