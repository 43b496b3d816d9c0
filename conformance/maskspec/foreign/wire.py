"""The JSON Lines format that vectors and child processes share."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from maskspec_spec.contract import Contract
from maskspec_spec.conventions import Options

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


def line(contract: Contract, options: Options, inputs: Mapping[str, Any], **more: Any) -> str:
    convention = {name: getattr(options, name) for name in contract.conventions}
    if "causal" in convention:
        convention["causal"] = options.causal is not False and "mask" not in inputs
        convention["diagonal"] = options.diagonal if convention["causal"] else 0
    fields = {"contract": contract.name, "convention": convention, "inputs": inputs, **more}
    return json.dumps(_plain({"version": FORMAT_VERSION, **fields}), allow_nan=False)
