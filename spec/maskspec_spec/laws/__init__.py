"""Every law. Importing a module of laws registers them."""

from maskspec_spec.law import LAWS, Law
from maskspec_spec.laws import attention, calls, labels, loss, masking, masks, models, shifts

__all__ = ["LAWS", "laws_of"]

_TELLING_ORDER = (masks, attention, masking, shifts, labels, loss, calls, models)


def laws_of(contract: str) -> list[Law]:
    """The laws of a contract, or of "model", the most telling first."""
    modules = [module.__name__ for module in _TELLING_ORDER]
    own = [law for law in LAWS.values() if contract in law.contracts]
    return sorted(own, key=lambda law: (law.rank, modules.index(law.judge.__module__)))
