"""The oracle, and the reference with it, against literal loops on every small input."""

import math
from itertools import pairwise, product

import numpy as np
import pytest
import torch

from maskspec import oracle, reference

INF = math.inf


@pytest.fixture(params=["oracle", "reference"])
def call(request):
    """Call either implementation on lists, and get lists back."""
    module, array = (oracle, np.array) if request.param == "oracle" else (reference, torch.tensor)

    def run(name, *args, **kwargs):
        def given(value):
            return array(value) if isinstance(value, list) and name != "collate" else value

        named = {key: given(value) for key, value in kwargs.items()}
        result = getattr(module, name)(*map(given, args), **named)
        return [x.tolist() for x in result] if isinstance(result, tuple | list) else result.tolist()

    return run


def layouts(length):
    """Every choice of real tokens, holes included, with every cut into documents."""
    for valid, cuts in product(
        product([False, True], repeat=length), product([0, 1], repeat=length - 1)
    ):
        yield list(valid), np.cumsum([0, *cuts]).tolist()


def position(valid, segments, step):
    return sum(valid[t] and segments[t] == segments[step] for t in range(step))


def test_the_classic_examples(call):
    assert call("causal_mask", 4) == [
        [0, -INF, -INF, -INF],
        [0, 0, -INF, -INF],
        [0, 0, 0, -INF],
        [0, 0, 0, 0],
    ]
    expected = [[[1, 2, 0, 0]], [[2, 3, 0, 0]], [[True, True, False, False]]]
    assert call("shift", [[1, 2, 3, 0, 0]]) == expected


def test_causal_mask(call):
    for size, diagonal in product(range(7), (0, -1)):
        keep = [[key <= query + diagonal for key in range(size)] for query in range(size)]
        assert call("causal_mask", size, diagonal=diagonal, form="keep") == keep


def test_apply_and_combine(call):
    for a, b in product(product([False, True], repeat=3), repeat=2):
        a, b = list(a), list(b)
        assert call("apply_mask", [4, 5, 6], a) == [
            v if k else 0 for v, k in zip([4, 5, 6], a, strict=True)
        ]
        assert call("combine_masks", a, b, form="keep") == list(map(min, a, b))
        assert call("combine_masks", a, b, form="block") == list(map(max, a, b))
        biases = [[0.0 if keep else -INF for keep in mask] for mask in (a, b)]
        assert call("combine_masks", *biases) == [x + y for x, y in zip(*biases, strict=True)]


def test_attention_mask(call):
    sizes = product((1, 3, 4, 5), (None, 2), (None, 2), (None, 2), ("bottom_right", "top_left"))
    for q_len, window, chunk, prefix, align in sizes:
        valids, documents = map(list, zip(*layouts(4), strict=True))
        expected = []
        for valid, segments in zip(valids, documents, strict=True):
            mask = [[False] * 4 for _ in range(q_len)]
            for query, key in product(range(q_len), range(4)):
                own = query + (4 - q_len if align == "bottom_right" else 0)
                if own not in range(4) or not valid[key] or segments[own] != segments[key]:
                    continue
                ours, theirs = position(valid, segments, own), position(valid, segments, key)
                mask[query][key] = (
                    (key <= own or theirs < (prefix or 0))
                    and abs(own - key) < (window or 9)
                    and ours // (chunk or 9) == theirs // (chunk or 9)
                )
            expected.append([mask])
        inputs = q_len, 4, window, chunk, prefix, valids, documents
        assert call("attention_mask", *inputs, form="keep", align=align) == expected


def test_attention(call):
    q, k, v = np.random.default_rng(0).normal(size=(3, 3, 2)).tolist()
    for valid, _ in layouts(3):
        expected = []
        for query in range(3):
            keys = [key for key in range(query + 1) if valid[key]]
            weights = {key: math.exp(np.dot(q[query], k[key]) / 2**0.5) for key in keys}
            total = sum(weights.values())
            expected.append(
                [sum(w / total * v[key][d] for key, w in weights.items()) for d in (0, 1)]
            )
        received = call("attention", [[q]], [[k]], [[v]], valid=[valid])
        np.testing.assert_allclose(received[0][0], expected, atol=1e-6)


def test_shift_labels_and_positions(call):
    for length in range(1, 6):
        tokens = list(range(5, 5 + length))
        for valid, segments in layouts(length):
            scored = [
                valid[t] and valid[t + 1] and segments[t] == segments[t + 1]
                for t in range(length - 1)
            ]
            inputs, targets = ([tokens[t + by] * s for t, s in enumerate(scored)] for by in (0, 1))
            layout = {"valid": [valid], "segment_ids": [segments]}
            assert call("shift", [tokens], **layout) == [[inputs], [targets], [scored]]
            labels = [target or -100 for target in targets]
            assert call("labels", [tokens], **layout) == [[-100, *labels]]
            assert call("labels", [tokens], **layout, shifted=True) == [[*labels, -100]]
            assert call("position_ids", **layout) == [
                [position(valid, segments, t) for t in range(length)]
            ]


