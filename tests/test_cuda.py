import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from faulty import FAULTS
from maskspec import audit, causal_lm, check, ids, reals, reference
from maskspec_spec.contracts import CONTRACTS
from models import VOCABULARY, Transformer
from test_experts import Model as WithExperts

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("contract", CONTRACTS)
def test_reference(contract):
    report = check(getattr(reference, contract), contract, arrays="torch", devices=["cuda"])
    assert report.status == "pass"


def test_an_ignored_device_fails():
    report = check(FAULTS["device ignored"].fn, "causal_mask", devices=["cuda"], raises=False)
    assert report.failures[0].law == "call.device"


@pytest.mark.parametrize(("mask", "status"), [(True, "proved"), (False, "failed")])
def test_audit(mask, status):
    model, state = Transformer(mask=mask).cuda(), torch.cuda.get_rng_state()
    assert audit(model, ids(VOCABULARY), raises=False).results["model.future"].status == status
    assert torch.equal(state, torch.cuda.get_rng_state())


def future_of(model, streams=None, **options):
    report = audit(model, streams or reals(64), laws=["model.future"], raises=False, **options)
    return report.results["model.future"].status


@pytest.mark.parametrize(
    "backend", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]
)
@pytest.mark.parametrize(("is_causal", "status"), [(True, "pass"), (False, "fail")])
def test_each_sdpa_backend_with_no_fallback(backend, is_causal, status):
    def attend(q, k, v):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    limits = {"dtypes": ["bfloat16"], "layouts": ["contiguous"], "head_size": 64, "min_length": 2}
    report = check(attend, "attention", align="square", devices=["cuda"], raises=False, **limits)
    assert report.status == status


@pytest.mark.parametrize(("faulty", "status"), [(False, "pass"), (True, "fail")])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_tf32_and_autocast(monkeypatch, faulty, status, dtype):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)

    def attend(q, k, v):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            scores = (q * q.shape[-1] ** -0.5) @ k.mT
            later = torch.ones_like(scores, dtype=torch.bool).triu(1 + faulty)
            return (scores.masked_fill(later, -torch.inf).softmax(-1) @ v).float()

    options = {"align": "square", "devices": ["cuda"], "dtypes": ["float32"]}
    assert check(attend, "attention", raises=False, **options).status == status


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(("two_way", "status"), [(False, "proved"), (True, "failed")])
def test_cudnn_recurrences(kind, two_way, status):
    layer = kind(64, 64, 2, batch_first=True, bidirectional=two_way).cuda()
    assert future_of(lambda x: layer(x)[0]) == status


@pytest.mark.parametrize(("pads", "status"), [((2, 0), "proved"), ((1, 1), "failed")])
def test_cudnn_convolutions(pads, status):
    layer = nn.Conv1d(64, 64, 3).cuda()
    assert future_of(lambda x: layer(F.pad(x.mT, pads)).mT) == status


class Mixer(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.project, self.mix = nn.Linear(64, 64), mix

    def forward(self, x):
        return self.mix(self.project(x))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="no FlexAttention")
@pytest.mark.parametrize(("ahead", "status"), [(0, "held"), (1, "failed")])
def test_compiled_flex_attention(ahead, status):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    compiled = torch.compile(flex_attention)

    def mix(h):
        length = h.shape[1]
        blocks = create_block_mask(lambda b, n, q, k: k <= q + ahead, None, None, length, length)
        return compiled(h[:, None], h[:, None], h[:, None], block_mask=blocks)[:, 0]

    assert future_of(Mixer(mix).cuda(), length=256, modes=["eval"]) == status


@pytest.mark.parametrize(("leaks", "status"), [(False, "held"), (True, "failed")])
def test_a_triton_kernel_is_never_proved(leaks, status):
    pytest.importorskip("triton")
    from triton_kernels import add_previous_step

    assert future_of(Mixer(lambda h: add_previous_step(h, leaks)).cuda(), length=130) == status


@pytest.mark.parametrize(("fault", "status"), [(None, "held"), ("one pair", "failed")])
def test_experts(fault, status):
    assert future_of(WithExperts(fault=fault).cuda(), ids(50), length=200) == status


def test_a_bfloat16_llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=1000, num_attention_heads=4, **sizes)
    model = transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16)
    assert audit(**causal_lm(model)).results["model.future"].status == "proved"
