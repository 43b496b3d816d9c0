"""Tiny random versions of the causal language models of transformers."""

from transformers import AutoConfig, AutoModelForCausalLM

from maskspec.hugging_face.tiny import tiny_model


def tiny(model_type, **options):
    config = AutoConfig.for_model(model_type)
    for name in ("is_decoder", "causal"):
        if hasattr(config, name):
            setattr(config, name, True)
    return tiny_model(AutoModelForCausalLM, config, **options)
