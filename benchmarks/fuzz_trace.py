"""Fuzz the trace's rules on torch's own operator samples: python fuzz_trace.py [OPERATOR...].

Some of a sample's tensors are inputs, with a label for each element, and the rest are constants
with zeros in them. An output element that moves when an input element changes must hold its label.
Each sample is traced as for a proof, and at its own values, where the inputs have zeros too.
"""

import sys
import warnings
from collections import Counter
from contextlib import suppress
from itertools import islice, product

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

from maskspec.taint.memo import Memo
from maskspec.taint.operation import RULES
from maskspec.taint.shadows import FIRST_INPUT, Abstain
from maskspec.taint.tracer import Tracer

SAMPLES, EDITS, MOST_ELEMENTS = 30, 12, 3000
aten, reached = torch.ops.aten, Counter()
MEMO = Memo(2**26)  # Shared, so that labels which are wrongly reused show too.
LSTM = torch.nn.LSTM(3, 2, bidirectional=True)
MATRIX, INDEX = torch.randn(4, 3), torch.tensor([2, 0])
# Rules that no sample of torch reaches under its own name.
OWN_SAMPLES = {
    "lstm": (lambda x: LSTM(x)[0], torch.randn(5, 2, 3)),
    "copy": (lambda a, b: a.clone().copy_(b), MATRIX, MATRIX[0]),
    "fill": (lambda a, b: a.clone().fill_(b), MATRIX, MATRIX[0, 0]),
    "norm": (lambda a: aten.norm(a, 2, [1]), MATRIX),
    "put": (lambda a, b: aten._index_put_impl_(a.clone(), [INDEX], b), MATRIX, MATRIX[:2]),
    "unsafe index": (lambda a: aten._unsafe_index(a, [INDEX]), MATRIX),
    "conjugate": (lambda a: aten._conj_physical(torch.complex(a, a)).imag, MATRIX),
    "softplus": (aten.softplus, MATRIX),
    "im2col": (lambda a: aten.im2col(a[None], [2, 2], [1, 1], [1, 0], [1, 1]), MATRIX),
    "slice_scatter": (lambda a, b: a.slice_scatter(b, 0, 1, 3), MATRIX, MATRIX[:2]),
    "rms": (lambda a: aten._fused_rms_norm(a, [3], None, None)[0], MATRIX),
}


def counting(name, rule):
    return lambda op: reached.update([name]) or rule(op)


def samples(names):
    for name, (fn, *args) in OWN_SAMPLES.items():
        if not names or name in names:
            yield from [(name, fn, args, {})] * 5
    for info in op_db:
        wanted = not names or info.name in names
        for dtype in (torch.float32, torch.int64, torch.bool) if wanted else ():
            if dtype in info.supported_dtypes("cpu") and "empty" not in info.name:
                with suppress(Exception):
                    for sample in islice(info.sample_inputs("cpu", dtype), SAMPLES):
                        yield info.name, info.op, [sample.input, *sample.args], sample.kwargs


def tensors_in(result):
    found = [t for t in tree_flatten(result)[0] if isinstance(t, torch.Tensor)]
    return [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in found]


def another_value(tensor, generator):
    """For whole numbers one that the tensor holds, so that an index stays in range."""
    if tensor.is_floating_point():
        return float(generator.normal() * 3)
    return tensor.flatten()[generator.integers(tensor.numel())].item()


def is_sound(fn, args, kwargs, generator, at_these_values):
    """None if the sample could not be traced."""
    leaves, tree = tree_flatten((args, kwargs))
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    if any(leaves[n].layout != torch.strided or leaves[n].numel() > MOST_ELEMENTS for n in places):
        return None
    inputs = [n for n in places if leaves[n].numel() and generator.random() < 0.7]
    for n in places:
        leaves[n] = leaves[n].detach().clone(memory_format=torch.contiguous_format)
        if (
            (n not in inputs or at_these_values)
            and leaves[n].is_floating_point()
            and generator.random() < 0.5
        ):
            leaves[n] *= torch.as_tensor(generator.random(leaves[n].shape) < 0.6)

    def copies():
        return [leaf.clone() if n in places else leaf for n, leaf in enumerate(leaves)]

    def call(values):
        torch.manual_seed(0)
        given, named = tree_unflatten(values, tree)
        with torch.no_grad():
            return tensors_in(fn(*given, **named))

    starts = np.cumsum([FIRST_INPUT, *(leaves[n].numel() for n in inputs)])
    tracer, traced = Tracer(int(starts[-1]), MEMO, at_these_values=at_these_values), copies()
    for n, start in zip(inputs, starts, strict=False):
        labels = np.arange(start, start + leaves[n].numel()).reshape(leaves[n].shape)
        tracer.label(traced[n], labels, labels)
    try:
        before = call(copies())
        outputs = tracer.run(lambda: call(traced), LSTM.modules())
        intervals = [tracer.interval(t, t.ndim) if t.numel() else None for t in outputs]
    except (Abstain, Exception):  # An audit abstains when the traced call raises, too.
        return None
    for _ in range(EDITS if inputs else 0):
        which, changed = generator.integers(len(inputs)), copies()
        tensor = changed[inputs[which]]
        cell = generator.integers(tensor.numel())
        tensor.view(-1)[cell] = another_value(tensor, generator)
        label, after = starts[which] + cell, []
        with suppress(Exception):
            after = call(changed)
        for old, new, interval in zip(before, after, intervals, strict=False):
            if old.shape != new.shape:
                return False
            moved = ~torch.isclose(old, new, 1e-3, 1e-4) & old.isfinite() & new.isfinite()
            if (
                interval
                and not ((interval[0] <= label) & (label <= interval[1]))[moved.numpy()].all()
            ):
                return False
    return True if inputs else None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    RULES.update({name: counting(name, rule) for name, rule in RULES.items()})
    generator, sound, unsound = np.random.default_rng(0), 0, Counter()
    for (name, fn, args, kwargs), at_these_values in product(samples(sys.argv[1:]), (False, True)):
        outcome = is_sound(fn, args, kwargs, generator, at_these_values)
        sound += outcome is True
        unsound.update([name] if outcome is False else [])
    missed = [] if sys.argv[1:] else sorted(RULES.keys() - reached.keys())
    print(f"{sound} sound traces; unsound: {dict(unsound)}")
    print(f"{len(reached)} of {len(RULES)} rules reached; not reached: {missed}")
    sys.exit(bool(unsound or missed))