def test_collate(call):
    for lengths in product(range(4), repeat=3):
        batch = [(list(range(n)), list(range(7, 7 + n))) for n in lengths]
        width = max(1, *lengths) - 1
        expected = [
            [
                [row[stream][t + by] if t + 1 < len(row[0]) else 0 for t in range(width)]
                for row in batch
            ]
            for by in (0, 1)
            for stream in (0, 1)
        ]
        mask = [[t + 1 < n for t in range(width)] for n in lengths]
        assert call("collate", batch) == [*expected, mask]


def test_shift_right_and_loss(call):
    logits = np.random.default_rng(0).normal(size=(4, 2)).tolist()
    for labels in map(list, product([-100, 0, 1], repeat=4)):
        inputs = [9, *(7 if label == -100 else label for label in labels[:-1])]
        assert call("shift_right", [labels], 9, 7) == [inputs]
        terms = [
            math.log(sum(map(math.exp, logits[t]))) - logits[t][labels[t + 1]]
            for t in range(3)
            if labels[t + 1] != -100
        ]
        assert call("loss", [logits], [labels]) == pytest.approx(sum(terms) / max(len(terms), 1))
        assert call("loss", [logits], [labels], 5) == pytest.approx(sum(terms) / 5)


def test_windows(call):
    for length, width in product(range(10), range(2, 6)):
        pieces = call("windows", list(range(length)), width)
        assert [pair for piece in pieces for pair in pairwise(piece)] == list(
            pairwise(range(length))
        )
        assert all(len(piece) == width for piece in pieces[:-1])


@pytest.mark.parametrize(
    ("named", "name", "args", "kwargs"),
    [
        ("size", "causal_mask", [-1], {}),
        ("size", "causal_mask", [2.0], {}),
        ("limit", "causal_mask", [10**6], {}),
        ("limit", "attention_mask", [10**6, 10**6], {}),
        ("form", "causal_mask", [2], {"form": "bool"}),
        ("fill", "causal_mask", [2], {"form": "keep", "fill": "min"}),
        ("fill", "causal_mask", [2], {"fill": 1.0}),
        ("window", "attention_mask", [2, 2], {"window": 0}),
        ("chunk", "attention_mask", [2, 2], {"chunk": 0}),
        ("prefix_len", "attention_mask", [2, 2], {"prefix_len": 1, "causal": False}),
        ("diagonal", "attention_mask", [2, 2], {"diagonal": -1, "causal": False}),
        ("align", "attention_mask", [1, 2], {"align": "square"}),
        ("valid", "attention_mask", [2, 2], {"valid": [[True]]}),
        ("valid", "shift", [[[1, 2]]], {"valid": [[1, 1]]}),
        ("segment_ids", "shift", [[[1, 2]]], {"segment_ids": [[0]]}),
        ("keep", "apply_mask", [[1, 2], [True]], {}),
        ("form", "combine_masks", [[True], [True]], {}),
        ("form", "combine_masks", [[0.0], [-INF]], {"form": "keep"}),
        ("mismatched", "combine_masks", [[0.0] * 2, [0.0] * 3], {}),
        ("unequal length", "collate", [[([1, 2], [1])]], {}),
        ("row 1 has 1 streams", "collate", [[([1], [1]), ([1],)]], {}),
        ("mask", "attention", [[[[[1.0]]]]] * 3 + [[[True]]], {}),
        ("k must", "attention", [[[[[1.0]]]], [[[[1.0, 2.0]]]], [[[[1.0]]]]], {}),
        ("labels", "loss", [[[[0.0]]], [[0, 0]]], {}),
        ("labels", "loss", [[[[0.0], [0.0]]], [[0, 0.5]]], {}),
        ("total_targets", "loss", [[[[0.0], [0.0]]], [[0, 0]], 0], {}),
        ("start_id", "shift_right", [[[1]], 0.5, 0], {}),
        ("causal", "attention_mask", [2, 2], {"causal": "no"}),
        ("width", "windows", [[1, 2], 1], {}),
    ],
)
def test_bad_input_is_named(call, named, name, args, kwargs):
    with pytest.raises(ValueError, match=named):
        call(name, *args, **kwargs)


def test_a_nan_pad_works(call):
    assert call("shift", [[1.0, 2.0, math.nan]], math.nan) == [[[1, 0]], [[2, 0]], [[True, False]]]
