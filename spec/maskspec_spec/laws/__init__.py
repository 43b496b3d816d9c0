"""Every law. Importing a module of laws registers them, the most telling first."""

from importlib import import_module
from typing import Any

from maskspec_spec import contracts  # noqa: F401  (it fills CONTRACTS)
from maskspec_spec.law import LAWS, Law

__all__ = ["LAWS", "laws_of"]

_OF_FUNCTIONS = ("masks", "attention", "masking", "shifts", "labels", "loss", "logprobs", "calls")
_OF_SCRIPTS = ("training", "pairs", "learning", "evaluation")
for _family in (*_OF_FUNCTIONS, "models", *_OF_SCRIPTS, "batches"):
    import_module(f"{__name__}.{_family}")


def laws_of(contract: str) -> list[Law[Any]]:
    """The laws of a contract, or of "model", "train", "batch" or "table", most telling first."""
    own = [law for law in LAWS.values() if contract in law.contracts]
    return sorted(own, key=lambda law: law.rank)
