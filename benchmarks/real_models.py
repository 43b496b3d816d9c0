"""Audit real code whose verdict is known: python real_models.py [PART_OF_A_NAME...]."""

import sys

import torch
import transformers
from peft import LoraConfig, get_peft_model

from maskspec import audit, causal_lm, encoder, ids, reals, seq2seq_lm
from tiny_causal_lms import tiny

BRIEF = {"length": [6, 12]}


def akt():
    from EduKTM.AKT.AKTNet import AKTNet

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


def with_a_peek(arguments, module, faulty):
    """Plant a fault: a hundredth of the next step is added to a module's output."""
    if faulty:
        module.register_forward_hook(lambda _, __, output: output + 0.01 * output.roll(-1, 1))
    return arguments


def distilgpt2():
    return causal_lm(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))


def t5(faulty):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    return with_a_peek(seq2seq_lm(model) | BRIEF, model.decoder.block[2].layer[-1], faulty)


def whisper(faulty):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    laws = {"laws": ["model.future", "model.cache", "model.newest"], "modes": ["eval"], "length": 6}
    return with_a_peek(seq2seq_lm(model) | laws, model.model.decoder.layers[1].fc2, faulty)


def bert(faulty):
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
    return with_a_peek(encoder(model) | BRIEF, model.encoder.layer[3].output, faulty)


def lora_llama(faulty):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    llama = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(llama, LoraConfig(target_modules=["q_proj", "v_proj"]))
    adapter = llama.model.layers[5].self_attn.v_proj.lora_A["default"]
    return with_a_peek(causal_lm(model) | BRIEF, adapter, faulty)


def strided_encoder(faulty):
    """wav2vec 2.0's convolutions see 400 samples, every 320. Its norm spans the whole recording."""
    model = transformers.AutoModel.from_pretrained("facebook/wav2vec2-base-960h").feature_extractor
    if not faulty:
        model.conv_layers[0].layer_norm = torch.nn.Identity()
    streams = reals(see=lambda t, s: (320 * t <= s) & (s < 320 * t + 400))
    return {"fn": lambda x: model(x).mT, "streams": streams, "length": [1680, 3280]}


KNOWN = {
    "EduKTM's AKT": (akt, "model.target"),
    "TransformerEncoderLayer with only is_causal": (hint_only, "model.future"),
    "Llama, packed, cache off": (lambda: packed_llama(False), None),
    "Llama, packed, cache on": (lambda: packed_llama(True), "model.documents"),
    "distilgpt2": (distilgpt2, None),
}
for build, law in {
    t5: "model.future",
    whisper: "model.future",
    bert: "model.padding",
    lora_llama: "model.future",
    strided_encoder: "model.future",
}.items():
    KNOWN[build.__name__] = lambda build=build: build(False), None
    KNOWN[f"{build.__name__}, faulty"] = (
        lambda build=build, law=law: build(True) | {"laws": [law]},
        law,
    )

if __name__ == "__main__":
    wrong = []
    for name, (build, broken) in KNOWN.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            report = audit(**build(), raises=False)
            print(f"\n{name}\n{report}", flush=True)
            is_right = (
                report.results[broken].status == "failed" if broken else report.status == "pass"
            )
            wrong += [] if is_right else [name]
    sys.exit(f"wrong verdicts: {wrong}" if wrong else 0)
