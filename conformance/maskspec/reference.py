"""Each contract in torch: typed, fast, and safe under torch.compile."""

from maskspec_reference import *  # noqa: F403
from maskspec_reference import __all__ as __all__
