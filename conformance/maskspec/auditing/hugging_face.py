"""A Hugging Face causal language model, wired up for `audit`."""

import inspect
from importlib.util import find_spec
from typing import Any

from maskspec.targets import describe_error
from maskspec_spec.errors import SetupError
from maskspec_spec.streams import ids

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def load(name_or_folder: str, trust_remote_code: bool = False) -> Any:
    if not find_spec("transformers"):
        raise SetupError("hf: targets need transformers: install maskspec with its [hf] extra")
    from transformers import AutoModelForCausalLM

    try:
        return AutoModelForCausalLM.from_pretrained(
            name_or_folder, trust_remote_code=trust_remote_code
        )
    except Exception as error:
        mend = "pass --trust-remote-code to run its code" if "custom code" in str(error) else ""
        raise SetupError(
            f"loading {name_or_folder} {describe_error(error)}: "
            f"{mend or 'give the name or folder of a causal language model'}"
        ) from error


def causal_lm(model: Any) -> dict[str, Any]:
    """The arguments that audit a transformers causal LM: `audit(**causal_lm(model))`.

    Packed batches get no attention mask and no cache, which is when transformers keeps
    documents apart. Their pads then count as documents of their own.
    """
    import torch

    names = inspect.signature(model.forward).parameters
    cache = next((name for name in _CACHE_NAMES if name in names), None)

    def call(input_ids: Any, **extras: Any) -> Any:
        return model(input_ids, **{name: v for name, v in extras.items() if name in names})

    def forward(input_ids: Any, valid: Any, position_ids: Any) -> Any:
        packed = ((position_ids == 0) & valid).sum(1).max() > 1
        mask = None if packed or valid.all() else valid.long()
        return call(input_ids, attention_mask=mask, position_ids=position_ids, use_cache=False)

    def without_positions(input_ids: Any, valid: Any) -> Any:
        return call(
            input_ids, attention_mask=None if valid.all() else valid.long(), use_cache=False
        )

    def step(input_ids: Any, state: Any, valid: Any) -> tuple[Any, Any]:
        past, mask = state or (None, valid[:, :0].long())
        mask = torch.cat([mask, valid.long()], 1)
        extras = {str(cache): past, "use_cache": True}
        if not mask.all():  # As `generate` does.
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -valid.shape[1] :]
            extras |= {"attention_mask": mask, "position_ids": positions}
        output = call(input_ids, **extras)
        kept = (getattr(output, name) for name in _CACHE_NAMES if name in output)
        return output.logits, (next(kept, None), mask)

    fn = forward if "position_ids" in names else without_positions
    fn.__name__ = type(model).__name__
    vocabulary = model.get_input_embeddings().weight.shape[0]
    return {"fn": fn, "streams": ids(vocabulary), "step": step if cache else None}
