"""The JSON Lines format that vectors and child processes share."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from maskspec_spec.contract import Contract
from maskspec_spec.conventions import Options, SightRule
from maskspec_spec.floats import Array
from maskspec_spec.oracle import attention_mask

FORMAT_VERSION = 1
_SPELT = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}


def _plain(value: Any) -> Any:
    """Strict JSON has no infinities, so they and NaN are the strings "inf", "-inf" and "nan"."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if isinstance(value, Mapping):
        return {name: _plain(part) for name, part in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def numbers(value: Any) -> Any:
    """A result as it was read, with the spelt numbers restored."""
    if isinstance(value, list):
        return [numbers(part) for part in value]
    return _SPELT.get(value, value) if isinstance(value, str) else value


def _table(see: SightRule, options: Options, inputs: Mapping[str, Any]) -> Array:
    """A rule's answers for one case, as (q_len, kv_len)."""
    if "q" in inputs:
        q_len, kv_len = (np.shape(inputs[name])[options.axes.index("L")] for name in "qk")
    else:
        q_len, kv_len = inputs["q_len"], inputs["kv_len"]
    return attention_mask(q_len, kv_len, form="keep", see=see, align=options.align)


def line(contract: Contract, options: Options, inputs: Mapping[str, Any], **more: Any) -> str:
    convention = {name: getattr(options, name) for name in contract.conventions}
    # A reader that knows none of these meets them only where they are in force.
    see, axes = convention.pop("see", None), convention.pop("axes", "BHLD")
    if not options.never_scored:
        convention.pop("never_scored", None)
    if axes != "BHLD":
        convention["axes"] = axes
    if see and "mask" not in inputs:
        convention["see"] = _table(see, options, inputs)
    if "causal" in convention:
        convention["causal"] = options.causal is not False and "mask" not in inputs
        convention["diagonal"] = options.diagonal if convention["causal"] else 0
    fields = {"contract": contract.name, "convention": convention, "inputs": inputs, **more}
    return json.dumps(_plain({"version": FORMAT_VERSION, **fields}), allow_nan=False)
