"""What is known of one function in another library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from maskspec.core.keywords import ContractName


@dataclass(frozen=True)
class Peer:
    name: str
    contract: ContractName
    adapter: Callable[..., object]
    convention: Mapping[str, Any] = field(default_factory=dict)
    """How it differs from maskspec's defaults, on purpose."""
    limits: Mapping[str, Any] = field(default_factory=dict)
    """What it cannot take, or cannot take quickly."""
    unpromised: Mapping[str, str] = field(default_factory=dict)
    """By law, why its docs allow a deviation that no convention covers."""
    outside_its_docs: str = ""
    """Why no deviation on these inputs is held against it."""


FEW_SHAPES = {"heads": 2, "head_size": 8, "max_length": 4, "examples": 0}
"""For a library that compiles anew for each shape."""

SILENT_ON_EMPTY_ROWS = {"attention.empty-rows": "its docs do not say what an empty row gives"}
