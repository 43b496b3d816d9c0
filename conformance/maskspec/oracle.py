"""Each contract in NumPy, written to be read as its definition."""

from maskspec_spec.oracle import *  # noqa: F403
from maskspec_spec.oracle import __all__ as __all__
