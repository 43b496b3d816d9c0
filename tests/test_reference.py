"""What the laws do not say of the reference: dtypes, compilation, and others' test cases."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from maskspec import SetupError, check, oracle, reference

TOKENS = torch.tensor([[1, 2, 3, 4, 0], [0, 5, 6, 7, 8]])
VALID, SEGMENTS = TOKENS > 0, torch.tensor([[0, 0, 1, 1, 1], [0, 0, 0, 0, 1]])
QKV = torch.randn(3, 2, 2, 5, 16, generator=torch.Generator().manual_seed(0)).unbind()
PACKED, OFFSETS = [part[0].transpose(0, 1) for part in QKV], torch.tensor([0, 2, 5])
CALLS = {
    "causal_mask": lambda: reference.causal_mask(5),
    "band": lambda: reference.attention_mask(3, 5, window=2, dtype=torch.float16, fill="min"),
    "attention_mask": lambda: reference.attention_mask(3, 5, 3, 2, 1, VALID, SEGMENTS),
    "convert_mask": lambda: reference.convert_mask(VALID, "keep", "additive"),
    "apply_mask": lambda: reference.apply_mask(TOKENS.float(), VALID),
    "combine_masks": lambda: reference.combine_masks(VALID, ~VALID, form="keep"),
    "attention": lambda: reference.attention(*QKV, window=2, valid=VALID),
    "position_ids": lambda: reference.position_ids(VALID, SEGMENTS),
    "shift": lambda: reference.shift(TOKENS, segment_ids=SEGMENTS),
    "labels": lambda: reference.labels(TOKENS, VALID, shifted=True),
    "shift_right": lambda: reference.shift_right(TOKENS, 1, 0),
    "loss": lambda: reference.loss(QKV[0][:, 0], TOKENS),
    "token_logprobs": lambda: reference.token_logprobs(QKV[0][:, 0], TOKENS, VALID, VALID),
    "varlen_attention": lambda: reference.varlen_attention(*PACKED, OFFSETS, 2),
    "rule": lambda: reference.attention_mask(3, 5, valid=VALID, see=lambda q, k: (q + k) % 2 == 0),
    "windows": lambda: reference.windows(TOKENS[0], 3),
}
needs_flex = pytest.mark.skipif(torch.__version__ < "2.6", reason="no FlexAttention")


@pytest.mark.parametrize("name", CALLS)
def test_compiles_as_one_graph(name):
    compiled = torch.compile(CALLS[name], fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(), CALLS[name]())


OF_PADS = {
    "band": lambda valid: reference.attention_mask(5, 5, 3, valid=valid, form="keep"),
    "additive": lambda valid: reference.attention_mask(5, 5, chunk=2, valid=valid),
    "documents": lambda valid: reference.attention_mask(5, 5, segment_ids=valid.long()),
    "convert_mask": lambda valid: reference.convert_mask(valid, "keep", "additive"),
    "attention": lambda valid: reference.attention(*QKV, valid=valid),
    "varlen": lambda valid: reference.varlen_attention(*PACKED, OFFSETS + ~valid[0, :3] * 1),
    "position_ids": lambda valid: reference.position_ids(valid, SEGMENTS),
    "shift": lambda valid: reference.shift(TOKENS, valid=valid)[1],
    "labels": lambda valid: reference.labels(TOKENS, VALID, None, None, valid, (~valid).sum(1)),
    "shift_right": lambda valid: reference.shift_right(TOKENS.where(valid, -100), 1, 0),
    "loss": lambda valid: reference.loss(QKV[0][:, 0], TOKENS, valid.sum(), valid),
    "token_logprobs": lambda valid: reference.token_logprobs(QKV[0][:, 0], TOKENS, valid),
}
TRANSFORMS = {
    "jit.trace": lambda fn, example, other: torch.jit.trace(fn, example)(other),
    "make_fx": lambda fn, example, other: make_fx(fn)(example)(other),
    "vmap": lambda fn, example, other: torch.vmap(fn)(torch.stack([example, other]))[1],
    "grad": lambda fn, example, other: torch.func.grad(
        lambda x, valid: (x.sum(), fn(valid)), has_aux=True
    )(torch.ones(1), other)[1],
    "functionalize": lambda fn, example, other: torch.func.functionalize(fn)(other),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", OF_PADS)
def test_no_transform_freezes_its_example(name, transform):
    other = torch.tensor([[1, 0, 1, 1, 1], [0, 0, 1, 1, 0]]).bool()
    received = TRANSFORMS[transform](OF_PADS[name], torch.ones_like(other), other)
    torch.testing.assert_close(received, OF_PADS[name](other))


@pytest.mark.filterwarnings("ignore")
def test_a_traced_mask_follows_the_length():
    def attend(q, k):
        mask = reference.attention_mask(q.shape[2], k.shape[2], window=5)
        return reference.attention(q, k, k) + reference.attention(q, k, k, mask)

    traced, keys = torch.jit.trace(attend, (QKV[0][:, :, :2],) * 2), torch.cat(QKV, 2)
    torch.testing.assert_close(traced(QKV[0], keys), attend(QKV[0], keys))


TOO_LARGE, FLOATS = torch.tensor([[1, 2, 99, 0, 0]] * 2), QKV[0][:, 0]


@pytest.mark.parametrize(
    ("named", "call"),
    [
        ("cu_seqlens", lambda: reference.varlen_attention(*PACKED, torch.tensor([0, 3, 2, 5]))),
        ("cu_seqlens", lambda: reference.varlen_attention(*PACKED, torch.tensor([0, 2, 2, 5]))),
        ("cu_seqlens", lambda: reference.varlen_attention(*PACKED, torch.tensor([0, 4]))),
        ("cu_seqlens", lambda: oracle.varlen_attention(*PACKED, [1, 5])),
        ("loss_mask", lambda: reference.labels(TOKENS, VALID, loss_mask=VALID[:, 1:])),
        ("loss_mask", lambda: reference.loss(FLOATS, TOKENS, loss_mask=VALID[0])),
        ("loss_mask", lambda: reference.token_logprobs(FLOATS, TOKENS, loss_mask=VALID[:1])),
        ("loss_mask", lambda: oracle.token_logprobs(FLOATS, TOKENS, loss_mask=VALID[:1])),
        ("prompt_len", lambda: reference.labels(TOKENS, VALID, prompt_len=torch.tensor([1, -1]))),
        ("key heads", lambda: reference.attention(QKV[0].repeat(1, 2, 1, 1)[:, :3], *QKV[1:])),
        ("key_heads", lambda: check(reference.attention, "attention", heads=12, key_heads=5)),
        ("total_targets", lambda: reference.loss(FLOATS, TOKENS, torch.tensor(-3))),
        ("total_targets", lambda: reference.loss(FLOATS, TOKENS, torch.tensor(0))),
        ("labels", lambda: reference.loss(FLOATS, TOO_LARGE)),
        ("tokens", lambda: reference.token_logprobs(FLOATS, TOO_LARGE)),
        ("see", lambda: reference.attention_mask(3, 3, see=lambda query, key: query - key)),
        ("see", lambda: reference.attention_mask(3, 3, see=lambda q, k: k <= q and k > 0)),
        ("tokens", lambda: reference.shift([[1, 2]])),
        ("valid", lambda: reference.attention_mask(5, 5, valid=VALID.numpy())),
        ("dtype", lambda: reference.causal_mask(3, "float32")),
        ("dtype", lambda: reference.attention(QKV[0], QKV[1].double(), QKV[2])),
        ("batch", lambda: reference.collate([(["a", "b"],)])),
        ("batch", lambda: reference.collate(None)),
    ],
)
def test_bad_input_names_its_argument(named, call):
    with pytest.raises(SetupError, match=named):
        call()


def test_log_probabilities_in_pieces_have_a_second_derivative(monkeypatch):
    monkeypatch.setattr("maskspec_reference.losses._CPU_PIECE", 40)
    logits = FLOATS.double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: reference.token_logprobs(x, TOKENS), logits)


def test_compiles_for_any_size():
    def mask(x):
        return reference.causal_mask(x.shape[0]) + reference.attention_mask(len(x), len(x), 3)

    compiled = torch.compile(mask, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in range(2, 14):
        torch.testing.assert_close(compiled(torch.zeros(size)), mask(torch.zeros(size)))


@pytest.mark.parametrize("name", CALLS)
def test_results_own_their_memory(name):
    result = CALLS[name]()
    for part in result if isinstance(result, tuple | list) else [result]:
        assert part.untyped_storage().nbytes() == part.numel() * part.element_size()


def test_default_device_is_honoured():
    with torch.device("meta"):
        assert reference.causal_mask(3).is_meta
        assert reference.attention_mask(3, 3, chunk=2).is_meta


def test_dtypes_are_kept():
    large = 2**24 + 1
    q, r, _, _, mask = reference.collate([(np.array([large, 1]), np.array([0.5, 1], np.float16))])
    assert (q.item(), q.dtype, r.dtype, mask.dtype) == (
        large,
        torch.int64,
        torch.float16,
        torch.bool,
    )
    assert reference.shift(TOKENS.int())[0].dtype == torch.int32
    assert reference.causal_mask(2).dtype == torch.float32


@pytest.mark.parametrize(
    "call",
    [
        lambda: reference.causal_mask(2, torch.int64),
        lambda: reference.causal_mask(2, torch.bool),
        lambda: reference.causal_mask(2, torch.float16, fill=-1e9),
        lambda: reference.shift(TOKENS.byte(), -1),
        lambda: reference.labels(TOKENS.byte(), VALID),
    ],
)
def test_a_dtype_that_cannot_hold_a_value_is_refused(call):
    with pytest.raises(SetupError, match="dtype"):
        call()


def test_agrees_with_sdpa():
    expected = F.scaled_dot_product_attention(*QKV, is_causal=True)
    torch.testing.assert_close(reference.attention(*QKV, reference.causal_mask(5)), expected)
    torch.testing.assert_close(reference.attention(*QKV, window=9), expected)


@needs_flex
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_agrees_with_flex_attention():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = reference.block_mask(5, 5, 2, valid=VALID, segment_ids=SEGMENTS)
    expected = reference.attention(*QKV, window=2, valid=VALID, segment_ids=SEGMENTS)
    torch.testing.assert_close(flex_attention(*QKV, block_mask=blocks), expected)
    theirs = create_block_mask(lambda b, h, q, k: (k <= q) & (q - k < 300), 1, 1, 1024, 1024, "cpu")
    ours = reference.block_mask(1024, 1024, window=300)
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert torch.equal(ours.full_kv_num_blocks, theirs.full_kv_num_blocks)


def test_block_mask_names_the_torch_it_needs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.4.1"))
    with pytest.raises(SetupError, match=r"torch 2\.6"):
        reference.block_mask(4, 4)


def onnx_call(case):
    """Our arguments for one of the standard's cases, or None if the contract does not cover it."""
    from onnx.helper import get_attribute_value

    node = case.model.graph.node[0]
    attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    names = ("q", "k", "v", "mask", "past_k", "past_v", "lengths")
    present = [name for name, given in zip(names, node.input, strict=False) if given]
    inputs = {
        name: torch.tensor(x.astype(np.float32) if x.dtype.kind not in "bi" else x)
        for name, x in zip(present, case.data_sets[0][0], strict=True)
    }
    q, k, v = (inputs[name] for name in "qkv")
    if attributes.get("softcap") or attributes.get("right_window_size", -1) > 0:
        return None
    if q.ndim == 3:
        heads = attributes["q_num_heads"], *[attributes["kv_num_heads"]] * 2
        q, k, v = (
            x.unflatten(2, (n, -1)).transpose(1, 2) for x, n in zip((q, k, v), heads, strict=True)
        )
    first = inputs["past_k"].shape[2] if "past_k" in inputs else 0
    if first:
        k, v = torch.cat([inputs["past_k"], k], 2), torch.cat([inputs["past_v"], v], 2)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q = q * attributes.get("scale", q.shape[-1] ** -0.5) * q.shape[-1] ** 0.5
    options = {"causal": bool(attributes.get("is_causal")), "window_counts_self": False}
    options["align"] = "bottom_right" if first else "top_left"
    if (window := attributes.get("left_window_size", -1)) >= 0:
        options["window"] = window
    if "lengths" in inputs:
        options["valid"] = torch.arange(k.shape[2]) < inputs["lengths"][:, None]
    if (mask := inputs.get("mask")) is not None:
        options["form"] = "keep" if mask.dtype == torch.bool else "additive"
        hidden = False if mask.dtype == torch.bool else -torch.inf
        options["mask"] = F.pad(mask, (0, k.shape[2] - mask.shape[-1]), value=hidden)[
            (None,) * (4 - mask.ndim)
        ]
    in_a_corner = "lengths" not in inputs and first in (0, k.shape[2] - q.shape[2])
    if (options["causal"] and not in_a_corner) or (window >= 0 and not options["causal"]):
        return None
    return (q, k, v), options


@pytest.mark.filterwarnings("ignore")
def test_agrees_with_the_onnx_standard():
    cases = pytest.importorskip("onnx.backend.test.case.node").collect_testcases("Attention")
    cases = [case for case in cases if "expanded" not in case.name]
    covered = [(case, call) for case in cases if (call := onnx_call(case))]
    for case, (qkv, options) in covered:
        expected = case.data_sets[0][1][0]
        received = reference.attention(*qkv, **options)
        received = received.transpose(1, 2).flatten(2) if expected.ndim == 3 else received
        within = 1e-5 if expected.dtype == np.float32 else 2e-2
        np.testing.assert_allclose(
            received, expected.astype(np.float32), atol=within, err_msg=case.name
        )
    print(f"{len(covered)} of {len(cases)} ONNX Attention cases apply")
    assert len(covered) > len(cases) / 2
