"""From the name or folder of a model to the arguments of `audit`."""

from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from packaging.version import Version

from maskspec.core.targets import describe_error
from maskspec.hugging_face.tiny import tiny_model
from maskspec.hugging_face.wiring import causal_lm, encoder, seq2seq_lm
from maskspec_spec.errors import SetupError

LEAST_TRANSFORMERS = "5.5"
"""Before it, a config could run remote code unasked: CVE-2026-4372 and CVE-2026-5241."""


def load(name_or_folder: str, trust_remote_code: bool, tiny: bool) -> dict[str, Any]:
    """With `tiny`, only the config is read, and the model is narrow and random."""
    if not find_spec("transformers"):
        raise SetupError("hf: targets need transformers: install maskspec with its [hf] extra")
    import transformers

    if not trust_remote_code and Version(transformers.__version__) < Version(LEAST_TRANSFORMERS):
        raise SetupError(
            f"transformers {transformers.__version__} may run a repository's code without "
            f"--trust-remote-code: upgrade it to {LEAST_TRANSFORMERS} or newer"
        )
    if not transformers.is_torch_available():
        raise SetupError(
            f"transformers {transformers.__version__} needs a newer torch than {version('torch')} "
            "(5.27 needs torch 2.6): upgrade torch, or install an older transformers"
        )
    try:
        config = transformers.AutoConfig.from_pretrained(
            name_or_folder, trust_remote_code=trust_remote_code
        )
        auto_name, wire = _kind_of(config)
        auto = getattr(transformers, auto_name)
        if tiny:
            model = tiny_model(auto, config, trust_remote_code=trust_remote_code)
        else:
            model = auto.from_pretrained(name_or_folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        mend = "give the name or folder of a language model, an encoder-decoder or an encoder"
        if "custom code" in str(error):
            mend = "pass --trust-remote-code to run its code"
        raise SetupError(f"loading {name_or_folder} {describe_error(error)}: {mend}") from error
    arguments: dict[str, Any] = wire(model)
    return arguments


def _kind_of(config: Any) -> tuple[str, Any]:
    """The Auto class that loads a config's model, and the function that wires it up."""
    import transformers

    kind = type(config)
    if getattr(config, "is_encoder_decoder", False):
        is_speech = kind in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
        return "AutoModelForSpeechSeq2Seq" if is_speech else "AutoModelForSeq2SeqLM", seq2seq_lm
    # BERT and its kin can be decoders too, and then say so.
    stated = " ".join(config.architectures or ())
    is_decoder = getattr(config, "is_decoder", False) or "CausalLM" in stated or "LMHead" in stated
    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or is_remote
    # XLM and XLNet have a language-model head either way, and a setting for their direction.
    is_two_way = (
        getattr(config, "causal", None) is False or getattr(config, "attn_type", "") == "bi"
    )
    if (
        is_causal
        and not is_two_way
        and (is_decoder or kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING)
    ):
        return "AutoModelForCausalLM", causal_lm
    return "AutoModel", encoder
