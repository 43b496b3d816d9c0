"""Audit real code whose verdict is known."""

import torch
from EduKTM.AKT.AKTNet import AKTNet
from transformers import AutoModelForCausalLM

from maskspec import audit, causal_lm, ids, reals
from tiny_causal_lms import tiny


def akt():
    model = AKTNet(10, 0, 16, 1, 1, 0.1, final_fc_dim=16, n_heads=2, d_ff=16)
    streams = {"q": ids(11, low=1), "r": ids(2, see="before")}
    return {"fn": lambda q, r: model(q, q + 10 * r, r)[1].view(q.shape), "streams": streams}


def hint_only():
    layer = torch.nn.TransformerEncoderLayer(8, 2, batch_first=True)
    return {"fn": lambda x: layer(x, is_causal=True), "streams": reals(8)}


def packed_llama(cache):
    llama = tiny("llama")
    return {
        "fn": lambda x, position_ids: llama(x, position_ids=position_ids, use_cache=cache),
        "streams": ids(97),
    }


KNOWN = {
    "EduKTM's AKT": (akt, "model.target"),
    "TransformerEncoderLayer with only is_causal": (hint_only, "model.future"),
    "Llama, packed, cache off": (lambda: packed_llama(False), None),
    "Llama, packed, cache on": (lambda: packed_llama(True), "model.documents"),
    "distilgpt2": (
        lambda: causal_lm(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")),
        None,
    ),
}

if __name__ == "__main__":
    for name, (build, broken) in KNOWN.items():
        report = audit(**build(), raises=False)
        print(f"\n{name}\n{report}")
        assert report.results[broken].status == "failed" if broken else report.status == "pass"
